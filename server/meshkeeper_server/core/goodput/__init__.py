"""Where each job's time went, and which hosts were to blame.

A job's account is a partition of its life: at any moment the job has one occupation, and time is
booked only when that changes. So a healthy job costs no writes, and the parts always add up.

Trouble is recognised later than it began. A stall gets its verdict after seconds, and work turns
out to be lost only when a restart loads an older checkpoint. So an occupation may begin in the
past, and time that was booked as useful may be moved to a cause later, but never the other way.
"""

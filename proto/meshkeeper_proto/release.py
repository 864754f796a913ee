"""This release's number.

Workers of different releases never form a generation, so raise it with any change to how the
members of a group build it together.
"""

RELEASE = "0.3.0"

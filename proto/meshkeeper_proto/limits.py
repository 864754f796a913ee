"""The stated limits. Input past one is refused before anything large is allocated."""

MAX_WORLD_SIZE = 524_288
# A larger job works, but its bursts of messages delay the coordinator's other jobs.
MAX_SHARED_WORLD_SIZE = 16_384
MAX_DIMS = 16
MAX_FLATTENED = 32
MAX_NAME_LENGTH = 128
MAX_OPTIONS_LENGTH = 2048
MAX_TIMEOUT_SECONDS = 365 * 24 * 3600
MAX_MESHES_PER_APPLY = 1024
MAX_GROUPS_PER_REQUEST = 64
MAX_GROUPS_PER_WORKER = 16_384
MAX_LINKS_PER_WORKER = 256
MAX_LINK_JOBS = 64
# A link's rank 0 has several connections to each member.
MAX_LINK_MEMBERS = 4096
# Compact rank lists are cheap to send and dear to expand, so their total is limited too.
MAX_RANKS_PER_MESSAGE = 32 * MAX_WORLD_SIZE
# Every waiting worker is sent the error, so its size counts once for each of them.
MAX_RANKS_PER_ERROR = 1024
MAX_EXCEPTION_LENGTH = 1000
MAX_STACK_FRAMES = 40
# A worker's progress is cut to these, the groups that it waits on coming first.
MAX_POSITIONS = 128
MAX_RECENT_OPERATIONS = 8
MAX_PENDING_OPERATIONS = 32
MAX_WATCHED_MESHES = 16
MAX_LAPS = 16
MAX_BLAME_LENGTH = 2000
MAX_TIMELINE_ENTRIES = 200
# The coordinator parses a message in one go, so the size bounds how long other jobs wait for it.
# The largest mesh, with its ranks in random order, takes 3.5 MiB.
MAX_MESSAGE_BYTES = 4 << 20
# An answer may be longer, since the description of a job has all of the job's meshes.
MAX_ANSWER_BYTES = 32 << 20
# A query is any request but a worker's, `apply` and `import`. It only names things.
MAX_QUERY_BYTES = 64 << 10
MAX_ARCHIVE_BYTES = 1 << 30
# The coordinator answers a node's call after this long, even if it has nothing new to say.
ATTEND_SECONDS = 30.0
# A job's account of its time is cut to these, however long it runs.
MAX_STRETCHES = 64
MAX_LOSSES = 32
MAX_FAULTY_HOSTS = 128
MAX_FAULTS_KEPT = 3
MAX_CORDONS = 16_384

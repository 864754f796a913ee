"""Notes how it was started. Then it waits for the test, and fails or ends as it is told."""

import os
import sys

variables = dict(os.environ)

import json  # noqa: E402
import signal  # noqa: E402
import time  # noqa: E402
from contextlib import suppress  # noqa: E402
from pathlib import Path  # noqa: E402

import psutil  # noqa: E402


def descriptors_of_its_own():
    """Those past the standard three that a child would inherit, or that are files."""
    for number in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):
            target = os.readlink(f"/proc/self/fd/{number}")
            if number > 2 and (os.get_inheritable(number) or os.path.exists(target)):
                yield target


folder, process = Path(sys.argv[1]), psutil.Process()
# Watching joins in the background, and may be reading a file just now.
deadline = time.monotonic() + 5
while (descriptors := list(descriptors_of_its_own())) and time.monotonic() < deadline:
    time.sleep(0.02)
facts = {
    "pid": os.getpid(),
    "variables": variables,
    "arguments": (sys.argv, sys.orig_argv, str(sys.flags), sys.stdout.write_through),
    "path": (sys.path, os.getcwd()),
    "main": (__name__, __file__, __package__, __spec__ and __spec__.name),
    "inheritable": [os.get_inheritable(number) for number in range(3)],
    "descriptors": descriptors,
    "handlers": [str(signal.getsignal(number)) for number in sorted(signal.valid_signals())],
    "blocked": sorted(signal.pthread_sigmask(signal.SIG_BLOCK, ())),
    "process": (os.getsid(0) == os.getpid(), process.nice(), process.cpu_affinity()),
    "oom_score": Path("/proc/self/oom_score_adj").read_text(),
}
print("to stdout", os.environ["TORCHELASTIC_RESTART_COUNT"])
print("to stderr", os.environ["TORCHELASTIC_RESTART_COUNT"], file=sys.stderr)
with (folder / "starts").open("a") as starts:
    starts.write(json.dumps(facts) + "\n")
while not (folder / "steps").exists():
    time.sleep(0.02)

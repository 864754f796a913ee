"""Notes how it was started. Then it waits for the test, and fails or ends as it is told."""

import os
import sys

variables = dict(os.environ)

import json  # noqa: E402
import signal  # noqa: E402
import time  # noqa: E402
from pathlib import Path  # noqa: E402

import psutil  # noqa: E402

folder, process = Path(sys.argv[1]), psutil.Process()
links = {n: Path(f"/proc/self/fd/{n}") for n in sorted(os.listdir("/proc/self/fd"), key=int)}
targets = {n: os.readlink(link) for n, link in links.items() if link.is_symlink()}
facts = {
    "pid": os.getpid(),
    "variables": variables,
    "arguments": (sys.argv, sys.orig_argv, str(sys.flags), sys.stdout.write_through),
    "path": (sys.path, os.getcwd()),
    "main": (__name__, __file__, __package__, __spec__ and __spec__.name),
    "inheritable": [n for n in targets if os.get_inheritable(int(n))],
    "files": [target for n, target in targets.items() if int(n) > 2 and os.path.exists(target)],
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

"""A worker that starts quickly, since it needs no torch. It has a child, as a loader would."""

import os
import signal
import subprocess
import sys
import time

import steering


def save_and_exit(number, _):
    (steering.folder / f"signal-{os.getpid()}").write_text(signal.Signals(number).name)
    sys.exit(0)


signal.signal(signal.SIGTERM, save_and_exit)
signal.signal(signal.SIGINT, save_and_exit)
subprocess.Popen(["sleep", "3600"])
steering.note_start()
while not (steering.folder / "steps").exists():
    steering.misbehave()
    time.sleep(0.02)

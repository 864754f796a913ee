"""Runs real scripts under `meshkeeper run --watch`, for tests of how a process starts and ends."""

import os
import signal
import subprocess
import sys
import textwrap
from contextlib import suppress

from tests.client import kit
from tests.support.ports import free_port
from tests.support.waiting import wait_until

# It has no source file, so a script that hangs in it is named by the line of the call.
_HANG = """\
import os, time
def hang(name, when=True):
    while when and not os.path.exists(f"mend {name}"):
        time.sleep(0.02)
"""


class Script:
    """A script has `hang(NAME, when)`, which returns once the test has called `mend(NAME)`."""

    def __init__(self, folder, address):
        self._folder, self._address = folder, address
        self._source = ""
        self._processes = []

    def start(self, source, *arguments, ranks=0, port=None):
        """Without `ranks`, it starts one process that has no launcher's variables."""
        self._source = f"exec({_HANG!r})\n{textwrap.dedent(source)}"
        (self._folder / "train.py").write_text(self._source)
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port or free_port())}
        env = kit.script_environment(MESHKEEPER_ADDRESS=self._address, MESHKEEPER_JOB="job")
        places = [
            {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(ranks)}
            for rank in range(ranks)
        ]
        with (self._folder / "output").open("a") as output:
            self._processes = [
                subprocess.Popen(
                    [sys.executable, "-m", "meshkeeper", "run", "--watch", "train.py", *arguments],
                    cwd=self._folder,
                    env=env | meeting | place,
                    stdout=output,
                    stderr=output,
                    start_new_session=True,
                )
                for place in places or [{}]
            ]

    def mend(self, name):
        (self._folder / f"mend {name}").touch()

    def line(self, text):
        """The start of the frame of the one line that contains `text`."""
        (number,) = (n for n, line in enumerate(self._source.splitlines(), 1) if text in line)
        return f"train.py:{number} in "

    def output(self):
        return (self._folder / "output").read_text(errors="replace")

    def exit_codes(self):
        wait_until(lambda: all(process.poll() is not None for process in self._processes))
        return [process.returncode for process in self._processes]

    def kill(self):
        for process in self._processes:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

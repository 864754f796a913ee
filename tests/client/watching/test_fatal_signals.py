import subprocess
import sys
import uuid

import psutil
import pytest

from meshkeeper._health.watching.fatal_signals import FatalSignals
from tests.support.waiting import wait_until

NEIGHBOUR = """
import faulthandler, os, resource, sys, threading
from meshkeeper._health.watching.fatal_signals import FatalSignals
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
signals = FatalSignals(sys.argv[1], 1, threading.get_ident())
signals.poll()
def load(depth=30):
    load(depth - 1) if depth else os.abort()
"""


@pytest.fixture
def neighbour(tmp_path):
    """Runs rank 1 with one more line, and returns its process and what rank 0 makes of its end."""
    generation, descriptors = uuid.uuid4().hex, psutil.Process().num_fds()
    signals = FatalSignals(generation, 0, 0)
    signals._tries = 1000  # This process keeps pytest's own faulthandler.

    def run(line):
        (tmp_path / "train.py").write_text(NEIGHBOUR + line)
        command = [sys.executable, str(tmp_path / "train.py"), generation]
        done = subprocess.run(command, capture_output=True, text=True)
        crashes = signals.poll()
        wait_until(lambda: crashes.extend(signals.poll()) or not signals._incoming)
        return done, crashes

    yield run
    signals.close()
    assert psutil.Process().num_fds() <= descriptors


def test_a_neighbour_reports_the_signal_and_the_users_line(neighbour):
    _, (crash,) = neighbour("load()")
    assert (crash.rank, crash.exception) == (1, "a fatal signal: Aborted")
    assert crash.user_frame.endswith("train.py:8 in load")
    assert len(crash.stack) == 32


@pytest.mark.parametrize("line", ["pass", "os.wait() if os.fork() else load()"])
def test_a_clean_exit_and_a_childs_crash_are_none_of_the_ranks(neighbour, line):
    done, crashes = neighbour(line)
    assert (done.returncode, crashes) == (0, [])


def test_a_scripts_own_faulthandler_is_left_on(neighbour):
    done, crashes = neighbour("faulthandler.enable(); signals.close(); load()")
    assert "train.py" in done.stderr
    assert crashes == []

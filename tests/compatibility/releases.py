"""The code of a release, to run in processes of its own: today's, or the last one's from git."""

import os
import re
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.support.programs import ROOT
from tests.support.waiting import wait_until

COMMIT = "4494bb5"
_FOLDERS = ("proto", "server", "client")


@dataclass(frozen=True)
class Service:
    address: str
    http: str


@dataclass(frozen=True)
class Release:
    root: Path

    def environment(self, **variables):
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("MESHKEEPER_")}
        paths = os.pathsep.join(str(self.root / folder) for folder in _FOLDERS)
        return {**inherited, "PYTHONPATH": paths, **{k: str(v) for k, v in variables.items()}}

    def python(self, *arguments):
        """Returns what it prints."""
        command = [sys.executable, *map(str, arguments)]
        done = subprocess.run(command, env=self.environment(), capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def cli(self, coordinator, *arguments):
        return self.python("-m", "meshkeeper", "--address", coordinator.address, *arguments)

    @contextmanager
    def coordinator(self, store, address="127.0.0.1:0"):
        flags = ("--store", f"sqlite:{store}", "--listen", address)
        with self._serve("serve", *flags, says=r"listening on (\S+), metrics on (\S+)") as found:
            yield Service(*found.groups())

    @contextmanager
    def sidecar(self, coordinator):
        # The path of a socket must be short, which that of `tmp_path` is not.
        with tempfile.TemporaryDirectory() as folder:
            address = f"unix:{folder}/sidecar.sock"
            flags = ("--listen", address, "--upstream", coordinator.address)
            with self._serve("sidecar", *flags, says=r"probes on (\S+)") as found:
                yield Service(address, found[1])

    @contextmanager
    def _serve(self, *arguments, says):
        command = [sys.executable, "-m", "meshkeeper_server", *arguments, "--metrics=127.0.0.1:0"]
        with (
            tempfile.NamedTemporaryFile("a") as log,
            subprocess.Popen(command, env=self.environment(), stdout=log, stderr=log) as process,
        ):
            output = Path(log.name).read_text
            try:
                wait_until(lambda: re.search(says, output()) or process.poll() is not None)
                assert process.poll() is None, output()
                yield re.search(says, output())
            finally:
                process.terminate()
            assert "Traceback" not in output()


TODAY = Release(ROOT)


def extract(folder):
    """The last release. Without the repository's history a test skips, and fails in CI."""
    try:
        command = ["git", "-C", ROOT, "archive", COMMIT, "pyproject.toml", "docs", *_FOLDERS]
        archive = subprocess.run(command, capture_output=True, check=True).stdout
    except (FileNotFoundError, subprocess.CalledProcessError):
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop(f"commit {COMMIT} is not here: this needs git, and a clone with its history")
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    release = Release(Path(folder))
    imported = release.python("-c", "import meshkeeper; print(meshkeeper.__file__)")
    assert imported.startswith(str(folder)), "today's code hides that of the release"
    return release

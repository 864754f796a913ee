"""A coordinator or a sidecar for one command's use, which goes when that command does."""

from __future__ import annotations

import os
import re
import select
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from meshkeeper_proto.errors import CoordinatorUnavailableError
from meshkeeper_proto.transport.dialing import Credentials, Dialer

from .._runtime import children
from .coordinator import DEFAULT_TIMEOUT, RemoteCoordinator

_START_TIMEOUT = 60
_SECONDS_BETWEEN_STARTS = 5.0
_CREDENTIALS = ("MESHKEEPER_TOKEN", "MESHKEEPER_TLS_")


class PrivateCoordinator:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.address = ""
        self._process: subprocess.Popen[str] | None = None

    def start(self) -> None:
        """Start it on a free port. A second start has the port and the store of the first."""
        log = self.folder / "coordinator.log"
        arguments = ["serve", "--listen", self.address or "127.0.0.1:0", "--metrics", "127.0.0.1:0"]
        arguments += ["--store", f"sqlite:{self.folder / 'meshkeeper.db'}"]
        with log.open("wb") as file:
            self._process = children.start("meshkeeper_server", arguments, self.folder, file, {})
        output = self._process.stdout
        assert output is not None
        line = output.readline() if select.select([output], [], [], _START_TIMEOUT)[0] else ""
        if not (match := re.match(r"listening on ([^,\s]+)", line)):
            raise CoordinatorUnavailableError(
                f"the private coordinator didn't start:\n{children.last_lines(log)}"
            )
        self.address = match[1]

    def keep_running(self) -> None:
        if self._process and self._process.poll() is not None:
            with suppress(CoordinatorUnavailableError):  # Training goes on without it.
                self.start()

    def kill(self) -> None:
        if self._process:
            children.kill(self._process)

    def operator(self) -> RemoteCoordinator:
        return RemoteCoordinator(Dialer((self.address,), Credentials()), DEFAULT_TIMEOUT)

    def environment(self) -> dict[str, str]:
        """Ours, pointed at this coordinator and without the credentials for any other."""
        kept = {k: v for k, v in os.environ.items() if not k.startswith(_CREDENTIALS)}
        return {**kept, "MESHKEEPER_ADDRESS": self.address}


class Sidecar:
    """Gathers a node's workers on one stream, and reports the death of one at once."""

    def __init__(self, folder: Path, upstream: tuple[str, ...]) -> None:
        self._folder, self._upstream = folder, ",".join(upstream)
        self.address = f"unix:{folder / 'sidecar'}"
        self._process: subprocess.Popen[str] | None = None
        self._started_at = 0.0

    def start(self) -> None:
        """It needn't be waited for, since workers keep trying its socket."""
        arguments = ["sidecar", "--listen", self.address, "--upstream", self._upstream]
        settings = {k: v for k, v in os.environ.items() if k.startswith(_CREDENTIALS)}
        settings["PYTHONSAFEPATH"] = "1"  # It runs in the user's folder, whose files aren't for it.
        with (self._folder / "sidecar.log").open("wb") as log:
            self._process = children.start("meshkeeper_server", arguments, Path(), log, settings)
        self._started_at = time.monotonic()

    def keep_running(self) -> None:
        has_ended = self._process and self._process.poll() is not None
        if has_ended and time.monotonic() - self._started_at >= _SECONDS_BETWEEN_STARTS:
            self.start()

    def kill(self) -> None:
        if self._process:
            children.kill(self._process)


@contextmanager
def private_coordinator() -> Iterator[PrivateCoordinator]:
    with tempfile.TemporaryDirectory(prefix="meshkeeper-") as folder:
        coordinator = PrivateCoordinator(Path(folder).absolute())
        try:
            coordinator.start()
            yield coordinator
        finally:
            coordinator.kill()

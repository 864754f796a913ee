"""A coordinator on loopback for one command's use, with a store that goes when it does."""

from __future__ import annotations

import os
import re
import select
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from meshkeeper_proto.errors import CoordinatorUnavailableError
from meshkeeper_proto.transport.dialing import Credentials, Dialer

from . import children
from .coordinator import DEFAULT_TIMEOUT, RemoteCoordinator

_START_TIMEOUT = 60
_CREDENTIALS = ("MESHKEEPER_TOKEN", "MESHKEEPER_TLS_")


class PrivateCoordinator:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.address = ""
        self._process: subprocess.Popen[str] | None = None

    def start(self) -> None:
        """Start it on a free port. A second start finds the store of the first."""
        log = self.folder / "coordinator.log"
        arguments = ["serve", "--listen", "127.0.0.1:0", "--metrics", "127.0.0.1:0"]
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

    def kill(self) -> None:
        if self._process:
            children.kill(self._process)

    def operator(self) -> RemoteCoordinator:
        return RemoteCoordinator(Dialer((self.address,), Credentials()), DEFAULT_TIMEOUT)

    def environment(self) -> dict[str, str]:
        """Ours, pointed at this coordinator and without the credentials for any other."""
        kept = {k: v for k, v in os.environ.items() if not k.startswith(_CREDENTIALS)}
        return {**kept, "MESHKEEPER_ADDRESS": self.address}


@contextmanager
def private_coordinator() -> Iterator[PrivateCoordinator]:
    with tempfile.TemporaryDirectory(prefix="meshkeeper-") as folder:
        coordinator = PrivateCoordinator(Path(folder).absolute())
        try:
            coordinator.start()
            yield coordinator
        finally:
            coordinator.kill()

"""`launch`: a node's agent, with the processes that serve it, and `drain`."""

from __future__ import annotations

import argparse
import fcntl
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from meshkeeper_proto.errors import InvalidConfigError, MeshkeeperError, MeshNotFoundError
from meshkeeper_proto.model.text import check_job_name, printable
from meshkeeper_proto.transport.dialing import addresses_from_environment
from meshkeeper_proto.v1 import nodes_pb2 as pb

from ..._arguments.variables import variable
from ..coordinator import RemoteCoordinator
from ..output.tables import safe_lines
from ..private import PrivateCoordinator, Sidecar
from . import goodput

if TYPE_CHECKING:
    from ..._agent.options import LaunchOptions

_DRAIN_POLL_SECONDS = 0.25


def launch(words: Sequence[str]) -> int:
    started_at = time.monotonic()
    from ..._agent.options import parse  # It imports torch.

    try:
        options = parse(words)
    except MeshkeeperError as error:
        print(f"meshkeeper launch: {safe_lines(str(error))}", file=sys.stderr)
        return 2
    try:
        with ExitStack() as stack:
            return _run_agent(options, started_at, stack)
    except MeshkeeperError as error:
        print(f"{type(error).__name__}: {safe_lines(str(error))}", file=sys.stderr)
        return 2 if isinstance(error, InvalidConfigError) else 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def _run_agent(options: LaunchOptions, started_at: float, stack: ExitStack) -> int:
    from ..._agent.main import run_agent
    from ..._agent.reaper import Reaper

    # The sidecar's socket goes in this folder, and a socket's path has at most 107 bytes.
    is_short = len(os.fsencode(tempfile.gettempdir())) <= 70
    folder = Path(tempfile.mkdtemp(prefix="meshkeeper-", dir=None if is_short else "/tmp"))
    # systemd removes what has lain in /tmp for some days, but leaves a locked folder alone.
    with suppress(OSError):
        fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_SH)
    reaper = Reaper(str(folder))
    stack.callback(reaper.close)
    upkeep: Callable[[], None] | None = None
    is_private = not variable("MESHKEEPER_ADDRESS") and options.terms.max_nodes == 1
    if is_private:
        coordinator = PrivateCoordinator(folder)
        stack.callback(coordinator.kill)
        coordinator.start()
        environment, upkeep = coordinator.environment(), coordinator.keep_running
        os.environ.clear()
        os.environ.update(environment)
        print(
            f"meshkeeper: {options.job} has a coordinator of its own. To look at it: "
            f"meshkeeper --address {coordinator.address} diagnose {options.job}",
            file=sys.stderr,
        )
    addresses = addresses_from_environment()
    if not is_private and not addresses[0].startswith("unix:"):
        sidecar = Sidecar(folder, addresses)
        stack.callback(sidecar.kill)
        sidecar.start()
        os.environ["MESHKEEPER_ADDRESS"], upkeep = sidecar.address, sidecar.keep_running
    sum_up = partial(goodput.print_at_exit, options.job, ",".join(addresses))
    return run_agent(options, addresses, started_at, folder, reaper, upkeep, is_private, sum_up)


def drain(args: argparse.Namespace) -> None:
    """Returns once the host's nodes have left. Asking again also covers a change of leader."""
    coordinator, host = RemoteCoordinator.named_by(args), printable(args.host)
    request = pb.DrainRequest(job=check_job_name(args.job), host=args.host)
    staying = coordinator.call("Drain", request).nodes
    print(f"{host} was told to leave {request.job}", flush=True)
    while staying:
        time.sleep(_DRAIN_POLL_SECONDS)
        try:
            staying = coordinator.call("Drain", request).nodes
        except MeshNotFoundError:
            break
    print(f"{host} has left {request.job}")

"""Who this process is, and which launch it belongs to.

Two launches of one job name would exchange ranks, so each needs an id that all its ranks know and
no other launch has. The first rank to reach a store that only its launch shares leaves a random id
there, and the others read it. No rank waits for another here: the coordinator does that, and can
say who is missing.
"""

from __future__ import annotations

import hashlib
import secrets
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass, replace

import torch.distributed as dist
from torch.distributed import HashStore, PrefixStore, Store, TCPStore

from meshkeeper_proto.errors import MeshkeeperError, RankLostError
from meshkeeper_proto.model.text import printable
from meshkeeper_proto.protocol.messages import Claim, TorchrunNode

from .._arguments import settings
from .._torch import groups
from . import tcp_store

# An agent keeps its store across restarts, so they keep their id. The restart count can't be part
# of the key: a node that restarts because another one failed doesn't count that.
_KEY = "meshkeeper/launch"
_POLL_SECONDS = 0.05


@dataclass(frozen=True, slots=True)
class _Limit:
    """When to stop waiting for a store."""

    timeout: float
    cancelled: Callable[[], MeshkeeperError | None]


def claim(
    job: str, place: settings.Place, timeout: float, cancelled: Callable[[], MeshkeeperError | None]
) -> Claim:
    """What this process tells the coordinator of itself."""
    own = settings.claim(job, place.rank, place.world_size)
    torchrun, limit = settings.torchrun(), _Limit(timeout, cancelled)
    launch_id = "" if own.run_id else _launch_id(place, torchrun, limit)
    node = None
    if torchrun and settings.per_node_launch():
        node = TorchrunNode(settings.node_rank(), _torchrun_id(torchrun, limit))
    return replace(own, launch_id=launch_id, node=node, launch_rank=place.rank)


def spare_claim(job: str) -> Claim:
    """A spare adopts the launch that runs, unless it has a run id that differs."""
    return settings.claim(job, 0, 1).as_spare()


def _launch_id(place: settings.Place, torchrun: settings.Torchrun | None, limit: _Limit) -> str:
    if torchrun and torchrun.world_size != place.world_size:
        torchrun = None
    if agreed := _default_group_id(torchrun, limit):
        return agreed
    return _torchrun_id(torchrun, limit) if torchrun else settings.scheduler_id()


def _default_group_id(torchrun: settings.Torchrun | None, limit: _Limit) -> str:
    """Empty if there is no default group, or if its ranks can't agree through its store."""
    if not dist.is_initialized() or dist.get_backend() == "fake":
        return ""
    store = base = groups.default_store()
    while isinstance(base, PrefixStore):
        base = base.underlying_store
    if isinstance(base, TCPStore):
        if torchrun and torchrun.has_store and torchrun.address == (base.host, base.port):
            # Without the group's prefix, a rank that has no default group finds the same id. It
            # then joins, and is told of its mistake instead of passing for another launch.
            return _agree(lambda: base, _agent_store(torchrun), (), limit)
        what = f"the default group's store at {base.host}:{base.port}"
        # Unless a launcher does, rank 0 hosts the store that torch makes from the environment.
        on_rank_0 = not settings.torchrun_has_store()
        return _agree(lambda: store, what, (0,) if on_rank_0 else (), limit)
    if isinstance(base, HashStore):  # No other process sees it.
        return ""
    return _agree(lambda: store, "the default group's store", (), limit, optional=True)


def _torchrun_id(torchrun: settings.Torchrun, limit: _Limit) -> str:
    if not torchrun.has_store:
        # Only a dynamic rendezvous can go without one, and it picks a free port for each start.
        return hashlib.sha256(repr((torchrun.run_id, torchrun.address)).encode()).hexdigest()[:16]
    host, port = torchrun.address
    return _agree(
        lambda: tcp_store.dial(host, port, limit.timeout), _agent_store(torchrun), (), limit
    )


def _agent_store(torchrun: settings.Torchrun) -> str:
    host, port = torchrun.address
    return f"torchrun's store at {host}:{port} (MASTER_ADDR and MASTER_PORT)"


def _agree(
    open_store: Callable[[], Store],
    what: str,
    hosts: tuple[int, ...],
    limit: _Limit,
    optional: bool = False,
) -> str:
    """The id in a store. An `optional` store need not have `compare_set`, and then gives none."""
    outcome: Future[bytes] = Future()

    def exchange() -> None:
        try:
            outcome.set_result(open_store().compare_set(_KEY, "", secrets.token_hex(8)))
        except Exception as error:
            outcome.set_exception(error)

    # A store whose host is frozen ignores its timeout, and Ctrl-C, so another thread waits for it.
    threading.Thread(target=exchange, name="meshkeeper-launch", daemon=True).start()
    deadline = time.monotonic() + limit.timeout
    while not wait([outcome], _POLL_SECONDS).done:
        if cancellation := limit.cancelled():
            raise cancellation
        if time.monotonic() >= deadline:
            raise _store_error(f"{what} did not answer within {limit.timeout:g} s", hosts)
    cause = outcome.exception()
    if cause is None:
        return outcome.result().decode()
    if optional and not isinstance(cause, dist.DistError | OSError):
        return ""
    reason = printable(str(cause).partition("\n")[0])
    raise _store_error(f"{what} can't be reached: {reason}", hosts) from cause


def _store_error(problem: str, hosts: tuple[int, ...]) -> RankLostError:
    host = "rank 0, which hosts it," if hosts else "the process that hosts it"
    return RankLostError(
        f"this rank can't tell which launch it belongs to, because {problem}.\n"
        f"Check that {host} runs and can be reached. To name the launch yourself, give all its "
        "ranks the same MESHKEEPER_RUN_ID.",
        ranks=hosts,
    )

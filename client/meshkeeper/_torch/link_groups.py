"""A link's process group, in torch's tables.

Those tables map ranks of the default group to ranks of a group, and a link has members that are in
no default group here. They are entered under numbers from the world size up.
"""

from __future__ import annotations

import functools
import logging
import threading
import time
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from itertools import count

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup, Store
from torch.distributed import distributed_c10d as c10d

from meshkeeper_proto.model.identity import Identity
from meshkeeper_proto.model.link import LinkDefinition, Member
from meshkeeper_proto.model.ranks import Ranks
from meshkeeper_proto.protocol.messages import Claim

from . import backends, devices, groups, recorder, severing, watchdog
from .patches import link_results, splitting, traffic
from .patches.abandoning import Permit

log = logging.getLogger("meshkeeper")

# An aborted NCCL operation passes its rubbish on, and the member that gets it sees no error. So the
# news that the link is over is given a head start.
_HEAD_START_SECONDS = 0.5
_LEAST_CONNECT_SECONDS = 2.0

_tables = threading.RLock()
_probed_at: weakref.WeakKeyDictionary[ProcessGroup, int] = weakref.WeakKeyDictionary()
_settings_lock = threading.Lock()
_settings: list[dict[str, str | None]] = []
"""One entry for each build that is under way. The first has the environment to go back to."""


def default_backend(device_type: str) -> str:
    """The device's own. The default group's would differ between jobs that agree on the device."""
    return backends.resolve(dist.Backend.default_device_backend_map.get(device_type), device_type)


def numbers(members: Sequence[Member], claim: Claim) -> list[int]:
    foreign = count(claim.world_size)
    return [rank if job == claim.job else next(foreign) for job, rank in members]


def device_for(backend: str) -> torch.device | None:
    if not backends.has_nccl(backend):
        return None
    return devices.to_bind(backend) or devices.of_process()


def build(
    definition: LinkDefinition,
    tag: str,
    ranks: Sequence[int],
    device: torch.device | None,
    timeout: float | None,
    store: Store,
    permit: Permit,
) -> ProcessGroup:
    """Runs on a thread of its own. NCCL makes its communicator here too."""
    identity, description = Identity(Ranks.of(ranks), definition.backend), f"link_{definition.name}"
    timeout = timeout or c10d._get_default_timeout(dist.Backend(identity.backend)).total_seconds()
    if "gloo" in backends.kinds(identity.backend):
        traffic.install()
    if device is not None:
        torch.cuda.set_device(device)
    # Gloo's sends and receives keep the timeout that it connected under. The members have met, and
    # the caller gives up by itself, so a long one does no harm.
    connect_timeout = max(timeout, _LEAST_CONNECT_SECONDS)
    with splitting.prevented(), _calm_watchdog(identity.backend) if device else nullcontext():
        group = groups.build(
            identity, tag, store, None, description, connect_timeout, timeout, permit
        )
    severing.independent.add(group)
    if device is not None and group.bound_device_id is None:
        groups.connect(group, device, permit)
    store.set_timeout(timedelta(seconds=timeout))
    return group


@contextmanager
def _calm_watchdog(backend: str) -> Iterator[None]:
    """torch's would end this process for another job's death, or abort without a head start."""
    with _settings_lock:
        if not _settings and watchdog.ends_process_later():
            _warn_of_monitor()
        _settings.append({} if _settings else watchdog.take_over(backend, may_abort=False))
    try:
        yield
    finally:
        with _settings_lock:
            watchdog.hand_back(_settings.pop())


@functools.cache
def _warn_of_monitor() -> None:
    log.warning(
        "set TORCH_NCCL_DUMP_ON_TIMEOUT=0 before init_process_group, or let MeshClient make the "
        "default group. As it is, torch ends this process 8 minutes after an operation on a link "
        "times out or meets a network error, even if the link is working again by then."
    )


def has_failed(group: ProcessGroup) -> bool:
    return severing.failure(group) is not None


def is_stuck_connecting(group: ProcessGroup) -> bool:
    """NCCL connects to a peer inside the first call that needs it, where torch has no timeout."""
    seconds = link_results.seconds_in_start(group)
    return seconds > 0 and seconds > groups.get_timeout(group)


def has_timed_out(group: ProcessGroup) -> bool:
    """A wait that torch makes in C++ is noted nowhere. But a timeout closes all of Gloo's pairs."""
    gloos = groups.gloo_backends_of(group)
    # Gloo keeps a few bytes for each probe, so one is made only after some operation.
    if not gloos or _probed_at.get(group) == gloos[0]._get_sequence_number_for_group():
        return False
    is_broken = traffic.has_broken(group, [int(group.rank() == 0)])
    _probed_at[group] = gloos[0]._get_sequence_number_for_group()
    return is_broken


def is_registered(group: ProcessGroup) -> bool:
    """It never blocks. A group counts as registered while it is only spared."""
    if not _tables.acquire(blocking=False):
        return True
    try:
        return groups.is_registered(group)
    finally:
        _tables.release()


def renumber(group: ProcessGroup, ranks: Sequence[int]) -> None:
    with _tables:
        if groups.is_registered(group):
            c10d._world.pg_group_ranks[group] = {rank: i for i, rank in enumerate(ranks)}
            recorder.forget_members(group)


@contextmanager
def spared() -> Iterator[None]:
    """Goes around the end of the default group, which would end every other with it."""
    with _tables:
        links = [groups.detach(g) for g in groups.registered() if g in severing.independent]
        for link in links:  # Another thread may be in a transfer, which looks ranks up in there.
            c10d._world.pg_group_ranks[link.group] = link.entries.setdefault("pg_group_ranks", {})
        try:
            yield
        finally:
            for link in links:
                groups.attach(link)


def remove(group: ProcessGroup) -> None:
    """Free its name for the next instance. Operations that are under way go on."""
    with _tables:
        if groups.is_registered(group):
            tag = groups.detach(group).entries["pg_to_tag"]
            if not c10d._world.tags_to_pg.get(tag, True):
                del c10d._world.tags_to_pg[tag]


def discard(tag: str) -> None:
    with _tables:
        groups.discard(tag)


def forget_failed_batches() -> None:
    """Only if a link's is the one open batch: any other may be another thread's, and well."""
    batches = list(c10d._world.pg_coalesce_state)
    if batches and all(group in severing.independent and has_failed(group) for group in batches):
        severing.close_open_batches()


def condemn(group: ProcessGroup, reason: str, is_failure: bool) -> None:
    """From now on, no operation that finishes on NCCL is trusted."""
    if not is_failure:
        link_results.trust_finished(group)
    severing.note_failure(group, reason)


def close(group: ProcessGroup, reason: str, all_are_done: bool) -> None:
    """Free whoever is blocked on a condemned group, and let go of it."""
    if group.bound_device_id is not None and not all_are_done:
        time.sleep(_HEAD_START_SECONDS)
    severing.sever([group], reason)
    link_results.forget_news(group)
    severing.sweep(groups.gloo_backends_of(group))

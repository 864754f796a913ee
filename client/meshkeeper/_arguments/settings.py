"""A client's arguments and the environment, checked once. An argument beats the environment."""

from __future__ import annotations

import functools
import logging
import os
import re
import socket
from dataclasses import dataclass
from datetime import timedelta
from numbers import Real

from meshkeeper_proto.errors import InvalidConfigError, InvalidMeshError
from meshkeeper_proto.limits import MAX_TIMEOUT_SECONDS, MAX_WORLD_SIZE
from meshkeeper_proto.model.ranks import as_integer
from meshkeeper_proto.model.text import check_job_name, check_label, quoted
from meshkeeper_proto.protocol.messages import Claim
from meshkeeper_proto.release import RELEASE
from meshkeeper_proto.transport.dialing import addresses_from_environment, parse_addresses

from . import launchers
from .variables import variable, whole

log = logging.getLogger("meshkeeper")

ROUND = "MESHKEEPER_ROUND"
"""Set by an agent for its workers. It keeps one restart's workers apart from the next one's."""
AGENT = "MESHKEEPER_AGENT"
"""Likewise. It is the id of their node."""
DEFAULT_TIMEOUT = 600.0
ABORT_GRACE_SECONDS = 30.0
FIRST_CONTACT_SECONDS = 15.0
"""With no timeout set, a coordinator that was never reached is given up on after this."""


@dataclass(frozen=True, slots=True)
class Place:
    rank: int
    world_size: int


@dataclass(frozen=True, slots=True)
class Torchrun:
    """The torchrun that started this process, with its peers on other nodes."""

    world_size: int
    run_id: str
    address: tuple[str, int]
    has_store: bool
    """Whether its first node's agent hosts a store at `address`."""


@dataclass(frozen=True, slots=True)
class Arguments:
    """A client's. What is None is found out when it joins."""

    addresses: tuple[str, ...] | None
    job: str | None
    rank: int | None
    world_size: int | None
    device: str | None
    backend: str | None
    group_timeout: float | None
    spare: bool = False


def switch(name: str) -> bool:
    text = variable(name).lower()
    if text not in ("", "0", "false", "no", "off", "1", "true", "yes", "on"):
        raise InvalidConfigError(f"{name} is {quoted(text)}; write 1 or 0")
    return text in ("1", "true", "yes", "on")


def watching() -> bool:
    return not variable("MESHKEEPER_WATCH") or switch("MESHKEEPER_WATCH")


def seconds(what: str, value: object) -> float:
    amount = value.total_seconds() if isinstance(value, timedelta) else value
    if isinstance(amount, bool) or not isinstance(amount, Real):
        raise InvalidConfigError(f"{what} must be seconds or a timedelta, not {quoted(value)}")
    if not amount <= MAX_TIMEOUT_SECONDS or amount <= 0:  # The first test also refuses NaN.
        raise InvalidConfigError(
            f"{what} is {quoted(amount)} s; it must be above 0 and at most a year"
        )
    return float(amount)


def integer(what: str, argument: object) -> int | None:
    try:
        return None if argument is None else as_integer(what, argument)
    except InvalidMeshError as error:
        raise InvalidConfigError(str(error)) from None


def addresses(argument: object) -> tuple[str, ...]:
    if argument is None:
        return addresses_from_environment()
    parts = argument if isinstance(argument, list | tuple) else [argument]
    return parse_addresses(",".join(map(str, parts)))


def timeout(argument: object) -> float | None:
    if argument is not None:
        return seconds("timeout", argument)
    return _seconds_in("MESHKEEPER_TIMEOUT")


def abort_grace() -> float:
    return _seconds_in("MESHKEEPER_ABORT_GRACE") or ABORT_GRACE_SECONDS


def _seconds_in(name: str) -> float | None:
    text = variable(name)
    if text and not re.fullmatch(r"[0-9]{1,20}(\.[0-9]+)?", text):
        raise InvalidConfigError(f"{name} is {quoted(text)}; write a number of seconds")
    return seconds(name, float(text)) if text else None


def job(argument: str | None) -> str | None:
    if argument is not None:
        return check_job_name(argument)
    try:
        return check_job_name(text) if (text := variable("MESHKEEPER_JOB")) else None
    except InvalidMeshError as error:
        raise InvalidConfigError(f"MESHKEEPER_JOB: {error}") from None


def spare(argument: object) -> bool:
    if argument is not None and not isinstance(argument, bool):
        raise InvalidConfigError(f"spare must be True or False, not {quoted(argument)}")
    return switch("MESHKEEPER_SPARE") if argument is None else argument


def host_name() -> str:
    """In a container the host name is the container's, so a variable can name the machine."""
    return variable("MESHKEEPER_NODE_NAME") or socket.gethostname()


def run_id() -> str:
    name = ROUND if variable(ROUND) else "MESHKEEPER_RUN_ID"
    return _label(name, variable(name))


def claim(job: str, rank: int, world_size: int) -> Claim:
    """What this process can say of itself without asking any other."""
    head = job, rank, world_size, host_name(), os.getpid()
    return Claim(*head, run_id(), release=RELEASE, agent=int(variable(AGENT) or 0))


def _label(what: str, text: str) -> str:
    try:
        return check_label(what, text)
    except InvalidMeshError as error:
        raise InvalidConfigError(str(error)) from None


def scheduler_id() -> str:
    return _label("SLURM_JOB_ID", launchers.launch_id())


def torchrun_has_store() -> bool:
    return variable("TORCHELASTIC_USE_AGENT_STORE") == "True"


def torchrun() -> Torchrun | None:
    # Scripts overwrite WORLD_SIZE to join several torchruns into one world, but not the role's.
    size = "ROLE_WORLD_SIZE" if variable("ROLE_WORLD_SIZE") else "WORLD_SIZE"
    started = torchrun_has_store() or variable("TORCHELASTIC_RUN_ID")
    if not started or not all(map(variable, ("MASTER_ADDR", "MASTER_PORT", size))):
        return None
    address = variable("MASTER_ADDR"), _whole("MASTER_PORT")
    return Torchrun(_whole(size), variable("TORCHELASTIC_RUN_ID"), address, torchrun_has_store())


def per_node_launch() -> bool:
    """Whether each node runs a `torchrun --standalone` of its own."""
    return bool(variable("MESHKEEPER_NODE_RANK") or variable("MESHKEEPER_NODES"))


def node_rank() -> int:
    node, nodes = _whole("MESHKEEPER_NODE_RANK"), _whole("MESHKEEPER_NODES")
    if node >= nodes:
        raise InvalidConfigError(
            f"MESHKEEPER_NODE_RANK is {node}, but MESHKEEPER_NODES is {nodes}: nodes count from 0"
        )
    return node


def place(rank: int | None, world_size: int | None, of_default_group: Place | None) -> Place:
    if known := of_default_group:
        if rank not in (None, known.rank) or world_size not in (None, known.world_size):
            raise InvalidConfigError(
                f"rank={rank} and world_size={world_size} contradict torch's default group, "
                f"in which this is rank {known.rank} of {known.world_size}"
            )
        found = known
    elif rank is not None and world_size is not None:
        found = Place(rank, world_size)
    elif per_node_launch():
        found = Place(
            _per_node_rank() if rank is None else rank,
            _per_node_world_size() if world_size is None else world_size,
        )
    else:
        found = _launched_place(rank, world_size)
    if not 0 <= found.rank < found.world_size <= MAX_WORLD_SIZE:
        raise InvalidConfigError(
            f"rank {found.rank} can't be part of a world of {found.world_size}: "
            f"ranks count from 0, and a world has 1 to {MAX_WORLD_SIZE}"
        )
    return found


def _launched_place(rank: int | None, world_size: int | None) -> Place:
    launcher = launchers.innermost()
    if launcher is None and rank is None and world_size is None:
        launchers.refuse_other_mpis(1)
        _warn_of_being_alone()
        return Place(0, 1)
    launcher = launcher or launchers.TORCHRUN
    found = Place(
        launcher.read(launcher.rank) if rank is None else rank,
        launcher.read(launcher.world_size) if world_size is None else world_size,
    )
    launchers.refuse_other_mpis(found.world_size)
    return found


@functools.cache
def _warn_of_being_alone() -> None:
    advice = (
        "Slurm starts a job's tasks only with srun: put it before the command."
        if variable("SLURM_JOB_ID")
        else "For more ranks, start it with torchrun, srun or mpirun."
    )
    log.warning(
        "meshkeeper: warning: no launcher started this process, so it is a world of one. %s "
        "To run alone without this warning, pass rank=0 and world_size=1 to MeshClient.",
        advice,
    )


def _per_node_rank() -> int:
    node = node_rank()
    local, per_node = _whole("LOCAL_RANK"), _whole("LOCAL_WORLD_SIZE")
    if local >= per_node:
        raise InvalidConfigError(f"LOCAL_RANK is {local}, but LOCAL_WORLD_SIZE is {per_node}")
    return node * per_node + local


def _per_node_world_size() -> int:
    return _whole("MESHKEEPER_NODES") * _whole("LOCAL_WORLD_SIZE")


def _whole(name: str) -> int:
    advice = (
        "A per-node launch needs both MESHKEEPER_NODE_RANK and MESHKEEPER_NODES."
        if name.startswith("MESHKEEPER")
        else "A per-node launch needs a `torchrun --standalone` on each node."
    )
    return whole(name, advice)

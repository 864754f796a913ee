"""The errors that the core gives. Each has the facts, the ranks at fault, and the next step."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from meshkeeper_proto.errors import (
    KINDS,
    AccessDeniedError,
    DuplicateRankError,
    GroupMismatchError,
    InvalidMeshError,
    MeshConflictError,
    MeshkeeperError,
    MeshNotFoundError,
    MissingRanksError,
    RankLostError,
    error_of_kind,
)
from meshkeeper_proto.limits import MAX_GROUPS_PER_WORKER, MAX_RANKS_PER_ERROR
from meshkeeper_proto.model.identity import Identity
from meshkeeper_proto.model.mesh import MeshVersion
from meshkeeper_proto.model.ranks import name_ranks
from meshkeeper_proto.model.text import quoted
from meshkeeper_proto.protocol.messages import Claim, GroupState, MeshRequest
from meshkeeper_proto.v1.nodes_pb2 import NodeState

from ..facts.job_status import Absentee, Ask, GroupWait, JoinWait, Launch, RankWait, Sample
from . import lines, nodes
from .lines import listed, who

_STOP_THE_OTHER = "Stop the other process, or give this launch a job name of its own."


def _message(job: str, headline: str, details: Iterable[str] = (), advice: str = "") -> str:
    last = f"{advice} See `meshkeeper describe {job}`.".lstrip()
    return f"{lines.paragraph(headline, details)}\n{last}"


# ---- Joining


def join_timed_out(job: str, seconds: float, wait: JoinWait | RankWait) -> MeshkeeperError:
    waited = f"{job} waited {seconds:.0f} s for"
    if isinstance(wait, RankWait):
        headline = f"{waited} rank {wait.worker.rank}, which another live process holds:"
        details = [f"{who(wait.rival)} holds it", f"{who(wait.worker)} claims it"]
        text = _message(job, headline, details + lines.running_launch(wait), _STOP_THE_OTHER)
        return DuplicateRankError(text, ranks=[wait.worker.rank])
    kind = DuplicateRankError if wait.is_rivalry else MissingRanksError
    advice = _STOP_THE_OTHER if wait.is_rivalry else "Every rank of the world must join."
    if wait.terms and not wait.is_rivalry:
        advice = "Start replacements or spares. Calling attempts() again keeps the last commit."
    if any(_lacks_only_an_id(other.launch, wait.launch) for other in wait.other_lobbies.first):
        advice += " Start all ranks alike, and call init_process_group on every rank, or on none."
    return kind(_message(job, f"{waited} {lines.awaited(wait)}", (), advice), ranks=wait.culprits)


def _lacks_only_an_id(one: Launch, other: Launch) -> bool:
    """A rank finds its launch's id in the default group's store, if it has a default group."""
    return one.without_id() == other or other.without_id() == one


def dismissed(worker: Claim, latest_generation: int, should_exit: bool) -> RankLostError:
    job = worker.job
    cause = f"the coordinator has no record of {job}: it was deleted, or the store changed."
    if latest_generation:
        cause = f"generation {latest_generation} of {job} has taken the place of this worker's."
    advice = "The worker's groups still work, but it can get no new ones until it is restarted."
    if should_exit:
        advice = "Another process has its rank now, so this one should exit."
    return RankLostError(_message(job, cause, (), advice), ranks=[worker.rank])


def evicted(worker: Claim) -> RankLostError:
    cause = f"{who(worker)} was evicted from {worker.job}."
    text = _message(worker.job, cause, (), "This process should exit.")
    return RankLostError(text, ranks=[worker.rank])


def not_evicted(job: str, rank: int, is_running: bool) -> MeshkeeperError:
    why = f"another process may have rank {rank} by now" if is_running else "it isn't running"
    return MeshkeeperError(
        f"this call evicted nobody from {job}: {why}. See `meshkeeper events {job}`."
    )


def no_such_node(job: str, host: str, hosts: Sequence[str]) -> MeshNotFoundError:
    known = f"its nodes are on {nodes.hosts(hosts)}" if hosts else "it has no nodes that run"
    return MeshNotFoundError(f"{job} has no node on {quoted(host)}: {known}")


def other_launch(job: str, running: NodeState, own: NodeState) -> MeshConflictError:
    return MeshConflictError(
        f"{job} is running already, and this node can't join it: unlike {running.host}, "
        f"{nodes.difference(own.terms, running.terms)}.\n"
        "Run the same command on every node, or give this launch another name with --job. Nodes "
        "that have one MESHKEEPER_RUN_ID may differ in their script's arguments."
    )


def no_such_rank(job: str, rank: int, world_size: int) -> InvalidMeshError:
    return InvalidMeshError(f"{job} has {name_ranks(range(world_size))}, and no rank {rank}")


def cannot_shrink(job: str, stored: MeshVersion | None, lost: Sequence[int]) -> InvalidMeshError:
    why = f"its mesh {stored.mesh} has no such dim" if stored else f"it has no mesh named {job}"
    cause = (
        f"{job} has no replacement for {name_ranks(lost)}, and can't shrink. It drops slices of "
        f"the -1 dim of its default mesh, which must list no ranks, and {why}."
    )
    advice = "Give that mesh a -1 dim, or leave out shrink_after."
    return InvalidMeshError(_message(job, cause, (), advice), ranks=lost[:MAX_RANKS_PER_ERROR])


def default_group_lost(job: str, gone: Sample[Absentee], culprits: Sequence[int]) -> RankLostError:
    text = _message(job, f"{job} can't build its default group:", listed(gone, lines.doing))
    return RankLostError(text, ranks=culprits)


def no_access(job: str) -> AccessDeniedError:
    return AccessDeniedError(f"the token gives no access to {job}")


def changed_claim(worker: Claim) -> InvalidMeshError:
    return InvalidMeshError(f"{who(worker)} of {worker.job} changed its claim")


# ---- Groups


def group_timed_out(job: str, seconds: float, wait: GroupWait, is_lost: bool) -> MeshkeeperError:
    text = _message(job, f"{job} waited {seconds:.0f} s for {lines.awaited(wait)}")
    return (RankLostError if is_lost else MissingRanksError)(text, ranks=wait.culprits)


def members_gone(job: str, wait: GroupWait, in_recovery: bool) -> RankLostError:
    details = listed(wait.missing, lines.doing) + lines.first_asked(wait.first_ask)
    advice = "Restart the job, or replace the worker and call recover()."
    advice = "Call recover() on this rank too." if in_recovery else advice
    text = _message(job, f"{job} can't build {wait.identity}:", details, advice)
    return RankLostError(text, ranks=wait.culprits)


def mismatch(job: str, cycle: Sample[tuple[Ask, int]], culprits: Sequence[int]) -> MeshkeeperError:
    """`cycle` has each request, with the rank that it needs and that waits for the next."""

    def line(step: tuple[Ask, int]) -> str:
        ask, needed = step
        return f"{who(ask.worker)} asks for {ask.identity} at {ask.site}, which needs rank {needed}"

    headline = f"{cycle.total} ranks of {job} wait for each other, in different groups:"
    advice = "Members must ask for the same groups in the same order."
    return GroupMismatchError(_message(job, headline, listed(cycle, line), advice), ranks=culprits)


def build_failed(worker: Claim, state: GroupState) -> MeshkeeperError:
    kind, _, text = state.reason.partition(": ")
    headline = f"{who(worker)} failed to build {state.identity}: {state.reason}"
    if kind in KINDS:  # The other members get the kind of error that this one got.
        headline = f"{who(worker)} failed to build a group: {text}"
    culprits = state.culprits[:MAX_RANKS_PER_ERROR] or [worker.rank]
    return error_of_kind(kind, _message(worker.job, headline), culprits)


def malformed_request() -> InvalidMeshError:
    return InvalidMeshError("a request must list one or more groups, once each")


def outside_the_world(identity: Identity, world_size: int) -> InvalidMeshError:
    return InvalidMeshError(f"{identity} doesn't fit a world of {world_size}")


def list_too_long(size: int, world_size: int) -> InvalidMeshError:
    return InvalidMeshError(f"a list of {size} ranks doesn't fit a world of {world_size}")


def not_joined() -> InvalidMeshError:
    return InvalidMeshError("a worker must say Hello, and join its job, before it asks for more")


def no_member(rank: int, identity: Identity) -> InvalidMeshError:
    return InvalidMeshError(f"rank {rank} is no member of {identity}", ranks=[rank])


def too_many_groups(worker: Claim) -> InvalidMeshError:
    return InvalidMeshError(
        f"{who(worker)} has used {MAX_GROUPS_PER_WORKER} distinct groups, which is the limit"
    )


# ---- Meshes and jobs


def two_definitions(
    worker: Claim, request: MeshRequest, stored: MeshVersion, pinned_by: tuple[Claim, str] | None
) -> MeshConflictError:
    if stored.applied:
        source = f"an operator applied version {stored.version}"
        advice = "Ask for it by name alone, or apply the new definition and restart the job."
    else:
        first = f"{who(pinned_by[0])} at {pinned_by[1]}" if pinned_by else "another rank"
        source = f"{first} asked first"
        advice = "All ranks must pass the same definition. Give another layout another name."
    details = [
        f"{who(worker)} at {request.site} asks for {request.definition}",
        f"{source}: {stored.mesh}",
    ]
    headline = f"there are two definitions of mesh {request.name}:"
    return MeshConflictError(_message(worker.job, headline, details, advice), ranks=[worker.rank])


def defined_twice(mesh: str) -> InvalidMeshError:
    return InvalidMeshError(f"mesh {mesh} is defined more than once")


def mesh_in_use(mesh: str, job: str) -> MeshConflictError:
    return MeshConflictError(f"mesh {mesh} is in use by {job}. Stop the job first.")


def job_in_use(job: str) -> MeshConflictError:
    return MeshConflictError(
        f"{job} is in use. Stop it first; `meshkeeper get workers {job}` lists who runs."
    )


def no_such_job(name: str, nearest: Sequence[str]) -> MeshNotFoundError:
    return MeshNotFoundError(f"there is no job named {name}.{_suggestion(nearest)}")


def no_such_mesh(name: str, nearest: Sequence[str], own_job: str = "") -> MeshNotFoundError:
    where = f" in this process's job, {own_job}" if own_job else ""
    return MeshNotFoundError(
        f"there is no mesh named {name}{where}.{_suggestion(nearest)} "
        "`meshkeeper get meshes` lists them, and `meshkeeper apply -f FILE` defines one."
    )


def _suggestion(nearest: Sequence[str]) -> str:
    return f" Did you mean {' or '.join(nearest)}?" if nearest else ""

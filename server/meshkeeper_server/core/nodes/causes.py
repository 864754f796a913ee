"""The reasons for which workers are stopped, each with its clause, and which of them came first."""

from __future__ import annotations

import signal
from collections.abc import Iterable, Sequence

from meshkeeper_proto.limits import MAX_EXCEPTION_LENGTH
from meshkeeper_proto.model.text import printable
from meshkeeper_proto.v1 import nodes_pb2 as pb

from ..facts.diagnosis import Diagnosis, RankFailure, Verdict
from ..node_state import Node
from ..wording import verdicts

EXCEPTION, EXIT, HANG, SLOW = "exception", "exit", "hang", "slow"
NODE_LOST, NODE_LEFT, GAVE_UP, GROWTH = "node_lost", "node_left", "gave_up", "growth"
AVOIDED = "avoided"
FAILURES = (EXCEPTION, EXIT, HANG)
"""These count toward a crash loop."""
OF_NODES = (NODE_LOST, NODE_LEFT)
UNSEEN = pb.Cause(kind=NODE_LEFT, text="its nodes have finished or died unseen")
FORGOTTEN = pb.Cause(
    kind="store_lost", text="its coordinator lost its store during a restart", secondary=True
)

_SIGNAL_NAMES = {-member.value: member.name for member in signal.Signals}


def likeliest(candidates: Iterable[pb.Cause]) -> pb.Cause | None:
    """A node's end explains any worker's failure, and a worker's own failure explains a hang."""
    listed = list(candidates)
    has_hang = any(cause.kind == HANG for cause in listed)

    def order(cause: pb.Cause) -> tuple[int, float]:
        # NCCL's watchdog aborts a process whose operation has timed out.
        if cause.secondary or (has_hang and cause.exit_code == -signal.SIGABRT):
            return 5, cause.at
        kinds = {GAVE_UP: 0, NODE_LOST: 1, NODE_LEFT: 1, EXCEPTION: 2, EXIT: 2, HANG: 3}
        return kinds.get(cause.kind, 4), cause.at

    return min(listed, key=order, default=None)


def signature(cause: pb.Cause) -> str:
    """Equal for the same exception at the same line. Empty for any other cause."""
    is_own_exception = cause.kind == EXCEPTION and not cause.secondary
    return f"{cause.exception.partition(':')[0]} {cause.site}" if is_own_exception else ""


def of_departure(node: Node) -> pb.Cause:
    state = node.state
    kind, what = NODE_LOST, "was lost"
    if node.is_leaving:
        kind, what = GAVE_UP if state.gives_up else NODE_LEFT, printable(state.farewell)
    text = f"the node {state.host} {what}"
    return pb.Cause(kind=kind, text=text, node=node.id, host=state.host, at=node.absent_since)


def of_desertion(seated: Sequence[Node]) -> pb.Cause:
    """The departure of the first of the nodes, all of which are gone."""
    if seated and not any(node.state.serial for node in seated):
        return UNSEEN
    unknown = pb.Cause(kind=NODE_LOST, text="all nodes that had a seat are gone")
    return likeliest(map(of_departure, seated)) or unknown


def of_failure(node: int, host: str, failure: pb.WorkerFailure, rank: int | None) -> pb.Cause:
    who, site = "a worker" if rank is None else f"rank {rank}", printable(failure.user_frame)
    if failure.exception:
        where = f" at {site}" if site else ""
        what = f"raised{where}: {failure.exception.splitlines()[0]}"
    elif failure.exit_code < 0:
        what = f"was killed by {_SIGNAL_NAMES.get(failure.exit_code, 'a signal')}"
    else:
        what = f"exited with status {failure.exit_code}" if failure.exit_code else "failed"
    return pb.Cause(
        kind=EXCEPTION if failure.exception else EXIT,
        text=printable(f"{who} on {host} {what}", 600),
        node=node,
        host=host,
        rank=rank,
        pid=failure.pid,
        site=site,
        exception=failure.exception[:MAX_EXCEPTION_LENGTH],
        exit_code=failure.exit_code or None,
        secondary=failure.secondary,
        at=failure.at,
    )


def of_report(report: RankFailure) -> pb.Cause:
    """A worker's own report of its exception. Its process may be stuck in a `finally`."""
    worker, crash = report.worker, report.crash
    failure = pb.WorkerFailure(
        pid=worker.pid, at=report.at, exception=crash.exception, user_frame=crash.user_frame
    )
    return of_failure(worker.agent, worker.host, failure, worker.rank)


def of_verdict(seats: Sequence[pb.Seat], diagnosis: Diagnosis, now: float) -> pb.Cause:
    cause = pb.Cause(
        kind=SLOW if diagnosis.verdict is Verdict.SLOW else HANG,
        text=printable(verdicts.clause(diagnosis, now), 600),
        at=diagnosis.since,
    )
    if culprit := next((c for c in diagnosis.culprits if diagnosis.numbering.is_own(c.rank)), None):
        cause.rank, cause.site = culprit.rank, culprit.location.user_frame
        if worker := culprit.worker:
            cause.node, cause.host, cause.pid = worker.agent, worker.host, worker.pid
        cause.node = cause.node or _node_that_started(seats, culprit.rank)
        cause.host = cause.host or next((s.host for s in seats if s.node == cause.node), "")
    elif diagnosis.stacks:
        cause.site = diagnosis.stacks[0][1].user_frame
    return cause


def avoided(node: Node) -> pb.Cause:
    text = f"{node.state.host} has had repeated faults, and a spare has come before training began"
    return pb.Cause(kind=AVOIDED, text=text, node=node.id, host=node.state.host)


def growth(more: int) -> pb.Cause:
    text = "one more node is ready" if more == 1 else f"{more} more nodes are ready"
    return pb.Cause(kind=GROWTH, text=text)


def _node_that_started(seats: Sequence[pb.Seat], rank: int) -> int:
    return next((s.node for s in seats if s.first_rank <= rank < s.first_rank + s.workers), 0)

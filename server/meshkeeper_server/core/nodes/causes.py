"""The reasons for which workers are stopped, each with its clause, and which of them came first."""

from __future__ import annotations

import signal
from collections.abc import Iterable, Sequence

from meshkeeper_proto.model.text import printable
from meshkeeper_proto.v1 import nodes_pb2 as pb

from ..facts.diagnosis import Diagnosis, RankFailure, Verdict
from ..node_state import Node
from ..wording import verdicts

EXCEPTION, EXIT, HANG, SLOW = "exception", "exit", "hang", "slow"
NODE_LOST, NODE_LEFT, GAVE_UP, GROWTH = "node_lost", "node_left", "gave_up", "growth"
FAILURES = (EXCEPTION, EXIT, HANG)
"""These count toward a crash loop."""
OF_NODES = (NODE_LOST, NODE_LEFT)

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


def of_failure(node: int, host: str, failure: pb.WorkerFailure) -> pb.Cause:
    who = f"rank {failure.rank}" if failure.HasField("rank") else "a worker"
    if failure.exception:
        where = f" at {failure.user_frame}" if failure.user_frame else ""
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
        rank=failure.rank if failure.HasField("rank") else None,
        pid=failure.pid,
        site=failure.user_frame,
        exception=failure.exception,
        exit_code=failure.exit_code or None,
        secondary=failure.secondary,
        at=failure.at,
    )


def of_report(seats: Sequence[pb.Seat], report: RankFailure) -> pb.Cause:
    """A worker's own report of its exception. Its process may be stuck in a `finally`."""
    worker, crash = report.worker, report.crash
    failure = pb.WorkerFailure(
        rank=worker.rank, at=report.at, exception=crash.exception, user_frame=crash.user_frame
    )
    return of_failure(_node_of(seats, worker.rank), worker.host, failure)


def of_verdict(seats: Sequence[pb.Seat], diagnosis: Diagnosis, now: float) -> pb.Cause:
    cause = pb.Cause(
        kind=SLOW if diagnosis.verdict is Verdict.SLOW else HANG,
        text=printable(verdicts.clause(diagnosis, now), 600),
        at=diagnosis.since,
    )
    if culprit := next((c for c in diagnosis.culprits if diagnosis.numbering.is_own(c.rank)), None):
        cause.rank, cause.site = culprit.rank, culprit.location.user_frame
        cause.node = _node_of(seats, culprit.rank)
        seat_hosts = (seat.host for seat in seats if seat.node == cause.node)
        cause.host = culprit.worker.host if culprit.worker else next(seat_hosts, "")
    elif diagnosis.stacks:
        cause.site = diagnosis.stacks[0][1].user_frame
    return cause


def growth(more: int) -> pb.Cause:
    text = "one more node is ready" if more == 1 else f"{more} more nodes are ready"
    return pb.Cause(kind=GROWTH, text=text)


def _node_of(seats: Sequence[pb.Seat], rank: int) -> int:
    return next((s.node for s in seats if s.first_rank <= rank < s.first_rank + s.workers), 0)

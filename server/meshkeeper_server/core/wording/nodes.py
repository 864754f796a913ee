"""Says what a launch does about its nodes. Each text follows the job's name."""

from __future__ import annotations

from collections.abc import Sequence

from meshkeeper_proto.v1 import nodes_pb2 as pb

from ..facts.node_status import NodesStatus

SUPERSEDED = "has been launched again since this node last heard of it"
UNSEEN = "has lost touch with all of its nodes, which have died or are out of reach"
_HOSTS_NAMED = 4


def hosts(names: Sequence[str]) -> str:
    distinct = list(dict.fromkeys(names))
    more = f" and {len(distinct) - _HOSTS_NAMED} more" if len(distinct) > _HOSTS_NAMED else ""
    return ", ".join(distinct[:_HOSTS_NAMED]) + more


def headline(job: str, nodes: NodesStatus) -> str:
    if not nodes.waiting:
        return f"{job} runs on {_nodes(nodes.seated)}, and none of its workers has reported."
    return f"{job} has been {nodes.state} for {nodes.waiting_seconds:.0f} s: it {nodes.waiting}."


def reseating(before: Sequence[pb.Seat], after: Sequence[pb.Seat]) -> str:
    """Empty if every node keeps its seat."""
    known = {seat.node for seat in before}
    new = [f"{seat.host} as node {seat.node_rank}" for seat in after if seat.node not in known]
    if len(after) < len(before):
        sentence = f"shrinks from {len(before)} to {_nodes(len(after))}, since no spare is ready"
        return sentence + f", and seats {hosts(new)}" * bool(new)
    if len(after) > len(before):
        return f"grows from {len(before)} to {_nodes(len(after))}, and seats {hosts(new)}"
    was = "was a spare" if len(new) == 1 else "were spares"
    return f"seats {hosts(new)}, which {was}" if new else ""


def waiting(ready: int, terms: pb.LaunchTerms) -> str:
    return f"waits for more nodes, because it has {ready} and needs {terms.min_nodes}"


def short_of_nodes(ready: int, terms: pb.LaunchTerms, cause: pb.Cause) -> str:
    return f"{waiting(ready, terms)}; it stopped because {cause.text}"


def stopping(cause: pb.Cause, late: Sequence[str]) -> str:
    return _restarting(cause, f"the workers on {hosts(late)} to end" if late else "")


def preparing(cause: pb.Cause, late: Sequence[str]) -> str:
    return _restarting(cause, f"{hosts(late)} to be ready" if late else "")


def _restarting(cause: pb.Cause, awaited: str) -> str:
    return f"waits for {awaited or 'its nodes to report'}; it stopped because {cause.text}"


def starting(late: Sequence[str]) -> str:
    return f"waits for the workers on {hosts(late)} to be started"


def queued(running_on: Sequence[str]) -> str:
    return f"has another launch, on {hosts(running_on)}, and this one waits for it to end"


def gathering(
    terms: pb.LaunchTerms, own: Sequence[str], cordoned: Sequence[str], other: pb.NodeState | None
) -> str:
    text = f"has {len(own)} of {_nodes(terms.max_nodes)} so far" + f" ({hosts(own)})" * bool(own)
    if cordoned:
        text += f"; an operator has cordoned {hosts(cordoned)}"
    if other:
        text += f"; {other.host} is not one of them, since {difference(other.terms, terms)}"
    return text


def difference(theirs: pb.LaunchTerms, ours: pb.LaunchTerms) -> str:
    if theirs.id != ours.id:
        return "it has another MESHKEEPER_RUN_ID or scheduler's job"
    if theirs.command != ours.command:
        return "it runs another script, or has other arguments"
    if (theirs.min_nodes, theirs.max_nodes) != (ours.min_nodes, ours.max_nodes):
        return f"it has --nnodes {theirs.min_nodes}:{theirs.max_nodes}"
    if theirs.torchrun != ours.torchrun:
        return "only one of the two is plain torchrun"
    return "it has another --max-restarts, --hang-timeout, --replace-slow or last_call_timeout"


def _nodes(count: int) -> str:
    return "1 node" if count == 1 else f"{count} nodes"

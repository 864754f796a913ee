"""Says what a launch does about its nodes. Each text follows the job's name."""

from __future__ import annotations

from collections.abc import Sequence

from meshkeeper_proto.v1 import nodes_pb2 as pb

SUPERSEDED = "has been launched again since this node last heard of it"
_HOSTS_NAMED = 4


def hosts(names: Sequence[str]) -> str:
    distinct = list(dict.fromkeys(names))
    more = f" and {len(distinct) - _HOSTS_NAMED} more" if len(distinct) > _HOSTS_NAMED else ""
    return ", ".join(distinct[:_HOSTS_NAMED]) + more


def reseating(before: Sequence[pb.Seat], after: Sequence[pb.Seat]) -> str:
    """Empty if every node keeps its seat."""
    known = {seat.node for seat in before}
    new = [f"{seat.host} as node {seat.node_rank}" for seat in after if seat.node not in known]
    if len(after) < len(before):
        sentence = f"shrinks from {len(before)} to {_nodes(len(after))}, since no spare is ready"
        return sentence + f", and seats {hosts(new)}" * bool(new)
    if len(after) > len(before):
        return f"grows from {len(before)} to {_nodes(len(after))}, and seats {hosts(new)}"
    return f"seats {hosts(new)}, which was a spare" if new else ""


def waiting(ready: int, terms: pb.LaunchTerms) -> str:
    return f"waits for more nodes, because it has {ready} and needs {terms.min_nodes}"


def queued(running_on: Sequence[str]) -> str:
    return f"has another launch, on {hosts(running_on)}, and this one waits for it to end"


def gathering(terms: pb.LaunchTerms, present: Sequence[pb.NodeState]) -> str:
    own = [state.host for state in present if state.terms == terms]
    text = f"has {len(own)} of {_nodes(terms.max_nodes)} so far ({hosts(own)})"
    if other := next((state for state in present if state.terms != terms), None):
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

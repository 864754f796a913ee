"""A node's call, which stays open until the node's orders change."""

from __future__ import annotations

from meshkeeper_proto.errors import InvalidConfigError
from meshkeeper_proto.limits import ATTEND_SECONDS, MAX_WORLD_SIZE
from meshkeeper_proto.model.text import check_label
from meshkeeper_proto.v1 import nodes_pb2 as pb

from ..core.state import Quota
from ..leader.term import Term

_GATHERING_SECONDS = 3.0
"""A node without a launch is answered this often, so that it can say what it waits for."""


async def attend(term: Term, state: pb.NodeState, quota: Quota | None) -> pb.Orders:
    _check(state)
    core, job = term.core, state.job
    node = core.on_node_call(state, quota, term.now())
    deadline = term.now() + (ATTEND_SECONDS if state.HasField("round") else _GATHERING_SECONDS)
    try:
        term.flush()
        while (orders := core.orders_for(job, node, term.now())).digest == state.digest:
            if term.now() >= deadline or node.state.serial > state.serial:
                break
            await term.next_orders(job, deadline - term.now())
        orders.waiting = core.awaited_by(job, node, term.now())
        await term.settled({job})
        return orders
    finally:
        core.on_node_call_end(node, term.now())


def _check(state: pb.NodeState) -> None:
    terms = state.terms
    for what, text in (("host", state.host), ("role", state.role), ("launch's id", terms.id)):
        check_label(f"a node's {what}", text)
    if not (
        state.node and state.serial and state.workers and 0 < terms.min_nodes <= terms.max_nodes
    ):
        raise InvalidConfigError("a node's state lacks its id, its workers or its launch's size")
    size = max(terms.max_nodes * state.workers, state.round.nodes)
    if size > MAX_WORLD_SIZE:
        raise InvalidConfigError(
            f"the launch would have {size} ranks; the limit is {MAX_WORLD_SIZE}"
        )
    if state.HasField("seat") and state.seat.node != state.node:
        raise InvalidConfigError("a node's state has another node's seat")

"""A node's call, which stays open until the node's orders change."""

from __future__ import annotations

from meshkeeper_proto.errors import InvalidConfigError
from meshkeeper_proto.limits import ATTEND_SECONDS, MAX_WORLD_SIZE
from meshkeeper_proto.model.text import check_label, quoted
from meshkeeper_proto.protocol.progress import check_seconds
from meshkeeper_proto.v1 import nodes_pb2 as pb

from ..leader.term import Term
from ..security.rights import Rights

_GATHERING_SECONDS = 3.0
"""A node without a launch is answered this often, so that it can say what it waits for."""
_LONGEST_ADDRESS = 300
_LONGEST_PATH = 4096
_LATEST_TIME = 2**35
_MOST_FAILURES = 64
_MOST_ROUNDS = 2**31


async def attend(term: Term, state: pb.NodeState, caller: Rights) -> pb.Orders:
    _check(state)
    core, job = term.core, state.job
    node = core.on_node_call(state, caller.quota, term.now(), caller.scope)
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
    terms, round_, seat = state.terms, state.round, state.seat
    labels = {
        "host": (state.host, seat.host),
        "role": (state.role,),
        "release": (state.release,),
        "farewell": (state.farewell,),
        "launch's id": (terms.id, terms.command, round_.launch, round_.id),
    }
    for what, texts in labels.items():
        for text in texts:
            check_label(f"a node's {what}", text)
    for address in (state.beacon, seat.beacon, state.store_address):
        if len(address) > _LONGEST_ADDRESS or not address.isprintable():
            raise InvalidConfigError(f"a node's address, {quoted(address)}, is no host and port")
    if not (
        state.node and state.serial and state.workers and 0 < terms.min_nodes <= terms.max_nodes
    ):
        raise InvalidConfigError("a node's state lacks its id, its workers or its launch's size")
    ranks = [terms.max_nodes * state.workers, round_.world_size, seat.first_rank + seat.workers]
    if (size := max(*ranks, *(failure.rank + 1 for failure in state.failures))) > MAX_WORLD_SIZE:
        raise InvalidConfigError(
            f"the launch would have {size} ranks; the limit is {MAX_WORLD_SIZE}"
        )
    times = state.age, terms.last_call, terms.hang_timeout, terms.replace_slow
    for seconds in (*times, *(failure.at for failure in state.failures)):
        check_seconds(seconds)
    if len(state.failures) > _MOST_FAILURES:
        raise InvalidConfigError(
            f"a node reports {len(state.failures)} failures; the limit is {_MOST_FAILURES}"
        )
    _check_checkpoints(state.checkpoint_status)
    is_round = round_.launch and round_.id and 0 < round_.nodes <= terms.max_nodes
    if state.HasField("round") and not (
        is_round and round_.restarts < round_.number < _MOST_ROUNDS
    ):
        raise InvalidConfigError("a node's state has a round that no coordinator has begun")
    is_seat = seat.node == state.node and seat.workers and seat.node_rank < round_.nodes
    if state.HasField("seat") and not is_seat:
        raise InvalidConfigError("a node's state has a seat that is not its own")


def _check_checkpoints(status: pb.CheckpointStatus) -> None:
    saved = status.in_memory, status.stored, status.restored
    for text in (status.problem, *(checkpoint.path for checkpoint in saved)):
        if len(text) > _LONGEST_PATH or not text.isprintable():
            raise InvalidConfigError(f"{quoted(text)}, of a checkpoint, is too long or unprintable")
    for moment in (status.behind_since, *(checkpoint.saved_at for checkpoint in saved)):
        if not 0 <= moment < _LATEST_TIME:
            raise InvalidConfigError(f"{moment} is no time at which a checkpoint was saved")
    if status.restored_in and status.restored_from not in ("memory", "storage"):
        raise InvalidConfigError(f"no checkpoint is loaded from {quoted(status.restored_from)}")

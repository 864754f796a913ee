"""Ties a node's memory to its agent: the rounds, the coordinator, and the workers' variable."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import psutil
from torch.distributed import DistError, TCPStore

from meshkeeper_proto.v1 import nodes_pb2 as pb

from ..._runtime import tcp_store
from ...checkpoint._wire import SOCKET_VARIABLE
from .. import round_store
from ..node import LaunchEnded, LocalNode
from .node_memory import NodeMemory
from .primary_state import AgentContext, MemoryPeer, in_background

_DEFAULT_SHARE = 0.25
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_STORE_SECONDS = 60.0
_POLL_SECONDS = 0.01
_REDIAL_SECONDS = 0.5


class LaunchMemory:
    def __init__(self, node: LocalNode, folder: Path, limit: int | None) -> None:
        self._node, self._round = node, 0
        listener = tcp_store.listen(node.own_address)
        own = MemoryPeer(f"{node.own_address}:{listener.getsockname()[1]}", node.state.host)
        context = AgentContext(node.job, node.say, self._is_latest_round)
        limit = _default_limit() if limit is None else limit
        self._memory = NodeMemory(listener, own, folder, limit, context)
        os.environ.pop(SOCKET_VARIABLE, None)  # Of a launch that has started this one.

    def begin_round(self, orders: pb.Orders, store_address: str) -> None:
        """Call it before the workers start. They needn't wait for the other nodes."""
        self._round = orders.round.number
        os.environ[SOCKET_VARIABLE] = self._memory.begin_round(orders.round.launch, self._round)
        in_background("memory", self._meet, orders.round, orders.seat.node_rank, store_address)

    def end_round(self) -> None:
        self._round = 0
        self._memory.end_round()
        os.environ.pop(SOCKET_VARIABLE, None)

    def report(self) -> None:
        attendance, status = self._node.attendance, self._memory.status()
        if attendance.orders.elastic:  # attempts() needs no new round, so it goes to storage.
            os.environ.pop(SOCKET_VARIABLE, None)
        if status and status.ByteSize():
            seen = self._memory.holder.checkpoints_seen
            attendance.update(checkpoint_status=status, checkpoints=seen)
        else:
            attendance.update(checkpoint_status=None)

    @contextmanager
    def leaving(self, has_succeeded: bool, is_content: bool) -> Iterator[None]:
        """Within it, other nodes or storage have this node's files, so a restart may go ahead.

        `is_content` if the node is about to exit with 0, which it must not if files are lost.
        """
        with closing(self._memory):
            is_handed_over = self._memory.hand_over(has_succeeded)
            self.report()
            yield
            complaints = self._memory.finish(has_succeeded)
        if complaints and is_content and (has_succeeded or not is_handed_over):
            raise LaunchEnded("; and ".join(complaints))
        for complaint in complaints:
            self._node.say(complaint)

    def _meet(self, round_: pb.Round, node_rank: int, store_address: str) -> None:
        """The nodes leave their addresses in the round's store, for node rank 0."""
        keys = [f"meshkeeper/memory/{rank}" for rank in range(round_.nodes)]
        peers = [self._memory.own]
        if round_.nodes > 1:
            try:
                if (store := self._reach(round_.number, store_address)) is None:
                    return
                store.set(keys[node_rank], json.dumps(self._memory.own))
                while node_rank == 0 and not store.check(keys):
                    if self._round != round_.number:
                        return
                    time.sleep(_POLL_SECONDS)
                if node_rank:
                    return
                peers = [MemoryPeer(*json.loads(value)) for value in store.multi_get(keys)]
            except DistError:  # The store is gone, and with it the round.
                return
        self._memory.lead(round_.number, peers)

    def _reach(self, number: int, address: str) -> TCPStore | None:
        """The round's store. None once the round is over."""
        while self._round == number:
            try:
                store = round_store.dial(address, _STORE_SECONDS)
            except (OSError, DistError) as error:
                self._node.note_store(number, address, error)
                time.sleep(_REDIAL_SECONDS)
            else:
                self._node.note_store(number, address, None)
                return store
        return None

    def _is_latest_round(self, number: int) -> bool:
        attendance = self._node.attendance
        return attendance.orders.round.number == number and not attendance.seconds_unreachable


def _default_limit() -> int:
    limits = [psutil.virtual_memory().total]
    for path in _CGROUP_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return int(min(limits) * _DEFAULT_SHARE)

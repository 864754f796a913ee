"""The rendezvous handler that gives plain torchrun its seats, spares and restarts.

torchrun tells a handler nothing of its workers. But it comes back to `next_rendezvous` unasked only
when one has failed, and it calls `shutdown` with an exception under way only when it gives up.
"""

from __future__ import annotations

import atexit
import os
import sys
import time

from torch.distributed.elastic.rendezvous import (
    RendezvousClosedError,
    RendezvousHandler,
    RendezvousInfo,
    RendezvousParameters,
    RendezvousStoreInfo,
)

from meshkeeper_proto.errors import InvalidConfigError
from meshkeeper_proto.model.text import check_job_name
from meshkeeper_proto.v1 import nodes_pb2 as pb

from .._arguments import settings
from . import round_store
from .node import LocalNode, NodeSettings
from .terms import JoinTimes, launch_terms

BACKEND = "meshkeeper"

_POLL_SECONDS = 0.05
_STORE_SECONDS = 60.0
_ENDING_SECONDS = 3.0


def create_handler(parameters: RendezvousParameters) -> RendezvousHandler:
    # `meshkeeper launch` has made its node already.
    node = parameters.get("node") or _node_for_torchrun(parameters)
    return Rendezvous(node, parameters.run_id)


def _node_for_torchrun(parameters: RendezvousParameters) -> LocalNode:
    job = settings.job(None) if parameters.run_id == "none" else check_job_name(parameters.run_id)
    if not job:
        raise InvalidConfigError(
            "--rdzv-backend meshkeeper needs the job's name: pass --rdzv-id JOB"
        )
    os.environ.setdefault("MESHKEEPER_JOB", job)
    times, nodes = JoinTimes.of(parameters.config), (parameters.min_nodes, parameters.max_nodes)
    terms = launch_terms(_script_and_arguments(), nodes, times.last_call)
    terms.torchrun = True
    # Launchers that call torchrun pass their own default endpoint, so the variable comes first.
    is_named = "MESHKEEPER_ADDRESS" not in os.environ and parameters.endpoint
    addresses = settings.addresses(parameters.endpoint if is_named else None)
    os.environ.setdefault("MESHKEEPER_ADDRESS", ",".join(addresses))
    own = parameters.local_addr or ""
    node_settings = NodeSettings(job, terms, addresses, times.join, time.monotonic(), own)
    # torchrun numbers the workers itself, so the coordinator needn't know how many there are.
    node = LocalNode(node_settings, pb.NodeState(phase=pb.NODE_PHASE_READY, workers=1))
    atexit.register(node.leave, "has exited")  # After a signal, torchrun skips `shutdown`.
    return node


def _script_and_arguments() -> list[str]:
    """A handler isn't told them, and the flags before them may differ between nodes."""
    words = sys.argv[1:]
    return next((words[at:] for at, word in enumerate(words) if word.endswith(".py")), [])


class Rendezvous(RendezvousHandler):
    def __init__(self, node: LocalNode, run_id: str) -> None:
        self._node, self._run_id = node, run_id
        self._is_told_to_stop = False

    def get_backend(self) -> str:
        return BACKEND

    def get_run_id(self) -> str:
        return self._run_id

    @property
    def use_agent_store(self) -> bool:
        return True

    def next_rendezvous(self) -> RendezvousInfo:
        node, update = self._node, self._node.attendance.update
        if node.state.started and not self._is_told_to_stop:
            update(failures=[pb.WorkerFailure(at=time.time())])
        self._is_told_to_stop = False
        while True:
            node.store.close()
            update(phase=pb.NODE_PHASE_READY, stopped=node.state.started)
            orders = self._wait_for_a_seat()
            if info := self._meet_the_others(orders):
                os.environ[settings.ROUND] = orders.round.id
                return info

    def _wait_for_a_seat(self) -> pb.Orders:
        node = self._node
        while True:
            orders = node.next_orders(_POLL_SECONDS)
            if orders.duty == pb.DUTY_FAILED:
                raise RendezvousClosedError(f"{node.job} {orders.decisions[-1].text}")
            if orders.duty == pb.DUTY_FINISHED or orders.drain:
                node.leave("was drained" if orders.drain else "has finished")
                raise SystemExit(0)  # torchrun fails after any of its own ways to end a rendezvous.
            if orders.duty == pb.DUTY_RUN and orders.round.number > node.state.started:
                return orders
            if orders.duty == pb.DUTY_WAIT and orders.seat.node:
                node.attendance.update(stopped=orders.round.number)

    def _meet_the_others(self, orders: pb.Orders) -> RendezvousInfo | None:
        """torchrun would wait in the store for a node that has died, so all meet there first."""
        node, round_, rank = self._node, orders.round, orders.seat.node_rank
        address = node.store.open() if rank == 0 else ""
        node.attendance.update(
            phase=pb.NODE_PHASE_RUNNING, started=round_.number, store_address=address, failures=[]
        )
        meeting = None
        while self._is_current(orders := node.next_orders(_POLL_SECONDS / 5)):
            if meeting is None and orders.store_address:
                address = orders.store_address
                meeting = round_store.meet(address, "start", round_.nodes)
            if meeting and meeting.done():
                try:
                    meeting.result()
                    node.note_store(round_.number, address, None)
                    return _info(address, rank, round_.nodes)
                except (OSError, RuntimeError) as error:
                    node.note_store(round_.number, address, error)
                    meeting = None
                    time.sleep(1)
        return None

    def _is_current(self, orders: pb.Orders) -> bool:
        is_running = orders.duty == pb.DUTY_RUN and not orders.drain
        return is_running and orders.round.number == self._node.state.started

    def num_nodes_waiting(self) -> int:
        """Any number above 0 has torchrun restart its workers, without counting that."""
        self._is_told_to_stop = not self._is_current(self._node.next_orders(0))
        return int(self._is_told_to_stop)

    def is_closed(self) -> bool:
        return self._node.attendance.orders.duty in (pb.DUTY_FINISHED, pb.DUTY_FAILED)

    def set_closed(self) -> None:
        self._node.leave("has closed the rendezvous", gives_up=True)

    def shutdown(self) -> bool:
        node, error = self._node, sys.exc_info()[1]
        if node.state.terms.torchrun and node.state.phase != pb.NODE_PHASE_LEFT:
            if error is None:
                node.attendance.update(succeeded=True)
                deadline = time.monotonic() + _ENDING_SECONDS
                while not self.is_closed() and time.monotonic() < deadline:
                    node.next_orders(_POLL_SECONDS)
                node.leave("has finished")
            else:
                has_run = node.state.phase == pb.NODE_PHASE_RUNNING
                node.leave("has used up its --max-restarts" if has_run else "has exited", has_run)
        return True


def _info(address: str, rank: int, nodes: int) -> RendezvousInfo:
    store = round_store.dial(address, _STORE_SECONDS)
    host, _, port = address.rpartition(":")
    return RendezvousInfo(store, rank, nodes, RendezvousStoreInfo(host, int(port)))

"""One node's memory, over its life: rounds, the loss of the primary, and leaving."""

from __future__ import annotations

import errno
import hmac
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from meshkeeper_proto.v1 import nodes_pb2 as pb

from ...checkpoint import _wire as wire
from .holder import BlobHolder
from .primary import Primary
from .primary_state import (
    AgentContext,
    MemoryPeer,
    in_background,
    later_term_in,
    public_name,
    round_of,
    superseded_by,
    term_of,
)
from .publisher import TRIES
from .serving import ANSWERED, MemoryListener
from .succession import become_primary
from .worker_requests import WorkerRequests

_POLL_SECONDS = 0.02
_IDLE_SECONDS = 2.0
"""A node that has been without workers for so long makes sure that there is a primary."""
_SUCCESSION_SECONDS = 2 * wire.SILENCE_SECONDS
_SECONDS_BETWEEN_PROBES = 0.5
_SECONDS_BETWEEN_PROGRESS = 5.0


class NodeMemory:
    def __init__(
        self,
        listener: socket.socket,
        own: MemoryPeer,
        folder: Path,
        limit: int,
        context: AgentContext,
    ) -> None:
        """Peers reach `listener` at `own.address`. Only this user may enter `folder`."""
        self.own, self._context, self._say = own, context, context.say
        self.holder = BlobHolder(limit)
        self._requests = WorkerRequests(self.holder, own.address, context)
        self._primary: Primary | None = None
        self._latest_round = 0
        self._succession = threading.Lock()
        self._closed = threading.Event()
        self._socket_path = str(folder / "memory")
        for_workers = socket.socket(socket.AF_UNIX)
        for_workers.bind(self._socket_path)
        for_workers.listen(socket.SOMAXCONN)
        self._for_workers = MemoryListener(
            for_workers, self._requests.answer, self._requests.on_end
        )
        self._for_peers = MemoryListener(listener, self._answer_peer, lambda channel: None)
        in_background("memory", self._watch_while_idle)

    # ---- Rounds

    def begin_round(self, key: str, number: int) -> str:
        """Returns the value of the workers' variable. Their requests wait for a primary."""
        with self.holder.changed:
            self.holder.key, self._latest_round = key, number
            self._requests.round, self._requests.trouble = number, ""
        return f"{number}:{self._socket_path}"

    def lead(self, number: int, peers: list[MemoryPeer]) -> None:
        """On node rank 0, once all of the round's nodes have begun it."""
        while self._requests.round == number and not self._closed.is_set():
            try:
                self._become_primary(term_of(number), peers)
                return
            except Exception as error:
                if isinstance(error, OSError) and later_term_in(error):
                    return
                if not self._requests.trouble:
                    self._say(f"can't settle its checkpoints, and tries again: {error}")
                with self.holder.changed:
                    self._requests.trouble = f"the job's checkpoints can't be settled: {error}"
                    self.holder.changed.notify_all()
                self._closed.wait(1.0)

    def end_round(self) -> None:
        with self.holder.changed:
            self._requests.round = None
            self.holder.changed.notify_all()

    def status(self) -> pb.CheckpointStatus | None:
        primary = self._primary
        return primary.status() if primary and not primary.shared.is_closed else None

    def _become_primary(self, term: str, peers: list[MemoryPeer]) -> None:
        primary = become_primary(self.holder.key, term, self.own, peers, self._context)
        with self.holder.changed:
            is_wanted = self.holder.promised == term and not self._closed.is_set()
            if is_wanted:
                primary, self._primary = self._primary, primary  # type: ignore[assignment]
                self.holder.changed.notify_all()
        if primary:
            primary.shared.close()

    # ---- Peers

    def _answer_peer(self, channel: wire.Channel, request: dict[str, Any]) -> Any:
        holder, operation = self.holder, request.pop("operation")
        if operation == "name":
            return public_name(holder.key)
        key = str(request.pop("key", "")).encode()
        if not (holder.key and hmac.compare_digest(key, holder.key.encode())):
            raise PermissionError(errno.EACCES, "this agent belongs to another launch")
        if operation == "read":
            holder.read(channel, **request)
            return ANSWERED
        work: Callable[..., Any]
        if operation in ("promise", "replica", "replicate", "fetch", "stage", "size_of"):
            work = getattr(holder, operation)
        elif operation in (*Primary.FOR_WORKERS, *Primary.FOR_NODES):
            work = getattr(self._primary_of(request.pop("term")), operation)
        else:
            raise OSError(errno.ENOSYS, "this agent is of another release")
        with self._for_peers.busy_with(channel):
            result = work(**request)
        if (primary := self._primary) and primary.shared.term < holder.promised:
            primary.shared.close()
        return result

    def _primary_of(self, term: str) -> Primary:
        holder = self.holder

        def is_primary() -> bool:
            return bool(self._primary and self._primary.shared.term == term)

        with holder.changed:
            holder.changed.wait_for(lambda: is_primary() or holder.promised > term, 1.0)
            if holder.promised > term:
                raise superseded_by(holder.promised)
            if not self._primary or not is_primary() or self._primary.shared.is_closed:
                raise OSError(errno.ESHUTDOWN, "that node no longer lists the job's checkpoints")
            return self._primary

    # ---- Without workers

    def _watch_while_idle(self) -> None:
        """While a job waits for nodes, what it has saved must still reach storage."""
        was_idle = False
        while not self._closed.wait(_IDLE_SECONDS):
            if was_idle and self._requests.round is None:
                with suppress(Exception):
                    self._consult("storage_problem")
            was_idle = self._requests.round is None

    def _consult(self, operation: str, **arguments: Any) -> Any:
        """Ask the primary, and succeed it if it is gone. None if this node isn't needed."""
        holder = self.holder
        with self._succession:
            while (replica := holder.current).roots and self._requests.round is None:
                who = {"key": holder.key, "term": replica.term, "asker": self.own.address}
                try:
                    return wire.call(replica.primary, operation, **who, **arguments)
                except OSError as error:
                    self._find_primary(replica.term, later_term_in(error))
        return None

    def _find_primary(self, term: str, later: str) -> None:
        """Returns once there is a primary after that of `term`, or this node needs none."""
        holder, peers = self.holder, self.holder.current.peers

        def is_settled(seconds: float) -> bool:
            with holder.changed:
                return self._is_left_behind(later) or holder.changed.wait_for(
                    lambda: holder.current.term > term or self._requests.round is not None, seconds
                )

        # Nodes of low rank get the first chance, and one that has begun gets time to finish.
        position = peers.index(self.own)
        if is_settled(position * _POLL_SECONDS):
            return
        deadline = time.monotonic() + _SUCCESSION_SECONDS
        while max(later, holder.promised) > term and time.monotonic() < deadline:
            if is_settled(_SECONDS_BETWEEN_PROBES):
                return
            later = max(later, *map(self._later_term_at, peers))
        number, takeover, _ = map(int, max(later, holder.promised).split("."))
        try:
            self._become_primary(term_of(number, takeover + 1, position), peers)
        except OSError as error:
            if not (later := later_term_in(error)):
                raise
            holder.obey(max(later, holder.promised))
        is_settled(_SUCCESSION_SECONDS)

    def _later_term_at(self, peer: MemoryPeer) -> str:
        try:
            wire.call(peer.address, "promise", key=self.holder.key, term=self.holder.current.term)
        except OSError as error:
            return later_term_in(error)
        return ""

    def _is_left_behind(self, later_term: str) -> bool:
        """If the job has gone on without this node, what it holds is of no use to anybody."""
        is_left_behind = round_of(later_term) > self._latest_round
        if is_left_behind:
            self.holder.forget()
        return is_left_behind

    # ---- Leaving

    def hand_over(self, has_succeeded: bool) -> bool:
        """Wait until the job can do without this node. True if other nodes have all its files."""
        self.end_round()
        with suppress(Exception):  # `finish` meets the same error, and reports it.
            reports = self._wait_for_storage(has_succeeded)
            return any(report["is_handed_over"] for report in reports)
        return False

    def finish(self, has_succeeded: bool) -> list[str]:
        """Wait for storage, or for a later round. Returns what to say of files that it lacks."""
        self.end_round()
        try:
            last = {"lost": [], "unwritten": [], "problem": ""}
            for report in self._wait_for_storage(has_succeeded):
                last = report
            complaints = [f"has lost {path}: no good copy was left" for path in last["lost"]]
            if last["problem"]:
                names = ", ".join(last["unwritten"])
                return [*complaints, f"has not written {names}, because it {last['problem']}"]
            if (primary := self._primary) and not primary.shared.is_closed:
                try:
                    primary.wind_up(has_succeeded)
                except OSError:
                    if not primary.shared.is_closed:
                        raise
            return complaints
        except Exception as error:
            records = self.holder.current.records.values()
            names = ", ".join(sorted({r["path"] for r in records if r["stamps"] is None}))
            return [f"has not written {names or 'all to storage'}: {error}"]

    def _wait_for_storage(self, has_succeeded: bool) -> Iterator[Any]:
        say_at, failures = time.monotonic() + 1.0, 0
        while True:
            try:
                report = self._consult("depart", has_succeeded=has_succeeded)
            except OSError:
                if (failures := failures + 1) >= TRIES:
                    raise
                continue
            if report is None:
                return
            yield report
            if report["problem"] or not report["unwritten"]:
                return
            if time.monotonic() >= say_at:
                say_at = time.monotonic() + _SECONDS_BETWEEN_PROGRESS
                left = f"{report['bytes'] / 2**20:,.0f} MiB left, up to {report['unwritten'][-1]}"
                self._say(f"is writing its checkpoints to storage before it exits: {left}")
            time.sleep(_POLL_SECONDS * len(self.holder.current.peers))

    def close(self) -> None:
        self._closed.set()
        self.end_round()
        self._for_workers.close()
        self._for_peers.close()
        if self._primary:
            self._primary.shared.close()
        self.holder.forget()

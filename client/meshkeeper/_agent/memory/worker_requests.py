"""What a node does for its own workers: it lends them buffers, and passes on their requests."""

from __future__ import annotations

import errno
import itertools
import secrets
from dataclasses import dataclass
from typing import Any

from ...checkpoint import _paths as paths
from ...checkpoint import _wire as wire
from .buffers import Buffer
from .holder import BlobHolder
from .primary import Primary
from .primary_state import AgentContext, later_term_in, term_of
from .serving import ANSWERED

_SECONDS_BETWEEN_ASKING = 1.0
_SECONDS_FOR_A_RESTART = 60.0
"""If the primary is lost, the round is about to end, and a worker's error would only mislead."""
_SIZES_REMEMBERED = 1000


@dataclass(frozen=True, slots=True)
class _OpenFile:
    path: str
    blob: str
    staging: str
    buffer: Buffer


class WorkerRequests:
    def __init__(self, holder: BlobHolder, address: str, context: AgentContext) -> None:
        self._holder, self._pool, self._address = holder, holder.pool, address
        self._say = context.say
        self.round: int | None = None
        """The one whose workers run, if any do. The holder's lock guards it."""
        self.trouble = ""
        """Why the round has no primary."""
        self._open: dict[wire.Channel, _OpenFile] = {}
        self._sizes: dict[str, int] = {}
        """By a file's name: how long the last one of that name was."""
        self._serials, self._own_name = itertools.count(), secrets.token_hex(4)
        self._said: set[str] = set()

    def answer(self, channel: wire.Channel, request: dict[str, Any]) -> Any:
        operation, number = request.pop("operation"), request.pop("round")
        if operation in Primary.FOR_WORKERS:
            return self._ask(number, operation, **request)
        own = {"create": self._create, "reserve": self._reserve, "close": self._close}
        return own[operation](channel, number, **request)  # type: ignore[operator]

    def on_end(self, channel: wire.Channel) -> None:
        if file := self._open.pop(channel, None):
            self._pool.abandon(file.buffer)

    def _create(self, channel: wire.Channel, number: int, path: str) -> object:
        opened = self._ask(number, "open", path=path)
        blob = f"{term_of(number)}.{next(self._serials):012}.{self._own_name}"
        buffer = self._pool.take(self._sizes.get(_kind_of(path), 0))
        self._open[channel] = _OpenFile(path, blob, opened["staging"], buffer)
        result = {"staged_at": paths.join(opened["staging"], blob), "host": opened["host"]}
        channel.send({"result": result}, buffer.descriptor)
        return ANSWERED

    def _reserve(self, channel: wire.Channel, number: int, size: int) -> int:
        """Returns how much the worker may write, or 0 if the file is to go straight to storage."""
        pool, file = self._pool, self._open[channel]
        while True:
            with pool.changed:
                if pool.reserve(file.buffer, size):
                    return file.buffer.size
                if not pool.will_have_room(size):
                    self._say_once("writes files straight to storage")
                    file.buffer.size = 0
                    return 0
                self._say_once("makes saves wait for storage")
                if pool.changed.wait(_SECONDS_BETWEEN_ASKING):
                    continue
            if problem := self._ask(number, "storage_problem"):
                text = f"the node's memory for checkpoints is full, and the job {problem}"
                raise OSError(errno.ENOSPC, text)

    def _close(self, channel: wire.Channel, number: int, size: int, is_staged: bool) -> None:
        file = self._open.pop(channel)
        if is_staged:
            self._pool.abandon(file.buffer)
        else:
            self._pool.keep(file.blob, file.buffer, size)
            with self._pool.changed:
                if len(self._sizes) >= _SIZES_REMEMBERED:
                    self._sizes.clear()
                self._sizes[_kind_of(file.path)] = size
        where = {"path": file.path, "blob": file.blob, "staging": file.staging}
        try:
            self._ask(number, "add", size=size, is_held=not is_staged, **where)
        except OSError:
            if self.round == number:  # Otherwise it may be listed, and the next term decides.
                self._pool.drop(file.blob)
            raise

    def _ask(self, number: int, operation: str, **arguments: Any) -> Any:
        holder, term = self._holder, term_of(number)
        with holder.changed:
            holder.changed.wait_for(
                lambda: self.round != number or holder.current.term >= term or self.trouble
            )
            if self.round == number and holder.current.term < term:
                raise OSError(errno.EIO, self.trouble)
            primary = holder.current.primary if self.round == number else ""
        problem = "the round of this process has ended"
        try:
            if primary:
                who = {"key": holder.key, "term": term, "asker": self._address}
                return wire.call(primary, operation, **who, **arguments)
        except OSError as error:
            is_gone = isinstance(error, wire.Unreachable) or error.errno == errno.ESHUTDOWN
            if not (is_gone or later_term_in(error)):
                raise
            problem = f"the node that lists the job's checkpoints is gone: {error}"
            with holder.changed:
                holder.changed.wait_for(lambda: self.round != number, _SECONDS_FOR_A_RESTART)
        raise OSError(errno.EIO, problem)

    def _say_once(self, deed: str) -> None:
        if deed not in self._said:
            self._said.add(deed)
            limit = f"{self._pool.limit / 2**20:,.0f} MiB"
            self._say(f"{deed}, because its --checkpoint-memory of {limit} is full on this node")


def _kind_of(path: str) -> str:
    return paths.name(path) if paths.is_part(path) else paths.series(paths.name(path))

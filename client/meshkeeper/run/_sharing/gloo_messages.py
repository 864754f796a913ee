"""The guard's messages over a Gloo group's own connections.

They are far quicker than the store, and work when the store's host is frozen or has left. A wait
that times out would close the group. But Gloo fills a buffer by itself, so that is polled instead.
"""

from __future__ import annotations

import json
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import torch
from torch.distributed import ProcessGroup

from ..._torch import handles
from .messenger import wait_until

TIMED_OUT = "Timed out waiting"
"""How Gloo words a timeout after which it closes all of the group's connections."""
_LAST_TAG = 0x7FFF4C00
_MESSAGE_BYTES = 256


class Exchange:
    """One message to each of some peers, and one from each."""

    def __init__(self, group: ProcessGroup, peers: Iterable[int], tag: int, message: Any) -> None:
        self.pending: dict[int, tuple[bytearray, Any, Any]] = {}
        self.received: dict[int, Any] = {}
        outbox = _as_tensors(bytearray(json.dumps(message).ljust(_MESSAGE_BYTES).encode()))
        for peer in peers:
            inbox = bytearray(_MESSAGE_BYTES)
            with suppress(RuntimeError):  # The connection is closed, so nothing comes from there.
                receive = group.recv(_as_tensors(inbox), peer, tag)
                self.pending[peer] = inbox, receive, group.send(outbox, peer, tag)

    def collect(self, block: bool = False) -> bool:
        """Take what has come, or with `block` wait for one more. Returns whether that was all."""
        peers = [peer for peer, (inbox, _, _) in self.pending.items() if inbox[-1]]
        for peer in peers or list(self.pending)[:block]:
            inbox, receive, send = self.pending.pop(peer)
            try:
                receive.wait()
                self.received[peer] = json.loads(inbox)
                send.wait()
            except RuntimeError as error:
                if TIMED_OUT in str(error):
                    raise
        return not self.pending


class GlooMessages:
    def __init__(self, group: ProcessGroup) -> None:
        self._group = handles.create(group, -1)  # This handle has no gate to go through.
        self._others = [peer for peer in range(group.size()) if peer != group.rank()]
        # Gloo needs the buffers of a message for as long as it is under way.
        self._unfinished: deque[Exchange] = deque()
        self._abandoned: list[Exchange] = []

    def to_all(self, message: Any) -> Exchange:
        """Only one thread at a time may call it."""
        while self._unfinished and self._unfinished[0].collect():
            self._unfinished.popleft()
        self._unfinished.append(Exchange(self._group, self._others, _LAST_TAG, message))
        return self._unfinished[-1]

    def monitored_barrier(self, number: int, timeout: float) -> None:
        """Stands in for that of one handle, whose timeout would take the group from all holders.

        As in torch's, all report to the first member, which says whether they were in time.
        """
        rank, tag = self._group.rank(), _LAST_TAG - 1 - number
        peers = [0] if rank else self._others
        presence = Exchange(self._group, peers, tag, None)
        if rank == 0:
            wait_until(presence.collect, timeout)
        missing = [] if rank else [peer for peer in peers if peer not in presence.received]
        outcome = Exchange(self._group, peers, tag, missing[:20])
        while not missing and not outcome.collect(block=True):
            pass
        if missing := outcome.received.get(0, [0]) if rank else missing:
            self._abandoned += [presence, outcome]
            raise RuntimeError(  # In torch's words and class, which programs look for.
                f"[Rank {rank}]: Rank{'s' * (len(missing) > 1)} {', '.join(map(str, missing))} "
                f"failed to pass monitoredBarrier in {timeout * 1000:.0f} ms"
            )
        presence.collect()


def _as_tensors(buffer: bytearray) -> list[torch.Tensor]:
    return [torch.frombuffer(buffer, dtype=torch.uint8)]

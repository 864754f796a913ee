"""What a worker has told the coordinator of its links, and what it has heard back."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from meshkeeper_proto.errors import InvalidMeshError, MeshkeeperError
from meshkeeper_proto.limits import MAX_LINKS_PER_WORKER
from meshkeeper_proto.model.link import LinkDefinition
from meshkeeper_proto.protocol.links import LinkNews, LinkPhase, LinkState


@dataclass(eq=False, slots=True)
class LinkSlot:
    """One request for a link, and the instance that it was granted."""

    state: LinkState
    error: MeshkeeperError | None = None
    explanation: str = ""
    ended: str = ""
    """Why the coordinator takes the instance to be over."""
    lost: tuple[int, ...] = ()
    """The places of the members that the coordinator can't reach."""


class LinkSlots:
    """Unlike requests for groups, any number of these can be under way at once."""

    def __init__(self, send: Callable[[LinkState], None]) -> None:
        self.on_news: Callable[[str], object] = lambda key: None
        self._send = send
        self._slots: dict[str, LinkSlot] = {}
        self._requests = 0

    def ask(self, definition: LinkDefinition, site: str, address: str) -> LinkSlot:
        if definition.key not in self._slots and len(self._slots) >= MAX_LINKS_PER_WORKER:
            raise InvalidMeshError(f"a worker is limited to {MAX_LINKS_PER_WORKER} links at a time")
        self._requests += 1
        state = LinkState(definition, self._requests, LinkPhase.ASKING, site, address)
        slot = self._slots[definition.key] = LinkSlot(state)
        self._send(state)
        return slot

    def inquire(self, slot: LinkSlot) -> None:
        self._send(slot.state)

    def set_phase(self, slot: LinkSlot, phase: LinkPhase, reason: str = "") -> None:
        """Does nothing once the slot is over, or a newer one has taken its place."""
        key = slot.state.definition.key
        if self._slots.get(key) is not slot:
            return
        if not slot.state.phase.is_final:
            slot.state = replace(slot.state, phase=phase, reason=reason)
            self._send(slot.state)
        if phase.is_final and phase is not LinkPhase.TIMED_OUT:  # That one gets an answer.
            del self._slots[key]

    def repeat(self, is_parked: bool) -> None:
        """After a Hello, which voids all that the coordinator knew of this worker."""
        for slot in self._slots.values():
            slot.lost = ()
            is_over = slot.state.phase.is_final or slot.error or slot.ended
            if not is_over and (slot.state.grant or not is_parked):
                self._send(slot.state)

    def receive(self, news: LinkNews) -> None:
        slot = self._slots.get(news.key)
        if slot is None or slot.state.request != news.request:
            return
        slot.lost = news.lost
        slot.error = slot.error or news.error
        slot.ended = slot.ended or news.ended
        slot.explanation = news.waiting or slot.explanation
        if news.grant and slot.state.phase is LinkPhase.ASKING:
            slot.state = replace(slot.state, phase=LinkPhase.BUILDING, grant=news.grant)
        self.on_news(news.key)

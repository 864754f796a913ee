"""A worker's side of the protocol. Messages go in and come out; there is no I/O and no clock."""

from __future__ import annotations

import re
from collections import Counter, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from meshkeeper_proto.errors import CoordinatorUnavailableError, InvalidMeshError, MeshkeeperError
from meshkeeper_proto.limits import MAX_GROUPS_PER_WORKER
from meshkeeper_proto.model.identity import Identity
from meshkeeper_proto.model.mesh import Mesh, MeshVersion
from meshkeeper_proto.model.text import printable
from meshkeeper_proto.protocol import messages as m
from meshkeeper_proto.protocol.links import LinkNews
from meshkeeper_proto.release import RELEASE

from .link_slots import LinkSlots
from .states import CallState, Footing, Move, next_phase


@dataclass(eq=False, slots=True)
class Slot:
    """The worker's latest instance of one identity, in this generation."""

    identity: Identity
    consumed: int
    phase: m.Phase
    reason: str = ""
    culprits: tuple[int, ...] = ()
    spoiled: MeshkeeperError | None = None
    """Why the instance is of no use, even if this worker has built its part."""
    doubted: MeshkeeperError | None = None
    """Why not to wait for the build any longer: the coordinator can't reach a member.

    That member may be building all the same, so a build that does finish is as good as any.
    """
    traffic: m.Traffic | None = None
    connected: bool = False

    def state(self) -> m.GroupState:
        return m.GroupState(
            self.identity,
            self.consumed,
            self.phase,
            self.reason,
            self.traffic,
            self.culprits,
            self.connected,
        )


@dataclass(eq=False, slots=True)
class Call:
    """The one request that is under way."""

    id: int
    join: m.Join | None = None
    mesh_request: m.MeshRequest | None = None
    wanted: deque[Identity] = field(default_factory=deque)
    """Not granted yet."""
    granted: deque[tuple[Slot, str]] = field(default_factory=deque)
    """With their tags; not built yet."""
    mesh_name: str = ""
    site: str = ""
    state: CallState = CallState.PENDING
    mesh: MeshVersion | None = None
    error: MeshkeeperError | None = None
    explanation: str = ""
    """The latest word on what it waits for, until that is logged."""

    def answer(self, error: MeshkeeperError | None = None) -> None:
        self.state, self.error = self.state.to(CallState.ANSWERED), error


class Session:
    def __init__(self, worker_id: int, claim: m.Claim) -> None:
        self.worker_id = worker_id
        self.claim = claim
        self.online = False
        self.refusal: MeshkeeperError | None = None
        """Why the coordinator can't be used: it ended the last stream so, or it is too old."""
        self.joined: m.Joined | None = None
        """The last generation that it was told of."""
        self.footing = Footing.NEW
        self.broken: MeshkeeperError | None = None
        self.peers_recovering = False
        self.beacon = ""
        self.suspects: list[m.Suspect] = []
        """The coordinator's questions, until they are taken."""
        self.to_close: set[str] = set()
        self.slots: dict[str, Slot] = {}
        self.call: Call | None = None
        self.links = LinkSlots(self._send)
        self.hits = 0
        self.watched = False
        """Whether the worker sends its progress."""
        self.terms: m.Terms | None = None
        """Set from the start of `attempts()`. The next Hello carries them."""
        self.outlook: m.Outlook | None = None
        """What the coordinator last told this worker as a spare."""
        self.growth_offered = False
        self.origin: m.Origin | None = None
        """The launch that it has had a seat in, or stands by for."""
        self.on_probation = False
        """It came as a spare or a replacement, and doesn't have the training's state yet."""
        self._built_size = 0
        """The size to go back to if a larger generation fails before its first commit, or 0."""
        self._dismissed: MeshkeeperError | None = None
        self._turns: Counter[str] = Counter()
        self._unreported: dict[str, Slot] = {}
        self._outbox: list[m.FromWorker] = []
        self._epoch = 0
        self._calls = 0

    # ---- The connection

    def connected(self) -> None:
        """A new stream has opened, to a coordinator that may know nothing of this worker."""
        self.online = True
        self._outbox = []
        call = self._pending()
        if self.joined or call or self.claim.spare:
            self._hello()
        if call and not call.join:
            self._send_request(call)

    def disconnected(self, refusal: MeshkeeperError | None = None) -> None:
        self.online = self.growth_offered = False
        self._outbox = []
        self.refusal = refusal
        if refusal and (call := self._pending()):
            call.answer(refusal)

    @property
    def has_mail(self) -> bool:
        return bool(self._outbox)

    @property
    def has_request(self) -> bool:
        """Whether the mail is more than reports, for which this worker doesn't wait."""
        return any(not isinstance(message, m.Report) for message in self._outbox)

    def take_outbox(self) -> list[m.FromWorker]:
        messages, self._outbox = self._outbox, []
        return messages

    def flush_report(self) -> None:
        """Queue whatever the coordinator hasn't been told."""
        if self.online and self.joined and (self._unreported or self.hits):
            self._send(self._report(self._unreported.values()))

    def receive(self, message: m.ToWorker) -> None:
        if isinstance(message, LinkNews):
            self.links.receive(message)
            return
        if isinstance(message, m.Growth | m.Spoiled | m.Broken | m.Recovering | m.Suspect):
            if self.joined and message.generation == self.joined.generation:
                self._on_notice(message)
            return
        if isinstance(message, m.Joined | m.Standby) and _is_older(message.release):
            self._refuse_coordinator(message.release)
            return
        if isinstance(message, m.Standby):
            self._on_standby(message)
            return
        if isinstance(message, m.Failure) and message.request == m.DISMISSED:
            self._dismissed = message.error
            if self.joined:  # Nobody would come to a default group that it is still building.
                self.broken = message.error
        call = self.call
        if not call or call.state is CallState.ANSWERED:
            return
        if message.request not in (call.id, m.DISMISSED):
            return
        match message:
            case m.Grants():
                self._on_grants(call, message.grants)
            case m.Joined():
                self._on_joined(message)
                call.answer()
            case m.MeshReply():
                call.mesh = message.mesh
                call.answer()
            case m.Failure():
                call.answer(message.error)
            case m.Waiting():
                call.explanation = message.explanation

    # ---- Requests

    def join(self, store_address: str, mesh: str) -> Call:
        call = self._start()
        call.join = m.Join(call.id, store_address, mesh)
        self._hello()
        return call

    def ask_mesh(
        self,
        name: str,
        definition: Mesh | None,
        site: str,
        identities: Sequence[Identity] = (),
        template: str = "",
    ) -> Call:
        """With `identities`, the answer is their grants instead of the mesh."""
        call = self._start(identities, name, site)
        self._turns[name] += 1
        turn = self._turns[name]
        call.mesh_request = m.MeshRequest(call.id, name, definition, site, turn, (), template)
        self._send_request(call)
        return call

    def acquire(self, identities: Sequence[Identity], mesh_name: str, site: str) -> Call:
        call = self._start(identities, mesh_name, site)
        self._send_request(call)
        return call

    def inquire(self, call: Call) -> None:
        self._send(m.Inquire(call.id))

    def withdraw(self, call: Call) -> None:
        """Ask for the call to end. Grants that are already on their way are still taken."""
        if call.state is CallState.PENDING:
            call.state = call.state.to(CallState.WITHDRAWN)
            self._send(m.Inquire(call.id, withdraw=True))

    def finish(self, call: Call) -> None:
        """Stop listening. A grant that comes later is not consumed, and a retry gets it again."""
        self.withdraw(call)
        for slot, _ in call.granted:
            self.set_phase(slot, m.Phase.FAILED, "the request was interrupted")
        self.call = None
        self.flush_report()

    # ---- Groups

    def holds(self, key: str) -> bool:
        slot = self.slots.get(key)
        return slot is not None and slot.phase is m.Phase.LIVE and slot.spoiled is None

    def set_phase(
        self, slot: Slot, phase: m.Phase, reason: str = "", culprits: tuple[int, ...] = ()
    ) -> None:
        slot.phase, slot.reason, slot.culprits = next_phase(slot.phase, phase), reason, culprits
        self._unreported[slot.identity.key] = slot

    def release(self, key: str) -> None:
        slot = self.slots[key]
        # Stays FAILED if spoiled, so that a later leader also knows not to hand the instance out.
        if slot.spoiled:
            self.set_phase(
                slot, m.Phase.FAILED, "another member failed to build it", slot.spoiled.ranks
            )
        else:
            self.set_phase(slot, m.Phase.RELEASED)
        self.flush_report()

    def note_traffic(self, key: str, traffic: m.Traffic | None) -> None:
        slot = self.slots.get(key)
        if slot and slot.traffic != traffic:
            slot.traffic = traffic
            self._unreported[key] = slot

    def note_connected(self, key: str) -> None:
        if self.holds(key):
            self.slots[key].connected = True
            self._unreported[key] = self.slots[key]

    # ---- Generations

    def stand(self, default: Identity, kept: Iterable[Identity] = ()) -> None:
        """The default group stands. It needs no grant, and a kept group counts as the first."""
        self.footing, size = self.footing.after(Move.STOOD), self.claim.world_size
        if not self.on_probation:
            self._built_size = min(self._built_size or size, size)
        for identity, consumed in [(default, 0), *((identity, 1) for identity in kept)]:
            slot = self.slots[identity.key] = Slot(identity, consumed, m.Phase.LIVE)
            self._unreported[identity.key] = slot
        self.flush_report()

    def park(self, recovering: bool = False) -> None:
        """Leave the generation. The coordinator hears of it with the next join."""
        self.footing = self.footing.after(Move.RECOVERED if recovering else Move.PARKED)

    def confirm(self, suspect: m.Suspect) -> None:
        if self.footing is Footing.RUNNING:
            self._send(m.Confirm(suspect.generation, suspect.rank))

    def announce(self, terms: m.Terms) -> None:
        """Tell the coordinator new terms at once. No request may be under way."""
        self.terms = terms
        dismissed = self._dismissed
        self._hello()
        self._dismissed = dismissed

    def amend(self, **changes: Any) -> None:
        """Change the terms, of which the coordinator hears with the next Hello."""
        assert self.terms
        self.terms = replace(self.terms, **changes)
        self.on_probation &= not self.terms.has_state

    def note_commit(self) -> None:
        """A commit has returned, which shows that the job works with this generation's workers."""
        self.on_probation, self._built_size = False, self.claim.world_size
        self.amend(committed=True)

    def note_restored(self, age: float) -> None:
        """So that the work of the last `age` seconds counts as redone. The news may be lost."""
        self._send(m.Report(restored_age=age))

    @property
    def is_growing(self) -> bool:
        """Whether the job has grown and not committed since, so that a failure only undoes that."""
        return 0 < self._built_size < self.claim.world_size

    def report_failure(self, timed_out: bool) -> None:
        """Call it before closing any group, so that it arrives before the failures it causes."""
        self.amend(failed=True, timed_out=timed_out)
        if self.terms and not (self.peers_recovering or self.call):
            self.announce(self.terms)

    def ask_for_offer(self) -> None:
        """Drop the offer to grow. A coordinator that is still there answers by making it again."""
        assert self.terms
        self.growth_offered = False
        self.announce(self.terms)

    def goodbye(self, died: bool = False) -> None:
        self.flush_report()
        self._send(m.Goodbye(died))

    # ---- Inside

    def _pending(self) -> Call | None:
        call = self.call
        return call if call and call.state is CallState.PENDING else None

    def _start(self, wanted: Sequence[Identity] = (), mesh_name: str = "", site: str = "") -> Call:
        assert self.call is None, "a process makes one request at a time"
        if len(self.slots) + sum(i.key not in self.slots for i in wanted) > MAX_GROUPS_PER_WORKER:
            raise InvalidMeshError(f"a worker may use {MAX_GROUPS_PER_WORKER} distinct groups")
        self._calls += 1
        self.call = Call(self._calls, wanted=deque(wanted), mesh_name=mesh_name, site=site)
        return self.call

    def _send(self, message: m.FromWorker) -> None:
        if self.online:
            self._outbox.append(message)

    def _hello(self) -> None:
        self._dismissed = None
        if not self.online:
            return
        call = self._pending()
        self._epoch += 1
        self._send(
            m.Hello(
                self._epoch,
                self.claim,
                self.joined.generation if self.joined else "",
                self.footing.is_parked,
                self.footing.is_recovering,
                call.join if call else None,
                self._report(self.slots.values()) if self.joined else None,
                self.joined.number if self.joined else 0,
                watched=self.watched,
                terms=replace(self.terms, built_size=self._built_size) if self.terms else None,
                beacon=self.beacon,
                origin=self.origin,
                on_probation=self.on_probation,
            )
        )
        self.links.repeat(self.footing.is_parked)

    def _report(self, slots: Iterable[Slot]) -> m.Report:
        report = m.Report(tuple(slot.state() for slot in slots), self.footing.has_stood, self.hits)
        self._unreported, self.hits = {}, 0
        return report

    def _send_request(self, call: Call) -> None:
        if self._dismissed:
            call.answer(self._dismissed)
            return
        self.flush_report()
        wants = tuple((i, s.consumed if (s := self.slots.get(i.key)) else 0) for i in call.wanted)
        if call.mesh_request:
            self._send(replace(call.mesh_request, wants=wants))
        else:
            turn = self._turns[call.mesh_name]
            self._send(m.Acquire(call.id, wants, call.mesh_name, call.site, turn))

    def _refuse_coordinator(self, release: str) -> None:
        self.refusal = CoordinatorUnavailableError(
            f"the coordinator is older than this client: it runs "
            f"{printable(release) or '0.2.0 or earlier'}, and this is Meshkeeper {RELEASE}. "
            "Upgrade coordinators first."
        )
        if self.call and self.call.state is not CallState.ANSWERED:
            self.call.answer(self.refusal)

    def _on_grants(self, call: Call, grants: Iterable[m.Grant]) -> None:
        for grant in grants:
            if call.wanted and call.wanted[0].key == grant.key:
                slot = Slot(call.wanted.popleft(), grant.n + 1, m.Phase.BUILDING)
                self.slots[grant.key] = slot
                self._unreported.pop(grant.key, None)
                call.granted.append((slot, grant.tag))
        if not call.wanted:
            call.answer()

    def _on_standby(self, standby: m.Standby) -> None:
        was_spare, self.outlook = self.claim.spare, standby.outlook
        self.origin = standby.origin or self.origin
        if not was_spare:
            self.claim, self._built_size = self.claim.as_spare(), 0
            self._change_generation(None, Move.LEFT_OVER)
            self.terms = self.terms and replace(self.terms, has_state=False)
        is_over = self.outlook in (m.Outlook.FINISHED, m.Outlook.FAILED)
        call = self.call
        if (
            call
            and call.join
            and call.state is not CallState.ANSWERED
            and (is_over or not was_spare)
        ):
            call.answer()

    def _on_joined(self, joined: m.Joined) -> None:
        self.claim, self.origin = self.claim.seated(joined.rank, joined.world_size), joined.origin
        if self.joined is None:
            self.on_probation = joined.recovered
        self._change_generation(joined, Move.JOINED)

    def _change_generation(self, joined: m.Joined | None, move: Move) -> None:
        self.joined, self.growth_offered = joined, False
        self.footing = self.footing.after(move)
        self.broken, self.peers_recovering = None, False
        self.slots, self._unreported, self.to_close = {}, {}, set()
        self._turns.clear()
        if self.terms:
            self.amend(committed=False, failed=False, timed_out=False)

    def _on_notice(
        self, notice: m.Growth | m.Spoiled | m.Broken | m.Recovering | m.Suspect
    ) -> None:
        if isinstance(notice, m.Broken):
            self.broken = notice.error
        elif isinstance(notice, m.Growth):
            self.growth_offered = notice.offered
        elif isinstance(notice, m.Suspect):
            self.suspects.append(notice)
        elif isinstance(notice, m.Recovering):
            self.peers_recovering = True
            self.to_close.update(notice.close)
        elif (slot := self.slots.get(notice.key)) and slot.consumed == notice.n + 1:
            if notice.presumed:
                slot.doubted = notice.error
            else:
                slot.spoiled = notice.error


def _is_older(release: str) -> bool:
    """Releases that differ only in their third number speak the same protocol."""
    theirs, ours = (list(map(int, re.findall("[0-9]{1,9}", r)[:2])) for r in (release, RELEASE))
    return theirs < ours

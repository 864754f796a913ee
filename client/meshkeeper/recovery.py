"""A survivor's part in a recovery: getting out of doomed groups, and carrying quiet ones over."""

from __future__ import annotations

import json
import logging
import threading
from collections.abc import Iterable
from dataclasses import dataclass

from torch.distributed import ProcessGroup, Store

from meshkeeper_proto.messages import Traffic

from . import rendezvous
from .connection import Connection
from .held import Held, HeldGroup
from .keeping import Offer, why_not_keep
from .session import Session
from .torch_adapter import groups, severing, traffic
from .torch_adapter.probe import Probe

log = logging.getLogger("meshkeeper")

_WATCH_SECONDS = 0.05
_PROBE_SECONDS = 5.0


def measure(session: Session, held: HeldGroup) -> Traffic | None:
    """Tell the session a group's traffic, and return it. None for a group that can't be kept."""
    key = held.identity.key
    usable = not held.severed and session.holds(key) and groups.is_registered(held.group)
    measured = traffic.measure(held.group) if usable else None
    session.note_traffic(key, measured)
    return measured


def _mark_broken(held_groups: Iterable[HeldGroup]) -> None:
    """The coordinator would close these too, but only once it is sure that their member is lost."""
    for held in held_groups:
        held.severed |= bool(held.instance) and traffic.has_broken(held.group)


class Watcher:
    """Runs on a worker whose peers are recovering, until it calls recover() too.

    It severs the groups that won't be kept, so that the training thread gets an error out of any
    operation that waits for a parked peer.
    """

    def __init__(self, session: Session, connection: Connection, held: Held) -> None:
        self._session = session
        self._connection = connection
        self._held = held
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, name="meshkeeper-recovery", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """The caller must not hold the connection's lock."""
        self._stop.set()
        self._thread.join()

    def _run(self) -> None:
        log.warning("other ranks of %s have called recover()", self._session.claim.job)
        with self._connection.changed:
            _mark_broken(self._held.groups.values())
        severed: set[ProcessGroup] = set()
        while not self._stop.is_set():
            doomed = [group for group in self._doomed() if group not in severed]
            severing.sever(doomed)
            severed.update(doomed)
            self._stop.wait(_WATCH_SECONDS)

    def _doomed(self) -> list[ProcessGroup]:
        session = self._session
        with self._connection.changed:
            spared = set()
            for key, held in self._held.groups.items():
                held.severed |= key in session.to_close
                if measure(session, held):
                    spared.add(held.group)
                else:
                    held.severed = True
            session.flush_report()
            self._connection.post()
            # A group that is being built is in torch's tables a moment before it is in ours.
            building = {tag for _, tag in session.call.granted} if session.call else set()
            return [
                g for g in groups.registered() if g not in spared and g.group_name not in building
            ]


@dataclass(eq=False, slots=True)
class Candidate:
    """A group that a parked worker has taken out of torch's tables, in the hope of keeping it."""

    held: HeldGroup
    detached: groups.Detached
    in_doubt: bool = False


def park(session: Session, held_groups: list[HeldGroup]) -> list[Candidate]:
    """Take down the default group, and every other that can't be kept."""
    _mark_broken(held_groups)
    candidates = []
    for held in held_groups:
        if measure(session, held):
            candidates.append(Candidate(held, groups.detach(held.group)))
        else:
            traffic.forget(held.group)
    tear_down()
    return candidates


def tear_down() -> None:
    # Destroying a group frees no blocked peer while the user still has a reference to it.
    severing.sever(groups.registered(), gloo_only=True)
    groups.destroy_default(abort=True)


def settle(candidates: list[Candidate], kept: list[Candidate]) -> None:
    """Put the kept groups back into torch's tables, and let all others go."""
    dropped = [candidate.held.group for candidate in candidates if candidate not in kept]
    for group in dropped:
        traffic.forget(group)
    severing.sever(dropped)
    severing.sweep()
    for candidate in kept:
        groups.attach(candidate.detached)


def choose(
    store: Store, candidates: list[Candidate], world_size: int, nonce: int, stores_up: set[str]
) -> tuple[list[Candidate], set[str]]:
    """Agree with the other ranks, all of which call this, on the candidates to keep.

    `stores_up` are the earlier generations whose rendezvous stores this process still hosts.
    Those that some rank's kept groups need are returned too.
    """
    offered: dict[Candidate, Traffic] = {}
    for candidate in candidates:
        held = candidate.held
        if not candidate.in_doubt and (measured := traffic.measure(held.group)):
            offered[candidate] = measured
            offer = [held.instance, measured.collectives, measured.balance]
            store.append(f"offers/{held.identity.key}", json.dumps(offer) + "\n")  # type: ignore[attr-defined]
    for generation in stores_up:
        store.set(f"store-up/{generation}", "")
    rendezvous.barrier(store, "offered", world_size)
    quiet = [candidate for candidate in offered if _is_quiet(store, candidate.held)]
    for candidate in quiet:
        candidate.in_doubt = True
    # All at once, so that a group whose probe hangs doesn't make its members late for the others.
    probes = [Probe(c.held.group, offered[c], nonce, _PROBE_SECONDS) for c in quiet]
    for candidate, probe in zip(quiet, probes, strict=True):
        held, candidate.in_doubt = candidate.held, not probe.passed()
        if candidate.in_doubt:
            log.info("rebuilding %s: it failed its probe", held.identity)
            store.set(f"failed/{held.identity.key}", "")
        elif generation := _store_needed_by(held):
            store.set(f"store-needed/{generation}", "")
    rendezvous.barrier(store, "probed", world_size)
    kept = [c for c in quiet if not store.check([f"failed/{c.held.identity.key}"])]
    return kept, {g for g in stores_up if store.check([f"store-needed/{g}"])}


def _is_quiet(store: Store, held: HeldGroup) -> bool:
    lines = store.get(f"offers/{held.identity.key}").splitlines()
    offers = [Offer(i, Traffic(c, b)) for i, c, b in map(json.loads, lines)]
    reason = why_not_keep(offers, held.identity.ranks.size)
    generation = _store_needed_by(held)
    if not reason and generation and not store.check([f"store-up/{generation}"]):
        reason = "the rendezvous store that it was built on is gone"
    if reason:
        log.info("rebuilding %s: %s", held.identity, reason)
    return reason is None


def _store_needed_by(held: HeldGroup) -> str:
    """NCCL connects lazily, through the store of the generation that built the group."""
    return held.instance.partition("/")[0] if held.identity.backend == "nccl" else ""

"""Carries a survivor's quiet groups over into the next generation, and takes the rest down."""

from __future__ import annotations

import json
import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from torch.distributed import Store

from meshkeeper_proto.protocol.messages import Traffic

from ..._protocol.keep_rule import Offer, why_not_keep
from ..._protocol.session import Session
from ..._torch import groups, link_groups, severing
from ..._torch.held_group import HeldGroup
from ..._torch.patches import traffic
from ..._torch.patches.abandoning import Permit
from ..._torch.probe import GroupProbe

log = logging.getLogger("meshkeeper")

PROBE_SECONDS = 5.0


def measure(held_groups: Iterable[HeldGroup]) -> dict[HeldGroup, Traffic | None]:
    return {held: None if held.severed else traffic.measure(held.group) for held in held_groups}


def note_traffic(session: Session, held: HeldGroup, measured: Traffic | None) -> bool:
    """Tell the session a group's traffic. Returns whether the group may still be kept."""
    key = held.identity.key
    usable = not held.severed and session.holds(key) and groups.is_registered(held.group)
    session.note_traffic(key, measured if usable else None)
    return usable and measured is not None


def mark_broken(held_groups: Iterable[HeldGroup]) -> None:
    """The coordinator would close these too, but only once it is sure that their member is lost."""
    for held in held_groups:
        held.severed |= bool(held.instance) and (
            severing.failure(held.group) is not None or traffic.has_broken(held.group)
        )


@dataclass(eq=False, slots=True)
class Candidate:
    """A group that a parked worker has taken out of torch's tables, in the hope of keeping it."""

    held: HeldGroup
    detached: groups.Detached
    in_doubt: bool = False


def park(keepable: list[HeldGroup], others: list[HeldGroup]) -> list[Candidate]:
    """Take down the default group, and every other that can't be kept."""
    severing.close_open_batches()
    for held in others:
        traffic.forget(held.group)
    candidates = [Candidate(held, groups.detach(held.group)) for held in keepable]
    tear_down()
    return candidates


def tear_down() -> None:
    # Destroying a group frees no blocked peer while the user still has a reference to it.
    with link_groups.spared():
        severing.sever(groups.registered(), "this process began to recover")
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
    store: Store,
    barrier: Callable[[str], None],
    permit: Permit,
    candidates: list[Candidate],
    nonce: int,
    stores_up: set[str],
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
    barrier("offered")
    quiet = [candidate for candidate in offered if _is_quiet(store, candidate.held)]
    permit.check()  # A later attempt may be probing the same groups by now.
    for candidate in quiet:
        candidate.in_doubt = True
    # All at once, so that a group whose probe hangs doesn't make its members late for the others.
    probes = [GroupProbe(c.held.group, offered[c], nonce, PROBE_SECONDS) for c in quiet]
    for candidate, probe in zip(quiet, probes, strict=True):
        passed = probe.passed()
        permit.check()
        held, candidate.in_doubt = candidate.held, not passed
        if candidate.in_doubt:
            log.info("rebuilding %s: it failed its probe", held.identity)
            store.set(f"failed/{held.identity.key}", "")
        elif generation := _store_needed_by(held):
            store.set(f"store-needed/{generation}", "")
    barrier("probed")
    kept = [c for c in quiet if not store.check([f"failed/{c.held.identity.key}"])]
    return kept, {g for g in stores_up if store.check([f"store-needed/{g}"])}


def _is_quiet(store: Store, held: HeldGroup) -> bool:
    # If each member read all offers, the store's traffic would grow with the square of the group.
    key = held.identity.key
    if store.add(f"judges/{key}", 1) == 1:
        lines = store.get(f"offers/{key}").splitlines()
        offers = [Offer(i, Traffic(c, b)) for i, c, b in map(json.loads, lines)]
        store.set(f"reason/{key}", why_not_keep(offers, held.identity.ranks.size) or "")
    reason = store.get(f"reason/{key}").decode()
    generation = _store_needed_by(held)
    if not reason and generation and not store.check([f"store-up/{generation}"]):
        reason = "the rendezvous store that it was built on is gone"
    if reason:
        log.info("rebuilding %s: %s", held.identity, reason)
    return not reason


def _store_needed_by(held: HeldGroup) -> str:
    """NCCL connects lazily, through the store of the generation that built the group."""
    return held.instance.partition("/")[0] if held.identity.backend == "nccl" else ""

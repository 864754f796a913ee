"""Which groups may outlive a recovery. One member decides this for all, from their offers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from meshkeeper_proto.protocol.messages import Traffic


@dataclass(frozen=True, slots=True)
class Offer:
    """A survivor's word that it still has an instance of a group, and what it started on it."""

    instance: str
    traffic: Traffic


def why_not_keep(offers: Sequence[Offer], size: int) -> str | None:
    """None for a quiet group that all of its members still have."""
    if len(offers) != size:
        return f"{len(offers)} of its {size} members still have it"
    if len({offer.instance for offer in offers}) > 1:
        return "its members have different instances"
    if len({offer.traffic.collectives for offer in offers}) > 1:
        return "a collective was started by only some members"
    if sum(offer.traffic.balance for offer in offers) % 2**64:
        return "a send or a receive has no counterpart"
    return None

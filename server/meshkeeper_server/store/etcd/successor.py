"""A standby's offer to take over from a leader that clients can't reach.

A standby sends each client on to the leader, and normally never sees it again. One that keeps
seeing clients puts its address in the successor key. That deposes nobody: the leader decides, in
`leader/isolation.py`. While the key exists, only that standby may be elected.
"""

from __future__ import annotations

import secrets
import time

from aetcd import rpc

from .client import Member
from .layout import Layout, created_at, put

# This is longer than a lease, so that a leader that has died is replaced without any offer.
OFFER_AFTER_SECONDS = 5.0
# A client spends 2 s on each try at a leader that is cut off, and may take turns among standbys.
_GAP_SECONDS = 6.0
_LEASE_SECONDS = 4
_CALL_SECONDS = 1.0


class TakeoverOffer:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._term = 0
        self._lease_id = 0
        # These are the times of a run of redirects: its first, its last, and the last one that
        # made or renewed the offer.
        self._first = self._last = self._kept_for = -_GAP_SECONDS

    def note_redirect(self) -> None:
        now = time.monotonic()
        if now - self._last > _GAP_SECONDS:
            self._first = now
        self._last = now

    def keep_up(self, member: Member, advertise: str, term: int) -> None:
        """Make or renew the offer to the leader of `term`. Without clients, it runs out."""
        if term != self._term:
            self._term, self._first, self._lease_id = term, time.monotonic(), 0
        if self._last == self._kept_for or self._last - self._first < OFFER_AFTER_SECONDS:
            return
        self._kept_for = self._last
        if self._lease_id and member.renew(self._lease_id, _CALL_SECONDS) > 0:
            return
        self._lease_id = 0
        layout = self._layout
        if member.read(layout.successor, _CALL_SECONDS).count:
            return
        lease_id = secrets.randbits(62) + 1
        member.grant(lease_id, _LEASE_SECONDS, _CALL_SECONDS)
        offer = rpc.TxnRequest(
            compare=[created_at(layout.leader, term), created_at(layout.successor, 0)],
            success=[put(layout.successor, advertise.encode(), lease_id)],
        )
        if member.txn(offer, _CALL_SECONDS).succeeded:
            self._lease_id = lease_id

"""Who leads: the coordinator whose lease holds the leader key.

Leases are renewed on threads, so a busy event loop doesn't cost a coordinator its term. One that
is stuck for good does.
"""

from __future__ import annotations

import contextlib
import logging
import secrets
import threading
import time
from collections.abc import Callable
from typing import Any

import grpc
from aetcd import rpc

from meshkeeper_proto.model.text import printable

from ..base import FORMAT_VERSION, LeadershipLostError, StoreError
from .client import Cluster, Member, RefusedError, UnreachableError
from .layout import Layout, created_at, delete, found, put
from .successor import TakeoverOffer

# A lease must outlast an election inside etcd, which takes up to 2 s by default.
LEASE_SECONDS = 4
STUCK_SECONDS = 60.0
_RENEW_SECONDS = 0.5
_CALL_SECONDS = 1.0
_PAUSE_SECONDS = 0.1
_COMPLAIN_SECONDS = 10.0
# These refusals mean that the flags are wrong, so retrying is of no use.
_FATAL = (
    grpc.StatusCode.INVALID_ARGUMENT,
    grpc.StatusCode.PERMISSION_DENIED,
    grpc.StatusCode.UNIMPLEMENTED,
)

log = logging.getLogger(__name__)


class Lease:
    """The right to write, from a won election until it ends. An ended lease never revives."""

    def __init__(self, revision: int, expires: float) -> None:
        self.revision = revision
        """The etcd revision at which the leader key was created. Every write compares it."""
        self.loop_ran_at = time.monotonic()
        """When the event loop last showed that it runs."""
        self._expires = expires
        self._ended = threading.Event()
        self._lock = threading.Lock()
        self._reason = ""

    def held(self) -> bool:
        if time.monotonic() >= self._expires:
            self.end("its lease in etcd ran out")
        elif time.monotonic() > self.loop_ran_at + STUCK_SECONDS:
            self.end(f"it was stuck for {STUCK_SECONDS:g} s")
        return not self._ended.is_set()

    def extend(self, expires: float) -> None:
        with self._lock:
            self._expires = max(self._expires, expires)

    def confirm(self, leader: Any) -> None:
        """Raise unless the leader key, as just read, is still this lease's."""
        if leader is None or leader.create_revision != self.revision:
            raise self.end("its leader key in etcd is gone")

    def end(self, reason: str) -> LeadershipLostError:
        """End the lease. Returns an error with the reason for which it first ended."""
        self._reason = self._reason or reason
        self._ended.set()
        return LeadershipLostError(f"this coordinator no longer leads: {self._reason}")

    def pause(self, seconds: float) -> None:
        self._ended.wait(seconds)


class Election:
    def __init__(self, cluster: Cluster, layout: Layout) -> None:
        self.problem = ""
        self.offer = TakeoverOffer(layout)
        self._cluster = cluster
        self._layout = layout
        self._lease: Lease | None = None
        # The id is chosen here, not by etcd, so that a lease whose grant timed out can be revoked.
        self._lease_id = 0
        self._retired = False
        self._other_leader = ""
        self._other_leader_seen = 0.0
        self._complained = -_COMPLAIN_SECONDS

    def other_leader(self) -> str:
        """The address of another coordinator that was seen to lead within a lease, or ""."""
        return (
            self._other_leader if time.monotonic() - self._other_leader_seen < LEASE_SECONDS else ""
        )

    def try_to_lead(self, advertise: str) -> Lease | None:
        """Try once to become the leader. If that fails, wait a moment and return None."""
        try:
            self._resign()
            lease = self._claim_leader_key(advertise)
        except (UnreachableError, RefusedError) as error:
            if isinstance(error, RefusedError) and error.code in _FATAL:
                raise
            self.problem = str(error)
            if time.monotonic() - self._complained > _COMPLAIN_SECONDS:
                self._complained = time.monotonic()
                log.warning("%s; trying again", error)
            time.sleep(_PAUSE_SECONDS)
            return None
        self.problem = ""
        return lease

    def give_way(self) -> None:
        """End the lease if a standby offers to take over."""
        with contextlib.suppress(StoreError):
            offer = found(self._cluster.best().read(self._layout.successor, _CALL_SECONDS))
            if offer and self._lease:
                standby = printable(offer.value.decode(errors="replace"))
                log.warning(
                    "no client reaches this coordinator, while they keep coming to %s, so it "
                    "steps down. Check the network and --advertise.",
                    standby,
                )
                self._lease.end(f"it gave way to {standby}")

    def retire(self) -> None:
        """Stop for good. Another thread may be in `try_to_lead`."""
        self._retired = True
        # If no member answers, the lease runs out by itself.
        for _ in self._cluster.members:
            with contextlib.suppress(StoreError):
                self._resign()

    def _resign(self) -> None:
        """Give the leader key up, if this coordinator might have it."""
        if self._lease:
            self._lease.end("it stepped down")
        if lease_id := self._lease_id:
            self._cluster.best().revoke(lease_id, _CALL_SECONDS)
            self._lease_id = 0

    def _claim_leader_key(self, advertise: str) -> Lease | None:
        layout, member = self._layout, self._cluster.best()
        reply = member.read(layout.leader, _CALL_SECONDS)
        leader = found(reply)
        # After a restart, the key may still hold our own address. Don't redirect clients to it.
        address = leader.value.decode(errors="replace") if leader else ""
        self._other_leader = "" if address == advertise else address
        self._other_leader_seen = time.monotonic()
        if leader:
            self.offer.keep_up(member, advertise, leader.create_revision)
            member.await_change(layout.leader, reply.header.revision, _CALL_SECONDS)
            return None
        reply = member.read(layout.successor, _CALL_SECONDS)
        if (successor := found(reply)) and successor.value != advertise.encode():
            member.await_change(layout.successor, reply.header.revision, _CALL_SECONDS)
            return None

        version = found(member.read(layout.format, _CALL_SECONDS))
        if version:
            _check_format(version.value)
        started = time.monotonic()
        lease_id = self._lease_id = secrets.randbits(62) + 1
        seconds = member.grant(lease_id, LEASE_SECONDS, LEASE_SECONDS / 2)
        if self._retired:  # `retire` may have revoked the lease before etcd granted it.
            return None
        same_format = rpc.Compare(
            key=layout.format,
            target=rpc.Compare.MOD,
            mod_revision=version.mod_revision if version else 0,
        )
        claim = rpc.TxnRequest(
            compare=[created_at(layout.leader, 0), same_format],
            success=[
                put(layout.leader, advertise.encode(), lease_id),
                put(layout.format, b"%d" % FORMAT_VERSION),
                delete(layout.successor),
            ],
        )
        reply = member.txn(claim, LEASE_SECONDS / 2)
        if not reply.succeeded:
            return None
        lease = self._lease = Lease(reply.header.revision, started + seconds)
        # Finding out that a member is frozen could take as long as the lease, so renew on all.
        for each in self._cluster.members:
            _start(self._renew, each, lease, lease_id)
        _start(self._watch_leader_key, lease)
        return lease

    def _renew(self, member: Member, lease: Lease, lease_id: int) -> None:
        while lease.held():
            # Counted from before the call, the lease runs out for us before it does in etcd.
            sent = time.monotonic()
            try:
                seconds = member.renew(lease_id, _CALL_SECONDS)
            except StoreError as error:
                self.problem = str(error)
                lease.pause(_PAUSE_SECONDS)
                continue
            if seconds > 0:
                lease.extend(sent + seconds)
            lease.pause(_RENEW_SECONDS)

    def _watch_leader_key(self, lease: Lease) -> None:
        """End the lease as soon as its key is gone, whoever removed it."""
        key = self._layout.leader
        while lease.held():
            with contextlib.suppress(StoreError):
                member = self._cluster.best()
                reply = member.read(key, _CALL_SECONDS)
                lease.confirm(found(reply))
                member.await_change(key, reply.header.revision, _CALL_SECONDS)
            lease.pause(_PAUSE_SECONDS)


def _start(work: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=work, args=arguments, name="etcd-lease", daemon=True).start()


def _check_format(version: bytes) -> None:
    if not version.isdigit() or int(version) > FORMAT_VERSION:
        raise StoreError(
            f"the store in etcd has format {printable(version.decode(errors='replace'), 20)}, and "
            f"this release reads up to {FORMAT_VERSION}: upgrade meshkeeper"
        )

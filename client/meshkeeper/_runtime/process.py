"""What a process's clients share: one membership, and one request at a time."""

from __future__ import annotations

import atexit
import ctypes
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
import torch.distributed as dist

from meshkeeper_proto.errors import InvalidConfigError, MeshkeeperError
from meshkeeper_proto.model.mesh import Mesh
from meshkeeper_proto.transport.dialing import Credentials, Dialer

from .._arguments import settings
from .._health.watching.crashes import fatal_exception
from .._torch import backends, devices, recorder
from . import launch, slow_exit, tcp_store
from .default_group import WorldSettings
from .membership import Caller, Membership

FORKED = (
    "a forked child can't use its parent's job. Look up what it needs, such as its ranks, "
    "before the fork."
)


class Process:
    """Serialises the calls that can block. Returning a cached group is not one of them.

    A signal handler or a finalizer runs in the middle of whatever its thread was doing, which may
    be such a call. It can't wait for that call, which resumes only when the handler returns. Nor
    can it go ahead, and take apart what the call is using. So its work is put off until the
    interrupted call ends.
    """

    def __init__(self, forked_from_worker: bool = False) -> None:
        self.clients: dict[Caller, Any] = {}
        """The open ones, oldest first."""
        self.making_client = threading.RLock()
        """Held by a call on the class while it makes the process-wide client."""
        self.membership: Membership | None = None
        """Set from the start of a join."""
        self.forked_from_worker = forked_from_worker
        self._request_lock = threading.RLock()
        self._deferred: deque[Callable[[], object]] = deque()

    @property
    def interrupts_a_call(self) -> bool:
        """Whether this thread is inside a client already, further up its stack."""
        return _is_mine(self._request_lock) or self._interrupts_the_driver

    @property
    def _interrupts_the_driver(self) -> bool:
        membership = self.membership
        return membership is not None and _is_mine(membership.driver.lock)

    @contextmanager
    def request(self) -> Iterator[None]:
        """Wait until no other call that can block is under way, and keep the others out."""
        if self.interrupts_a_call:
            raise MeshkeeperError(
                "a signal handler can't make a request while its thread is inside a client's call. "
                "Set a flag in the handler, and make the request after it has returned."
            )
        try:
            with self._request_lock:
                try:
                    yield
                finally:
                    self._leave_if_stale()
        finally:
            self.run_deferred()

    def defer(self, action: Callable[[], object]) -> None:
        """Run `action`, as a request, when the interrupted call has ended."""
        self._deferred.append(action)

    def run_deferred(self) -> None:
        """Every call that takes a lock ends with this."""
        if self._deferred and not self.interrupts_a_call:
            with self.request():
                while self._deferred:
                    self._deferred.popleft()()

    def run_deferred_unless_busy(self) -> None:
        """For a call that must not wait for a request. That does the work itself, as it ends."""
        if self._deferred and not self.interrupts_a_call and self._request_lock.acquire(False):
            try:
                while self._deferred:
                    self._deferred.popleft()()
            finally:
                self._request_lock.release()

    def close(self, caller: Caller) -> None:
        """End a client's request, and drop its holds. The last client leaves the job."""
        caller.closed = True
        membership = self.membership
        if membership:
            membership.driver.wake()
        if not self.interrupts_a_call:
            with self.request():
                self._remove(caller)
            return
        self.defer(lambda: self._remove(caller))
        is_last = caller in self.clients and all(other.closed for other in list(self.clients))
        if membership and is_last and not self._interrupts_the_driver:
            # The handler may end the process without returning, which would look like a crash.
            membership.driver.connection.close()

    def on_default_group_destroyed(self) -> None:
        """Let go at once: our references would keep the old store, and its keys, on its port."""
        if membership := self.membership:
            membership.driver.wake()
        if self.interrupts_a_call:
            self.defer(self._leave_if_stale)
        elif self._request_lock.acquire(blocking=False):  # Else the request does it, as it ends.
            try:
                self._leave_if_stale()
            finally:
                self._request_lock.release()
            self.run_deferred()

    def join(
        self,
        caller: Caller,
        arguments: settings.Arguments,
        job: str | None,
        mesh: str = "",
        definition: Mesh | None = None,
        in_loop: bool = False,
    ) -> tuple[Membership, str]:
        """Join `job`, unless the process is in one already. Call it within `request`.

        A mesh that the join is for is checked first. Also returns the client's type of device.
        With `in_loop`, `attempts()` waits for the other ranks itself, once it has set its terms.
        """
        if self.forked_from_worker:  # gRPC's threads are gone, and its sockets are the parent's.
            raise MeshkeeperError(FORKED)
        self._leave_if_stale()
        if self.membership:
            _check_same(self.membership, arguments)
        known = None
        if dist.is_initialized():
            known = settings.Place(dist.get_rank(), dist.get_world_size())
        is_spare = arguments.spare and self.membership is None
        if is_spare and known:
            raise InvalidConfigError(
                "a spare has no rank, so it can't have a default group. Leave out "
                "init_process_group, and let MeshClient make it."
            )
        if arguments.spare:
            place = known or settings.Place(0, 1)
        else:
            place = settings.place(arguments.rank, arguments.world_size, known)
        if definition and not is_spare:
            definition.fit(place.world_size)
        device = torch.device(arguments.device or backends.default_device())
        devices.select(device, None if arguments.spare else place.rank)
        if self.membership:
            return self.membership, device.type
        if job is None:
            raise InvalidConfigError(
                "the client has no job: pass job=, set MESHKEEPER_JOB, or get a mesh first"
            )
        dialer = Dialer(
            arguments.addresses or settings.addresses(None), Credentials.from_environment()
        )
        world = None if known else _world_settings(arguments, device.type)
        if is_spare:
            claim = launch.spare_claim(job)
        else:
            claim = launch.claim(job, place, caller.seconds, caller.cancelled)
        membership = self.membership = Membership(
            claim, dialer, world, self.on_default_group_destroyed
        )
        try:
            if not (in_loop and world):
                membership.join(caller, "" if definition else mesh)
        except BaseException:
            self._leave()
            raise
        return membership, device.type

    def _remove(self, caller: Caller) -> None:
        if self.clients.pop(caller, None) is None:
            return
        if not self.clients:
            self._leave()
        elif self.membership:
            if self.membership.links:
                self.membership.links.release(caller)
            with self.membership.releasing() as registry:
                registry.release_all(caller)

    def _leave(self) -> None:
        membership, self.membership = self.membership, None
        if membership:
            membership.leave()
            session = membership.session
            if session.watched and session.footing.has_stood:
                slow_exit.note_departure(
                    session.claim, membership.driver.connection.dialer.addresses
                )

    def _leave_if_stale(self) -> None:
        if self.membership and self.membership.stale:
            self._leave()


def _is_mine(lock: threading.RLock) -> bool:
    # What `Condition` asks too. A flag of our own could not be set in one step with the lock.
    return bool(lock._is_owned())  # type: ignore[attr-defined]


def _world_settings(arguments: settings.Arguments, device: str) -> WorldSettings:
    backend = backends.resolve(arguments.backend, device)
    return WorldSettings(backend, arguments.group_timeout, settings.switch("MESHKEEPER_KEEP_NCCL"))


def spare_has_no_rank(job: str) -> MeshkeeperError:
    return MeshkeeperError(
        f"this process is a spare of {job}, and has no rank until attempts() gives it one. "
        "Ask for meshes and groups inside `with attempt:`."
    )


def _check_same(membership: Membership, arguments: settings.Arguments) -> None:
    job, addresses = membership.session.claim.job, membership.driver.connection.dialer.addresses
    if arguments.job not in (None, job) or arguments.addresses not in (None, addresses):
        raise InvalidConfigError(
            f"this process belongs to {job} at {','.join(addresses)}, so it can't join "
            f"{arguments.job or job} at {','.join(arguments.addresses or addresses)}. "
            "A process has one job at a time: close its other clients first, or call "
            "torch.distributed.destroy_process_group()."
        )
    if membership.session.claim.spare:
        raise spare_has_no_rank(job)
    if membership.default_group is None:
        raise MeshkeeperError(f"the recovery of {job} hasn't finished: call recover() again")


_current = Process()


def current() -> Process:
    return _current


def _after_fork() -> None:
    global _current
    # Leaked on purpose: freeing gRPC's or Gloo's objects would act on the parent's sockets.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(_current))
    _current = Process(_current.forked_from_worker or _current.membership is not None)


def at_exit() -> None:
    """Say goodbye. The groups stay, as they do in plain torch: later exit handlers may use them."""
    crashed = fatal_exception() is not None
    if membership := _current.membership:
        membership.watching.report(fatal_exception())
        membership.say_goodbye(died=crashed)
    if not crashed:
        tcp_store.finish_lingering()


os.register_at_fork(after_in_child=_after_fork)
atexit.register(at_exit)
# Many scripts make their default group before their client, so this is done on import.
with suppress(InvalidConfigError):  # The client raises it.
    if settings.watching():
        recorder.turn_on()

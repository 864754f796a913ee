"""One attempt: the user's training, from the set-up to the end or to the next failure."""

from __future__ import annotations

import enum
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

from meshkeeper_proto.errors import InvalidConfigError, InvalidMeshError, MeshkeeperError
from meshkeeper_proto.model.text import printable

from .._health.recovery import alarm, freeing
from .._protocol.requests import ANSWER_SECONDS
from .._runtime import process
from .._runtime.membership import Membership
from . import causes, handover, snapshot
from .copies import NO_COMMIT, Copies, Copy, Label
from .positions import MeshPosition, Target, axes_of
from .votes import Topic, Voters


class AttemptStage(enum.Enum):
    NEW = enum.auto()
    RUNNING = enum.auto()
    FINISHED = enum.auto()
    """All ranks got to the end."""
    GROWING = enum.auto()
    """All ranks left at one commit, to let spares in."""
    FAILED = enum.auto()
    """By a peer's failure."""
    RAISED = enum.auto()
    """With an exception that is the user's to handle."""


class LeaveToGrow(BaseException):
    """Carries a rank from `commit` to the end of `with attempt`, past any `except Exception`."""


class Attempt:
    """What `MeshClient.attempts` yields. Put all of the training inside `with attempt:`."""

    def __init__(self, number: int, membership: Membership, peers: Voters, copies: Copies) -> None:
        self.number = number
        """How many attempts this process has made before."""
        self.stage = AttemptStage.NEW
        self.failure = ""
        """What ended it, once it has `FAILED`. Not the exception, which would keep the model."""
        self.commits = 0
        """How many have returned."""
        self.voted_to_grow = False
        """In its last vote. If that failed, a faster rank may simply have left to grow."""
        self._membership, self._peers, self._copies = membership, peers, copies
        self._process = process.current()
        self._target: Target | None = None
        self._checked: set[snapshot.Spread] = set()
        self._handled_before: BaseException | None = None
        self._leaving_to_grow = False
        self._in_a_call = threading.Lock()

    def __enter__(self) -> Attempt:
        if self.stage is not AttemptStage.NEW:
            raise MeshkeeperError("an attempt can be entered once. The loop gives the next one.")
        self.stage, self._handled_before = AttemptStage.RUNNING, sys.exc_info()[1]
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if self._process is not process.current():  # A forked child that unwinds.
            return False
        try:
            if error is None:
                with self._call("the end of `with attempt`"):
                    freeing.check()
                    self._peers.vote(Topic.END)
                self.stage = AttemptStage.FINISHED
                self._membership.finish()
            return error is None or self._absorb(error)
        except BaseException as late:
            if self.stage is AttemptStage.RUNNING and self._absorb(late):
                return True
            raise
        finally:
            self._target = self._handled_before = None

    def commit(self, state: object = None) -> None:
        """Return only if every rank got here with no failed operation, and keep a copy of `state`.

        `state` is nested dicts, lists and tuples of tensors, DTensors and plain values. Without
        it, this is only a safe point. If the job can grow, all ranks leave the attempt here.
        """
        with self._call("commit"):
            copies, objection = self._copies, None
            label = Label(copies.newest.count + 1, self._generation())
            try:
                if state is not None:
                    self._copy(state, label)
            except (InvalidConfigError, InvalidMeshError) as error:
                objection = error
            freeing.check()
            topic = Topic.SAFE_POINT if state is None else Topic.COMMIT
            self.voted_to_grow = self._may_grow()
            try:
                (someone_stays,) = self._peers.vote(
                    topic, not self.voted_to_grow, objection=objection
                )
            except MeshkeeperError:
                if not self._peers.failure:  # All ranks know that this commit doesn't count.
                    self.voted_to_grow = False
                    copies.settle(copies.newest)
                raise
            self.commits += 1
            self.voted_to_grow = False
            if state is not None:
                copies.settle(label)
            if not someone_stays:
                self._leaving_to_grow = True
                raise LeaveToGrow

    def restore(self, mesh: DeviceMesh, replicated: str | Sequence[str] | None = None) -> Any:
        """A fresh copy of the newest commit that returned on any survivor. All ranks call it.

        A rank that lacks its shard gets it from one that differs only along the `replicated` dim
        or dims. DTensors are made again on `mesh`. If there was no commit, or some shard has no
        live copy, it returns None on every rank.
        """
        with self._call("restore"):
            copies, objection, offer = self._copies, None, {}
            try:
                target = Target.of(mesh, replicated, self._named_meshes())
                for held in copies.held:
                    offer[target.shard_at(target.counterpart(held.positions))] = held
            except InvalidMeshError as error:
                objection = error
            self._peers.vote(Topic.RESTORE, objection=objection)
            copy = state = None
            if copies.newest != NO_COMMIT:
                copy = handover.fetch(self._peers, copies, target.shard_at(target.position), offer)
            if copy:
                try:
                    state = snapshot.rebuild(copy.outline, copy.buffer, target)
                except InvalidMeshError as error:
                    objection = error
                self._peers.vote(Topic.RESTORE, objection=objection)
            self._target, self._checked = target, set()
            if copy:
                copy.positions = self._positions()  # It is this rank's own from now on.
                copies.keep([copy])
            return state

    def _may_grow(self) -> bool:
        """A frozen coordinator's offer stands for some seconds, until its connection times out.

        Ranks that left the attempt on it would wait for the next coordinator. So one rank makes
        sure that it answers. If it doesn't, that costs one wait, and training goes on.
        """
        membership = self._membership
        if not membership.may_grow or self._peers.rank != 0:
            return membership.may_grow
        if membership.session.call:  # Another thread's request, which may take long.
            return False
        with self._process.request():
            with membership.driver.changing() as session:
                session.ask_for_offer()
            membership.driver.wait_for(
                lambda: session.growth_offered or not session.online, ANSWER_SECONDS
            )
        return membership.may_grow

    def _copy(self, state: object, label: Label) -> None:
        parts = snapshot.Dissection(state, self._target, self._checked)
        size = parts.outline.size
        try:
            buffer = self._copies.take_buffer(size)
        except (OSError, OverflowError) as error:
            raise InvalidConfigError(
                f"the state can't be copied: there is no host memory for its {size} bytes ({error})"
            ) from error
        parts.write(buffer)
        self._copies.held.append(Copy(label, self._positions(), parts.outline, buffer))

    def _positions(self) -> tuple[MeshPosition, ...]:
        held = (MeshPosition(name, axes_of(mesh)) for name, mesh in self._named_meshes().items())
        return (self._target.position, *held) if self._target else tuple(held)

    def _named_meshes(self) -> dict[str, DeviceMesh]:
        with self._membership.driver.lock:
            held = self._membership.registry.meshes
            return {name: entry.mesh for (name, _), entry in held.items()}

    def _generation(self) -> int:
        joined = self._membership.session.joined
        return joined.number if joined else 0

    @contextmanager
    def _call(self, what: str) -> Iterator[None]:
        if self._process is not process.current():
            raise MeshkeeperError(process.FORKED)
        if self.stage is not AttemptStage.RUNNING:
            raise MeshkeeperError(f"call {what} inside `with attempt:`, on the current attempt")
        if self._process.membership is not self._membership:
            raise MeshkeeperError(
                f"this process left its job before {what}. Close the client, or destroy the "
                "default group, only after the loop."
            )
        if self._leaving_to_grow:  # The user's code caught it.
            raise LeaveToGrow
        if not self._in_a_call.acquire(blocking=False):
            raise MeshkeeperError(
                f"{what} came while another thread, or the code that a signal interrupted, was in "
                "commit or restore. All ranks must make these calls in one order."
            )
        try:
            # A buffer that was made in inference mode could not be written outside it.
            with torch.inference_mode(False), torch.no_grad():
                yield
        finally:
            self._in_a_call.release()

    def _absorb(self, error: BaseException) -> bool:
        """Whether the loop goes on after this exception."""
        if isinstance(error, LeaveToGrow):
            self.stage = AttemptStage.GROWING
        elif causes.is_from_a_peer(error, self._handled_before, freeing.may_have_rubbish()):
            self.stage, self.failure = AttemptStage.FAILED, describe(error)
        else:
            self.stage = AttemptStage.RAISED
        return self.stage is not AttemptStage.RAISED


def describe(error: BaseException) -> str:
    line = f"{type(error).__name__}: {error}".partition("\n")[0]
    return printable(line.removesuffix(alarm.ADVICE))  # The loop recovers by itself.

"""One attempt: the user's training, from the set-up to the end or to the next failure."""

from __future__ import annotations

import enum
import logging
import sys
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

from meshkeeper_proto.errors import InvalidConfigError, InvalidMeshError, MeshkeeperError
from meshkeeper_proto.model.text import printable, quoted

from .._health.recovery import freeing, taint
from .._protocol.requests import ANSWER_SECONDS
from .._runtime import process
from .._runtime.membership import Membership
from .._torch.patches import saves
from . import causes, entries, snapshot, state_dicts
from .copies import NO_COMMIT, Copies, Copy, Label, ReplicaComparison
from .entries import Checksums
from .positions import MeshPosition, Target, axes_of
from .replicas import Replicas
from .restoring import Merge, Restoration
from .votes import Topic, Voters

log = logging.getLogger("meshkeeper")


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
        """How many have counted."""
        self.has_restored = False
        self.failed_save: str | None = None
        """The folder of the save whose error ended it."""
        self.voted_to_grow = False
        """In its last vote. If that failed, a faster rank may simply have left to grow."""
        self._membership, self._peers, self._copies = membership, peers, copies
        self._process = process.current()
        self._target: Target | None = None
        self._host = membership.session.claim.host
        # Until `restore` names the replicated dims, all ranks are compared.
        self._replicas = Replicas(peers, self._host, [""] * peers.size)
        self._saves: list[Future[Any]] = []
        self._has_explained_staying = False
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
                    self._saves += saves.under_way()  # Closing the client would give them up.
                    self._await_saves()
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
            self._saves.clear()

    def commit(self, state: object = None, *, after: Future[Any] | None = None) -> None:
        """Return only if every rank got here with no failed operation, and keep a copy of `state`.

        `state` is nested dicts, lists and tuples of tensors, DTensors and plain values. At its top
        level it may have `Stateful` objects, whose `state_dict()` is kept. Without a state, this
        is only a safe point. If the job can grow, all ranks leave the attempt here.

        `after` is the future of an asynchronous save. Until it has succeeded on every rank, commits
        keep the earlier state, so that a failure leads to that save again.
        """
        with self._call("commit"):
            copies = self._copies
            label = copies.next_label(self._generation())
            try:
                counts = self._vote_on(state, label, after)
            except MeshkeeperError:
                if not self._peers.failure:  # All ranks know that this commit doesn't count.
                    self.voted_to_grow = False
                    copies.settle(copies.newest)
                raise
            grows, self.voted_to_grow = self.voted_to_grow, False
            copies.settle(label if counts and state is not None else copies.newest)
            if counts:
                self.commits += 1
            if grows:
                self._leaving_to_grow = True
                raise LeaveToGrow

    def restore(
        self,
        mesh: DeviceMesh,
        replicated: str | Sequence[str] | None = None,
        merge: Merge | None = None,
    ) -> Any:
        """A fresh copy of the newest commit that returned on any survivor. All ranks call it.

        A rank that lacks its shard gets it from one that differs only along the `replicated` dim
        or dims. DTensors are made again on `mesh`, and a `Stateful` object comes back as its
        `state_dict()`. If there was no commit, or some part has no live copy, it returns None on
        every rank.

        An entry that differed between the replicas comes back to its own rank. After a change of
        size, `merge(path, values)` gets its keys and the old replicas' values, in order, and
        returns this rank's. Without `merge` that is an error, and such a job doesn't grow.
        """
        with self._call("restore"):
            peers, copies, objection = self._peers, self._copies, None
            try:
                target = Target.of(mesh, replicated, self._named_meshes())
                restoration = Restoration(peers, copies, target, merge)
            except (InvalidConfigError, InvalidMeshError) as error:
                objection = error
            peers.vote(Topic.RESTORE, objection=objection)
            replicas = Replicas(peers, self._host, peers.gather(target.shard_at(target.position)))
            state = None
            if copies.newest != NO_COMMIT:
                state = restoration.run(replicas, self._positions(target))
            self._target, self._replicas, self._checked = target, replicas, set()
            copies.can_merge, self.has_restored = merge is not None, state is not None
            if state is not None and (age := copies.age) is not None:
                with self._membership.driver.changing() as session:
                    session.note_restored(age)
            return state

    def _vote_on(self, state: object, label: Label, save: Future[Any] | None) -> bool:
        """Whether the commit counts. It leaves `voted_to_grow` set only if all ranks voted so."""
        peers, replicas, copy, objection = self._peers, self._replicas, None, None
        checksums: Checksums = 0
        try:
            self._note_save(save)
            if state is not None and not self._saves:
                copy, checksums = self._copy(state_dicts.of_stateful_objects(state), label)
        except (InvalidConfigError, InvalidMeshError) as error:
            objection = error
        freeing.check()
        # What differed at the last commit most likely still does. If not, the next one can grow.
        self.voted_to_grow = self._may_grow(self._copies.differing)
        staying, imbalance, saving, failed_saves = peers.tally(
            Topic.SAFE_POINT if state is None else Topic.COMMIT,
            not self.voted_to_grow,
            replicas.imbalance(checksums),
            len(self._saves),
            sum(save.done() and save.exception() is not None for save in self._saves),
            objection=objection,
        )
        if copy and imbalance and not saving:
            if not replicas.alone:
                copy.mark_as_own(replicas.find_differing(checksums), checksums)
            replicas.deposit(self._copies, copy)
            self.voted_to_grow = not staying and self._may_grow(copy.comparison.differing)
            (staying,) = peers.tally(Topic.COMMIT, not self.voted_to_grow)
        self.voted_to_grow = not staying and not saving
        if failed_saves:
            self._await_saves()
        return not saving

    def _note_save(self, save: Future[Any] | None) -> None:
        """Leaves in `_saves` those that have not succeeded yet."""
        if not isinstance(save, Future | None):
            raise InvalidConfigError(
                "commit's `after` takes a Future, such as the result of async_save or its "
                f"upload_completion, not {quoted(save)}"
            )
        if save and save not in self._saves:
            self._saves.append(save)
        self._saves = [save for save in self._saves if not save.done() or save.exception()]

    def _await_saves(self) -> None:
        while self._saves:
            self._saves.pop().result()

    def _may_grow(self, differing: Sequence[entries.KeyPath]) -> bool:
        if not (self._membership.may_grow and differing and not self._copies.can_merge):
            return self._offer_stands()
        if not self._has_explained_staying:
            self._has_explained_staying = True
            log.warning(
                "%s could grow, but stays at %d ranks: restore was passed no `merge`, and these "
                "entries of the state differ between its replicas: %s",
                self._membership.session.claim.job,
                self._peers.size,
                entries.name_all(differing),
            )
        return False

    def _offer_stands(self) -> bool:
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

    def _copy(self, state: object, label: Label) -> tuple[Copy, Checksums]:
        copies, target, alone = self._copies, self._target, self._replicas.alone
        parts = snapshot.Dissection(state, target, self._checked)
        size = parts.outline.size
        try:
            buffer = copies.take_buffer(size)
        except (OSError, OverflowError) as error:
            raise InvalidConfigError(
                f"the state can't be copied: there is no host memory for its {size} bytes ({error})"
            ) from error
        parts.write(buffer, with_checksums=not alone)
        positions = self._positions(target)
        comparison = ReplicaComparison(positions, target.replicated if target else None)
        copy = Copy(label, positions, parts.outline, buffer, comparison)
        copies.held.append(copy)
        checksums = entries.checksums_of(parts.outline)
        if alone:  # With no replica to compare, what differed before the job shrank still does.
            copy.mark_as_own([p for p in copies.differing if entries.has(checksums, p)], checksums)
        return copy, checksums

    def _positions(self, target: Target | None) -> tuple[MeshPosition, ...]:
        held = (MeshPosition(name, axes_of(mesh)) for name, mesh in self._named_meshes().items())
        return (target.position, *held) if target else tuple(held)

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
            self.failed_save = saves.folder_that_failed(error)
        else:
            self.stage = AttemptStage.RAISED
        return self.stage is not AttemptStage.RAISED


def describe(error: BaseException) -> str:
    line = f"{type(error).__name__}: {error}".partition("\n")[0]
    return printable(line.removesuffix(taint.ADVICE))  # The loop recovers by itself.

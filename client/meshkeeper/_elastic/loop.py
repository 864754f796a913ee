"""The attempts of one worker, and the recoveries between them."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from torch.distributed import ProcessGroup

from meshkeeper_proto.errors import MeshkeeperError, RankLostError
from meshkeeper_proto.model.identity import Identity
from meshkeeper_proto.model.mesh import Mesh
from meshkeeper_proto.model.ranks import Ranks
from meshkeeper_proto.model.slices import Slices
from meshkeeper_proto.model.text import printable

from .._arguments.loop_arguments import LoopArguments
from .._runtime import leftovers, process
from .._runtime.builder import Want
from .._runtime.membership import Caller, Membership
from .._torch.patches import saves
from . import causes
from .attempt import Attempt, AttemptStage, describe
from .copies import NO_COMMIT, Copies, Label
from .tree import Tree
from .votes import Topic, Voters
from .warm_up import warm_up

log = logging.getLogger("meshkeeper")

_LANE, _PAIR_LANE = "meshkeeper-attempts", "meshkeeper-copies"

FAILURES_WITHOUT_PROGRESS = 10
"""With no `max_failures`, a job may fail this often in a row with no commit in between."""


@dataclass(slots=True)
class FailureCount:
    """The job's failures. Ranks compare counts as an attempt starts, so all give up together."""

    limit: int | None
    total: int = 0
    in_a_row: int = 0

    def add(self, job: str, failure: str) -> None:
        self.total, self.in_a_row = self.total + 1, self.in_a_row + 1
        if self.limit is None and self.in_a_row > FAILURES_WITHOUT_PROGRESS:
            why = f"{self.in_a_row} failures with no commit between them. Set max_failures for more"
        elif self.limit is not None and self.total > self.limit:
            why = f"failure number {self.total}, since max_failures is {self.limit}"
        else:
            log.warning("%s goes on after a failure: %s", job, failure)
            return
        raise MeshkeeperError(f"{job} gives up after {why}. The last was {failure}")


class Loop:
    """A client's loop. It outlasts a call of `attempts()`, so that the next has its commits."""

    def __init__(
        self,
        membership: Membership,
        caller: Caller,
        device: str,
        new_group: Callable[..., ProcessGroup],
    ) -> None:
        self.membership = membership
        self.arguments: LoopArguments | None = None
        """The arguments of the call that is under way."""
        self.incomplete: MeshkeeperError | None = None
        """Set if the last run only seems to have finished. The client raises it as it closes."""
        self._caller, self._device, self._new_group = caller, device, new_group
        self._process = process.current()
        self._job = membership.session.claim.job
        self._copies = Copies()
        self._last: Attempt | None = None
        self._in_step = True
        """Whether the ranks are known to be at the same point, so that they need no recovery."""

    def run(self, arguments: LoopArguments) -> Iterator[Attempt]:
        """Checks what it can at once, and not only when the first attempt is asked for."""
        if self._last and self._last.stage is AttemptStage.RUNNING:
            raise MeshkeeperError("attempts() can't be called inside `with attempt:`")
        if not (claim := self.membership.session.claim).spare:
            arguments.check_world(self._job, claim.world_size)
        if definition := self.membership.definitions.get(self._job):
            arguments.check_mesh(definition)
        self.membership.set_terms(arguments.shrink_after, arguments.min_world_size)
        leftovers.prepare_for_attempts()
        self.arguments, self.incomplete = arguments, None
        if definition:
            self._note_slices(definition)
        return self._attempts(arguments)

    def check_mesh(self, definition: Mesh) -> None:
        """Call it for each mesh that is asked for, before the mesh is fitted to the world."""
        if self.arguments is None or definition.name != self._job:
            return
        self.arguments.check_mesh(definition)
        slices, session = self._note_slices(definition), self.membership.session
        size = session.claim.world_size
        # The coordinator doesn't know a mesh yet when it starts a job without some of its ranks.
        if slices and size % slices.size and session.origin and size < session.origin.world_size:
            raise RankLostError(
                f"{self._job} has started with {size} of its {session.origin.world_size} ranks, "
                f"which don't make whole slices of {definition}"
            )

    def _note_slices(self, definition: Mesh) -> Slices | None:
        slices = Slices.of(definition)
        with self.membership.driver.lock:
            self.membership.session.amend(slices=slices)
        return slices

    def _attempts(self, arguments: LoopArguments) -> Iterator[Attempt]:
        failures, lost_save = FailureCount(arguments.max_failures), None
        if self.membership.default_group is None and self._last is None:
            warm_up(self._device)
        try:
            while peers := self._assemble(failures):
                number = self._last.number + 1 if self._last else 0
                attempt = self._last = Attempt(number, self.membership, peers, self._copies)
                del peers
                saves_before = saves.begun
                try:
                    with leftovers.in_attempt(self._device):
                        yield attempt
                except GeneratorExit:
                    self._note_leaving(attempt, arguments)
                    raise
                finally:
                    if attempt.commits:
                        with self.membership.driver.lock:
                            self.membership.session.note_commit()
                if attempt.commits or saves.begun > saves_before:
                    lost_save = None
                lost_save = attempt.failed_save or lost_save
                if self._is_finished(attempt, failures):
                    if lost_save and attempt.has_restored:
                        self._note_lost_save(lost_save)
                    return
            leftovers.end_as_spare()
        finally:
            if self.arguments is arguments:
                self.arguments = None
                self._copies.free_unused()

    def _assemble(self, failures: FailureCount) -> Voters | None:
        """Meet the other ranks, in a new generation if need be. None if the job has finished."""
        if self._last and self._last.stage not in (AttemptStage.NEW, AttemptStage.FINISHED):
            self._in_step = False
        while True:
            if (not self._in_step or self.membership.default_group is None) and not self._move(
                failures
            ):
                return None
            self._in_step = False
            try:
                peers = Voters(self._build_tree())
                newest, failures.total, failures.in_a_row = peers.vote(
                    Topic.START, self._copies.newest.as_number(), failures.total, failures.in_a_row
                )
            except Exception as error:
                if not causes.is_from_a_peer(error, None, results_in_doubt=False):
                    raise
                self._note_failure(failures, describe(error))
            else:
                self._copies.settle(Label.of_number(newest))
                if self._copies.newest == NO_COMMIT:  # A spare lacks nothing that its peers have.
                    with self.membership.driver.lock:
                        self.membership.session.on_probation = False
                self._in_step = True
                return peers

    def _build_tree(self) -> Tree:
        claim = self.membership.session.claim

        def new_family(ranks: list[int]) -> ProcessGroup:
            return self._new_group(ranks, backend="gloo", lane=_LANE, group_desc="attempts")

        return Tree(claim.rank, claim.world_size, new_family, self._pair_with)

    def _pair_with(self, peer: int) -> ProcessGroup:
        ranks = sorted((self.membership.session.claim.rank, peer))
        name = f"{_PAIR_LANE}-{ranks[0]}-{ranks[1]}"
        if (group := self.membership.unlisted.get(name)) is None:
            want = Want(Identity(Ranks.of(ranks), "gloo", lane=_PAIR_LANE), description="attempts")
            with self._process.request():
                group = self.membership.build_unlisted(self._caller, name, want)
        return group

    def _move(self, failures: FailureCount) -> bool:
        leftovers.free_memory(self._device)
        with self._process.request():
            try:
                copies = self._copies
                return self.membership.next_seat(
                    self._caller, bool(copies.held), copies.forbids_growth
                )
            finally:
                if self.membership.sat_out:
                    self._copies.forget()
                    failures.total = failures.in_a_row = 0  # Its new peers have the job's counts.

    def _is_finished(self, attempt: Attempt, failures: FailureCount) -> bool:
        if attempt.stage in (AttemptStage.NEW, AttemptStage.RUNNING):
            raise MeshkeeperError(
                "each attempt must be entered and left before the next is asked for: "
                "write `with attempt:` as the body of the loop"
            )
        if attempt.stage is AttemptStage.RAISED:
            raise MeshkeeperError(
                "the last attempt ended with an error that no peer had caused, so it is not tried "
                "again. Let that error leave the loop, or handle it inside `with attempt:`."
            )
        if attempt.commits:
            failures.in_a_row = 0
        if attempt.stage is AttemptStage.FAILED and not attempt.voted_to_grow:
            self._note_failure(failures, attempt.failure)
        return attempt.stage is AttemptStage.FINISHED

    def _note_failure(self, failures: FailureCount, failure: str) -> None:
        self.membership.report_failure(causes.is_timeout(failure))
        if self.membership.session.is_growing:
            log.warning("%s failed to grow, and goes on: %s", self._job, failure)
        else:
            failures.add(self._job, failure)

    def _note_leaving(self, attempt: Attempt, arguments: LoopArguments) -> None:
        if (
            attempt.stage in (AttemptStage.FAILED, AttemptStage.GROWING)
            and self.arguments is arguments
        ):
            self._mark_incomplete(
                f"the loop over attempts() was left before {self._job} had finished, so training "
                "is incomplete. Don't `break` or `return` after `with attempt:`; the loop ends "
                "by itself."
            )

    def _note_lost_save(self, folder: str) -> None:
        self._mark_incomplete(
            f"{self._job} has finished without its last checkpoint, {printable(folder)}: that save "
            "failed, and the job went on from the commit of the same step or a later one. Save "
            "before the step's commit, and pass the commit an asynchronous save as `after`."
        )

    def _mark_incomplete(self, why: str) -> None:
        """A generator that is being closed can't raise, and the code after the loop should run."""
        self.incomplete = MeshkeeperError(why)
        log.error("%s", why)

"""A worker that runs `attempts()`: the real session and flows, with stand-ins for torch."""

import math
from dataclasses import dataclass, field, replace

from meshkeeper._protocol import requests
from meshkeeper._protocol.states import Footing
from meshkeeper_proto.errors import MeshkeeperError, RankLostError
from meshkeeper_proto.model.slices import Slices
from meshkeeper_proto.protocol.messages import Terms
from tests.simulation.events import check
from tests.simulation.plans import JOB, group
from tests.simulation.process import Process

_STILL_SECONDS = 5.0
_FORM_SECONDS = 30.0
_REACH_SECONDS = 5.0


class Interrupted(Exception):
    """What torch raises out of a collective."""


class TimedOut(Interrupted):
    pass


@dataclass(eq=False)
class Peers:
    """The default group of one generation."""

    size: int
    rounds: dict = field(default_factory=dict)
    """By turn, what each rank has brought."""
    severed: bool = False


class Trainer(Process):
    def __init__(self, world, claim, launch, defect):
        super().__init__(world, claim, latest_start=1)
        self.launch, self.defect = launch, defect
        self.copy = None
        """The step of its last commit, and its place in a slice then."""
        self.error = None
        self._turn = 0
        self._blocked_since = None
        self._failures_in_a_row = 0

    def stop(self):
        self.state = "stopped"
        self.session.goodbye()
        for message in self.session.take_outbox():
            self.stream.up(message)
        self.stream.close()

    @property
    def is_paused(self):
        return self.clock.now < self._paused_until

    def _live(self):
        session = self.session
        try:
            if session.claim.spare:
                yield from self._run(requests.stand_by(session, self._patience))
            elif not self.world.joins_in_loop:
                yield from self._run(requests.join(session, self._patience, "", forms=True))
                self._stand()
            yield from self._until(bool, self.world.random.random())
            session.announce(Terms(self.plan.shrink_after, self.plan.min_world_size))
            yield from self._attempts()
            self.state = "finished"
        except MeshkeeperError as error:
            self.state, self.error = "failed", error
            self.world.on_exit(self)
        session.goodbye()

    def _attempts(self):
        session = self.session
        while True:
            if session.footing is not Footing.RUNNING:
                timeouts = self.plan.group_timeout, self.plan.timeout, session.terms.timed_out
                session.amend(has_state=bool(self.copy), hung_after=requests.hung_after(*timeouts))
                if not (
                    yield from self._run(requests.take_seat(session, self._patience, self._drop))
                ):
                    return
                self._stand()
            try:
                if (yield from self._attempt()):
                    session.announce(replace(session.terms, finished=True))
                    return
            except (Interrupted, RankLostError) as error:
                self.world.referee.on_failure()
                session.report_failure(isinstance(error, TimedOut))
                self._failures_in_a_row += not session.is_growing
                check(self._failures_in_a_row <= 10, "the job gave up after 11 failures")
                yield from self._until(bool, 2 * self.world.delay())
            self._sever()
            session.park(recovering=True)

    def _attempt(self):
        """Returns whether it got to the end."""
        session, mesh = self.session, self.plan.mesh
        session.amend(slices=Slices.of(mesh))
        if session.claim.world_size % self.plan.slice_size:
            raise RankLostError("the job has started with half a slice")
        claim, fitted = session.claim, mesh.fit(session.claim.world_size)
        wanted = [group(tuple(ranks.sequence())) for _, ranks in fitted.groups_of(claim.rank)]
        yield from self._run(
            requests.define_and_acquire(session, self._patience, JOB, mesh, wanted, "")
        )
        copies = list(filter(None, (yield from self._exchange(self.copy))))
        if self.defect == "raises":
            raise MeshkeeperError("a bug in the set-up")
        step = max((step for step, _ in copies), default=0)
        check(step >= self.world.newest_step.get(self.launch, 0), "training started over")
        place = self.plan.place(claim.rank, claim.world_size)
        self.copy = (step, place) if step else None
        session.on_probation &= bool(step)
        while step < self.plan.steps:
            yield from self._until(bool, self.world.random.uniform(0.5, 1.5))
            if self.defect == "fails":
                raise Interrupted
            yield from self._until(lambda: self.defect != "hangs", math.inf)
            step += 1
            self.copy = step, place
            if session.growth_offered and claim.rank == 0:
                session.ask_for_offer()
                yield from self._until(lambda: session.growth_offered, requests.ANSWER_SECONDS)
            grows = all((yield from self._exchange(session.growth_offered)))
            session.note_commit()
            self.world.newest_step[self.launch], self._failures_in_a_row = step, 0
            if grows:
                return False
        yield from self._exchange(None)
        self.world.is_over |= self.launch == "ours"
        return True

    def _drop(self):
        self.copy, self._failures_in_a_row = None, 0

    def _stand(self):
        if self.session.joined:
            self.session.stand(group(tuple(range(self.session.claim.world_size))))

    def _run(self, flow):
        answer = None
        try:
            while True:
                step, answer = flow.send(answer), None
                if isinstance(step, requests.Wait):
                    yield step.until
                elif isinstance(step, requests.OpenStore):
                    answer = f"pid-{self.session.claim.pid}:1"
                elif isinstance(step, requests.Form):
                    answer = yield from self._form(step.joined)
        except StopIteration as end:
            return end.value

    def _form(self, joined):
        self.world.referee.on_seated(self, joined)
        self._turn = 0
        if self.defect == "unreachable":
            yield from self._until(lambda: self.session.broken, _REACH_SECONDS)
            self.world.referee.on_failure()
            return RankLostError("rank 0's store can't be reached")
        brought = self._bring(None)
        yield from self._until(
            lambda: len(brought) == joined.world_size or self.session.broken, _FORM_SECONDS
        )
        if len(brought) == joined.world_size:
            return None
        del brought[self.session.claim.rank]
        self.world.referee.on_failure()
        return self.session.broken or RankLostError("not every rank connected in time")

    def _peers(self):
        joined = self.session.joined
        return self.world.peers.setdefault(joined.generation, Peers(joined.world_size))

    def _bring(self, value):
        self._turn += 1
        brought = self._peers().rounds.setdefault(self._turn, {})
        check(self.session.claim.rank not in brought, "two workers have one rank")
        brought[self.session.claim.rank] = value
        if len(brought) == self._peers().size:
            self.world.wake_all()
        return brought

    def _exchange(self, value):
        """A collective. On NCCL a dead peer is never noticed."""
        peers, members = self._peers(), self.world.members(self._generation())
        if peers.severed:
            raise Interrupted
        brought, self._blocked_since = self._bring(value), self.clock.now

        def broken():
            dead = any(member.state in ("dead", "failed") for member in members)
            return peers.severed or (dead and self.plan.notices_deaths)

        limit = self.plan.group_timeout
        yield from self._until(lambda: len(brought) == peers.size or broken(), limit)
        self._blocked_since = None
        if len(brought) < peers.size and not broken():
            raise TimedOut
        # A death in its last moments can fail a collective on some ranks only.
        if len(brought) < peers.size or (broken() and self.world.random.random() < 0.3):
            raise Interrupted
        return brought.values()

    def _sever(self):
        if self.session.joined and not self._peers().severed:
            self._peers().severed = True
            self.world.wake_all()

    def _watch(self):
        session = self.session
        if session.peers_recovering and session.footing is Footing.RUNNING:
            self._sever()
        suspects, session.suspects = session.suspects, []
        for suspect in suspects:
            missing = self.world.members(suspect.generation)[suspect.rank]
            since = self._blocked_since
            blocked = since is not None and self.clock.now > since + _STILL_SECONDS
            if missing.state != "running" or (suspect.lost and blocked and missing.is_paused):
                session.confirm(suspect)

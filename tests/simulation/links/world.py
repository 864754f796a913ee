"""Two or three jobs that want a link, through deaths, restarts, recoveries and failovers.

A further job keeps asking the first for a link of the same name, which it never gets.
"""

import itertools
import random
from dataclasses import dataclass

from meshkeeper._protocol.link_peers import SILENCE_SECONDS
from meshkeeper._protocol.states import Footing
from meshkeeper_proto.model.link import LinkDefinition, LinkSide
from meshkeeper_proto.model.ranks import Ranks
from meshkeeper_proto.protocol.messages import Claim
from meshkeeper_server.core.facts.link_status import LinkCondition
from tests.simulation.events import Clock, Violation, check
from tests.simulation.leader import Leader
from tests.simulation.links.member import Member
from tests.simulation.links.referee import LinkReferee

_TROUBLE_SECONDS = 40.0
_CALM_SECONDS = 120.0


@dataclass
class LinkPlan:
    kind: str
    timeout: float
    via_wire: bool


class LinkWorld:
    def __init__(self, seed, verbose):
        self.random, self.clock = random.Random(seed), Clock()
        self.trace = (lambda text: print(f"{self.clock.now:8.3f} {text}")) if verbose else None
        choice = self.random.choice
        self.plan = LinkPlan(choice(("coordinator", "members")), choice((4, 30)), seed % 4 == 0)
        self._slowest = choice((0.005, 0.3))
        self.numbers, self.hubs, self.paused = itertools.count(1), {}, set()
        self.referee, self.leader, self.launcher = (
            LinkReferee(self),
            Leader(self),
            self,
        )
        names = ["trainer", "engine", "scorer"][: choice((2, 3))]
        self.random.shuffle(names)
        ranks = (None, None, Ranks.of([0]), Ranks.of([1, 0]))
        self.link = LinkDefinition("w", tuple(LinkSide(n, choice(ranks)) for n in names), "gloo")
        self.jobs = {}
        self.leader.start()
        for name in names:
            self._launch(name)
        sides = LinkSide("trainer", Ranks.of([0])), LinkSide("stranger", None)
        Member(self, Claim("stranger", 0, 1, "node", 0), LinkDefinition("w", sides, "gloo"))

    def delay(self):
        return self.random.random() * self._slowest

    def run(self):
        troubles = [self._fail_over, self._cut_off, self._release]
        if self.plan.kind == "members":
            troubles += [self._restart, self._replace, self._pause]
        for _ in range(self.random.randrange(12)):
            self.clock.at(self.random.random() * _TROUBLE_SECONDS, self.random.choice(troubles))
        calm_at = _TROUBLE_SECONDS + 20
        while self.clock.now < calm_at or not self._is_linked():
            check(self.clock.now < calm_at + _CALM_SECONDS, "the link never came to stand")
            self.clock.step()

    def _is_linked(self):
        sides = ((side, self.jobs[side.job]) for side in self.link.sides)
        ends = [job[rank].end for side, job in sides for rank in side.among(len(job))]
        if not all(end and not end.peers.ended for end in ends):
            return False
        core = self.leader.core
        listed = core.links_of(core.active.keys() & {"engine"}, self.clock.now) if core else ()
        is_live = [link.condition for link in listed] == [LinkCondition.LIVE]
        return is_live and len({end.grant.id for end in ends}) == 1

    def _launch(self, name):
        side, launch = self.link.side(name), f"launch-{next(self.numbers)}"
        size = self.random.choice([size for size in (1, 2, 3) if side.fits(size)])
        self.jobs[name] = [self._start(name, rank, size, launch) for rank in range(size)]

    def _start(self, name, rank, size, launch):
        return Member(self, Claim(name, rank, size, "node", next(self.numbers), launch), self.link)

    def _anyone(self):
        return self.random.choice(self.jobs[self.random.choice(self.link.jobs)])

    # ---- Troubles

    def _fail_over(self):
        self.leader.crash(self.random.choice((0, 1, 12)), noticed_within=2)

    def _cut_off(self):
        self._anyone().cut_off(self.clock.now + self.random.choice((0, 2, 18)))

    def _release(self):
        if end := self._anyone().end:
            end.leave()

    def _pause(self):
        member, seconds = self._anyone(), self.random.choice((1, 3, 18))
        is_long = member in self.paused or seconds > SILENCE_SECONDS or self.paused
        self.paused.add(member)
        for end in member.ends if is_long else ():
            self.referee.excuse(end)
        member.pause(self.clock.now + seconds)

    def _restart(self):
        name = self.random.choice(self.link.jobs)
        for member in self.jobs[name]:
            member.kill()
        self._launch(name)

    def _replace(self):
        claim = self._anyone().session.claim
        job = self.jobs[claim.job]
        if all(m.session.footing is Footing.RUNNING and not m.must_recover for m in job):
            job[claim.rank].kill()
            for member in job:
                member.must_recover = True
                member.wake()
            job[claim.rank] = self._start(claim.job, claim.rank, len(job), claim.run_id)

    # ---- What the leader and the processes ask of a world of groups

    def workers_of(self, ids):
        return []

    def on_generation(self, *rosters):
        pass

    def wake_all(self):
        pass


def simulate(seed, verbose=False):
    world = LinkWorld(seed, verbose)
    try:
        world.run()
    except Violation as violation:
        raise Violation(f"seed {seed}, with --links: {violation}") from violation
    return world

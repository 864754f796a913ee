"""A schedule in which one rank stops for good, and what the coordinator must then say of it."""

from dataclasses import replace

from meshkeeper_proto.protocol import codec
from meshkeeper_proto.v1 import meshkeeper_pb2 as pb
from meshkeeper_server.core.state import Timing
from meshkeeper_server.core.status.snapshot import status_of
from tests.simulation.events import check, run_schedule
from tests.simulation.hangs.worker import WatchedWorker
from tests.simulation.launcher import Launcher
from tests.simulation.plans import JOB, make_plan
from tests.simulation.world import World

_TIMING = Timing()
_SLACK = 5.0
"""For reports, ticks and two rounds of probes."""
_SECONDS_JUDGED = 40.0
_SECONDS_BETWEEN_LOOKS = 0.5
_START = 1000.0
"""On a real clock, a time that was never set is long ago."""
_FOR_GOOD = 1e9


def simulate(seed, verbose=False):
    world = HungWorld(seed)
    name = f"seed {seed} ({world.plan.kind}, rank {world.rank} of {world.plan.size} {world.fault})"
    return run_schedule(world, name, verbose)


class PatientLauncher(Launcher):
    """It does nothing about a job once the fault has struck."""

    worker_class = WatchedWorker

    def on_exit(self, worker):
        if not self.world.culprit:
            super().on_exit(worker)


class HungWorld(World):
    def __init__(self, seed):
        super().__init__(seed)
        random, self.clock.now = self.random, _START
        while (plan := make_plan(random)).kind not in ("steady", "recover"):
            pass
        mishaps = [mishap for mishap in plan.mishaps if mishap in ("drop", "crash", "apply")]
        self.plan, self.definition = replace(plan, mishaps=mishaps), None
        self.launcher = PatientLauncher(self)
        self.fault = random.choice(("sleeps", "sleeps", "freezes", "dies", "does not exit"))
        self.rank = random.randrange(plan.size)
        self.collective_timeout = random.choice((15, 1800))
        self.culprit = None
        """The worker of that rank, once the fault has struck."""
        self.seen = set()
        """Each verdict that was judged, with the kind of wait that it ended in."""
        self._calls_before_sleep = random.randrange(len(plan.program) + 1)
        self._moved_at = _START

    def run(self):
        self.start()
        if self.fault in ("freezes", "dies"):
            self.clock.after(self.random.random() * self.busy_seconds, self._strike)
        self.clock.after(_SECONDS_BETWEEN_LOOKS, self._judge)
        while not self.launcher.finished and self.clock.now < self._due_at() + _SECONDS_JUDGED:
            self.clock.step()
        check(self.culprit or self.launcher.finished, "the job never finished")

    def note_movement(self):
        self._moved_at = self.clock.now

    def take_sleep(self, worker, fault):
        if self.fault == fault and worker.rank == self.rank and not self.culprit:
            self._calls_before_sleep -= 1
            if self._calls_before_sleep < 0 or fault == "does not exit":
                self._strike()
        return worker is self.culprit

    def _suffer(self, mishap):
        super()._suffer(mishap)
        if mishap == "drop" and not self.leader.latest:  # A lobby forgets those who leave it.
            self.note_movement()

    def _strike(self):
        victim = self.launcher.current[self.rank]
        if victim.state != "running":
            return
        if self.trace:
            self.trace(f"fault: {victim} {self.fault}")
        self.culprit, self.disturbed = victim, True
        self.note_movement()
        if self.fault == "dies":
            victim.kill()
        elif self.fault == "freezes":
            self.unreachable_until = _FOR_GOOD
            victim.pause(_FOR_GOOD)

    def _waiting(self):
        workers = self.launcher.current.values()
        return [w for w in workers if w.state == "running" and w is not self.culprit]

    def _due_at(self):
        """When the stated time is over."""
        waiting = self._waiting()
        is_training = waiting and all(worker.session.footing.has_stood for worker in waiting)
        limit = _TIMING.stall_after if is_training else _TIMING.start_exit_after
        since = max(self._moved_at, self.leader.started_at + _TIMING.takeover_grace)
        return since + limit + _SLACK

    def _are_right(self, culprits):
        """A rank whose Goodbye was dropped can't be told from one that has died."""
        has_exited = (self.launcher.current[rank].state != "running" for rank in culprits)
        return self.rank in culprits or ("drop" in self.plan.mishaps and any(has_exited))

    def _judge(self):
        self.clock.after(_SECONDS_BETWEEN_LOOKS, self._judge)
        if not (self.culprit and self.leader.core) or self.clock.now < self._due_at():
            return
        job = self.leader.core.view(JOB, self.clock.now)
        status = status_of(job, with_waits=True)
        if self._waiting() or job.generation:
            found = status.diagnosis
            check(found.verdict.is_hang, f"a job that can't move is {found.verdict.value}")
            ranks = found.culprit_ranks
            check(self._are_right(ranks), f"others are blamed: {ranks}")
            self.seen.add((found.verdict.value, found.last_wait))
        elif status.post_mortem:
            found = pb.Diagnosis.FromString(status.post_mortem)
            culprits = list(codec.read_some_ranks(found.culprit_ranks))
            is_true = self._are_right(culprits) or not culprits
            check(is_true, f"others are blamed after the end: {found.headline}")
            self.seen.add(("ended", "with a culprit" if culprits else "without one"))

"""One schedule: a plan, its workers and coordinator, and the promises that they must keep."""

from random import Random

from meshkeeper_server.core.durable import Activity, Tag
from meshkeeper_server.leader import records
from tests.simulation.events import Clock, check, run_schedule
from tests.simulation.launcher import Launcher
from tests.simulation.leader import Leader
from tests.simulation.plans import JOB, layout, make_plan, on_shared_cluster
from tests.simulation.referee import Referee
from tests.simulation.worker import Backend

_TIME_LIMIT = 900.0
_AMBUSHES = ("cut in a build", "pause in a collective")
_AT_ONCE = ("rival at once", *_AMBUSHES)


def simulate(seed, verbose=False):
    """Run one schedule, and return its world. A `Violation` names the seed."""
    world = World(seed)
    name = f"seed {seed} ({world.plan.kind}, {world.plan.size} ranks)"
    return run_schedule(world, name, verbose)


class World:
    def __init__(self, seed):
        self.random = Random(seed)
        self.plan = make_plan(self.random)
        if seed % 7 >= 3:
            self.plan = on_shared_cluster(self.plan, self.random)
        self.definition = layout(self.plan.size, 2, f"{JOB}/own") if seed % 3 == 2 else None
        """What the workers' code defines, unless they ask for the operator's mesh."""
        self.clock = Clock()
        self.trace = None
        self.leader = Leader(self)
        self.launcher = Launcher(self)
        self.referee = Referee(self)
        self.disturbed = False
        """A worker has died or was given up, so that collectives may fail."""
        self.unreachable_until = None
        """When the last cut or pause ends, if there was one."""
        self.offers = {}
        self.failed_builds = 0
        self.kept = 0
        self.met = False
        """The last collective is complete, and nobody would notice a death any more."""
        self._written_off = set()
        self._longest_delay = self.random.choice((0.002, 0.02, 0.2))
        self._backends = {}
        self._agreed = {}
        self._tags = {}
        self._acknowledged = None
        self._pin = None
        self._builds_to_fail = 0
        self._ambushes = []

    @property
    def busy_seconds(self):
        """About how long the program takes."""
        return (3 * self._longest_delay + self.plan.slowness / 4) * (len(self.plan.program) + 3)

    def start(self):
        self._seed_store()
        self.leader.start()
        self.leader.apply(layout(self.plan.size, 2), self._acknowledge)
        while self._acknowledged is None:
            self.clock.step()
        self.launcher.start()
        for mishap in self.plan.mishaps:
            when = self.random.random() * self.busy_seconds * self.random.choice((1, 1, 1, 3))
            when += self.random.choice((0, 0, 0, 2, 6))
            self.clock.after(0 if mishap in _AT_ONCE else when, self._suffer, mishap)

    def run(self):
        self.start()
        while not self.launcher.finished:
            check(self.clock.now < _TIME_LIMIT, "the job never finished")
            self.clock.step()
        record = self.leader.stored()[JOB]
        check(record.meshes[JOB].version >= self._acknowledged.version, "a definition was lost")
        for identity, tag in self._tags.items():
            check(record.tags[identity.key].name == tag, "a tag was lost")

    # ---- For the workers

    def delay(self):
        return self.random.random() * self._longest_delay

    def backend(self, name, identity):
        return self._backends.get(name) or self._backends.setdefault(name, Backend(name, identity))

    def wake_soon(self, workers):
        for worker in workers:
            self.clock.after(self.delay() / 4, worker.wake)

    def wake_all(self):
        self.wake_soon(w for w in self.launcher.workers.values() if w.state == "running")

    def workers_of(self, ids):
        return [self.launcher.workers[id_] for id_ in ids]

    def peers_of(self, worker):
        """The workers of its generation, by rank."""
        return self.workers_of(self.leader.rosters[worker.session.joined.generation])

    def write_off(self, worker):
        """From now on, the collectives of its generation fail as if it were dead."""
        self.disturbed = True
        self._written_off.add((worker.session.joined.generation, worker))
        self.wake_all()

    def has_dead_member(self, generation, backend):
        roster, workers = self.leader.rosters[generation], self.launcher.workers
        members = (workers[roster[rank]] for rank in backend.identity.ranks.sequence())
        return any(
            w.state in ("dead", "failed") or (generation, w) in self._written_off for w in members
        )

    def has_left(self, worker, generation):
        """Whether a worker will never again ask for a group in that generation."""
        return worker.state != "running" or generation in worker.left

    def has_had_a_rank(self, worker):
        return any(worker.session.worker_id in ids for ids in self.leader.rosters.values())

    def was_replaced(self, worker):
        return worker.session.joined and worker.session.worker_id not in self.leader.latest

    def take_build_failure(self):
        if not self._builds_to_fail:
            return False
        self._builds_to_fail -= 1
        self.failed_builds += 1
        return True

    def spring(self, ambush, worker):
        """Some mishaps wait for a moment that is too short for chance to hit it often."""
        ready = ambush in self._ambushes and self.launcher.is_current(worker)
        if ready and self.random.random() < 0.3:
            self._ambushes.remove(ambush)
            self._put_out_of_reach(worker, ambush)

    # ---- The promises

    def agree(self, what, worker, key, value):
        """All workers of a generation must see the same."""
        first = self._agreed.setdefault((what, worker.session.joined.generation, key), value)
        check(first == value, f"ranks disagree on {what}: {first} and {value}")

    def saw_generation(self, worker):
        joined = worker.session.joined
        first = self._agreed.setdefault(("generation", joined.number), joined.generation)
        check(first == joined.generation, f"there are two generations numbered {joined.number}")
        stored = self.leader.rosters.get(joined.generation)
        check(stored, "a generation was announced before it was stored")
        check(stored[worker.rank] == worker.session.worker_id, "a worker has another's seat")

    def saw_tag(self, identity, tag):
        if identity not in self._tags:
            stored = self.leader.stored()[JOB].tags.get(identity.key)
            check(stored and stored.name == tag, "a tag was granted that isn't the stored one")
        check(self._tags.setdefault(identity, tag) == tag, "a tag changed")

    def saw_mesh(self, worker, version):
        self.agree("the mesh", worker, JOB, version)
        # Survivors still have the old layout's state.
        if self.plan.kind == "recover" and worker in (self._pin or (None, ()))[1]:
            check(self._pin[0] == version, "a recovery changed the mesh")
        if not self._pin or self._pin[0] != version:
            self._pin = version, set()
        self._pin[1].add(worker)

    def saw_kept(self, backend):
        self.kept += 1
        started = {backend.started[rank] for rank in backend.identity.ranks.sequence()}
        check(len(backend.entered) == backend.identity.ranks.size, "a half-built group was kept")
        check(max(started) - min(started) <= 1, "a group with a stray operation was kept")

    # ---- Mishaps

    def _seed_store(self):
        """Some tags are stored under names that no derivation would give."""
        wanted = [i for op in self.plan.program if op[0] == "get" for i in op[1]]
        old = [Tag(identity, f"old-{identity.key}") for identity in wanted[:1]]
        self.leader.write(records.encode({JOB: [*old, Activity(False, 0.0)]}))

    def _acknowledge(self, version):
        self._acknowledged = version

    def _suffer(self, mishap):
        random = self.random
        victim = self.launcher.current[random.randrange(self.plan.size)]
        if self.trace:
            self.trace(f"mishap: {mishap} ({victim})")
        if mishap == "crash":
            self.leader.crash(random.choice((0.01, 0.5, 3)), random.choice((0.01, 0.01, 1, 5)))
        elif mishap == "apply":
            self.leader.apply(layout(self.plan.size, random.randint(1, 4)), self._acknowledge)
        elif mishap == "fail a build":
            self._builds_to_fail += 1
        elif mishap == "drop":
            # Drops in a row would be a cut.
            if victim.stream and self.clock.now > victim.last_drop + 5:
                victim.last_drop = self.clock.now
                victim.stream.cut()
        elif mishap == "kill":
            self.launcher.kill(victim)
        elif mishap == "stray":
            self.launcher.start_stray(victim.rank)
        elif mishap in ("rival", "rival at once"):
            self.launcher.start_rival()
        elif mishap in _AMBUSHES:
            self._ambushes.append(mishap)
        else:
            self._put_out_of_reach(victim, mishap)

    def _put_out_of_reach(self, victim, mishap):
        until = self.clock.now + self.random.uniform(1, 15)
        if self.trace:
            self.trace(f"mishap: {mishap} ({victim}) until {until:.3f}")
        self.unreachable_until = max(until, self.unreachable_until or 0)
        (victim.cut_off if mishap.startswith("cut") else victim.pause)(until)
        if mishap == "long freeze":
            self.launcher.give_up_on(victim)

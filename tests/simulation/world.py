"""One schedule: a plan, its workers and coordinator, and the promises that they must keep."""

from random import Random

from meshkeeper_server.core.durable import Activity, Tag
from tests.simulation.events import Clock, Violation, check
from tests.simulation.leader import Leader
from tests.simulation.plans import JOB, layout, make_plan
from tests.simulation.worker import Backend, Worker

_TIME_LIMIT = 900.0


def simulate(seed, verbose=False):
    """Run one schedule, and return its world. A `Violation` names the seed."""
    world = World(seed)
    if verbose:
        world.trace = lambda text: print(f"{world.clock.now:8.3f} {text}")
        world.trace(world.plan)
    try:
        world.run()
    except Exception as error:
        raise Violation(
            f"seed {seed} ({world.plan.kind}, {world.plan.size} ranks), "
            f"at {world.clock.now:.2f} s: {error!r}"
        ) from error
    return world


class World:
    def __init__(self, seed):
        self.random = Random(seed)
        self.plan = make_plan(self.random)
        self.definition = layout(self.plan.size, 2, f"{JOB}/own") if seed % 3 == 2 else None
        """What the workers' code defines, unless they ask for the operator's mesh."""
        self.clock = Clock()
        self.trace = None
        self.leader = Leader(self)
        self.workers = []
        """All that were ever started."""
        self.current = {}
        self.disturbed = False
        """A worker was killed, so that errors about lost ranks can be true."""
        self.offers = {}
        self.failed_builds = 0
        self.kept = 0
        self.met = False
        """The last collective is complete, and nobody would notice a death any more."""
        self._by_id = {}
        self._longest_delay = self.random.choice((0.002, 0.02, 0.2))
        self._backends = {}
        self._agreed = {}
        self._tags = {}
        self._acknowledged = None
        self._pin = None
        self._builds_to_fail = 0
        self._attempt = 0
        self._restarting = False

    def run(self):
        self._seed_store()
        self.leader.start()
        self.leader.apply(layout(self.plan.size, 2), self._acknowledge)
        while self._acknowledged is None:
            self.clock.step()
        for rank in range(self.plan.size):
            self._start(rank)
        busy = (3 * self._longest_delay + self.plan.slowness / 4) * (len(self.plan.program) + 3)
        for mishap in self.plan.mishaps:
            when = self.random.random() * busy * self.random.choice((1, 1, 1, 3))
            self.clock.after(when + self.random.choice((0, 0, 0, 2, 6)), self._suffer, mishap)
        while not all(worker.state == "finished" for worker in self.current.values()):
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
        self.wake_soon(worker for worker in self.workers if worker.state == "running")

    def has_dead_member(self, generation, backend):
        if not self.disturbed:
            return False
        roster = self.leader.rosters[generation]
        members = backend.identity.ranks.sequence()
        return any(self._by_id[roster[rank]].state in ("dead", "failed") for rank in members)

    def take_build_failure(self):
        if not self._builds_to_fail:
            return False
        self._builds_to_fail -= 1
        self.failed_builds += 1
        return True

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
        self.leader.write({JOB: [*old, Activity(False, 0.0)]})

    def _start(self, rank):
        self.current[rank] = Worker(self, rank, self._attempt)
        self.workers.append(self.current[rank])
        self._by_id[self.current[rank].session.worker_id] = self.current[rank]

    def _acknowledge(self, version):
        self._acknowledged = version

    def _suffer(self, mishap):
        random = self.random
        victim = self.current[random.randrange(self.plan.size)]
        if self.trace:
            self.trace(f"mishap: {mishap} ({victim})")
        if mishap == "crash":
            self.leader.crash(random.choice((0.01, 0.5, 3)), random.choice((0.01, 0.01, 1, 5)))
        elif mishap == "apply":
            self.leader.apply(layout(self.plan.size, random.randint(1, 4)), self._acknowledge)
        elif mishap == "fail a build":
            self._builds_to_fail += 1
        elif mishap == "drop":
            # Drops in a row could outlast the grace, and the loss would then be no false error.
            if victim.stream and self.clock.now > victim.last_drop + 5:
                victim.last_drop = self.clock.now
                victim.stream.cut()
        elif victim.state == "running" and not self.met:
            self._kill(victim)

    def _kill(self, victim):
        self.disturbed = True
        victim.kill()
        if self.plan.kind == "recover":
            self.clock.after(self.random.choice((0.01, 1, 5)), self._start, victim.rank)
        elif not self._restarting:
            self._restarting = True
            self.clock.after(self.random.choice((0.01, 1, 5)), self._restart)

    def _restart(self):
        """A new attempt, which overlaps with the old one's end. Its run id tells them apart."""
        self._restarting = False
        self._attempt += 1
        for rank, old in list(self.current.items()):
            self.clock.after(self.random.random() * 3, self._end, old)
            self._start(rank)

    def _end(self, worker):
        if worker.state == "running":
            worker.kill()

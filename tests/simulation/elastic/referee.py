"""Judges each roster of an elastic job, from what it knows of the workers and not of the core."""

from meshkeeper_server.core.durable import Roster
from tests.simulation.events import check


class Referee:
    def __init__(self, world):
        self.world, self.plan, self.clock = world, world.plan, world.clock
        self.sizes = []
        self.spares_seated = 0
        self._bad_spares_seated = 0
        self._banished = set()
        self._trouble_since = None

    def on_failure(self):
        if self._trouble_since is None:
            self._trouble_since = self.clock.now

    def on_seated(self, worker, joined):
        members, claim = self.world.members(joined.generation), worker.session.claim
        check(members[claim.rank] is worker, "a worker has another's seat")
        check(len(members) == claim.world_size, "ranks disagree on the size")
        host = f"pid-{members[0].session.claim.pid}:1"
        check(joined.store_address == host, "the store is not rank 0's")

    def on_generation(self, workers, before):
        """The roster has reached the disk. None stands for an evicted worker."""
        if None in workers:
            self._banished.update(set(before) - set(workers))
            return
        check(not self._banished.intersection(workers), "a replaced worker got a rank again")
        check(len({worker.launch for worker in workers}) == 1, "a stranger got a seat")
        if workers[0].launch != "ours":
            return
        for worker in workers:
            if worker.session.claim.spare:
                self.spares_seated += 1
                self._bad_spares_seated += worker.defect == "raises"
                self.world.spring(worker)
        check(self._bad_spares_seated <= 6, "a bad spare was seated again and again")
        self.sizes.append(len(workers))
        check(len(self.sizes) == 1 or self.world.disturbed, "a healthy job was interrupted")

    def on_effects(self, effects):
        if effects.bug:
            raise effects.bug
        for write in effects.writes:
            if isinstance(write, Roster):
                before = self.world.workers_of(self.world.leader.latest)
                self._check_roster(self.world.workers_of(write.workers), before)

    def _check_roster(self, workers, before):
        plan, size = self.plan, len(workers)
        check(plan.min_world_size <= size <= plan.size, f"a world of {size}")
        if None in workers or not before or not set(workers) & set(before):
            return
        # Until the ranks of a job that started without some have asked for their mesh, nobody
        # knows how large a slice is.
        check(size % plan.slice_size == 0 or size == len(before), f"{size} ranks split a slice")
        survivors = {w: rank for rank, w in enumerate(before) if w and w.session.footing.is_parked}
        if size < len(before):
            check(plan.shrink_after is not None, "it shrank without leave")
            waited = self.clock.now - self._trouble_since if self._trouble_since else 0
            # A job goes on at once after it has failed to grow, or without a failing rank.
            is_at_once = any(w.session.is_growing or w.defect == "fails" for w in survivors)
            # The coordinator may hear of a death a moment before the survivors are freed.
            check(waited + 8 >= plan.shrink_after or is_at_once, "it shrank too soon")
        for rank, worker in enumerate(workers):
            moved = survivors.get(worker, rank) != rank
            needless = size == len(before) or (
                plan.mesh.shape[0] == -1 and worker.copy and survivors.get(worker, size) < size
            )
            check(not (moved and needless), f"{worker} was moved for nothing")
        holders = [w for w in survivors if w.copy and w.stream and not w.stream.is_cut]
        holders = [worker for worker in holders if not worker.defect]
        held = {plan.place(survivors[w], len(before)) for w in holders}
        kept = {plan.place(survivors[w], len(before)) for w in workers if w in survivors and w.copy}
        check(held <= kept, "the last copy of a shard was left without a rank")

    def _ignore(self, *arguments):
        pass

    on_cut = on_disconnect = on_message = after_message = on_new_leader = _ignore

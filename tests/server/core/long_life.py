"""Takes one job through every event that concerns all its ranks, and measures the core's steps."""

import random
from dataclasses import replace

from meshkeeper_proto.model.identity import Identity
from meshkeeper_proto.model.mesh import Dim, Mesh
from meshkeeper_proto.model.ranks import Ranks
from meshkeeper_proto.protocol import messages as m
from meshkeeper_server.core.coordinator import Coordinator
from meshkeeper_server.core.state import Stream

JOB = "huge"
NODE = 8
_TERMS = m.Terms(shrink_after=0.0, has_state=True)


def longest_steps(size, timing, cost_of):
    """Yields each event's name, and the most that `cost_of(function, *arguments)` said of it."""
    life = _Life(size, timing, cost_of)
    for event in life.events():
        yield event, life.most
        life.most = 0


class _Life:
    def __init__(self, size, timing, cost_of):
        self.size, self.cost_of = size, cost_of
        self.core = Coordinator([], 0.0, timing)
        self.now, self.most, self.count = 0.0, 0, 0

    def events(self):
        size = self.size
        self.core.apply([Mesh(JOB, (Dim("dp", -1), Dim("tp", NODE)))], self.now)
        first, *_ = self.launch(range(0, size, 2))
        self.say(first, m.Inquire(1))
        yield "Saying who is missing from a launch"
        self.launch(range(1, size, 2))
        self.start(generation=1, size=size)
        yield "Forming a generation"

        everyone = Identity(Ranks.of(range(size)), "gloo", lane="all")
        self.all_say(self.seats(), m.Acquire(2, ((everyone, 0),)))
        self.all_say(self.seats(), m.Report((m.GroupState(everyone, 1, m.Phase.LIVE),)))
        yield "Granting a group of all ranks"

        self.hang(self.seats()[::2], everyone.ranks)
        yield "Finding that one half of the ranks waits for the other"

        for odd in self.seats()[1::2]:
            pair = Identity(Ranks.of([odd.claim.rank - 1, odd.claim.rank]), "gloo")
            self.say(odd, m.Acquire(4, ((pair, 0),)))
        self.hang(self.seats()[:1], Ranks.of(random.Random(0).sample(range(size), size)))
        yield "Finding that one rank waits for all others, while half of them ask for groups"
        self.say(self.seats()[0], m.MeshRequest(5, JOB, Mesh(JOB, (Dim("other", -1),))))
        assert self.job.generation.conflicts
        self.all_say(self.seats()[1::2], m.Inquire(4, withdraw=True))
        yield "Refusing another definition of a mesh meanwhile"

        self.add_spares(NODE)
        self.say(self.seats()[1], m.Goodbye(died=True))
        self.recover(everyone)
        self.start(generation=2, size=size)
        yield "Replacing a dead rank with a spare"

        self.call(self.core.evict, JOB, 1, 0, self.now)
        self.settle()
        self.launch([1])
        self.recover(everyone)
        self.start(generation=3, size=size)
        yield "Evicting a rank, which is started again"

        self.all_say(self.seats()[::2], m.Acquire(3, ((everyone, 0),)))
        for seat in self.seats()[1::2]:
            self.call(self.core.on_disconnect, seat.stream, [seat], self.now)
        self.settle(10)
        yield "Losing every other rank"
        self.recover(everyone)
        self.start(generation=4, size=size // 2)
        yield "Shrinking to half the size"

        self.launch(range(1, size // 2, 2)[NODE:])
        self.add_spares(size // 2)
        assert self.job.generation.growth_offered
        yield "Taking in spares and restarted ranks, and offering to grow"
        self.recover(everyone)
        self.start(generation=5, size=size)
        yield "Growing back"

        self.recover(everyone, replace(_TERMS, finished=True))
        self.all_say(self.seats(), m.Goodbye())
        assert self.job.generation is None
        yield "Ending"

    @property
    def job(self):
        return self.core.view(JOB, self.now)

    def seats(self):
        return [seat for seat in self.job.generation.seats if seat.stream]

    def launch(self, ranks):
        claim = m.Claim(JOB, 0, self.size, "", 0)
        return self.arrive(replace(claim, rank=rank, launch_rank=rank) for rank in ranks)

    def hang(self, workers, members):
        generation, pending = self.job.generation, (m.Operation("all_reduce", 1),)
        stuck = (m.Position("group", "", members, 1, pending, pending, 10.0),)
        self.all_say(workers, m.Progress(generation.roster.id, 0, stuck))
        while generation.diagnosis is None:
            assert self.now < 1000
            self.settle()
        self.settle(20)
        self.all_say(workers, m.Progress(generation.roster.id))
        assert generation.diagnosis is None

    def add_spares(self, count):
        self.arrive([m.Claim(JOB, 0, 1, "", 0, spare=True)] * count)

    def arrive(self, claims):
        workers = []
        for claim in claims:
            self.count += 1
            own = replace(claim, host=f"node-{self.count // NODE}", pid=self.count)
            stream, hello = Stream(), m.Hello(1, own, join=m.Join(1, "node-0:1"))
            self.call(self.core.on_message, stream, self.count, hello, self.now)
            self.finish()
            workers.append(stream.workers[self.count])
        self.settle()
        return workers

    def start(self, generation, size):
        roster = self.job.generation.roster
        assert (roster.number, len(roster.workers)) == (generation, size)
        self.hello(report=m.Report(standing=True), terms=_TERMS)

    def recover(self, held, terms=_TERMS):
        fits = held.ranks.size == len(self.job.generation.seats)
        states = (m.GroupState(held, 1, m.Phase.LIVE, traffic=m.Traffic(1, 0)),) * fits
        report, join = m.Report(states, standing=True), m.Join(1, "node-0:1")
        self.hello(parked=True, recovering=True, join=join, report=report, terms=terms)

    def hello(self, **fields):
        """One half says it well before the other."""
        roster, seats = self.job.generation.roster, self.seats()
        for half in (seats[::2], seats[1::2]):
            for seat in half:
                hello = m.Hello(seat.epoch + 1, seat.claim, roster.id, **fields)
                self.say(seat, replace(hello, generation_number=roster.number))
            self.settle()

    def all_say(self, workers, message):
        for worker in workers:
            self.say(worker, message)
        self.settle()

    def say(self, worker, message):
        self.call(self.core.on_message, worker.stream, worker.id, message, self.now)
        self.finish()

    def finish(self):
        while self.core.is_unfinished(JOB):
            self.call(self.core.carry_on, JOB, self.now)

    def settle(self, seconds=1):
        for _ in range(2 * seconds):
            self.now += 0.5
            self.job.next_review = 0.0
            self.call(self.core.on_tick, self.now)
            self.call(self.core.take_effects)
            while self.core.unfinished:
                self.call(self.core.carry_on, JOB, self.now)
                self.call(self.core.take_effects)

    def call(self, function, *arguments):
        self.most = max(self.most, self.cost_of(function, *arguments))

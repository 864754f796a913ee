"""Tells the core a story, one event at a time, and keeps what each worker heard."""

from collections import defaultdict
from itertools import count

from meshkeeper_proto.model.identity import Identity
from meshkeeper_proto.model.mesh import Dim, Mesh
from meshkeeper_proto.model.ranks import Ranks
from meshkeeper_proto.protocol import messages as m
from meshkeeper_server.core.coordinator import Coordinator
from meshkeeper_server.core.state import Stream, Timing
from meshkeeper_server.core.status.snapshot import status_of
from meshkeeper_server.leader import records
from tests.support.accounts import check_writes


def group(*ranks, lane="", backend="gloo"):
    return Identity(Ranks.of(ranks), backend, lane=lane)


def mesh(name="job-42", **sizes):
    return Mesh(name, tuple(Dim(dim, size) for dim, size in sizes.items()))


class Story:
    def __init__(self, timing=None):
        self.timing = timing or Timing()
        self.now = 0.0
        self.disk = {}
        self.ids = count(1)
        self.expects_bugs = False
        self.events = []
        self.quota = None
        """Of the streams that open from now on."""
        self.restart()

    def restart(self):
        self.core = Coordinator(records.decode(self.disk).values(), self.now, self.timing)
        self.inboxes = defaultdict(list)

    def settle(self):
        for job, effects in self.core.take_effects().items():
            batch = records.encode({job: effects.writes})
            for key in [key for key in self.disk if batch.drop and key.startswith(batch.drop)]:
                del self.disk[key]
            self.disk.update(batch.put)
            self.events += effects.events
            check_writes(effects.writes, self.now)
            if effects.bug and not self.expects_bugs:
                raise effects.bug
            for _, worker, message in effects.sends:
                self.inboxes[worker].append(message)

    def wait(self, seconds):
        for _ in range(round(seconds * 10)):
            self.now += 0.1
            self.core.on_tick(self.now)
            self.settle()

    def apply(self, *meshes):
        results = self.core.apply(meshes, self.now)
        self.settle()
        return [(stored.version, changed) for stored, changed in results]

    def worker(self, rank, size, job="job-42", **launch):
        return Actor(self, m.Claim(job, rank, size, f"node-{rank}", 100 + rank, **launch))

    def join(self, size, job="job-42", store="", **launch):
        workers = [self.worker(rank, size, job, **launch) for rank in range(size)]
        for worker in workers:
            worker.join(store=store)
        self.wait(0.1)
        for worker in workers:
            worker.joined()
        return workers

    def job(self, name="job-42"):
        return self.core.view(name, self.now)

    def status(self, name="job-42"):
        return status_of(self.job(name), with_waits=True)


class Actor:
    def __init__(self, story, claim):
        self.story, self.claim = story, claim
        self.id = next(story.ids)
        self.stream = Stream(quota=story.quota)
        self.generation = ""
        self.request = self.epoch = self.turn = self.number = 0

    def send(self, message):
        self.story.now += 0.001
        self.story.core.on_message(self.stream, self.id, message, self.story.now)
        self.story.settle()

    def hello(self, *states, **fields):
        self.epoch += 1
        report = m.Report(tuple(m.GroupState(*state) for state in states), standing=True)
        fields = {"report": report, "generation_number": self.number, **fields}
        self.send(m.Hello(self.epoch, self.claim, self.generation, **fields))

    def join(self, store="", mesh="", **fields):
        self.request += 1
        self.hello(join=m.Join(self.request, store, mesh), **fields)

    def joined(self):
        (joined,) = self.heard(m.Joined)
        self.generation, self.number, self.turn = joined.generation, joined.number, 0
        return joined

    def recover(self):
        self.heard(m.Recovering)
        self.join(parked=True, recovering=True)

    def reconnect(self, *states, **fields):
        self.stream = Stream(quota=self.story.quota)
        self.hello(*states, **fields)

    def disconnect(self):
        workers = list(reversed(self.stream.workers.values()))
        self.story.core.on_disconnect(self.stream, workers, self.story.now)
        self.story.settle()

    def leave(self):
        self.send(m.Goodbye())

    def ask(self, name="job-42", definition=None, groups=(), again=False, template=""):
        self.request += not again
        self.turn += not again
        wants = tuple((identity, 0) for identity in groups)
        self.send(
            m.MeshRequest(self.request, name, definition, self._site(), self.turn, wants, template)
        )

    def acquire(self, *identities, consumed=0, mesh=""):
        self.request += 1
        wants = tuple((identity, consumed) for identity in identities)
        self.send(m.Acquire(self.request, wants, mesh, self._site(), self.turn))

    def report(self, *state):
        self.send(m.Report((m.GroupState(*state),), standing=True))

    def time_out(self):
        self.send(m.Inquire(self.request, withdraw=True))

    def heard(self, kind=None):
        """Takes all that it was told since the last look, which must be of this kind."""
        messages = self.story.inboxes.pop(self.id, [])
        assert all(isinstance(message, kind or object) for message in messages), messages
        return messages

    def grants(self):
        return [(g.key, g.n) for message in self.heard(m.Grants) for g in message.grants]

    def error(self, kind, ranks=None):
        (failure,) = self.heard(m.Failure)
        assert type(failure.error) is kind, failure
        assert ranks in (None, failure.error.ranks), failure.error.ranks
        return str(failure.error)

    def version(self):
        (reply,) = self.heard(m.MeshReply)
        return reply.mesh.version

    def _site(self):
        return f"train.py:{10 * self.claim.rank + self.request}"

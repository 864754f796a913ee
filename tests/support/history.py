"""Days of failures, told to the real core at speed, and a coordinator that starts from them."""

import asyncio
import random
import time
from dataclasses import replace

from meshkeeper_proto.protocol import messages as m
from meshkeeper_server.core.coordinator import Coordinator
from meshkeeper_server.core.state import Stream, Timing
from meshkeeper_server.leader import records
from meshkeeper_server.store.base import Batch
from meshkeeper_server.store.sqlite import SqliteStore

DAY = 86_400.0


def simulate(job, days, failures, hosts=10_000):
    """The stored values of a job of two ranks that has failed so often, and ended just now."""
    chance, now, writes = random.Random(job), time.time() - days * DAY, []
    core = Coordinator([], now, Timing())

    def send(stream, worker, message):
        core.on_message(stream, worker, message, now)

    def settle():
        effects = core.take_effects()[job]
        assert effects.bug is None
        writes.extend(effects.writes)

    for number in range(failures):
        stream, ids, end = Stream(), (2 * number + 1, 2 * number + 2), now + days * DAY / failures
        claim = m.Claim(job, 0, 2, "", 1)
        for rank, worker in enumerate(ids):
            host = f"gpu-{chance.randrange(hosts):05}.cluster.example"
            hello = m.Hello(1, replace(claim, rank=rank, host=host), join=m.Join(1), watched=True)
            send(stream, worker, hello)
        settle()
        now += 30
        send(stream, ids[0], m.Progress(core.records[job].roster.id, has_operated=True))
        settle()
        now = end - chance.uniform(1, min(600, (end - now) / 2))
        if chance.random() < 0.3:
            site = f"train/model.py:{chance.randrange(1000)} in forward"
            send(stream, ids[1], m.Crash("ValueError: a bad batch", (site,), site))
        send(stream, ids[1], m.Goodbye(died=True))
        send(stream, ids[0], m.Crash("RuntimeError: Connection closed by peer", secondary=True))
        send(stream, ids[0], m.Goodbye())
        settle()
        now = end
    # Only the last value of each key stays in a store, and no key that is dropped matters here.
    return dict(records.encode({job: writes}).put)


def fill_store(folder, values):
    """Make the store that a `Server` in this folder opens."""

    async def write():
        store = SqliteStore(folder / "meshkeeper.db")
        await store.campaign("")
        await store.commit(Batch(put=values))
        await store.close()

    folder.mkdir(parents=True, exist_ok=True)
    asyncio.run(write())

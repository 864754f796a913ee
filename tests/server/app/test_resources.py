import asyncio
import gc
import resource
import sys
import weakref
from collections import Counter

import pytest

from meshkeeper_server.app.resources import collect_garbage
from tests.support.servers import Server


class Cycle:
    def __init__(self):
        self.me = self


async def rounds(count=10):
    for _ in range(count):
        await asyncio.sleep(0)


@pytest.mark.parametrize("cause", ["ranks", "stored"])
def test_garbage_goes_at_once_if_young_and_if_old_when_nothing_explains_the_heap(cause):
    async def story():
        has = Counter({cause: 10**9})
        collecting = collect_garbage(lambda: has["ranks"], lambda: has["stored"], period=0)
        collector = asyncio.create_task(collecting)
        await rounds()
        young = weakref.ref(Cycle())
        await rounds()
        assert young() is None

        job = Cycle()
        job.state = [object() for _ in range(2 * sys.getallocatedblocks())]
        old = weakref.ref(job)
        await rounds()
        del job
        await rounds(2000)
        assert old() is not None, "the heap was walked although its size is explained"
        has.clear()
        await rounds(2000)
        assert old() is None
        collector.cancel()

    gc.collect()  # Earlier tests' garbage would count as the heap that has to double.
    asyncio.run(story())
    assert gc.isenabled()
    assert gc.get_freeze_count() == 0


@pytest.mark.parametrize(("made_per_round", "scans"), [(10, 4), (20_000, 20)])
def test_new_objects_are_scanned_more_often_in_a_burst(made_per_round, scans):
    async def story():
        collector = asyncio.create_task(collect_garbage(lambda: 0, lambda: 0, period=0))
        await rounds(1)
        kept, before = [], gc.get_stats()[-1]["collections"]
        for _ in range(20):
            kept.append([Cycle() for _ in range(made_per_round)])
            await rounds(1)
        collector.cancel()
        return gc.get_stats()[-1]["collections"] - before

    assert asyncio.run(story()) == scans


@pytest.mark.skipif(sys.platform != "linux", reason="reads another process's limits")
def test_the_server_raises_its_descriptor_limit(tmp_path):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard - 1, hard))
    try:
        with Server(tmp_path) as server:
            assert resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE) == (hard, hard)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))

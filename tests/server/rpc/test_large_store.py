"""An operator's call takes a large store in steps. This counts lines, and never times them."""

import asyncio
from collections import Counter

import grpc

from meshkeeper_server.core import remains, steps
from meshkeeper_server.core.state import Timing
from meshkeeper_server.leader import fairness
from meshkeeper_server.leader.term import Term
from meshkeeper_server.monitoring.metrics import Metrics
from meshkeeper_server.rpc import service as rpc_service
from meshkeeper_server.rpc.service import Service, handlers
from meshkeeper_server.security.tokens import Tokens
from meshkeeper_server.store import EtcdAccess, open_store
from tests.support.archives import operators_calls
from tests.support.calls import Operator, line
from tests.support.lines import lines_run

TOKENS = f"""
{"o" * 20}
{"a" * 20} jobs=job-* max-meshes=9999
{"j" * 20} jobs=j* max-ranks=1
"""


async def longest_steps(folder, size, monkeypatch):
    """The most lines that one of the event loop's callbacks ran, during each call."""
    store = open_store(f"sqlite:{folder / f'{size}.db'}", EtcdAccess())
    await store.campaign("127.0.0.1:1")
    (folder / "tokens").write_text(TOKENS)
    service = Service(store, Tokens(folder / "tokens"))
    service.term = await Term.start(store, Metrics(), Timing(takeover_grace=1000, step_budget=16))
    running = asyncio.create_task(service.term.run())
    server = grpc.aio.server(handlers=[handlers(service)])
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    operator, applier, joiner = (Operator(address, token=letter * 20) for letter in "oaj")
    calls = dict(operators_calls(operator, size, size))
    calls["the first apply under a quota"] = lambda: applier.apply(line("job-0"))
    calls["the first launch under a quota"] = lambda: joiner.run_job("job-1", "lane")
    await server.start()
    most, run = Counter(), asyncio.Handle._run
    for name, call in calls.items():

        def counted(handle, name=name):
            most[name] = max(most[name], lines_run(run, handle))

        with monkeypatch.context() as patches:
            patches.setattr(asyncio.Handle, "_run", counted)
            await asyncio.to_thread(call)
        await service.term.at_rest(["large"])
    assert len(await asyncio.to_thread(operator.jobs)) == size + 1
    assert len(await asyncio.to_thread(operator.get, "groups", "large")) == 2 * size
    await server.stop(0)
    running.cancel()
    await store.close()
    return most


def test_no_step_of_a_call_grows_with_the_store(tmp_path, monkeypatch):
    monkeypatch.setattr(steps, "_PIECE", 32)
    monkeypatch.setattr(remains, "_PIECES_PER_TICK", 32)
    monkeypatch.setattr(fairness.with_pauses, "__defaults__", (64, 0.0))
    monkeypatch.setattr(fairness, "_SLICE_SECONDS", 0.0001)
    monkeypatch.setattr(rpc_service, "_PAGE_BYTES", 512)
    small, large = (asyncio.run(longest_steps(tmp_path, n, monkeypatch)) for n in (300, 1300))
    assert len(large) == 13
    # A few steps copy or test every job's name.
    assert {call: (small[call], n) for call, n in large.items() if n > small[call] + 4 * 1000} == {}

"""The output of an operation that was aborted reaches no file, no commit and no link."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.checkpoint as dcp
from torch import save

from tests.client.kit import device, on_both_backends, tensor
from tests.client.links.kit import PAIR, as_job, share
from tests.support.waiting import wait_until

SOCKETS = {"STANDIN_SOCKETS": "1"}
UNWRITTEN = -1


def gather(step):
    gathered = tensor([UNWRITTEN] * dist.get_world_size())
    dist.all_gather_into_tensor(gathered, tensor([step]))
    return gathered


def engine(me, backend=None, last=3):
    """Returns all that it receives."""
    client, received = as_job("engine"), []
    while last not in received:
        buffer = tensor([0]) if backend is None else torch.tensor([0])
        try:
            dist.broadcast(buffer, group=client.link("weights", PAIR, backend), group_src=0)
        except RuntimeError:
            continue
        received.append(buffer.item())
    return received


@pytest.mark.nccl
@pytest.mark.parametrize("first", ["file", "link", "commit"])
def test_an_attempt_ends_before_it_can_use_an_aborted_gather(server, ranks, first):
    def trainer(me):
        client, uses = as_job("trainer"), []
        for attempt in client.attempts(shrink_after=0):
            with attempt:
                mesh = client.get_mesh("trainer", (-1,), ("dp",))
                state = attempt.restore(mesh, "dp") or {"step": 0, "gathered": tensor([0])}
                assert state["gathered"].tolist() == [state["step"]]
                for step in range(state["step"] + 1, 4):
                    group = client.link("weights", PAIR)
                    if (me.rank, step) == (1, 2):
                        me.die()
                    gathered = gather(step)[:1]
                    if first == "commit":
                        attempt.commit({"step": step, "gathered": gathered})
                    if me.rank == 0:
                        if first == "link":
                            dist.broadcast(gathered, group=group, group_src=0)
                        uses.append(gathered.cpu().numpy())
                        if first != "link":
                            dist.broadcast(gathered, group=group, group_src=0)
                    attempt.commit({"step": step, "gathered": gathered})
        return attempt.number, np.concatenate(uses).tolist()

    trainers, engines = ranks.start(trainer, 2, env=SOCKETS), ranks.start(engine, 1)
    attempts, used = trainers.results(dead=[1])[0]
    assert attempts == 1 and set(used) == {1, 2, 3}
    assert set(engines.results()[0]) == {1, 2, 3}


@pytest.mark.nccl
@pytest.mark.parametrize("aborter", ["client", "torch"])
def test_no_thread_of_a_script_that_checks_gets_the_garbage_out(server, ranks, aborter):
    def trainer(me):
        client = as_job("trainer")
        group, good = client.link("weights", PAIR, "gloo"), me.folder / "good.pt"
        save(gather(1), me.folder / f"{me.rank}.pt" if me.rank else good)
        client.check(all_ranks=True)
        me.sync()
        if me.rank == 1:
            me.die()

        def on_device(use):
            torch.cuda.set_device(device())
            use()

        def in_a_handler():
            try:
                raise KeyError("which has nothing to do with it")
            except KeyError:
                np.save(me.folder / "array", [float(gathered[0])])

        uses = [
            lambda: save({"weights": [gathered]}, good),
            lambda: save(gathered.cpu(), good),
            lambda: dist.broadcast(gathered[:1].cpu(), group=group, group_src=0),
        ]
        if aborter == "client":
            uses.append(lambda: np.save(me.folder / "array", gathered.cpu().numpy()))
        else:  # As if a thread held the GIL, so that torch's watchdog is the first to abort.
            client._membership._own_world.failure_monitor.stop(None)
        gathered = gather(2)
        with ThreadPoolExecutor(len(uses)) as pool:
            blocked = [pool.submit(on_device, use) for use in uses]
            if aborter == "client":
                with pytest.raises(RuntimeError, match="can't be trusted"):
                    in_a_handler()
        # A script that has caught the error may still try an emergency save.
        for use in uses:
            with pytest.raises(RuntimeError):
                use()
        with pytest.raises(dcp.CheckpointException):
            dcp.save({"weights": gathered}, checkpoint_id=me.folder / "dcp", no_dist=True)
        assert not (me.folder / "dcp" / ".metadata").exists()
        assert all(isinstance(use.exception(), RuntimeError) for use in blocked)
        assert torch.load(good, "cpu").tolist() == [1, 1]
        assert not (me.folder / "array.npy").exists()
        me.signal("refused")
        client.recover()
        save(gathered := gather(3), good)
        dist.broadcast(gathered[:1].cpu(), group=client.link("weights", PAIR, "gloo"), group_src=0)
        dist.barrier()

    def replacement(me):
        as_job("trainer")
        gather(3).tolist()
        dist.barrier()

    first = ranks.start(trainer, 2, env=SOCKETS)
    engines = ranks.start(lambda me: engine(me, "gloo"), 1)
    wait_until(lambda: (ranks.folder / "signal-refused").exists() or first.processes[0].exitcode)
    second = ranks.start(replacement, 2, only=[1], env=SOCKETS)
    first.results(dead=[1])
    second.results()
    assert engines.results() == [[3]]


@on_both_backends
@pytest.mark.parametrize("start", ["method", "functional"])
def test_a_link_sends_nothing_once_its_own_job_has_failed(server, ranks, start):
    def trainer(me):
        client = as_job("trainer")
        group, data = client.link("weights", PAIR), tensor([UNWRITTEN])
        gather(1).tolist()
        me.sync()
        if me.rank == 1:
            me.die()
        with pytest.raises(RuntimeError):
            gather(2).tolist()
        with pytest.raises(RuntimeError, match="can't be trusted"):
            if start == "method":
                dist.broadcast(data, group=group, group_src=0)
            else:
                functional.broadcast(data, 0, group)
        me.wait_for("freed")

    def receiver(me):
        with pytest.raises(RuntimeError):
            share(as_job("engine").link("weights", PAIR), UNWRITTEN)
        me.signal("freed")

    trainers = ranks.start(trainer, 2, env=SOCKETS)
    ranks.start(receiver, 1).results()
    trainers.results(dead=[1])

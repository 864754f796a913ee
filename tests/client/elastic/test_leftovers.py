"""What a script keeps from an earlier attempt is right in the next one, or raises."""

import gc
import os
import threading
from concurrent.futures import Future, ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

from meshkeeper import MeshkeeperError
from tests.client.elastic.kit import lose_contact
from tests.client.kit import join, refusal, total

BATCH = torch.ones(1, 2)


def test_kept_objects_raise_once_they_are_wrong_and_old_gradients_are_gone(server, ranks):
    """First the job recovers at its size. Then rank 0 dies, and the others move down."""

    def keep(client, module):
        mesh = client.get_mesh("job", (-1,), ("dp",))
        samples = range(6)
        kept = {
            "ddp": DistributedDataParallel(module),
            "fsdp": fully_shard(nn.Linear(2, 2), mesh=mesh),
            "mesh": mesh,
            "dtensor": DTensor.from_local(BATCH, mesh, [Shard(0)]),
            "loader": DataLoader(samples, sampler=DistributedSampler(samples)),
            "everything": DistributedSampler(samples, num_replicas=1, rank=0, shuffle=False),
        }
        kept["ddp"](BATCH).sum().backward()
        return kept

    def run(me):
        module, loose = nn.Linear(2, 2), nn.Parameter(torch.ones(()))
        with join() as client:
            for attempt in client.attempts(shrink_after=0):
                with attempt:
                    if attempt.number == 0:
                        kept = keep(client, module)
                        loose.backward()
                        me.sync()
                        lose_contact()
                    client.get_mesh("job", (-1,), ("dp",))
                    assert module.weight.grad is None and loose.grad is None
                    for wrapper in ("ddp", "fsdp"):
                        assert "Wrap it again" in refusal(MeshkeeperError, kept[wrapper], BATCH)
                    wrapped_again = DistributedDataParallel(module)
                    wrapped_again(BATCH * dist.get_rank()).sum().backward()
                    assert module.weight.grad[0, 0] == (dist.get_world_size() - 1) / 2
                    if attempt.number == 1:
                        assert len(list(kept["loader"])) == 2
                        assert kept["dtensor"].full_tensor().shape == (3, 2)
                        me.sync()
                        if me.rank == 0:
                            me.die()
                        attempt.commit()
                    for use in (
                        lambda kept=kept: kept["mesh"].get_local_rank(),
                        lambda kept=kept: kept["dtensor"].full_tensor(),
                        lambda kept=kept: list(kept["loader"]),
                    ):
                        assert "was made before" in refusal(MeshkeeperError, use)
                    assert list(kept["everything"]) == list(range(6))
        return attempt.number

    assert ranks.run(run, 3, dead=[0]) == [None, 2, 2]


def test_an_attempts_threads_stay_off_new_groups_and_the_compiler_makes_its_own_anew(server, ranks):
    def add_up_when(go, outcome):
        go.wait()
        try:
            outcome.set_result(total(100))
        except dist.DistError as error:
            outcome.set_exception(error)

    def run(me):
        go, of_thread, of_task = threading.Event(), Future(), Future()
        torch.compiler.set_enable_guard_collectives(True)
        compiled = torch.compile(lambda x: x + 1, backend="eager", fullgraph=True)
        with join() as client, ThreadPoolExecutor(1) as pool:
            for attempt in client.attempts():
                with attempt:
                    # The second call checks its guards with the other ranks.
                    assert compiled(compiled(BATCH)).sum() == 6
                    if attempt.number == 0:
                        threading.Thread(target=add_up_when, args=(go, of_thread)).start()
                        pool.submit(add_up_when, go, of_task)
                        me.sync()
                        lose_contact()
                    go.set()
                    for outcome in (of_thread, of_task):
                        assert "an attempt that has ended" in str(outcome.exception(30))
                    assert pool.submit(total, 1).result() == me.world_size
        return attempt.number

    assert ranks.run(run, 2) == [1, 1]


def test_the_variables_follow_the_rank_and_a_worker_that_lost_its_rank_cannot_save(server, ranks):
    """Rank 3 takes the place of the dead rank 1, and rank 2 is left over as a spare."""
    names = ("RANK", "WORLD_SIZE", "ROLE_RANK", "LOCAL_RANK")

    def run(me):
        seen = []
        with join() as client:
            for attempt in client.attempts(shrink_after=0):
                with attempt:
                    client.get_mesh("job", (-1, 2), ("dp", "tp"))
                    seen.append([int(os.environ[name]) for name in names])
                    if attempt.number == 0:
                        me.sync()
                    if me.rank == 1:
                        me.die()
                    attempt.commit()
            if not dist.is_initialized():
                with pytest.raises(MeshkeeperError, match="was a spare"):
                    dcp.save({"stale": BATCH}, checkpoint_id=me.folder / "last")
        return seen[1:], os.environ["RANK"]

    results = ranks.run(run, 4, lambda rank: {"ROLE_RANK": rank}, dead=[1])
    assert results == [([[0, 2, 0, 0]], "0"), None, ([], "-1"), ([[1, 2, 1, 3]], "1")]
    assert not (ranks.folder / "last").exists()


def test_a_recovery_holds_no_more_tensors_than_training_did(server, ranks):
    def bytes_held():
        tensors = (o for o in gc.get_objects() if type(o) in (torch.Tensor, torch.nn.Parameter))
        # A commit's copies are flat bytes in host memory.
        storages = [t.untyped_storage() for t in tensors if t.dim() == 2]
        return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())

    def train(client, attempt, held):
        mesh = client.get_mesh("job", (-1,), ("dp",))
        model = torch.nn.Linear(256, 256, bias=False)
        parts = {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}
        if state := attempt.restore(mesh, replicated="dp"):
            held.append(bytes_held())
            for name, part in parts.items():
                part.load_state_dict(state.pop(name))
        model(torch.ones(256)).sum().backward()
        parts["optimizer"].step()
        assert model.weight.grad is not None  # This also makes it known to the collector.
        held.append(bytes_held())
        attempt.commit(parts)

    def work(me):
        torch.manual_seed(0)
        held = []
        with join() as client:
            for attempt in client.attempts():
                with attempt:
                    gc.collect()  # As a recovery does on a GPU.
                    train(client, attempt, held)
                    if attempt.number == 0:
                        lose_contact()
        return [round(size / (4 * 256 * 256)) for size in held]

    assert ranks.run(work, 2) == [[4, 4, 4]] * 2

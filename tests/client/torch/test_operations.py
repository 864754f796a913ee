"""Listening to a group's operations, however they reach it."""

import gc
import threading
import weakref
from contextlib import suppress

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial
from torch.nn.parallel import DistributedDataParallel

from meshkeeper._torch.patches import operations, traffic
from meshkeeper._torch.patches.operations import IssuedOperation


def test_every_path_to_a_group_is_heard_once(ranks):
    def program(me):
        dist.init_process_group("gloo")
        group, heard, one = dist.new_group(), [], torch.ones(2)
        traffic.start_counting(group, "gloo")
        operations.listen(group, heard.append)

        def kinds():
            found = [operation.kind for operation in heard]
            heard.clear()
            return found

        dist.all_reduce(one.clone())
        with suppress(NotImplementedError):  # torch 2.9 has no kernel for it.
            dist.all_reduce(torch.ones(2, device="meta"), group=group)
        assert kinds() == []
        dist.broadcast(one, 0, group=group)
        dist.all_gather([one.clone(), one.clone()], one, group=group)
        dist.all_to_all_single(one.clone(), one, group=group, async_op=True).wait()
        dist.barrier(group)
        dist.monitored_barrier(group)
        assert kinds() == ["broadcast", "all_gather", "all_to_all", "barrier", "monitored_barrier"]

        for source in (0, None):
            if me.rank == 0:
                dist.send(one, 1, group=group, tag=7)
            else:
                assert dist.recv(one, source, group=group, tag=7) == 0
            assert heard.pop() == (
                IssuedOperation("recv", source, 7) if me.rank else IssuedOperation("send", 1, 7)
            )
        assert traffic.measure(group) is not None

        partial = DTensor.from_local(one, DeviceMesh.from_group(group, "cpu"), [Partial()])
        assert partial.full_tensor().tolist() == [2, 2]
        assert kinds() == ["all_reduce"]

        @torch.compile(backend="aot_eager", fullgraph=True)
        def compiled(tensor):
            tensor = functional.all_reduce(tensor, "sum", group) + 1
            dist.all_reduce(tensor, group=group)
            return tensor

        assert [compiled(one).tolist() for _ in range(2)] == [[6, 6]] * 2
        assert kinds() == ["all_reduce"] * 4

        model = DistributedDataParallel(torch.nn.Linear(2, 1), process_group=group)
        loss = model(one).sum()
        kinds()
        loss.backward()
        assert kinds() == ["all_reduce"]

    ranks.run(program, 2)


def test_a_listener_can_refuse_and_keeps_no_group(ranks):
    def program(me):
        dist.init_process_group("gloo")
        group, threads, one = dist.new_group(), [], torch.ones(2)
        model = DistributedDataParallel(torch.nn.Linear(2, 1), process_group=group)
        loss = model(one).sum()

        def refuse(operation):
            raise LookupError(operation.kind)

        operations.listen(group, lambda operation: threads.append(threading.current_thread()))
        operations.listen(group, refuse)
        for start in (
            lambda: dist.all_reduce(one, group=group),
            lambda: functional.all_reduce(one, "sum", group),
            loss.backward,
        ):
            with pytest.raises(LookupError, match="all_reduce"):
                start()
        operations.forget(group, refuse)
        thread = threading.Thread(target=dist.all_reduce, args=(one,), kwargs={"group": group})
        thread.start()
        thread.join()
        assert one.tolist() == [2, 2]
        assert threads == [threading.current_thread()] * 3 + [thread]
        operations.forget(group)
        dist.barrier(group)
        assert len(threads) == 4

        other = dist.new_group()
        operations.listen(other, threads.append)
        dist.barrier(other)
        dist.destroy_process_group(other)
        other = weakref.ref(other)
        gc.collect()
        assert other() is None

    ranks.run(program, 2)

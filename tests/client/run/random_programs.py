"""Seeded programs that are legal in stock torch, and that make the most of duplicate groups.

A program is source text, so that its requests have lines for rules to name. It calls the steps
below, which all ranks go through in one order, and which note what each rank gets.
"""

import contextlib
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from torch.distributed.device_mesh import DeviceMesh

WORLD_SIZE = 3
_WORLD = (0, 1, 2)
_STEPS = {
    "add": 3,
    "hand_over": 2,
    "race": 0.5,
    "swap": 2,
    "transfer": 2,
    "destroy": 1,
    "destroy_twice": 0.4,
    "expire": 0.4,
}


def generate(seed):
    chance = random.Random(seed)
    lines = ["def helper(ranks): return dist.new_group(ranks)"]
    live = {"dist.group.WORLD": _WORLD}
    for number in range(1, 25):
        ranks = chance.choice([_WORLD, (0, 1), (1, 2), (1, 2)])
        equal = [name for name in live if live[name] == ranks]
        if len(equal) < 2 or chance.random() < 0.15:
            lines.append(_request(chance, f"g{number}", list(ranks)))
            live[f"g{number}"] = ranks
            continue
        first, second = chance.sample(equal, 2)
        (step,) = chance.choices(list(_STEPS), list(_STEPS.values()))
        if step in ("race", "swap", "transfer"):
            crossed = chance.choice([*ranks, None])
            # Crossed collectives end a run without rules, so most runs should get far first.
            if step != "transfer" and chance.random() > number / 24:
                crossed = None
            lines.append(f"steps.{step}({first}, {second}, {100 * number}, {crossed})")
        elif step in ("add", "hand_over"):
            lines.append(f"steps.{step}({first}, {100 * number})")
        else:
            name = max(first, second)  # Never the default group.
            lines.append(f"steps.{step}({name})")
            del live[name]
    lines += [f"steps.add({name}, {number})" for number, name in enumerate(live)]
    return "\n".join([*lines, "dist.barrier()"])


def _request(chance, name, ranks):
    plain = f"{name} = dist.new_group({ranks})"
    return chance.choice(
        [
            plain,
            f"{name} = helper({ranks})",
            f"{name} = dist.new_group({ranks}, timeout=timedelta(hours={chance.randint(1, 3)}))",
            f"if dist.get_rank() == 1: {plain}\nelse: {plain}",
            # Even in stock torch, a mesh dim over the whole world is the default group itself.
            *[f"{name} = from_mesh({ranks})" if len(ranks) < WORLD_SIZE else plain] * 3,
        ]
    )


def execute(source, notes):
    names = {"dist": dist, "timedelta": timedelta, "from_mesh": _from_mesh, "steps": _Steps(notes)}
    exec(compile(source, "random_program.py", "exec"), names)


def _from_mesh(ranks):
    mesh = DeviceMesh("cpu", [ranks], mesh_dim_names=("one", "all"))
    return mesh.get_group("all") if dist.get_rank() in ranks else dist.GroupMember.NON_GROUP_MEMBER


def _member(group):
    return isinstance(group, dist.ProcessGroup)


def _tensor(value):
    return torch.tensor([float(value + dist.get_rank())])


class _Steps:
    """`crossed` is the rank, if any, that takes the two groups in the other order."""

    def __init__(self, notes):
        self._notes = notes

    def add(self, group, value):
        if _member(group):
            dist.all_reduce(tensor := _tensor(value), group=group)
            self._notes.append(("sum", tensor.item()))

    def hand_over(self, group, value):
        with ThreadPoolExecutor(1) as thread:
            thread.submit(self.add, group, value).result()

    def race(self, first, second, value, crossed):
        if not _member(first):
            return
        leader, started = int(dist.get_rank() == crossed), threading.Event()

        def add(index, group):
            if index != leader:
                started.wait()
            tensors = [_tensor(value + 30 * index + step) for step in range(3)]
            for tensor in tensors:
                try:
                    work = dist.all_reduce(tensor, group=group, async_op=True)
                finally:
                    started.set()
                work.wait()
            return [("sum", tensor.item()) for tensor in tensors]

        with ThreadPoolExecutor(1) as one, ThreadPoolExecutor(1) as other:
            futures = [one.submit(add, 0, first), other.submit(add, 1, second)]
        errors = [error for future in futures if (error := future.exception())]
        if errors:
            raise ExceptionsOfThreads(errors)
        self._notes += futures[0].result() + futures[1].result()

    def swap(self, first, second, value, crossed):
        """One thread starts a sum on each group, and finds the second by name, as DTensor does."""
        if not _member(first):
            return
        tensor, waits = _tensor(value), {}
        starts = {
            "plain": lambda: dist.all_reduce(tensor, group=first, async_op=True),
            "functional": lambda: funcol.all_reduce(_tensor(value + 30), "sum", second),
        }
        for kind in sorted(starts, reverse=dist.get_rank() == crossed):
            waits[kind] = starts[kind]().wait
        waits["plain"]()
        self._notes += [("sum", tensor.item()), ("sum", waits["functional"]().item())]

    def transfer(self, first, second, value, crossed):
        if not _member(first) or first.rank() > 1:
            return
        groups, tensors = (first, second), (_tensor(value), _tensor(value + 30))
        order = (1, 0) if dist.get_rank() == crossed else (0, 1)
        if first.rank() == 0:
            works = [dist.isend(tensors[at], group=groups[at], group_dst=1) for at in order]
        else:
            works = [dist.irecv(tensors[at], group=groups[at], group_src=0) for at in order]
        for work in works:
            work.wait()
        self._notes += [("message", tensor.item()) for tensor in tensors]

    def destroy(self, group):
        dist.barrier()
        dist.destroy_process_group(group)

    def destroy_twice(self, group):
        self.destroy(group)
        with contextlib.suppress(ValueError):
            dist.destroy_process_group(group)

    def expire(self, group):
        """One member waits in vain for the others, which leaves the group broken."""
        dist.barrier()
        if _member(group) and group.rank() == 0:
            with contextlib.suppress(RuntimeError):
                dist.monitored_barrier(group, timedelta(milliseconds=50))
                self._notes.append(("barrier", "passed"))
        self.destroy(group)


class ExceptionsOfThreads(Exception):
    """Its message shows all of them, since one thread's failure causes the other's."""

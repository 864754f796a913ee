"""One rank of the benchmark of `commit`. It runs on the last release too, so it stands alone.

Each line of its input names a state. It commits that state, and prints the seconds that took.
"""

import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Replicate

from benchmarks.elastic.worker import Trainer
from meshkeeper import MeshClient


def make_states(mesh, folder):
    trainer = Trainer(folder, batch=1)
    trainer.step(trainer.model, trainer.optimizer, number=1, rank=0)
    shards = {
        f"layers.{number}.weight": DTensor.from_local(torch.ones(64, 64), mesh, [Replicate()])
        for number in range(1000)
    }
    equal = trainer.state()
    own = equal | {"moments": torch.full((5 << 19,), float(dist.get_rank()))}
    return {"transformer": equal, "dtensors": {"model": shards}, "own": own}


def main():
    with MeshClient(device="cpu") as client:
        for attempt in client.attempts():
            with attempt:
                mesh = client.get_mesh("commits", (-1,), ("dp",))
                attempt.restore(mesh, replicated="dp")
                states = make_states(mesh, Path(sys.argv[1]))
                for step, name in enumerate(sys.stdin):
                    state = states[name.strip()] | {"step": step}
                    dist.barrier()
                    started = time.perf_counter()
                    attempt.commit(state)
                    print(time.perf_counter() - started, flush=True)


if __name__ == "__main__":
    main()

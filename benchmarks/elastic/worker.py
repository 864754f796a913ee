"""One rank of the job, written in each of the ways. They train the same model with DDP and AdamW.

Meshkeeper is not imported here, since torchft runs in an environment that lacks it.
"""

import argparse
import itertools
import json
import os
import sys
import time
from datetime import timedelta
from pathlib import Path

import fsspec
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

TOKENS, LENGTH, WIDTH, LAYERS = 256, 64, 256, 3


class Trainer:
    def __init__(self, folder, batch):
        torch.manual_seed(0)
        layers = [
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0, batch_first=True)
            for _ in range(LAYERS)
        ]
        self.model = nn.Sequential(nn.Embedding(TOKENS, WIDTH), *layers, nn.Linear(WIDTH, TOKENS))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-4)
        self.folder, self._batch = folder, batch
        self._started = 0.0
        self._records = (folder / f"steps-{os.getpid()}").open("a", buffering=1)

    def say_ready(self):
        """A process's first pass is slow, so one that will wait for a rank makes it now."""
        self.model(torch.zeros(self._batch, LENGTH, dtype=torch.int64)).sum().backward()
        self.model.zero_grad()
        (self.folder / f"ready-{os.getpid()}").touch()

    def step(self, wrapped, optimizer, number, rank):
        self._started = time.monotonic()
        generator = torch.Generator().manual_seed(2 * number + rank)
        tokens = torch.randint(TOKENS, (self._batch, LENGTH), generator=generator)
        optimizer.zero_grad()
        nn.functional.cross_entropy(wrapped(tokens).flatten(0, 1), tokens.flatten()).backward()
        optimizer.step()

    def record(self, number, rank, replicas=2, commit=0.0):
        times = {"started": self._started, "ended": time.monotonic(), "commit": commit}
        who = {"pid": os.getpid(), "rank": rank, "replicas": replicas}
        self._records.write(json.dumps({"step": number, **times, **who}) + "\n")

    def state(self, step=0):
        weights, moments = self.model.state_dict(), self.optimizer.state_dict()
        return {"model": weights, "optimizer": moments, "step": step}

    def load(self, state):
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
        return state["step"]


def with_torchrun(trainer, args):
    """Also under `meshkeeper launch`. Without `--checkpoint`, this is the plain job."""
    store, rank, size = next(dist.rendezvous("env://"))
    # torchrun's store outlives a restart, and so would the addresses in it.
    store = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    (files, latest), done = fsspec.url_to_fs(args.checkpoint or str(trainer.folder / "none")), 0
    if files.exists(latest):
        with files.open(latest) as file:
            done = trainer.load(torch.load(file))
    wrapped = DistributedDataParallel(trainer.model, init_sync=False)
    for step in itertools.count(done + 1):
        trainer.step(wrapped, trainer.optimizer, step, rank)
        trainer.record(step, rank)
        if rank == 0 and args.checkpoint and step % args.checkpoint_every == 0:
            with files.transaction, files.open(latest, "wb") as file:
                torch.save(trainer.state(step), file)


def with_attempts(trainer, args):
    from meshkeeper import MeshClient

    def train(attempt):
        mesh, rank = client.get_mesh("elastic", (-1,), ("dp",)), dist.get_rank()
        state = attempt.restore(mesh, replicated="dp")
        done = trainer.load(state) if state else 0
        wrapped = DistributedDataParallel(trainer.model, device_mesh=mesh, init_sync=False)
        for step in itertools.count(done + 1):
            trainer.step(wrapped, trainer.optimizer, step, rank)
            before = time.monotonic()
            attempt.commit(trainer.state(step))
            trainer.record(step, rank, commit=time.monotonic() - before)

    client = MeshClient(job="elastic", device="cpu")
    attempts = client.attempts()
    trainer.say_ready()
    for attempt in attempts:
        with attempt:
            train(attempt)


def with_torchft(trainer, args):
    """It starts like a spare: all is imported and built, and then it waits to be told its rank."""
    import torchft
    from torchft.checkpointing.pg_transport import PGTransport

    class TolerantDDP(torchft.DistributedDataParallel):
        """In 0.2.0 its hook fails an assertion when Gloo's all-reduce fails. This one goes on."""

        @staticmethod
        def _comm_hook(state, bucket):
            state.allreduce(bucket.buffer()).wait()  # The manager notes a failure.
            done = torch.futures.Future()
            done.set_result(bucket.buffer())
            return done

    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    trainer.say_ready()
    # A survivor whose quorum has the dead replica in it waits for the timeout, by default 60 s.
    rank, timeout = int(sys.stdin.readline()), timedelta(seconds=2)
    group = torchft.ProcessGroupGloo(timeout=timeout)
    manager = torchft.Manager(
        group,
        trainer.load,
        trainer.state,
        min_replica_size=1,
        timeout=timeout,
        rank=0,
        world_size=1,
        store_addr="127.0.0.1",
        store_port=store.port,
        replica_id=f"rank-{rank}",
        hostname="127.0.0.1",
        checkpoint_transport=PGTransport(group, timeout, torch.device("cpu")),
        init_sync=False,
    )
    wrapped = TolerantDDP(manager, trainer.model)
    optimizer = torchft.Optimizer(manager, trainer.optimizer)
    while True:
        before = manager.current_step()
        trainer.step(wrapped, optimizer, before + 1, rank)
        if manager.current_step() > before and not manager.errored() and manager.is_participating():
            trainer.record(manager.current_step(), rank, manager.num_participants())


def lighthouse(folder):
    """torchft's coordinator. By default it takes 5 s to give up on a replica; here 0.5 s."""
    from torchft.coordination import LighthouseServer

    server = LighthouseServer(
        "127.0.0.1:0", 1, join_timeout_ms=500, quorum_tick_ms=10, heartbeat_timeout_ms=500
    )
    (folder / "port").write_text(server.address().rpartition(":")[2])
    (folder / f"ready-{os.getpid()}").touch()
    sys.stdin.read()


def main():
    ways = {"torchrun": with_torchrun, "attempts": with_attempts, "torchft": with_torchft}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("way", choices=[*ways, "lighthouse"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--batch", type=int, required=True)
    parser.add_argument("--checkpoint")
    parser.add_argument("--checkpoint-every", type=int)
    args = parser.parse_args()
    if args.way == "lighthouse":
        lighthouse(args.folder)
    else:
        ways[args.way](Trainer(args.folder, args.batch), args)


if __name__ == "__main__":
    main()

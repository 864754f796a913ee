"""Trains a small transformer with FSDP2, and goes on from memory when workers die.

The weights are split over "shard", and replicated over "dp". A spare takes a lost rank, or the job
shrinks and grows along "dp". At one size it ends with the very weights and checkpoints of a run
with no failure. To launch it, see docs/guides/elastic-jobs.md.
"""

import argparse
import os
import signal
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, Dataset

from meshkeeper import MeshClient

JOB = os.environ.get("MESHKEEPER_JOB") or "elastic-example"
TOKENS, LENGTH, WIDTH, HEAD_WIDTH, LAYERS = 32, 16, 32, 8, 2
SAMPLES, GLOBAL_BATCH = 960, 24


def main():
    args = parse_arguments()
    with MeshClient(job=JOB, device="cpu", join=False) as client:
        for attempt in client.attempts(args.shrink_after, args.min_world_size):
            with attempt:
                train(client, attempt, args)


def train(client, attempt, args):
    """Everything from the set-up on. Survivors, replacements and spares run it alike."""
    mesh = client.get_mesh(JOB, mesh_shape=(-1, 2), mesh_dim_names=("dp", "shard"))
    # A save's collectives run on another thread, so they need a group of their own.
    saving_group = client.new_group(backend="gloo", lane="checkpoints")
    parts = build(mesh, args.compiler)

    state, source = attempt.restore(mesh, replicated="dp", merge=drop_generator), "memory"
    if state is None:
        state, source = load_checkpoint(parts, args.checkpoint), "a checkpoint"
    if state is None:
        state, source = {"step": 0, "loss": None, "generator": None}, "nothing"
    else:
        for name, part in parts.items():
            part.load_state_dict(state.pop(name))  # A GPU has no room for a second copy.
    if state["generator"] is None:
        torch.manual_seed(state["step"] * 2**16 + dist.get_rank())
    else:
        torch.set_rng_state(state["generator"])
    say(f"starting after step {state['step']} from {source}, with {mesh['dp'].size()} replicas")

    def is_due(step):
        return args.checkpoint and (step % args.checkpoint_every == 0 or step == args.steps)

    steps, saving = range(state["step"] + 1, args.steps + 1), None
    for step, tokens in zip(steps, make_loader(steps, args.workers), strict=True):
        if source == "nothing":
            maybe_die(args, step)
        loss = train_step(tokens, **parts)
        # Each rank draws its own dropout, so its generator differs from its replica's.
        state = {**parts, "step": step, "loss": loss, "generator": torch.get_rng_state()}
        if is_due(step):
            saving = save_checkpoint(state, args.checkpoint, saving_group)
        if saving and is_due(step + 1):
            saving.result()  # One save at a time.
        # No commit counts until the save is on disk, so a failure before then repeats the save.
        attempt.commit(state, after=saving)

    if dist.get_rank() == 0:
        say(f"final loss {state['loss']!r}")


def drop_generator(path, values):
    """After a change of size, the old ranks' generators belong to nobody. All seed theirs anew."""
    if path != ("generator",):
        raise ValueError(f"{path} should have been equal on all replicas")


def build(mesh, compiler):
    """The objects that have a `state_dict()`."""
    torch.manual_seed(0)
    model = Transformer()
    for block in model.blocks:
        block.compile(backend=compiler)
        fully_shard(block, mesh=mesh)
    fully_shard(model, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=0.2, total_iters=10)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def train_step(tokens, model, optimizer, scheduler):
    """Returns the mean loss of the global batch."""
    logits = model(tokens[:, :-1])
    # A share of the global batch's mean, so that unequal shares still add up to that mean.
    loss = nn.functional.cross_entropy(logits, tokens[:, 1:].flatten(), reduction="sum")
    loss = loss / (GLOBAL_BATCH * LENGTH)
    (loss * dist.get_world_size()).backward()  # FSDP takes the mean of the ranks' gradients.
    optimizer.step()
    optimizer.zero_grad()
    scheduler.step()
    dist.all_reduce(total := loss.detach())
    return total.item()


class Sequences(Dataset):
    """A sample counts on from some token, in strides of some size."""

    def __getitem__(self, index):
        return (index + (1 + index // TOKENS % 5) * torch.arange(LENGTH + 1)) % TOKENS


def make_loader(steps, workers):
    """This rank's share of each step's batch.

    The global batch is a function of the step alone. A smaller job takes larger shares of it, so
    the learning rate stays right, and each epoch has every sample once.
    """

    def share(step):
        epoch, start = divmod((step - 1) * GLOBAL_BATCH, SAMPLES)
        order = torch.randperm(SAMPLES, generator=torch.Generator().manual_seed(epoch))
        batch = order[start : start + GLOBAL_BATCH].tolist()
        return batch[dist.get_rank() :: dist.get_world_size()]

    # Without a generator of its own, a loader draws from dropout's each time that it starts.
    return DataLoader(
        Sequences(),
        batch_sampler=map(share, steps),
        num_workers=workers,
        generator=torch.Generator(),
    )


def generator_key():
    """Of values with one key, a checkpoint keeps only one rank's."""
    return f"generator-{dist.get_rank()}-of-{dist.get_world_size()}"


def save_checkpoint(state, folder, group):
    state = {generator_key() if key == "generator" else key: part for key, part in state.items()}
    path = folder / f"step-{state['step']:09}"
    return dcp.async_save(state, checkpoint_id=path, process_group=group)


def load_checkpoint(parts, folder):
    """The newest, or None. torch writes `.metadata` last."""
    complete = sorted(folder.glob("step-*/.metadata")) if folder else []
    if not complete:
        return None
    reader = dcp.FileSystemReader(complete[-1].parent)
    # This makes the moments to load into, by a step of the optimizer. A fresh start must skip it.
    get_optimizer_state_dict(parts["model"], parts["optimizer"])
    state = {name: part.state_dict() for name, part in parts.items()} | {"step": 0, "loss": 0.0}
    if generator_key() in reader.read_metadata().state_dict_metadata:
        state[generator_key()] = torch.get_rng_state()
    dcp.load(state, storage_reader=reader)
    return state | {"generator": state.get(generator_key())}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.before_attention, self.before_mlp = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.query, self.key, self.value, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        self.dropout = nn.Dropout(0.1)

    def forward(self, x):
        normed = self.before_attention(x)
        heads = [
            project(normed).unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2)
            for project in (self.query, self.key, self.value)
        ]
        attended = nn.functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.dropout(self.down(nn.functional.gelu(self.up(self.before_mlp(x)))))


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.places = nn.Embedding(TOKENS, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, TOKENS)

    def forward(self, tokens):
        x = self.blocks(self.tokens(tokens) + self.places.weight)
        return self.head(self.norm(x).flatten(0, 1))


def maybe_die(args, step):
    if (dist.get_rank(), step) == (args.kill_rank, args.kill_step):
        os.kill(os.getpid(), signal.SIGKILL)


def say(text):
    print(f"rank {dist.get_rank()} (pid {os.getpid()}): {text}\n", end="", flush=True)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--shrink-after", type=float, help="seconds; by default it never shrinks")
    parser.add_argument("--min-world-size", type=int, default=2)
    parser.add_argument("--checkpoint", type=Path, help="a shared folder, for when no copy is left")
    parser.add_argument("--checkpoint-every", type=int, default=20, metavar="STEPS")
    parser.add_argument("--workers", type=int, default=2, help="of each rank's DataLoader")
    parser.add_argument("--compiler", default="aot_eager", help="inductor needs a C++ compiler")
    parser.add_argument("--kill-rank", type=int, help="kill this rank, once")
    parser.add_argument("--kill-step", type=int, default=25, help="as this step begins")
    return parser.parse_args()


if __name__ == "__main__":
    main()

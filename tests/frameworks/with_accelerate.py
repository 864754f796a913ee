"""accelerate's mesh for replicate 2 x shard 2 x tensor 2, and its own data-parallel training."""

import torch
from accelerate import Accelerator, ParallelismConfig
from probe import groups_of, measure, train_sharded, train_steps

config = ParallelismConfig(dp_replicate_size=2, dp_shard_size=2, tp_size=2)


def set_up():
    # An Accelerator refuses a ParallelismConfig on CPUs. This is how it would get the mesh.
    mesh = config.get_device_mesh("cpu")
    joint = {name: mesh[name] for name in ("dp", "dp_shard_cp", "dp_cp")}
    return groups_of({"mesh": mesh, **joint})


def train():
    sharded = train_sharded(config.device_mesh[config.fsdp_dim_names])
    accelerator = Accelerator(cpu=True)
    model = torch.nn.Linear(16, 8)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))
    return sharded + train_steps(model, optimizer, accelerator.backward)


if __name__ == "__main__":
    measure(set_up, train)

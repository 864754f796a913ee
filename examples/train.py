"""Trains a small model with FSDP2 and tensor parallelism, on any even number of ranks.

meshkeeper local -f examples/mesh.yaml -- torchrun --nproc-per-node 4 examples/train.py
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from meshkeeper import MeshClient


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(8, 64), nn.Linear(64, 8)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        outputs: torch.Tensor = inputs + self.down(self.up(inputs).relu())
        return outputs


with MeshClient() as client:
    # Joins the job "example", makes the default group, and builds the groups of both dims.
    mesh = client.get_mesh("example")
    if dist.get_rank() == 0:
        print(f"a mesh of {mesh['dp'].size()} x {mesh['tp'].size()} ranks")

    torch.manual_seed(0)
    model = Block().to(mesh.device_type)
    parallelize_module(model, mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
    fully_shard(model, mesh=mesh["dp"])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)

    # Asking for the same ranks by hand gives the mesh's own group, not a second one.
    replicas = client.new_group(mesh["dp"].mesh)
    assert replicas is mesh.get_group("dp")

    torch.manual_seed(1 + mesh.get_local_rank("dp"))  # The ranks of a tp group share their data.
    for step in range(31):
        inputs = torch.randn(32, 8, device=mesh.device_type)
        loss = nn.functional.mse_loss(model(inputs), -inputs)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 10 == 0:
            total = loss.detach().clone()
            dist.all_reduce(total, group=replicas)
            if dist.get_rank() == 0:
                print(f"step {step}: loss {total.item() / replicas.size():.4f}")

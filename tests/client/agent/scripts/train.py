"""A plain script that knows nothing of Meshkeeper, and resumes from its own checkpoint."""

import steering
import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank, checkpoint = dist.get_rank(), steering.folder / "checkpoint.pt"
step, weight = torch.load(checkpoint) if checkpoint.exists() else (0, torch.zeros(4))
dist.barrier()
steering.note_start(step)
while steering.goes_on(step):
    gradient = torch.rand(4, generator=torch.Generator().manual_seed(100 * step + rank))
    dist.all_reduce(gradient)
    step, weight = step + 1, 0.9 * weight + gradient
    if rank == 0:
        torch.save((step, weight), steering.folder / "saving")
        (steering.folder / "saving").replace(checkpoint)
steering.save_result(step, weight)
dist.destroy_process_group()

"""The sums of train.py, with no checkpoint: its state lives only in the workers' memory."""

import steering
import torch
import torch.distributed as dist

from meshkeeper import MeshClient

with MeshClient(device="cpu", join=False) as client:
    for attempt in client.attempts():
        with attempt:
            mesh = client.get_mesh("job", (-1,), ("dp",))
            state = attempt.restore(mesh, replicated="dp") or {"step": 0, "weight": torch.zeros(4)}
            step, weight, rank = state["step"], state["weight"], dist.get_rank()
            steering.note_start(step)
            while steering.goes_on(step):
                gradient = torch.rand(4, generator=torch.Generator().manual_seed(100 * step + rank))
                dist.all_reduce(gradient)
                step, weight = step + 1, 0.9 * weight + gradient
                attempt.commit({"step": step, "weight": weight})
            steering.save_result(step, weight)

"""`demo`: the same program on stock torch and on Meshkeeper, each restarted once."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing

from meshkeeper_proto.model.mesh import Dim, Mesh

from ..commands.changes import store_meshes
from ..private import private_coordinator
from .plan import JOB, PARTS, STEPS, TRAINER, WORLD_SIZE, DemoLaunch, Measured
from .ranks import DemoRanks
from .report import Side, report


def compare(step: Callable[[str], None]) -> None:
    print(f"{WORLD_SIZE} Gloo ranks train a model with FSDP2 and tensor parallelism.")
    print(f"{len(PARTS)} parts of the program each build a 2x2 mesh of their own:")
    print(f"  {', '.join(part.name for part in PARTS)}\n")
    step("starting a private coordinator")
    with private_coordinator() as coordinator, closing(DemoRanks(coordinator.folder)) as ranks:

        def launch(what: DemoLaunch) -> list[Measured]:
            ranks.start(what)
            return [Measured(**figures) for figures in ranks.results()]

        mesh = Mesh(JOB, tuple(map(Dim, TRAINER.dim_names, (-1, 2))))
        step(f"applying the trainer's mesh {mesh} at {coordinator.address}")
        store_meshes(coordinator.operator(), [mesh])

        step(f"stock torch: importing torch, building the meshes, training {STEPS} steps")
        first = launch(DemoLaunch("", restarted=False))
        step("stock torch: restarting the ranks, whose parts now start in reverse order")
        stock = Side(first, launch(DemoLaunch("", restarted=True)))

        step(f"Meshkeeper: building the meshes, training {STEPS} steps")
        first = launch(DemoLaunch(coordinator.address, restarted=False))
        step("Meshkeeper: kill -9 of the coordinator, and a new one on the same store")
        coordinator.kill()
        coordinator.start()
        step("Meshkeeper: restarting the ranks, whose parts now start in reverse order")
        ours = Side(first, launch(DemoLaunch(coordinator.address, restarted=True)))
    step("stopped every process and removed every file")
    print(f"\n{report(stock, ours)}")

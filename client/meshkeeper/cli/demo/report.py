"""The demo's table, made of what the ranks measured."""

from __future__ import annotations

from dataclasses import dataclass

from ..output.tables import table
from .plan import PARTS, STEPS, Measured


@dataclass(frozen=True)
class Side:
    """Each rank's figures from the two launches of one side."""

    first: list[Measured]
    restarted: list[Measured]

    def figures(self) -> dict[str, object]:
        first = self.first
        uses = first[0].names
        pairs = list(zip(first, self.restarted, strict=True))
        survived = sum(all(a.names[use] == b.names[use] for a, b in pairs) for use in uses)
        outcomes = {rank.restored for rank in self.restarted} - {""}
        return {
            f"groups asked for by {len(PARTS)} meshes": len(uses),
            "groups built": max(rank.built for rank in first),
            "threads before the first mesh": max(rank.threads[0] for rank in first),
            "threads after the last mesh": max(rank.threads[1] for rank in first),
            "descriptors before the first mesh": max(rank.descriptors[0] for rank in first),
            "descriptors after the last mesh": max(rank.descriptors[1] for rank in first),
            "loss at step 1": f"{self._loss(0):.6f}",
            f"loss at step {STEPS}": f"{self._loss(-1):.6f}",
            "names that survived the restart": f"{survived} of {len(uses)}",
            "a saved DTensor then loads with": ", ".join(sorted(outcomes)),
        }

    def _loss(self, step: int) -> float:
        return sum(rank.losses[step] for rank in self.first) / len(self.first)


def report(stock: Side, ours: Side) -> str:
    left, right = stock.figures(), ours.figures()
    rows = [("per rank", "stock torch", "Meshkeeper")]
    use, name = next(iter(ours.first[0].names.items()))
    return "\n".join(
        [
            table([*rows, *((what, left[what], right[what]) for what in left)], right_from=1),
            "",
            "Threads and descriptors are those of the whole process, gRPC's included.",
            "Stock torch numbers its groups as they are made, so a new order renames them.",
            f"On rank 0, the group of {use} before and after the restart:",
            f"  stock torch  {stock.first[0].names[use]} -> {stock.restarted[0].names[use]}",
            f"  Meshkeeper   {name} -> {ours.restarted[0].names[use]}",
        ]
    )

"""The slices of a mesh's -1 dim, which are what an elastic job drops and adds."""

from __future__ import annotations

import math

from .mesh import Mesh
from .values import value


@value
class Slices:
    outer: int
    """The product of the sizes before the -1 dim."""
    inner: int
    """The product of the sizes after it."""

    @staticmethod
    def of(mesh: Mesh | None) -> Slices | None:
        if mesh is None or mesh.ranks is not None or -1 not in mesh.shape:
            return None
        at = mesh.shape.index(-1)
        return Slices(math.prod(mesh.shape[:at]), math.prod(mesh.shape[at + 1 :]))

    @property
    def size(self) -> int:
        return self.outer * self.inner

    def place(self, rank: int, world_size: int) -> int:
        """A rank's place within its slice."""
        return rank // max(world_size // self.outer, 1) * self.inner + rank % self.inner

"""What torchrun, Open MPI and Slurm tell a process about its place.

Launchers nest: `srun` starts torchrun, and `mpirun` runs in an allocation. The innermost counts the
ranks, and the variables of the others are still there. So a rank and a world size always come from
one launcher, and half of a pair is an error. Taking the other half from the next launcher, or
going on as a world of one, would train a wrong job without a word.
"""

from __future__ import annotations

import hashlib
from dataclasses import dataclass

from meshkeeper_proto.errors import InvalidConfigError

from .variables import variable, whole, whole_or_none

_FIRST_SPECIAL_STEP = 0xFFFFFFF0
"""Slurm numbers salloc's shell and its like from here. Some releases print them as negative."""


@dataclass(frozen=True, slots=True)
class Launcher:
    """The names of one launcher's variables."""

    rank: str
    world_size: str
    local_rank: str

    @property
    def is_set(self) -> bool:
        return bool(variable(self.rank) or variable(self.world_size))

    def read(self, name: str) -> int:
        advice = (
            f"Set both {self.rank} and {self.world_size}, or neither, or pass both rank and "
            "world_size to MeshClient."
        )
        return whole(name, advice)


TORCHRUN = Launcher("RANK", "WORLD_SIZE", "LOCAL_RANK")
OPEN_MPI = Launcher("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK")


def innermost() -> Launcher | None:
    """None if no launcher started this process."""
    return next(iter(_present()), None)


def _present() -> list[Launcher]:
    found = [launcher for launcher in (TORCHRUN, OPEN_MPI) if launcher.is_set]
    if _in_slurm_step():
        # Under `srun --preserve-env`, SLURM_NTASKS is the allocation's and not the step's.
        size = "SLURM_STEP_NUM_TASKS" if variable("SLURM_STEP_NUM_TASKS") else "SLURM_NTASKS"
        found.append(Launcher("SLURM_PROCID", size, "SLURM_LOCALID"))
    return found


def _in_slurm_step() -> bool:
    """A batch script has SLURM_PROCID and SLURM_NTASKS too, but it is only one process."""
    step = whole_or_none("SLURM_STEP_ID")
    # A script that is submitted from `srun --pty bash` inherits the step of that shell.
    tasks = whole_or_none("SLURM_NTASKS") or 1
    is_inherited = whole_or_none("SLURM_STEP_NUM_TASKS") == 1 and tasks > 1
    return step is not None and step < _FIRST_SPECIAL_STEP and not is_inherited


def refuse_other_mpis(world_size: int) -> None:
    """MPICH and its kin start ranks that would each pass for a lone process, or for one task."""
    size = whole_or_none("PMI_SIZE")
    if size not in (None, world_size) and not (TORCHRUN.is_set or OPEN_MPI.is_set):
        raise InvalidConfigError(
            f"RANK is not set, and PMI_SIZE says that an MPI other than Open MPI has started "
            f"{size} processes. In each, set RANK to $PMI_RANK and WORLD_SIZE to $PMI_SIZE."
        )


def local_rank(rank: int | None = None) -> int | None:
    """With a `rank`, only from a launcher that gave that rank: one task may spawn several ranks."""
    # Many training scripts write -1 for "none".
    if variable("LOCAL_RANK") not in ("", "-1"):
        return TORCHRUN.read("LOCAL_RANK")
    for launcher in _present():
        gave_it = rank is None or rank == whole_or_none(launcher.rank)
        if launcher is not TORCHRUN and gave_it and variable(launcher.local_rank):
            return launcher.read(launcher.local_rank)
    return None


def local_rank_hint() -> int | None:
    """For choosing one process of each node."""
    hints = (whole_or_none(launcher.local_rank) for launcher in (TORCHRUN, *_present()))
    return next((hint for hint in hints if hint is not None), None)


def spans_hosts() -> bool:
    """Whether Open MPI or Slurm says that the launch has other hosts."""
    if OPEN_MPI.is_set:
        return variable("OMPI_COMM_WORLD_LOCAL_SIZE") != variable(OPEN_MPI.world_size)
    return _in_slurm_step() and (whole_or_none("SLURM_STEP_NUM_NODES") or 1) > 1


def launch_id() -> str:
    """Of the `mpirun`, else of Slurm's job and step. Empty if there is neither.

    In an allocation, `mpirun` reaches other nodes through `srun`. Only the ranks there are in that
    step, and two `mpirun`s on one node are in none.
    """
    # In Open MPI 4 the namespace has only 16 bits that vary, and the transport key is random.
    names = [variable("PMIX_NAMESPACE"), variable("OMPI_MCA_orte_precondition_transports")]
    if OPEN_MPI.is_set and any(names):
        return f"mpi-{hashlib.sha256(repr(names).encode()).hexdigest()[:16]}"
    return allocation_id(f".{variable('SLURM_STEP_ID')}" if _in_slurm_step() else "")


def allocation_id(step: str = "") -> str:
    """Of Slurm's job, or empty. Without a step, it is the same in all of the job's steps."""
    if not (job := variable("SLURM_JOB_ID")):
        return ""
    # A job that is requeued keeps its id, and counts its steps from 0 again.
    restarts = whole_or_none("SLURM_RESTART_COUNT")
    return f"slurm-{job}{step}" + (f"-restart-{restarts}" if restarts else "")

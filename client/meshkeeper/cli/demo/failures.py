"""`demo --failures`: one script is killed and then hangs, under torchrun and under `launch`."""

from __future__ import annotations

import re
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from meshkeeper_proto.errors import MeshkeeperError

from ..._runtime import children
from ..output.tables import table
from .ranks import rank_settings

_HANG_SECONDS = 6
_DEFAULT_GROUP_SECONDS = 1800
_STOP_SECONDS = 10

_MODULES = {"torchrun": "torch.distributed.run", "meshkeeper": "meshkeeper"}
_TORCHRUN = (
    "torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 --max-restarts 5 "
    f"train.py {_HANG_SECONDS}"
)
_LAUNCH = (
    f"meshkeeper launch --job demo --nproc-per-node 2 --hang-timeout {_HANG_SECONDS} "
    f"train.py {_DEFAULT_GROUP_SECONDS}"
)
_FAULTS = {"kill": "rank 1 gets SIGKILL", "hang": "rank 1 hangs while it loads a batch"}
_REASON = re.compile(r"failed \(exitcode: .*?\(pid: \d+\)|demo restarts its workers.*")
"""How each launcher explains a restart."""


def survive_failures(step: Callable[[str], None]) -> None:
    print("2 Gloo ranks train with a plain PyTorch script that resumes from its own checkpoint.")
    print("Rank 1 is killed, and later it hangs. The script's argument is its group's timeout.")
    print(f"For torchrun, that is cut from torch's default of 30 minutes to {_HANG_SECONDS} s.")
    with tempfile.TemporaryDirectory(prefix="meshkeeper-") as folder:
        stock = _measure(_TORCHRUN, Path(folder, "torchrun").absolute(), step)
        ours = _measure(_LAUNCH, Path(folder, "launch").absolute(), step)
    rows = [(what, stock[what], ours[what]) for what in stock]
    print(f"\n{table([('', 'torchrun', 'meshkeeper launch'), *rows], right_from=1)}\n")
    print(f"Both sides were told to sit out a hang for {_HANG_SECONDS} s.")
    print("torchrun's restarts repeat the script's imports, so they grow with your framework.")


def _measure(command: str, folder: Path, step: Callable[[str], None]) -> dict[str, str]:
    """Follow the lines that the script prints, and time each wait for a step."""
    folder.mkdir()
    shutil.copy(Path(__file__).with_name("failing_train.py"), folder / "train.py")
    log, figures, reasons_shown = folder / "launcher.log", {}, 0
    print(f"\n$ {command}", flush=True)
    # A step that was finished before a fault may be printed after it, so its number counts.
    event, awaited_step, since = "start", 1, time.monotonic()
    with _running(command, folder, log) as process:
        for line in process.stdout or ():
            match line.rpartition("train: ")[2].split():
                case [fault, number] if fault in _FAULTS:
                    event, awaited_step, since = fault, int(number), time.monotonic()
                    step(f"step {number}: {_FAULTS[fault]}")
                case ["step", number] if event and int(number) >= awaited_step:
                    figures[f"from the {event} to a step"] = f"{time.monotonic() - since:.1f} s"
                    reasons = _REASON.findall(log.read_text(errors="replace"))
                    for reason in reasons[reasons_shown:]:
                        step(f'the launcher said: "{reason}"')
                    event, reasons_shown = "", len(reasons)
                    step(f"step {number} is done")
                case ["weights", checksum]:
                    figures |= {"restarts": str(reasons_shown), "final weights' hash": checksum}
                    step("the training has finished")
        if process.wait():
            raise MeshkeeperError(f"`{command}` failed:\n{children.last_lines(log, 40)}")
    return figures


@contextmanager
def _running(command: str, folder: Path, log: Path) -> Iterator[subprocess.Popen[str]]:
    program, *arguments = command.split()
    settings = rank_settings(folder)
    if program == "torchrun":
        # By default its restarted workers share the old store, and dial their dead peers' ports.
        settings["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    with log.open("wb") as file:
        process = children.start(_MODULES[program], arguments, folder, file, settings)
    try:
        yield process
    finally:
        process.terminate()  # torchrun's workers would outlive a kill of torchrun.
        with suppress(subprocess.TimeoutExpired):
            process.communicate(timeout=_STOP_SECONDS)
        children.kill(process)

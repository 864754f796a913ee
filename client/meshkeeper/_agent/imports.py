"""Records which installed modules a script imports, so that a standby can import them in advance.

Importing early is right only if the import would have seen the same process. So the record ends
once the script has changed anything that modules commonly read as they load, and before any import
that would undo something of the script's, such as a seed. The user's own modules are never in it.
"""

from __future__ import annotations

import importlib
import json
import logging
import os
import random
import signal
import site
import sys
import sysconfig
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

_MACHINERY: Any = importlib._bootstrap
_OURS = ("meshkeeper", "meshkeeper_proto")
_INSTALLED = tuple(
    os.path.join(folder, "")
    for folder in (
        sysconfig.get_path("stdlib"),
        *site.getsitepackages(),
        site.getusersitepackages(),
    )
)


class ImportRecord:
    """A file that grows by one line of JSON for each module, and for each file of the user's."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def modules(self) -> list[str]:
        return [entry["module"] for entry in self._entries() if "module" in entry]

    def is_outdated(self) -> bool:
        """Whether the user's code has been edited, and may now import in another order."""
        files = (entry for entry in self._entries() if "file" in entry)
        return any(_modified_at(entry["file"]) != entry["modified_at"] for entry in files)

    def add(self, **entry: object) -> None:
        if entry not in self._entries():
            with self.path.open("a") as file:
                file.write(json.dumps(entry) + "\n")

    def add_file(self, path: str) -> None:
        self.add(file=os.path.abspath(path), modified_at=_modified_at(path))

    def _entries(self) -> Iterator[dict[str, Any]]:
        # The last line may be half written.
        lines = self.path.read_text().split("\n")[:-1] if self.path.exists() else []
        return map(json.loads, lines)


class ImportRecorder:
    def __init__(self, record: ImportRecord) -> None:
        self._record, self._pid = record, os.getpid()
        self._load: Callable[[str, Any], Any] = _MACHINERY._find_and_load
        self._inputs, self._untouched = _inputs(), _shared_state()

    def start(self) -> None:
        _MACHINERY._find_and_load = self._import

    def _stop(self) -> None:
        _MACHINERY._find_and_load = self._load

    def _import(self, name: str, import_: Any) -> Any:
        if name in sys.modules or threading.current_thread() is not threading.main_thread():
            return self._load(name, import_)
        if os.getpid() != self._pid or _inputs() != self._inputs:
            self._stop()
            return self._load(name, import_)
        if not _is_installed(top := name.partition(".")[0]):
            try:
                return self._load(name, import_)  # What it imports in turn comes by here.
            finally:
                if path := getattr(sys.modules.get(name), "__file__", None):
                    self._record.add_file(path)
        known, before = set(sys.modules), _shared_state()
        # Only torch and Python itself are known not to ask for the rank as they load.
        is_too_late = _has_a_rank() and top != "torch" and top not in sys.stdlib_module_names
        self._stop()
        try:
            module = self._load(name, import_)
        except ImportError:  # Programs try optional packages all the time.
            self._go_on(known, before)
            raise
        if self._go_on(known, before) and not is_too_late:
            self._record.add(module=name)
        return module

    def _go_on(self, known: set[str], before: dict[str, object]) -> bool:
        """Resume recording after an import, unless that import must not happen early."""
        after = _shared_state()
        changed = [what for what, value in after.items() if value != before.get(what, value)]
        undoes = any(before[what] != self._untouched.get(what, before[what]) for what in changed)
        tops = {name.partition(".")[0] for name in sys.modules.keys() - known}
        if undoes or _has_gpu_memory() or not all(map(_is_installed, tops)):
            return False
        self._untouched |= {k: v for k, v in after.items() if k in changed or k not in before}
        self._inputs = _inputs()
        self.start()
        return True


def _inputs() -> object:
    """What modules read as they load."""
    variables = {k: v for k, v in os.environ.items() if not k.startswith("MESHKEEPER_")}
    torch = sys.modules.get("torch")
    defaults = torch and (torch.get_default_dtype(), torch.get_default_device())
    return variables, list(sys.path), list(sys.argv), os.getcwd(), defaults


def _shared_state() -> dict[str, object]:
    """What both scripts and modules set, so that the order of the two matters."""
    state: dict[str, object] = {
        "random": random.getstate(),
        "logging": (logging.root.level, list(logging.root.handlers)),
        "signals": [signal.getsignal(number) for number in signal.valid_signals()],
    }
    if generators := sys.modules.get("numpy.random"):
        state["numpy"] = repr(generators.get_state()[1][:4]), generators.get_state()[2]
    if torch := sys.modules.get("torch"):
        state["torch"] = torch.get_rng_state().numpy().tobytes()
    return state


def _has_a_rank() -> bool:
    distributed = sys.modules.get("torch.distributed")
    return bool(distributed and distributed.is_initialized())


def _has_gpu_memory() -> bool:
    torch = sys.modules.get("torch")
    return bool(torch and torch.cuda.is_initialized())


def _is_installed(top: str) -> bool:
    """An editable package is the user's code. A name that nothing provides runs no code at all."""
    if top in _OURS:
        return True
    if module := sys.modules.get(top):
        spec = vars(module).get("__spec__") if hasattr(module, "__dict__") else None
    else:
        spec = _MACHINERY._find_spec(top, None)
    if spec is None:
        return True
    places = [spec.origin] if spec.has_location else spec.submodule_search_locations or ()
    return all(str(place).startswith(_INSTALLED) for place in places)


def _modified_at(path: str) -> int | None:
    return os.stat(path).st_mtime_ns if os.path.exists(path) else None

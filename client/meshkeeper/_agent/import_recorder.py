"""Records which installed modules a script imports, so that a standby can import them in advance.

Importing early is right only if the import would have seen the same process. So the record ends
once the script has changed anything that modules commonly read as they load, and before any import
that would undo something of the script's, such as a seed. The user's own modules are never in it.
"""

from __future__ import annotations

import ctypes
import functools
import importlib
import logging
import os
import random
import signal
import site
import sys
import sysconfig
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from types import FunctionType, ModuleType
from typing import Any

from .import_record import ImportRecord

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
_NOT_THE_USERS = (*_INSTALLED, os.path.dirname(os.path.dirname(__file__)), "<")
"""How the file names of such functions begin. Python's own frozen modules have names in `<>`."""


class ImportRecorder:
    def __init__(self, record: ImportRecord, own_package: str) -> None:
        """`own_package` is that of `-m`. It is the user's code, even if it is installed."""
        self._record, self._own_package, self._pid = record, own_package, os.getpid()
        self._load: Callable[[str, Any], Any] = _MACHINERY._find_and_load
        self._modules = record.modules()
        self._missing: set[str] = set()
        self._first_variables = _variables()
        self._inputs, self._untouched = _inputs(self._modules), _shared_state()

    def start(self) -> None:
        _MACHINERY._find_and_load = self._import

    def _stop(self) -> None:
        _MACHINERY._find_and_load = self._load

    def _import(self, name: str, import_: Any) -> Any:
        is_known = name in sys.modules or name in self._missing
        if is_known or threading.current_thread() is not threading.main_thread():
            return self._load(name, import_)
        self._stop()
        resume = None
        with suppress(Exception):  # Whatever goes wrong here only ends the record.
            resume = self._before_import(name)
        try:
            return self._load(name, import_)
        except BaseException as error:
            # This frame is none of the user's business.
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
            raise
        finally:
            with suppress(Exception):
                if resume:
                    resume()

    def _before_import(self, name: str) -> Callable[[], None] | None:
        """Returns what to do after the import, or None if the record ends here."""
        if os.getpid() != self._pid or _inputs(self._modules) != self._inputs:
            return None
        self._add_file_of("__main__")
        top = name.partition(".")[0]
        if not self._is_installed(top):
            self.start()  # What the user's module imports in turn is recorded.
            return lambda: self._add_file_of(name)
        known, before = set(sys.modules), _shared_state()
        is_first = _variables() == self._first_variables and "torch" not in known
        # Only torch and Python itself are known not to ask for the rank as they load.
        is_too_late = _has_a_rank() and top != "torch" and top not in sys.stdlib_module_names
        self._record.busy_mark.touch()

        def after_import() -> None:
            self._record.busy_mark.unlink()
            if not self._may_happen_early(known, before):
                return
            if name not in sys.modules:  # Programs try optional packages, some at every step.
                self._missing.add(name)
            elif not is_too_late:
                self._record.add_module(name, is_first)
                self._modules.append(name)
            self._inputs = _inputs(self._modules)
            self.start()

        return after_import

    def _may_happen_early(self, known: set[str], before: dict[str, object]) -> bool:
        """Judge an import by the modules and the shared state that there were before it."""
        after = _shared_state()
        changed = [what for what, value in after.items() if value != before.get(what, value)]
        undoes = any(before[what] != self._untouched.get(what, before[what]) for what in changed)
        self._untouched |= {k: v for k, v in after.items() if k in changed or k not in before}
        tops = {name.partition(".")[0] for name in set(sys.modules) - known}
        return not (undoes or has_gpu_memory()) and all(map(self._is_installed, tops))

    def _add_file_of(self, name: str) -> None:
        if path := _namespace(sys.modules.get(name)).get("__file__"):
            self._record.add_file(path)

    def _is_installed(self, top: str) -> bool:
        """An editable package is the user's code. A name that nothing provides runs no code."""
        if top in (*_OURS, self._own_package):
            return top in _OURS
        if top in sys.modules:
            spec = _namespace(sys.modules[top]).get("__spec__")
        else:
            spec = _MACHINERY._find_spec(top, None)
        if spec is None or top == "__mp_main__":  # That is multiprocessing's name for the script.
            return True
        places = [spec.origin] if spec.has_location else spec.submodule_search_locations or ()
        return all(str(place).startswith(_INSTALLED) for place in places)


def _variables() -> dict[str, str]:
    return {k: v for k, v in os.environ.items() if not k.startswith("MESHKEEPER_")}


def _inputs(imported: Iterable[str]) -> object:
    """What modules read as they load."""
    torch = sys.modules.get("torch")
    # A default device is a mode. Asking for the device itself could initialize CUDA.
    defaults = torch and (torch.get_default_dtype(), torch.overrides.has_torch_function((None,)))
    # Scripts hide a package, or put a stand-in in its place, by an entry in `sys.modules`.
    tops = [(name, module) for name, module in list(sys.modules.items()) if "." not in name]
    stand_ins = {name for name, module in tops if not _namespace(module).get("__spec__")}
    patches = {
        (name, key)
        for name in (*imported, *(name for name, _ in tops if name in sys.stdlib_module_names))
        for key, value in list(_namespace(sys.modules.get(name)).items())
        if type(value) is functools.partial
        or (
            type(value) is FunctionType
            and not value.__code__.co_filename.startswith(_NOT_THE_USERS)
        )
    }
    # For `-m`, Python itself changes the first argument, once it has found the module.
    paths = list(sys.path), sys.argv[1:], os.getcwd()
    return _variables(), paths, defaults, stand_ins - {"__main__"}, patches


def _shared_state() -> dict[str, object]:
    """What both scripts and modules set, so that the order of the two matters."""
    state: dict[str, object] = {
        "random": random.getstate(),
        "logging": (logging.root.level, list(logging.root.handlers)),
        "signals": [signal.getsignal(number) for number in signal.valid_signals()],
    }
    if generators := sys.modules.get("numpy.random"):
        _, keys, *position = generators.get_state()
        state["numpy"] = keys.tobytes(), position
    if torch := sys.modules.get("torch"):
        # The compiler imports modules as it traces, and would see any operation on this tensor.
        generator = torch.get_rng_state()
        state["torch"] = ctypes.string_at(generator.data_ptr(), generator.numel())
    return state


def _namespace(module: object) -> dict[str, Any]:
    """Without waking a module that loads itself at the first look. Empty for any other object."""
    is_module = issubclass(type(module), ModuleType)
    return object.__getattribute__(module, "__dict__") if is_module else {}


def _has_a_rank() -> bool:
    distributed = sys.modules.get("torch.distributed")
    return bool(distributed and distributed.is_initialized())


def has_gpu_memory() -> bool:
    torch = sys.modules.get("torch")
    return bool(torch and torch.cuda.is_initialized())

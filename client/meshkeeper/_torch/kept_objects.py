"""The objects that a script may keep from one generation to the next, and that then go wrong.

A module has the gradients of the step that failed. A DDP or FSDP wrapper has the old groups, and is
stuck in the middle of that step. A mesh or a sampler has the old rank and size. The gradients are
cleared, and the others raise from then on.

Searching all of Python's objects takes about as long as the rest of a recovery. So modules are
noted as they are built, and the search is made only before the loop, and for a change of rank or
size, which is slow anyway.
"""

from __future__ import annotations

import functools
import gc
import sys
import weakref
from typing import Any, NoReturn

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.modules import module as hooks
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DistributedSampler

from meshkeeper_proto.errors import MeshkeeperError

_modules: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
"""By their ids, since a module that is being built may have no hash yet."""
_parameters: weakref.WeakValueDictionary[int, nn.Parameter] = weakref.WeakValueDictionary()
"""Those from before the loop, which need not be in any module."""
_retired: weakref.WeakSet[nn.Module] = weakref.WeakSet()


@functools.cache
def note_new_modules() -> None:
    hooks.register_module_module_registration_hook(_note)
    hooks.register_module_parameter_registration_hook(_note)


def note_existing_parameters() -> None:
    """No hook tells of a parameter that was copied, unpickled or made by itself."""
    _parameters.update({id(parameter): parameter for parameter in _instances(nn.Parameter)})


def _note(module: nn.Module, name: str, member: object) -> None:
    if not torch.compiler.is_dynamo_compiling():
        _modules[id(module)] = module
        if isinstance(member, nn.Module):  # A copied module may outlive the wrapper that has it.
            _modules[id(member)] = member


def reset_modules() -> None:
    fsdp: Any = sys.modules.get("torch.distributed.fsdp")
    sharded = (fsdp.FSDPModule, fsdp.FullyShardedDataParallel) if fsdp else ()
    for parameter in _parameters.copy().values():
        parameter.grad = None
    seen: set[nn.Module] = set()
    for root in _modules.copy().values():
        for _, module in root.named_modules(seen):
            for parameter in module.parameters(recurse=False):
                parameter.grad = None
            if isinstance(module, (DistributedDataParallel, *sharded)) and module not in _retired:
                _retire_wrapper(module)


def _retire_wrapper(wrapper: Any) -> None:
    _retired.add(wrapper)
    if not isinstance(wrapper, DistributedDataParallel):
        wrapper.register_forward_pre_hook(_refuse_wrapper, prepend=True)
    elif hasattr(wrapper, "reducer"):  # Else the failure came while it was being built.
        # Its hooks on the parameters would break the backward pass of the module's next wrapper.
        wrapper._remove_autograd_hooks()
        for hook in getattr(wrapper, "_accum_grad_hooks", ()):  # Those of compiled autograd.
            hook.remove()
        wrapper._pre_forward = _refuse_wrapper  # type: ignore[method-assign]


def _refuse_wrapper(*args: object, **kwargs: object) -> NoReturn:
    raise MeshkeeperError(
        "this model was wrapped by DDP or FSDP before the job recovered, and has the groups of "
        "that time. Wrap it again after each recovery; for FSDP, build the model again too."
    )


def expire_meshes_and_samplers(old_world_size: int) -> None:
    """Make those raise that exist now, since the rank or the world's size has just changed.

    An expired mesh equals no other. That also retires the entries of DTensor's caches, which go by
    meshes' equality. Those are kept for each thread, and no thread can clear another's.
    """
    gc.unfreeze()  # The search doesn't see frozen objects.
    for thing in _instances((DeviceMesh, DistributedSampler)):
        state = vars(thing)
        # A sampler that gave one of many ranks all the data doesn't depend on the rank.
        if state and not state.get("num_replicas") == 1 < old_world_size:
            thing.__class__ = _expired(thing.__class__)
            state.clear()


@functools.cache
def _expired(kind: Any) -> Any:
    class Expired(kind):  # type: ignore[misc]
        __hash__ = object.__hash__

        def __eq__(self, other: object) -> bool:
            return self is other

        def __repr__(self) -> str:
            return f"<{kind.__name__} of an earlier attempt>"

        def __getattribute__(self, name: str) -> Any:
            if name.startswith("__"):
                return super().__getattribute__(name)
            raise MeshkeeperError(
                f"this {kind.__name__} was made before this process's rank or the world's size "
                "changed. Make it inside each attempt, along with whatever has it, such as a "
                "DTensor or a DataLoader."
            )

    return Expired


def _instances(kinds: Any) -> list[Any]:
    # `isinstance` would ask each object for its `__class__`, and so wake lazy proxies.
    return [thing for thing in gc.get_objects() if issubclass(type(thing), kinds)]

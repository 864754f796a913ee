"""Finds out whether some data is on a GPU, where an operation may still be writing it."""

from __future__ import annotations

import torch


def any_in(data: object) -> bool:
    """Looks into dicts, lists, tuples and modules, which may refer to themselves."""
    unseen, seen = [data] if torch.cuda.is_initialized() else [], set()
    while unseen:
        item = unseen.pop()
        if isinstance(item, torch.Tensor) and item.is_cuda:
            return True
        if isinstance(item, dict | list | tuple | torch.nn.Module) and id(item) not in seen:
            seen.add(id(item))
            inner = vars(item) if isinstance(item, torch.nn.Module) else item
            unseen += inner.values() if isinstance(inner, dict) else inner
    return False

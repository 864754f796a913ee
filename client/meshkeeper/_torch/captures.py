"""The process groups that live CUDA graphs have captured, as `patches.graphs` notes them.

NCCL doesn't destroy a communicator while a graph that captured it exists: it waits, with no limit.
A shared group ends when its last holder lets go, and that holder may know nothing of the graph. So
such a group leaves torch's tables, and stays connected.
"""

from __future__ import annotations

import ctypes
import logging
import threading
import weakref
from collections.abc import Collection

import torch
from torch.distributed import ProcessGroup

log = logging.getLogger("meshkeeper")

by_graph: weakref.WeakKeyDictionary[torch.cuda.CUDAGraph, weakref.WeakSet[ProcessGroup]]
by_graph = weakref.WeakKeyDictionary()
under_way: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()
"""The graphs that are being captured. A query of an event, from any thread, may spoil them."""
beginning = threading.RLock()
"""No capture begins while another thread holds this."""
have_been_reset = threading.Event()
"""Compiled code may own such a graph, and would never capture it again."""


def is_captured(group: ProcessGroup) -> bool:
    return any(group in used for used in list(by_graph.values()))


def keep_connected(group: ProcessGroup) -> None:
    """For the life of the process: members drop their graphs at different times."""
    log.warning(
        "the group %s (%s) was released, but stays connected, because a CUDA graph has captured "
        "it. To free its memory, reset() or delete the graph first.",
        group.group_name,
        group.group_desc,
    )
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(group))


def reset_graphs_of(doomed: Collection[ProcessGroup]) -> None:
    """Before an abort, which waits for the graphs too. A replay then raises."""
    for graph, used in list(by_graph.items()):
        if any(group in used for group in doomed):
            graph.reset()
            have_been_reset.set()

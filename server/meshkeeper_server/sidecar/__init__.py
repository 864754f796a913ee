"""`meshkeeper-server sidecar`: carries a pod's workers to the coordinator on one stream."""

from .command import add_arguments, run

__all__ = ["add_arguments", "run"]

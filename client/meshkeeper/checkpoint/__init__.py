"""`meshkeeper://PATH`, which is PATH with the job's memory in front of it.

fsspec finds the file system through its entry point. See docs/guides/checkpoints.md.
"""

from ._filesystem import MeshkeeperFileSystem

__all__ = ["MeshkeeperFileSystem"]

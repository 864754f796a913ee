"""The agents' side of `meshkeeper://`: files in memory, their copies, and the way to storage.

Each node holds the bytes of files, which are called blobs (`buffers`, `holder`). One node, the
primary, keeps the list of what has been saved and deleted (`catalog`), and every other node has
a replica of it. The primary tells nodes to copy blobs (`copying`) and to write them to a hidden
folder at storage (`staging`), from which it alone moves them into place (`publisher`).

A primary serves for one term. Node rank 0 begins a term with each round, and if it dies any node
without workers begins another (`succession`). Terms are ordered, and nodes obey only the latest
that they know of. A primary first renames the hidden folders to its own term. Every change at
storage is a rename into or out of such a folder, so an earlier primary can't make any more.
"""

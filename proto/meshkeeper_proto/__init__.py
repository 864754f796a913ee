"""What the coordinator and its clients agree on: ranks, meshes, errors and the wire format."""

import os

# gRPC reads this once, at import. Its fork handlers would log and tear connections down whenever
# a DataLoader forks; our forked children never touch gRPC, so they need none.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
# Failed connections are reported in our own errors, once, instead of on every retry.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")

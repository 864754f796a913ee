"""What the coordinator and its clients agree on: ranks, meshes, errors and the wire format."""

import os

# gRPC reads these once, at import.
_GRPC_DEFAULTS = {
    # Its fork handlers would log and tear connections down whenever a DataLoader forks; our forked
    # children never touch gRPC, so they need none.
    "GRPC_ENABLE_FORK_SUPPORT": "0",
    # Failed connections are reported in our own errors, once, instead of on every retry.
    "GRPC_VERBOSITY": "NONE",
}
_added: dict[str, str] = {}


def set_grpc_defaults() -> None:
    _added.update({name: v for name, v in _GRPC_DEFAULTS.items() if name not in os.environ})
    os.environ.update(_added)


def unset_grpc_defaults() -> None:
    """For a process that is only audited: any gRPC in it is the script's own."""
    while _added:
        os.environ.pop(_added.popitem()[0], None)


set_grpc_defaults()

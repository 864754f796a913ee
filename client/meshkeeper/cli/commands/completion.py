"""Shell completion, by argcomplete. Names come from the coordinator."""

from __future__ import annotations

import argparse
from typing import Any

import argcomplete

from meshkeeper_proto.errors import MeshkeeperError
from meshkeeper_proto.v1 import meshkeeper_pb2 as pb

from ..coordinator import RemoteCoordinator

SHELLS = ("bash", "zsh", "fish")
_TIMEOUT = 1.0
_KINDS_TO_DELETE = {"job": "jobs", "mesh": "meshes", "template": "templates"}


def print_script(args: argparse.Namespace) -> None:
    print(argcomplete.shellcode(["meshkeeper"], use_defaults=False, shell=args.shell))


def answer_the_shell(parser: argparse.ArgumentParser) -> None:
    """If the shell ran the command to complete a word, this ends the process."""
    argcomplete.autocomplete(parser, always_complete_options=False)


def offer(argument: argparse.Action, *kinds: str) -> None:
    """Complete it with the names of these kinds of things, or of the kind typed before it."""

    def names(parsed_args: argparse.Namespace, **_: Any) -> list[str]:
        address = getattr(parsed_args, "address", None)
        try:
            coordinator = RemoteCoordinator.named_by(
                argparse.Namespace(address=address, timeout=_TIMEOUT)
            )
            return [
                entry.name if kind in ("jobs", "hosts") else entry.mesh.name
                for kind in kinds or [_KINDS_TO_DELETE[parsed_args.kind]]
                for entry in coordinator.listed(kind, pb.ListRequest())
            ]
        except MeshkeeperError:
            return []  # The command itself will say why.

    argument.completer = names  # type: ignore[attr-defined]

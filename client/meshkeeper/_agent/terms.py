"""What tells one launch's nodes from another's, and how long they wait for each other."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from meshkeeper_proto.errors import InvalidConfigError
from meshkeeper_proto.model.text import quoted
from meshkeeper_proto.v1 import nodes_pb2 as pb

from .._arguments import launchers, settings

_JOIN_SECONDS = 900.0
_LAST_CALL_SECONDS = 30.0
# These tune the stores and heartbeats of torch's own backends, which the coordinator replaces.
_WITHOUT_EFFECT = frozenset(
    ("close_timeout", "heartbeat_timeout", "read_timeout", "is_host", "store_type", "rank")
) | {"keep_alive_interval", "keep_alive_max_attempt"}


@dataclass(frozen=True, slots=True)
class JoinTimes:
    join: float
    """Seconds that a node waits for its launch's first round."""
    last_call: float

    @staticmethod
    def of(conf: Mapping[str, Any]) -> JoinTimes:
        """From `--rdzv-conf`, with the keys and defaults of torch's own backends."""
        values = {"timeout": _JOIN_SECONDS, "last_call_timeout": _LAST_CALL_SECONDS}
        for key, value in conf.items():
            if key in _WITHOUT_EFFECT:
                continue
            if key not in (*values, "join_timeout"):
                raise InvalidConfigError(
                    f"--rdzv-conf {quoted(key)} can't apply: Meshkeeper's rendezvous takes "
                    "join_timeout and last_call_timeout"
                )
            if not str(value).replace(".", "", 1).isdecimal():
                raise InvalidConfigError(f"--rdzv-conf {key} is {quoted(value)}; write seconds")
            values[key] = float(value)
        return JoinTimes(values.get("join_timeout", values["timeout"]), values["last_call_timeout"])


def launch_terms(
    command: Sequence[str], nodes: tuple[int, int], last_call: float
) -> pb.LaunchTerms:
    # One allocation of a scheduler often runs several commands, so its id alone is not enough.
    named = settings.run_id()
    return pb.LaunchTerms(
        id=named or launchers.allocation_id(),
        command="" if named else digest(command),
        min_nodes=nodes[0],
        max_nodes=nodes[1],
        last_call=last_call,
    )


def digest(words: Sequence[str]) -> str:
    return hashlib.sha256(ascii(list(words)).encode()).hexdigest()[:16]

"""Asks the coordinator again and again, for the commands that go on until they are interrupted."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from meshkeeper_proto.errors import CoordinatorUnavailableError

from ..output.tables import safe_lines

Answer = TypeVar("Answer")

_SHORTEST_PAUSE = 0.5
# Listing a huge job takes seconds, and a watcher must not keep the coordinator busy with that.
_PAUSE_PER_SECOND_ASKED = 4


def poll(fetch: Callable[[], Answer]) -> Iterator[Answer]:
    """Once the coordinator has answered, this sits out its absence."""
    has_answered = is_away = False
    while True:
        started, took = time.monotonic(), 0.0
        try:
            answer = fetch()
        except CoordinatorUnavailableError as error:
            if not has_answered:
                raise
            if not is_away:
                print(safe_lines(f"Still trying: {error}"), file=sys.stderr)
            is_away = True
        else:
            # An answer that had to wait for a new leader says nothing about its cost.
            took = min(time.monotonic() - started, 0 if is_away else 3)
            has_answered, is_away = True, False
            yield answer
            sys.stdout.flush()
        time.sleep(max(_SHORTEST_PAUSE, took * _PAUSE_PER_SECOND_ASKED))

"""A coordinator that times the longest hold of its event loop.

A timer is due every 2 ms. The longest time between two of its calls includes all that one pass of
the loop ran, and all of that pass's waits for the GIL or a core.
"""

from __future__ import annotations

import asyncio
import signal
import sys
import time
from collections.abc import Callable

from meshkeeper_server.main import main
from tests.support.servers import Server

GOAL_SECONDS = 0.1
_PERIOD = 0.002


def longest_hold(server: Server, action: Callable[[], object]) -> float:
    """While `action` runs. The server must have been started from this module."""

    def since_last_asked() -> float:
        server.process.send_signal(signal.SIGUSR1)
        return float(server.process.stdout.readline())

    since_last_asked()
    action()
    return since_last_asked()


class _TimedLoops(asyncio.DefaultEventLoopPolicy):
    def new_event_loop(self) -> asyncio.AbstractEventLoop:
        loop, last, longest = super().new_event_loop(), time.perf_counter(), 0.0

        def note_time() -> None:
            nonlocal last, longest
            now = time.perf_counter()
            last, longest = now, max(longest, now - last)

        def tick() -> None:
            note_time()
            loop.call_later(_PERIOD, tick)

        def report() -> None:
            nonlocal longest
            note_time()
            print(longest, flush=True)
            longest = 0.0

        loop.call_soon(tick)
        loop.add_signal_handler(signal.SIGUSR1, report)
        return loop


if __name__ == "__main__":
    asyncio.set_event_loop_policy(_TimedLoops())
    sys.exit(main())

"""Reports the exception that ends a worker, early enough for it to count as the job's first.

A `finally` often destroys the groups or waits in a barrier. The peers then fail or hang before the
exception has ended the script, and it may never get that far. So the exception is reported while it
is still being handled, tentatively, and is withdrawn if the script survives it.
"""

from __future__ import annotations

import ast
import linecache
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from meshkeeper_proto.protocol.messages import Crash, Position

from . import stacks

# Between two handlers, an exception that is on its way out seems to be gone.
_SECONDS_TO_WITHDRAW = 2.0
# A running thread raises and catches exceptions all the time, as in `hasattr`. Those are brief.
_SECONDS_TO_NOTICE = 0.25


class CrashReporter:
    def __init__(self, send: Callable[[Crash], bool]) -> None:
        """`send` returns False if the worker has no seat, and so can't report."""
        self.last_position: Callable[[], Position | None] = lambda: None
        """It needs torch, and is replaced once the script has imported it."""
        self.has_crashed = False
        self.send = send
        self._tentative: Crash | None = None
        self._handled_at = 0.0
        self._seen, self._seen_since = 0, 0.0
        """The `id` of the exception at the last poll. The object would keep its frames alive."""

    def report(self, error: BaseException | None, tentative: bool = False) -> None:
        """Put an exception on the job's timeline. Only a worker's first counts."""
        if self.has_crashed or error is None or not is_failure(error):
            return
        crash, earlier = replace(describe(error), tentative=tentative), self._tentative
        if tentative and earlier and earlier.exception == crash.exception:
            return
        # The script may have destroyed its groups since the tentative report.
        crash = replace(crash, last=(earlier and earlier.last) or self.last_position())
        self.has_crashed = not tentative
        self._tentative, self._handled_at = crash if tentative else None, time.monotonic()
        if not self.send(crash):
            self.has_crashed, self._tentative = False, None

    def note_blocked(self, thread: int) -> None:
        """Report the exception that a blocked thread would go on to raise, if there is one."""
        error = stacks.exception_of(thread)
        has_lasted = time.monotonic() - self._seen_since >= _SECONDS_TO_NOTICE
        if error and id(error) == self._seen and has_lasted and _will_be_raised_again(error):
            self.report(error, tentative=True)

    def poll(self, thread: int) -> None:
        if stacks.script_has_ended():
            self.report(fatal_exception())
        error = stacks.exception_of(thread)
        if id(error) != self._seen:
            self._seen, self._seen_since = id(error), time.monotonic()
        if not self._tentative:
            return
        if error:
            self._handled_at = time.monotonic()
        elif time.monotonic() - self._handled_at >= _SECONDS_TO_WITHDRAW:
            self.withdraw()

    def withdraw(self) -> None:
        if self._tentative:
            self._tentative = None
            self.send(Crash("", tentative=True))


def describe(error: BaseException) -> Crash:
    chain = [error]
    while (link := chain[-1].__cause__ or chain[-1].__context__) and link not in chain:
        chain.append(link)
    # `torch.multiprocessing` ends a failed rank with a SystemExit. And a barrier in a `finally`
    # fails when the peers give up, which hides the exception that led there.
    own = [e for e in chain if not isinstance(e, SystemExit) and not _is_lost_contact(e)]
    first = own[0] if own else next((e for e in chain if _is_lost_contact(e)), error)
    secondary = any(map(_is_lost_contact, chain[chain.index(first) :]))
    message = ""
    with suppress(Exception):
        message = str(first).strip()
    name, stack = type(first).__name__, stacks.stack_of_error(first)
    return Crash(
        f"{name}: {message}" if message else name, stack.lines, stack.user_frame, secondary
    )


def _is_lost_contact(error: BaseException) -> bool:
    if "torch.distributed" not in sys.modules:  # It can't be, and torch is slow to import.
        return False
    from ..._torch.lost_contact import is_lost_contact

    return is_lost_contact(error)


def is_failure(error: BaseException | None) -> bool:
    if isinstance(error, SystemExit):
        return error.code not in (None, 0)
    return error is not None and not isinstance(error, GeneratorExit | StopIteration)


def fatal_exception() -> BaseException | None:
    """Once the script has ended: the exception that ended it."""
    return None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)


def _will_be_raised_again(error: BaseException) -> bool:
    """Whether the code that handles it is a `finally`, or an `except` that ends with `raise`.

    A whole training run can take place inside `except FileNotFoundError`, and that is no failure.
    """
    if not error.__traceback__:
        return False
    frame = error.__traceback__.tb_frame
    try:
        tree = ast.parse("".join(linecache.getlines(frame.f_code.co_filename)))
    except (SyntaxError, ValueError):  # The file has been edited since.
        return False

    def spans(block: list[ast.stmt], line: int) -> bool:
        return bool(block) and block[0].lineno <= line <= (block[-1].end_lineno or 0)

    return any(
        spans(node.finalbody, frame.f_lineno)
        or any(
            spans(handler.body, frame.f_lineno) and isinstance(handler.body[-1], ast.Raise)
            for handler in node.handlers
        )
        for node in ast.walk(tree)
        if isinstance(node, ast.Try) and spans([node], error.__traceback__.tb_lineno)
    )

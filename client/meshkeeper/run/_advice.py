"""Where a request for a group came from, and the rules that give it a group of its own."""

from __future__ import annotations

import glob
import os
import sys
from collections.abc import Iterable
from dataclasses import dataclass

from .._arguments.call_sites import call_site
from ._rules import Rule, as_text, callers, is_the_users

# The name is part of the lane. Members may make one request on different lines, and their rules
# must still give the same lane, so all advised rules have one name.
_NAME = "apart"


@dataclass(frozen=True)
class RequestOrigin:
    site: str
    """`file:line`, for people to read."""
    rule: Rule
    """Gives this request a lane of its own, and likewise each other one from the same place."""

    @classmethod
    def here(cls, group_desc: str | None) -> RequestOrigin:
        """Of the request that this thread is making now."""
        frame = next(frame for frame in callers() if is_the_users(frame) or not frame.f_back)
        site = f"{_as_glob(_portable(frame.f_code.co_filename))}:{frame.f_lineno}"
        rule = Rule(_NAME, site, _as_glob(group_desc or ""))
        return cls(call_site(), rule)


def separating_rules(origins: Iterable[RequestOrigin]) -> str:
    """Lines to paste at the top of a rules file, after which these requests share with no other."""
    return as_text(dict.fromkeys(origin.rule for origin in origins))


def _portable(path: str) -> str:
    """Cut off the folder that the file is imported from, which differs between machines."""
    roots = [os.path.join(root, "") for root in sys.path if root and isinstance(root, str)]
    return min([path, *(path.removeprefix(root) for root in roots)], key=len)


def _as_glob(text: str) -> str:
    escaped = glob.escape(text)
    if escaped.isprintable():
        return escaped
    return "".join(letter if letter.isprintable() else "?" for letter in escaped)

"""Lane rules: which requests must not share a group with the others."""

from __future__ import annotations

import inspect
import os
from collections.abc import Sequence
from dataclasses import dataclass, fields
from fnmatch import fnmatchcase
from pathlib import Path
from types import FrameType

import yaml

from meshkeeper_proto.errors import InvalidConfigError
from meshkeeper_proto.text import printable, quoted

_BUILT_IN = Path(__file__).with_name("rules.yaml")
_OUR_FILES = f"{Path(__file__).parents[1]}{os.sep}"
_MAX_FILE_BYTES = 1 << 16
_MAX_NAME_LENGTH = 100  # Leaves room in a lane for a number.
_LANES = ("own", "common", "none")


@dataclass(frozen=True)
class Rule:
    name: str
    site: str = ""
    group_desc: str = ""
    lane: str = "own"

    def __post_init__(self) -> None:
        for key, value in vars(self).items():
            if not isinstance(value, str) or not value.isprintable():
                raise ValueError(f"`{key}` must be one line of text")
        if not 0 < len(self.name) <= _MAX_NAME_LENGTH or "#" in self.name:
            raise ValueError(f"`name` must have 1 to {_MAX_NAME_LENGTH} characters, and no '#'")
        if not self.site and not self.group_desc:
            raise ValueError("it needs a `site` or a `group_desc`")
        if self.lane not in _LANES:
            raise ValueError(f"`lane` must be one of {', '.join(_LANES)}, not {quoted(self.lane)}")

    def matches(self, group_desc: str | None) -> bool:
        """Whether the rule applies to a request that this thread is making now."""
        if self.group_desc and not fnmatchcase(group_desc or "", self.group_desc):
            return False
        return not self.site or _on_stack(self.site, inspect.currentframe())


def _on_stack(site: str, frame: FrameType | None) -> bool:
    file, _, place = site.partition(":")
    while frame:
        path = frame.f_code.co_filename
        if (
            place in ("", str(frame.f_lineno), frame.f_code.co_name)
            and (fnmatchcase(path, file) or fnmatchcase(path, f"*/{file}"))
            and not path.startswith(_OUR_FILES)
        ):
            return True
        frame = frame.f_back
    return False


def load_rules(path: str | os.PathLike[str] | None) -> Sequence[Rule]:
    """The user's rules, then the built-in ones. The first that matches applies."""
    return (_read(Path(path)) if path is not None else []) + _read(_BUILT_IN)


def _read(path: Path) -> list[Rule]:
    try:
        with path.open("rb") as file:
            text = file.read(_MAX_FILE_BYTES + 1)
        if len(text) > _MAX_FILE_BYTES:
            raise ValueError(f"it is larger than the limit of {_MAX_FILE_BYTES} bytes")
        # The base loader leaves every value a string, so `name: no` and `group_desc: 1` work.
        entries = yaml.load(text, yaml.BaseLoader) or []
        if not isinstance(entries, list):
            raise ValueError("it must be a list of rules")
        return [_parse(number, entry) for number, entry in enumerate(entries, 1)]
    except OSError as error:
        problem = str(error.strerror)
    except (ValueError, yaml.YAMLError, RecursionError) as error:
        problem = " ".join(str(error).split())
    raise InvalidConfigError(f"can't use the rules in {printable(str(path))}: {printable(problem)}")


def _parse(number: int, entry: object) -> Rule:
    keys = [field.name for field in fields(Rule)]
    try:
        if not isinstance(entry, dict) or "name" not in entry:
            raise ValueError("it must be a mapping with a `name`")
        if unknown := [key for key in entry if key not in keys]:
            raise ValueError(f"{quoted(unknown[0])} is not one of {', '.join(keys)}")
        return Rule(**entry)
    except ValueError as error:
        raise ValueError(f"rule {number}: {error}") from None

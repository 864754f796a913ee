"""YAML and JSON bytes as trees that remember their lines, within the limits on a file.

Scalars stay text. What they mean is for the reader that knows the field: YAML's own guesses turn
the name `no` into false and the size `010` into 8.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import yaml

from .limits import MAX_WORLD_SIZE
from .text import printable, quoted

MAX_FILE_BYTES = 16 << 20
MAX_VALUES = 3 * MAX_WORLD_SIZE
"""In a whole file. An alias counts as all that it stands for."""
MAX_NESTING = 32
MAX_VALUE_LENGTH = 4096

_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_STANDARD_TAG = re.compile(r"!|tag:yaml\.org,2002:(str|int|float|bool|null|seq|map)")
_JSON_TOKEN = re.compile(r'[][{}\n]|"[^"\\\n]*(?:\\.[^"\\\n]*){0,9999}"|[^][{}\n\t ,:]+')
_JSON_WORD = re.compile(r"-?[0-9][0-9.eE+-]*|true|false|null")
# Parsers complain of these in their own terms, and sometimes only on a later line.
_LIKELY_CAUSES = {
    re.compile(r"^[^#\n]*?\xa0", re.MULTILINE): "has a no-break space; use a plain one",
    re.compile(r"^```", re.MULTILINE): "has a Markdown fence; remove it",
    re.compile(r"^[ \t]*/[/*]", re.MULTILINE): "has a comment, which only '#' can start",
    re.compile(r"^ *\t[ \t]*[\w-]", re.MULTILINE): "is indented with a tab; YAML takes only spaces",
}


class LocatedError(Exception):
    """A problem on a line of a file whose name only the caller knows."""

    def __init__(self, line: int, problem: str) -> None:
        super().__init__(problem)
        self.line = line


class Scalar(NamedTuple):
    line: int
    text: str
    plain: bool
    """Written without quotes."""


class Items(NamedTuple):
    line: int
    items: list[Node]


class Pairs(NamedTuple):
    line: int
    pairs: list[tuple[Node, Node]]


Node = Scalar | Items | Pairs


def read_documents(data: bytes) -> list[Node]:
    """The root of each document."""
    text, damaged = _decode(data)
    # Counting is far quicker than parsing up to the limit.
    if max(map(text.count, "\n,[{")) > MAX_VALUES:
        raise LocatedError(1, f"the file is past the limit of {MAX_VALUES} lines or values")
    if text.lstrip().startswith(("{", "[")):
        try:
            return _read_json(text, _Builder(damaged))
        except ValueError:
            pass  # YAML's flow style starts the same way.
    try:
        return _read_yaml(text, _Builder(damaged))
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(text, error) from None
    except yaml.reader.ReaderError as error:
        line = _line_of(text, text.find(chr(error.character)))
        problem = f"the character U+{error.character:04X} is not allowed; is this a text file?"
        raise LocatedError(line, problem) from None
    except (ValueError, OverflowError):  # Only PyYAML's pure-Python parser lets these out.
        line = _line_of(text, text.find("\\U"))
        raise LocatedError(line, "a \\U escape is not a Unicode character") from None


def _decode(data: bytes) -> tuple[str, bool]:
    """The text, and whether some bytes were unreadable. Those do no harm in a comment."""
    encoding = json.detect_encoding(data)
    try:
        text, damaged = data.decode(encoding), False
    except UnicodeDecodeError:
        text, damaged = data.decode(encoding, "replace"), True
    # Files that were joined with `cat` have a byte-order mark at each seam.
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\n\ufeff", "\n"), damaged


@dataclass(slots=True)
class _Open:
    """A list or a mapping whose end is still to come."""

    line: int
    is_mapping: bool
    anchor: str | None
    values_before: int
    children: list[Node]
    height: int = 1


class _Builder:
    """Makes trees of a parser's events, and stops the parser at the first limit that it passes."""

    def __init__(self, damaged: bool) -> None:
        self.roots: list[Node] = []
        self.stack: list[_Open] = []
        self.anchors: dict[str, tuple[Node, int, int]] = {}
        """Each anchor's node, with the number of its values and its height."""
        self._damaged = damaged
        self._values = 0

    def scalar(self, line: int, text: str, plain: bool, anchor: str | None = None) -> None:
        if len(text) > MAX_VALUE_LENGTH:
            raise LocatedError(
                line, f"a value has {len(text)} characters; the limit is {MAX_VALUE_LENGTH}"
            )
        if self._damaged and "\ufffd" in text:
            raise LocatedError(line, f"{quoted(text)} is not Unicode text; save the file as UTF-8")
        self._count(line, 1, 0)
        self._add(Scalar(line, text, plain), anchor, 1, 0)

    def alias(self, line: int, anchor: str) -> None:
        if anchor not in self.anchors:
            raise LocatedError(
                line, f"the alias *{printable(anchor, 80)} has no complete anchor before it"
            )
        node, values, height = self.anchors[anchor]
        self._count(line, values, height)
        self._add(node, None, values, height)

    def open(self, line: int, is_mapping: bool, anchor: str | None = None) -> None:
        self._count(line, 1, 1)
        self.stack.append(_Open(line, is_mapping, anchor, self._values - 1, []))

    def close(self) -> None:
        top = self.stack.pop()
        node: Node = Items(top.line, top.children)
        if top.is_mapping:
            node = Pairs(top.line, list(zip(top.children[::2], top.children[1::2], strict=True)))
        self._add(node, top.anchor, self._values - top.values_before, top.height)

    def _count(self, line: int, values: int, height: int) -> None:
        self._values += values
        if self._values > MAX_VALUES:
            raise LocatedError(
                line, f"the file is past the limit of {MAX_VALUES} values, with aliases expanded"
            )
        if len(self.stack) + height > MAX_NESTING:
            raise LocatedError(line, f"the nesting is past the limit of {MAX_NESTING} levels")

    def _add(self, node: Node, anchor: str | None, values: int, height: int) -> None:
        if anchor:
            self.anchors[anchor] = (node, values, height)
        if not self.stack:
            self.roots.append(node)
            return
        parent = self.stack[-1]
        parent.children.append(node)
        if height >= parent.height:
            parent.height = height + 1


def _read_json(text: str, builder: _Builder) -> list[Node]:
    """Read JSON values that follow one another. Raises ValueError for anything else.

    YAML parsers refuse some JSON (tabs, surrogate pairs, several values), and `json` knows neither
    lines nor limits. So the tokens make the tree, and `json` then judges the syntax.
    """
    line, start = 1, 0
    for match in _JSON_TOKEN.finditer(text):
        token = match[0]
        if token == "\n":
            line += 1
        elif token in ("{", "["):
            builder.open(line, token == "{")
        elif not builder.stack:
            raise ValueError(token)
        elif token in ("}", "]"):
            builder.close()
            if not builder.stack:
                json.loads(text[start : match.end()])
                start = match.end()
        elif _JSON_WORD.fullmatch(token):
            builder.scalar(line, token, plain=True)
        elif token[0] == '"':
            builder.scalar(line, json.loads(token), plain=False)
        else:
            raise ValueError(token)
    if text[start:].strip():
        raise ValueError("the last value is incomplete")
    return builder.roots


def _read_yaml(text: str, builder: _Builder) -> list[Node]:
    events: Iterator[yaml.Event] = yaml.parse(text, _LOADER)
    for event in events:
        line = event.start_mark.line + 1 if event.start_mark else 1
        tag = getattr(event, "tag", None)
        if tag and not _STANDARD_TAG.fullmatch(tag):
            raise LocatedError(line, f"the YAML tag {quoted(tag)} has no meaning here")
        if isinstance(event, yaml.ScalarEvent):
            plain = not event.style and tag != "tag:yaml.org,2002:str"
            builder.scalar(line, event.value, plain, event.anchor)
        elif isinstance(event, yaml.CollectionStartEvent):
            builder.open(line, isinstance(event, yaml.MappingStartEvent), event.anchor)
        elif isinstance(event, yaml.CollectionEndEvent):
            builder.close()
        elif isinstance(event, yaml.AliasEvent):
            builder.alias(line, event.anchor or "")
        elif isinstance(event, yaml.DocumentEndEvent):
            builder.anchors.clear()
    return builder.roots


def _syntax_error(text: str, error: yaml.MarkedYAMLError) -> LocatedError:
    last = _line_of(text, len(text.rstrip()))
    line = min(error.problem_mark.line + 1 if error.problem_mark else 1, last)
    problem = f"this is neither YAML nor JSON: {printable(error.problem or '')}"
    if error.context and error.context_mark and error.context_mark.line + 1 < line:
        problem += f" ({error.context} that starts on line {error.context_mark.line + 1})"
    for pattern, cause in _LIKELY_CAUSES.items():
        if (match := pattern.search(text)) and (at := _line_of(text, match.start())) <= line:
            problem += f"; line {at} {cause}"
    return LocatedError(line, problem)


def _line_of(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1

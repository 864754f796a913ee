"""Users' text: which names are valid, and how anything else is made safe to show."""

import re

from ..errors import InvalidMeshError
from ..limits import MAX_NAME_LENGTH

_PART = r"[A-Za-z0-9][A-Za-z0-9._-]*"
_JOB_NAME = re.compile(_PART)
_MESH_NAME = re.compile(rf"{_PART}(/{_PART})?")
_RULE = "letters, digits, '.', '_' and '-', starting with a letter or digit"


def printable(text: str, limit: int = 300) -> str:
    """`text` on one line, shortened, with control characters escaped."""
    if len(text) > limit:
        text = text[: limit - 3] + "..."
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def quoted(value: object) -> str:
    """A value as an error shows it."""
    return printable(repr(value[:100] if isinstance(value, str) else value), 80)


def check_label(what: str, text: object) -> str:
    """Check free text that names something, such as a lane or a dim."""
    if not isinstance(text, str):
        raise InvalidMeshError(f"{what} must be a string, not {quoted(text)}")
    if len(text) > MAX_NAME_LENGTH:
        raise InvalidMeshError(
            f"{what} {quoted(text)} has {len(text)} characters; the limit is {MAX_NAME_LENGTH}"
        )
    if not text.isprintable():
        raise InvalidMeshError(f"{what} {quoted(text)} contains an unprintable character")
    return text


def check_job_name(name: object) -> str:
    text = check_label("the job name", name)
    if not _JOB_NAME.fullmatch(text):
        raise InvalidMeshError(f"{quoted(text)} is no job name: use {_RULE}")
    return text


def check_host_name(name: object) -> str:
    """Users name their hosts freely."""
    if not (text := check_label("the host's name", name)):
        raise InvalidMeshError("the host's name is empty")
    return text


def check_link_name(name: object) -> str:
    return _check_simple_name("link", name)


def check_template_name(name: object) -> str:
    return _check_simple_name("template", name)


def _check_simple_name(kind: str, name: object) -> str:
    text = check_label(f"the {kind} name", name)
    if not _JOB_NAME.fullmatch(text):
        raise InvalidMeshError(f"{quoted(text)} is no {kind} name: use {_RULE}")
    return text


def check_mesh_name(name: object) -> str:
    text = check_label("the mesh name", name)
    if not _MESH_NAME.fullmatch(text):
        raise InvalidMeshError(
            f"{quoted(text)} is no mesh name: write JOB or JOB/NAME, each of {_RULE}"
        )
    return text


def job_of(mesh_name: str) -> str:
    return mesh_name.partition("/")[0]

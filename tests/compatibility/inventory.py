"""Prints, as JSON, the names, commands and messages of whichever Meshkeeper it can import."""

import argparse
import ast
import contextlib
import importlib
import importlib.util
import inspect
import io
import json
import re
import runpy
import sys
from pathlib import Path
from unittest import mock

from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto

PACKAGES = ("meshkeeper", "meshkeeper_proto", "meshkeeper_server")
MODULES = ("meshkeeper", "meshkeeper_proto.meshfile")
_STUBS = ("meshkeeper_proto.v1.meshkeeper_pb2", "meshkeeper_proto.v1.stored_pb2")
_PROTOCOLS = ("__enter__", "__exit__")


# ---- Python


def names():
    found = {}
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            found.update(_describe(f"{module.__name__}.{name}", getattr(module, name)))
    return found


def _describe(path, value):
    if inspect.isclass(value) and issubclass(value, BaseException):
        yield path, "exception"
        for base in value.__mro__[1:-2]:
            yield f"{path} is a {base.__name__}", "base class"
    elif inspect.isclass(value):
        yield path, _signature(value)
        if value.__module__.partition(".")[0] in PACKAGES:
            for name in {*dir(value), *getattr(value, "__dataclass_fields__", ())}:
                if not name.startswith("_") or name in _PROTOCOLS:
                    member = getattr(value, name, None)
                    yield f"{path}.{name}", _signature(member) if callable(member) else "attribute"
    elif callable(value):
        yield path, _signature(value)
    else:
        yield path, "attribute"


def _signature(function):
    """As it would be written, without annotations."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return "attribute"
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))


# ---- Commands


class _Parsing(BaseException):
    """Carries a command's parser out, before the command does anything."""


def _parser_of(package, *words):
    def stop(parser, *_, **__):
        raise _Parsing(parser)

    with (
        mock.patch.object(argparse.ArgumentParser, "parse_known_args", stop),
        mock.patch.object(sys, "argv", [package, *words]),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        try:
            runpy.run_module(package, run_name="__main__")
        except _Parsing as parsing:
            return parsing.args[0]
    raise AssertionError(f"python -m {package} parses no arguments")


def commands():
    found = dict(_grammar("meshkeeper", _parser_of("meshkeeper")))
    found = {name: what for name, what in found.items() if not name.startswith("meshkeeper run")}
    found.update(_grammar("meshkeeper run", _parser_of("meshkeeper", "run")))
    found.update(_grammar("meshkeeper-server", _parser_of("meshkeeper_server")))
    return found


def _grammar(command, parser):
    required = [a for a in parser._actions if a.required]
    needs = [a.option_strings[-1] if a.option_strings else "an argument" for a in required]
    yield command, f"needs {', '.join(needs) or 'nothing'}"
    position = 0
    for action in parser._actions:
        if isinstance(action.choices, dict):
            for name, below in action.choices.items():
                yield from _grammar(f"{command} {name}", below)
            continue
        position += not action.option_strings
        takes = {0: "no value", argparse.REMAINDER: "the rest"}.get(action.nargs, "a value")
        if action.default and action.default != argparse.SUPPRESS:
            takes += f", by default {action.default}"
        for name in action.option_strings or [f"<argument {position}>"]:
            yield f"{command} {name}", f"takes {takes}"
            for choice in action.choices or ():
                yield f"{command} {name} {choice}", "choice"


# ---- Settings and messages


def _root(package):
    return Path(importlib.util.find_spec(package).origin).parent


def variables():
    """Those whose name is a whole string in the code. One that a message mentions is not read."""
    sources = (path for package in PACKAGES for path in _root(package).rglob("*.py"))
    nodes = (node for path in sources for node in ast.walk(ast.parse(path.read_bytes())))
    strings = {n.value for n in nodes if isinstance(n, ast.Constant) and isinstance(n.value, str)}
    pattern = r"MESHKEEPER_[A-Z_]*[A-Z]|(LOCAL_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)"
    return {name: "read" for name in strings if re.fullmatch(pattern, name)}


def protobuf():
    found = {}
    for module in map(importlib.import_module, _STUBS):
        file = FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb)
        for message in file.message_type:
            found.update(_fields(f"{file.package}.{message.name}", message))
        for enum in file.enum_type:
            found.update(
                {f"{file.package}.{enum.name}.{v.name}": f"= {v.number}" for v in enum.value}
            )
        for service in file.service:
            for call in service.method:
                takes = "stream " * call.client_streaming + call.input_type
                gives = "stream " * call.server_streaming + call.output_type
                found[f"{file.package}.{service.name}/{call.name}"] = f"{takes} -> {gives}"
    return found


def _fields(path, message):
    for field in message.field:
        kind = field.type_name or FieldDescriptorProto.Type.Name(field.type)[5:].lower()
        if field.label == field.LABEL_REPEATED:
            kind = f"repeated {kind}"
        if field.HasField("oneof_index"):
            kind += f" in {message.oneof_decl[field.oneof_index].name}"
        yield f"{path}.{field.name}", f"{kind} = {field.number}"
    for nested in message.nested_type:
        yield from _fields(f"{path}.{nested.name}", nested)


if __name__ == "__main__":
    surface = {
        "python": names(),
        "commands": commands(),
        "environment": variables(),
        "protobuf": protobuf(),
    }
    print(json.dumps(surface))

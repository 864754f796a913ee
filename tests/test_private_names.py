"""Each private name of torch that the client uses is declared, and so is checked at the start."""

import ast
import inspect
import re
from importlib import import_module
from itertools import pairwise

import pytest

from meshkeeper._torch import private_names
from tests.support.programs import ROOT

CLIENT = ROOT / "client/meshkeeper"
REQUIRED = private_names.CLIENT + private_names.INTERCEPTION
REQUIRED += private_names.CHECKPOINTS
DECLARED = REQUIRED + private_names.OPTIONAL + private_names.IN_SOURCE
# A syntax tree doesn't say whose an attribute is, so any other private name counts as torch's.
NOT_TORCHS = {
    *("_getframe", "_current_frames", "_exit", "_run_module_as_main"),  # sys, os and runpy
    *("_DummyThread", "_is_owned", "_target", "_args", "_kwargs"),  # threading
    *("_SHUTTING_DOWN", "_register_atexit", "_current_exceptions"),  # threading and sys
    *("_bootstrap", "_children"),  # multiprocessing
    *("_find_and_load", "_find_spec"),  # importlib
    "_strip_protocol",  # fsspec
    *("_save_checkpoint", "_get_output_dir"),  # Hugging Face's Trainer
    *("_log_model", "_log_model_checkpoints"),  # Lightning's loggers
    *("_replace", "_asdict", "_fields", "_make"),  # named tuples
    *("_dispatch", "_meshkeeper_label", "_is_stopped", "_poll_if_due"),  # ours
    *("_elastic", "_links"),  # our packages
}


def is_private(name):
    """The symbols of C++ begin with `_Z`."""
    return bool(re.fullmatch(r"_(?!MESHKEEPER_|Z)[a-zA-Z]\w*", name)) and name not in NOT_TORCHS


def private_part(path):
    """A public name inside a private one, such as `_world.pg_map`, is private too."""
    words = path.split(".")
    return next((words[at:] for at, word in enumerate(words) if is_private(word)), [])


WORDS = {word for path in DECLARED for word in private_part(path)}
MEMBERS = {pair for path in DECLARED for pair in pairwise(private_part(path))}
OWNERS = {owner for owner, _ in MEMBERS} - {"default", "config", "distributed"}  # Too common.
KNOWN = WORDS | {f"{owner}.{member}" for owner, member in MEMBERS}


def used(source):
    """The private names in the source, and each `owner.member` of a private owner."""
    tree = ast.parse(source)
    own = {
        node
        for cls in ast.walk(tree)
        if isinstance(cls, ast.ClassDef)
        for node in ast.walk(cls)
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) in ("self", "cls", "super()")
    }
    aliases = {
        ast.unparse(node.targets[0] if isinstance(node, ast.Assign) else node.target): value.attr
        for node in ast.walk(tree)
        if isinstance(node, ast.Assign | ast.AnnAssign)
        and isinstance(value := node.value, ast.Attribute)
    }
    words, members = set(), set()
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(value=value, attr=name) if node not in own:
                words.add(name)
                written = ast.unparse(value)
                if (owner := aliases.get(written, written.rpartition(".")[2])) in OWNERS:
                    members.add(f"{owner}.{name}")
            case ast.Constant(value=str(name)) | ast.keyword(arg=str(name)):
                words.add(name)
            case ast.ImportFrom(module=str(module), level=0) if module.split(".")[0] == "torch":
                for alias in node.names:
                    words.update([*module.split("."), alias.name])
                    if private_part(module):
                        members.add(f"{module.rpartition('.')[2]}.{alias.name}")
            case ast.alias(name=name) if name.startswith("torch."):
                words.update(name.split("."))
    return set(filter(is_private, words)) | members


def sources():
    return {
        path.relative_to(CLIENT): path.read_text()
        for path in CLIENT.rglob("*.py")
        if path.name != "private_names.py"
    }


def test_each_private_name_is_declared_and_used_in_one_folder_only():
    strays = {
        str(path): names
        for path, source in sources().items()
        if (names := used(source) - (KNOWN if path.parts[0] == "_torch" else set()))
    }
    assert not strays, "use these only in _torch/, and declare them in _torch/private_names.py"


def test_each_declared_name_is_used():
    words = set(re.findall(r"\w+", "\n".join(sources().values())))
    assert [path for path in DECLARED if path.rpartition(".")[2] not in words] == []


def test_the_installed_torch_has_the_declared_names():
    import_module("torch.distributed.checkpoint")
    private_names.require(REQUIRED)
    for path in private_names.IN_SOURCE:
        module, _, word = path.rpartition(".")
        assert re.search(rf"\b{word}\b", inspect.getsource(import_module(module))), path


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("group._novel()", "_novel"),
        ("def wait(self): self._novel()", "_novel"),
        ("getattr(group, '_novel', None)", "_novel"),
        ("DeviceMesh(_novel=True)", "_novel"),
        ("from torch.distributed import _novel", "_novel"),
        ("from torch._C import novel", "_C.novel"),
        ("import torch._novel", "_novel"),
        ("c10d._world.novel", "_world.novel"),
        ("world = c10d._world; world.novel", "_world.novel"),
    ],
)
def test_an_undeclared_name_is_found_however_it_is_reached(source, name):
    assert used(source) - KNOWN == {name}

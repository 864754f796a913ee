"""Who may import whom."""

import ast
import re

from tests.support.programs import ROOT

PACKAGES = {"proto": "meshkeeper_proto", "server": "meshkeeper_server", "client": "meshkeeper"}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def top_level(folder):
    return {name.partition(".")[0] for path in folder.rglob("*.py") for name in imports(path)}


def test_client_and_server_share_only_proto_and_only_the_client_has_torch():
    ours = {*PACKAGES.values(), "torch"}
    used = {folder: top_level(ROOT / folder) & ours - {PACKAGES[folder]} for folder in PACKAGES}
    assert used == {
        "proto": set(),
        "server": {"meshkeeper_proto"},
        "client": {"meshkeeper_proto", "torch"},
    }


def test_the_core_has_no_io_and_no_clock():
    used = top_level(ROOT / "server/meshkeeper_server/core")
    assert "meshkeeper_proto" in used
    assert not used & {"asyncio", "grpc", "time", "os", "random", "socket", "logging", "threading"}


def test_only_the_adapter_imports_torchs_private_names():
    private = re.compile(r"torch\.(.*\.)?(_|distributed_c10d)")
    users = {
        path.parent.name
        for path in (ROOT / "client").rglob("*.py")
        if any(private.match(name) for name in imports(path))
    }
    assert users == {"torch_adapter"}

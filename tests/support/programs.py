"""Finds the outside programs that some tests need."""

import os
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


def require(name):
    """The program's path, from .tools/*/bin or PATH. Without it a test skips, and fails in CI."""
    folders = [*map(str, sorted(ROOT.glob(".tools/*/bin"))), os.environ.get("PATH", "")]
    if path := shutil.which(name, path=os.pathsep.join(folders)):
        return path
    stop = pytest.fail if os.environ.get("CI") else pytest.skip
    return stop(f"{name} is not installed")

"""Whatever the manual points to exists, and whatever the product offers is in the manual."""

import re

import pytest

from meshkeeper_proto.errors import KINDS
from meshkeeper_server.core.events import EventKind
from tests.support.programs import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
FOLDERS = "benchmarks|client|deploy|docs|examples|proto|server|tests|\\.ci"

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def code(page):
    blocks = re.findall(r"```.*?\n(.*?)```", page.read_text(), re.DOTALL)
    return "\n".join([*blocks, *re.findall(r"`([^`]+)`", prose(page))])


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def links(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        yield (page.parent / path).resolve() if path else page, anchor


@each_page
def test_links_lead_to_files_and_headings_that_exist(page):
    for target, anchor in links(page):
        assert target.exists()
        assert not anchor or anchor in anchors(target), f"{target}#{anchor}"


@each_page
def test_paths_in_the_repository_exist(page):
    paths = re.findall(rf"(?<![\w/.-])(?:{FOLDERS})/[\w./*-]*", code(page))
    assert [path for path in paths if not any(ROOT.glob(path.rstrip("/")))] == []


@each_page
def test_make_targets_exist(page):
    commands = re.findall(r"^make((?: [a-z][a-z-]*(?= |$))+)", code(page), re.MULTILINE)
    targets = re.findall(r"^([a-z-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert set("".join(commands).split()) - set(targets) == set()


def test_the_readme_lists_every_page():
    assert set(PAGES[1:]) - {target for target, _ in links(PAGES[0])} == set()


def test_the_source_names_only_pages_that_exist():
    folders = ("benchmarks", "client", "deploy", "examples", "proto", "server")
    files = [file for folder in folders for file in (ROOT / folder).rglob("*.py")]
    named = {name for file in files for name in re.findall(r"docs/[\w/-]+\.md", file.read_text())}
    assert [name for name in named if not (ROOT / name).exists()] == []


def in_source(pattern, *globs):
    files = [file for glob in globs for file in ROOT.glob(glob)]
    return {name for file in files for name in re.findall(pattern, file.read_text())}


FLAG = r'add\w*\(\s*(?:"-\w",\s*)?"(--[a-z-]{2,})"'
COMMANDS = ("client/meshkeeper/cli/**/*.py", "client/meshkeeper/run/_command/*.py")
SOURCE = ("client/**/*.py", "proto/**/*.py")
# A process sets these for its own children.
PRIVATE_VARIABLES = {
    f"MESHKEEPER_{name}"
    for name in ("SHARING_PARENT", "WATCHED_PARENT", "WRITTEN_RULES", "ROUND", "AGENT")
}


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("commands.md", in_source(FLAG, "client/meshkeeper/_agent/*.py", *COMMANDS)),
        ("server.md", in_source(FLAG, "server/**/*.py")),
        ("server.md", {kind.value for kind in EventKind}),
        ("client.md", in_source(r"MESHKEEPER_[A-Z_]+[A-Z]\b", *SOURCE) - PRIVATE_VARIABLES),
        ("errors.md", set(KINDS)),
    ],
    ids=["commands' flags", "server's flags", "logged events", "variables", "errors"],
)
def test_the_reference_leaves_nothing_out(page, names):
    assert len(names) > 10
    assert names - set(re.findall(r"[\w-]+", code(ROOT / "docs/reference" / page))) == set()

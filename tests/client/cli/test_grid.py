from meshkeeper.cli.output.grid import draw
from meshkeeper.cli.output.tables import safe_lines, table
from meshkeeper_proto.model.mesh import Dim, Mesh


def cells(mesh, world_size):
    return [line.split() for line in draw(mesh.fit(world_size)).splitlines()]


def test_the_last_dim_runs_across_and_the_others_down():
    assert cells(Mesh("j", (Dim("", 2), Dim("", 2), Dim("", -1))), 12) == [
        ["dim2=0", "dim2=1", "dim2=2"],
        ["dim0=0", "dim1=0", "0", "1", "2"],
        ["dim0=0", "dim1=1", "3", "4", "5"],
        ["dim0=1", "dim1=0", "6", "7", "8"],
        ["dim0=1", "dim1=1", "9", "10", "11"],
    ]


def test_a_big_mesh_keeps_its_corners():
    grid = cells(Mesh("j", (Dim("dp", -1), Dim("tp", 64))), 262_144)
    assert (len(grid), len(grid[-1])) == (16, 12)
    assert grid[0][-3:] == ["...", "tp=62", "tp=63"]
    assert grid[-3][0] == "..."
    assert grid[-1][:2] + grid[-1][-1:] == ["dp=4095", "262080", "262143"]


def test_text_from_a_worker_cannot_steer_the_terminal():
    assert table([["host\x1b[2J\nforged", 1]]) == r"host\x1b[2J\nforged  1"
    assert safe_lines("one\x07\n  two\r") == "one\\x07\n  two\\r"

"""`get --watch`, and completion in a real shell."""

import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from meshkeeper_proto.v1 import meshkeeper_pb2 as pb
from tests.client.cli.commands import MESHES
from tests.support.calls import line
from tests.support.streams import Raw


@contextmanager
def watching(cli, *words):
    with cli.start("get", *words) as process:
        try:
            yield process
        finally:
            process.send_signal(signal.SIGINT)
        assert (process.wait(), process.stdout.read()) == (130, "")


@pytest.mark.slow
def test_a_watch_prints_each_change_once_and_outlasts_a_restart(cli, server):
    with (
        watching(cli, "jobs", "a", "--watch") as jobs,
        watching(cli, "-w", "meshes", "-o", "json") as meshes,
    ):

        def next_job():
            """States that only pass may or may not be seen."""
            while (row := jobs.stdout.readline().split())[1] in ("joining", "degraded"):
                pass
            return row

        def next_mesh():
            mesh = json.loads(meshes.stdout.readline())
            return mesh["name"], mesh["version"], mesh.get("gone")

        assert jobs.stderr.readline().startswith("Still watching: there is no job named a")
        server.apply(line("a"))
        assert (next_job()[:2], next_job()[:2]) == (["NAME", "STATE"], ["a", "idle"])
        assert next_mesh() == ("a", 1, None)

        server.kill()
        server.start()
        with Raw(server) as worker:
            worker.join("a")
            assert next_job()[:2] == ["a", "running"]
            # Meanwhile the job is asked for again, and only the time of its activity differs.
            for version in (2, 3):
                server.apply(line("a", version))
                assert next_mesh() == ("a", version, None)
            worker.send(
                pb.WorkerMessage(worker=1, crash=pb.Crash(exception="ValueError")),
                pb.WorkerMessage(worker=1, goodbye=pb.Goodbye()),
            )
            assert next_job()[:2] == ["a", "failed"]
        with Raw(server) as worker:
            worker.join("a").send(pb.WorkerMessage(worker=1, goodbye=pb.Goodbye()))
            while next_job()[1] != "idle":
                pass

        server.call("DeleteJob", pb.NameRequest(name="a"))
        assert (next_job()[-1], next_mesh()) == ("(gone)", ("a", 3, True))


def test_bash_completes_commands_flags_and_names(cli, nowhere):
    cli.apply(MESHES)
    expected = {
        "meshkeeper get gr": "groups",
        "meshkeeper get jobs --w": "--watch",
        "meshkeeper describe job": "job-42 job-42/experts",
        "meshkeeper delete job ": "job-42",
        f"meshkeeper --address {nowhere} events ": "",
    }
    script = """
        eval "$(meshkeeper completion bash)"
        function=$(complete -p meshkeeper | sed 's/.*-F \\([^ ]*\\).*/\\1/')
        for COMP_LINE; do
            COMP_POINT=${#COMP_LINE} COMPREPLY=()
            $function meshkeeper
            echo ${COMPREPLY[*]}
        done"""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    done = subprocess.run(
        ["bash", "-c", script, "bash", *expected],
        env={**cli.environment, "PATH": path},
        stdout=subprocess.PIPE,
        text=True,
    )
    assert done.stdout.splitlines() == list(expected.values())

"""Finding the coordinator, flags, and the ways in which a command can end."""

import importlib.metadata
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import pytest

from meshkeeper_proto.transport.dialing import ERROR_METADATA, LEADER_METADATA
from tests.client.cli.commands import MESHES, Cli


@contextmanager
def answering(code, metadata):
    """The address of a server that fails every call, with the trailers from `metadata()`."""

    def fail(_, context):
        context.set_trailing_metadata(metadata())
        context.abort(code, "not here")

    class Everything(grpc.GenericRpcHandler):
        def service(self, _):
            return grpc.unary_stream_rpc_method_handler(fail)

    with ThreadPoolExecutor(1) as pool:
        server = grpc.server(pool, [Everything()])
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        try:
            yield f"127.0.0.1:{port}"
        finally:
            server.stop(0).wait()


@pytest.fixture
def silent():
    """A socket that accepts and never answers, like a frozen coordinator."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(60)
        yield listener, f"127.0.0.1:{listener.getsockname()[1]}"


def test_the_address_flag_beats_the_environment_wherever_it_stands(alone, server):
    flag = ["--address", server.address, "--timeout", "30"]
    for at in range(3):
        words = ["get", "jobs"]
        assert alone.json(*words[:at], *flag, *words[at:]) == []


def test_no_coordinator_is_an_error_long_before_the_usual_timeout(alone, nowhere):
    error = alone.fails("get", "jobs")
    assert error.startswith(f"CoordinatorUnavailableError: no coordinator at {nowhere} ")
    assert "meshkeeper-server serve" in error
    assert "within 15 s" not in error


def test_dead_and_frozen_addresses_are_passed_over(server, nowhere, silent):
    addresses = f" {nowhere}, {silent[1]}, {server.address}\r"
    assert Cli(MESHKEEPER_ADDRESS=addresses).json("get", "jobs") == []


def test_a_frozen_coordinator_is_given_up_at_the_timeout(alone, silent):
    assert "within 0.5 s" in alone.fails("get", "jobs", "--address", silent[1], "--timeout", ".5")


def test_an_election_is_sat_out_and_the_redirect_followed(cli, server):
    # Eight pauses last longer than the command would try an address with no coordinator.
    leaders = iter([""] * 8 + [server.address])

    def trailers():
        return [(ERROR_METADATA, "CoordinatorUnavailableError"), (LEADER_METADATA, next(leaders))]

    cli.apply(MESHES)
    with answering(grpc.StatusCode.UNAVAILABLE, trailers) as standby:
        assert [job["name"] for job in cli.json("get", "jobs", "--address", standby)] == ["job-42"]


def test_some_other_grpc_server_is_named_as_such(alone):
    with answering(grpc.StatusCode.UNIMPLEMENTED, list) as other:
        assert "is no coordinator" in alone.fails("get", "jobs", "--address", other)


@pytest.mark.parametrize(
    ("words", "status", "says"),
    [
        ([], 2, "  run  "),
        (["get", "mesh"], 2, "invalid choice"),
        (["get", "jobs", "--timeout", "nan"], 2, "'nan' is not a number of seconds"),
        (["get", "jobs", "--address", "http://x"], 1, "--address 'http://x' is neither HOST:PORT"),
        (["get", "groups", "a b"], 1, "'a b' is no job name"),
        (["delete", "job", "job-42/experts"], 1, "is no job name"),
        (["describe", os.fsdecode(b"\xff\x1b")], 1, "unprintable"),
        (["apply", "-f", "a", "-f", "b"], 2, "takes one file"),
        (["apply", "-f", "absent.yaml"], 1, "absent.yaml: No such file"),
        (["local", "--"], 2, "give the command"),
        (["--timeout", "1", "run", "train.py"], 2, "must be the first argument"),
    ],
)
def test_a_bad_command_line_is_explained(alone, words, status, says):
    assert says in alone.fails(*words, status=status)


def test_a_bad_address_variable_is_named():
    error = Cli(MESHKEEPER_ADDRESS="no port").fails("get", "jobs")
    assert "MESHKEEPER_ADDRESS 'no port' is neither" in error


def test_version(alone):
    assert alone.ok("--version") == f"meshkeeper {importlib.metadata.version('meshkeeper')}\n"


def test_the_commands_import_no_torch(server):
    cli = Cli(MESHKEEPER_ADDRESS=server.address, PYTHONPROFILEIMPORTTIME="1")
    status, _, imports = cli.run("apply", "-f", "-", stdin=MESHES)
    modules = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert status == 0
    assert "meshkeeper.cli.demo.main" in modules
    assert "torch" not in modules


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_a_wait_quietly(alone, silent, number):
    with alone.start("get", "jobs", "--address", silent[1], "--timeout", "600") as process:
        with silent[0].accept()[0]:
            process.send_signal(number)
            assert process.communicate() == ("", "")
        assert process.returncode == 128 + number


def test_a_signal_just_as_a_call_starts_ends_the_command(alone, silent):
    script = """
import os, signal, sys, grpc._channel
from meshkeeper.cli.main import main

def signalled(*arguments, plain=grpc._channel._run_channel_spin_thread):
    os.kill(os.getpid(), signal.SIGINT)
    plain(*arguments)

grpc._channel._run_channel_spin_thread = signalled
sys.exit(main(sys.argv[1:]))
"""
    command = [sys.executable, "-c", script, "get", "jobs", "--address", silent[1]]
    ended = subprocess.run(command, env=alone.environment, timeout=60, check=False)
    assert ended.returncode == 128 + signal.SIGINT


def test_output_that_cannot_be_written_ends_the_command_cleanly(cli):
    cli.apply(MESHES)
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as closed_pipe:
        for words in (["get", "meshes"], ["--help"]):
            assert cli.fails(*words, stdout=closed_pipe, status=128 + signal.SIGPIPE) == ""
    with open(os.devnull) as read_only:
        assert "Bad file descriptor" in cli.fails("get", "meshes", stdout=read_only)


def test_an_ascii_terminal_gets_escapes(cli):
    cli.apply(MESHES)
    cli.environment["PYTHONIOENCODING"] = "ascii"
    assert r"lane caf\xe9" in cli.ok("get", "meshes")

import functools
import os

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from meshkeeper_proto.errors import (
    AccessDeniedError,
    InvalidConfigError,
    MeshNotFoundError,
    QuotaExceededError,
)
from meshkeeper_proto.protocol import codec
from meshkeeper_proto.transport.dialing import Credentials
from meshkeeper_proto.v1 import meshkeeper_pb2 as pb
from meshkeeper_proto.v1.goodput_pb2 import CordonRequest
from meshkeeper_proto.v1.meshkeeper_pb2_grpc import CoordinatorStub
from meshkeeper_proto.v1.nodes_pb2 import DrainRequest
from meshkeeper_server.core.state import Quota
from meshkeeper_server.security.tokens import Tokens
from tests.support.calls import Operator, line, lone_worker
from tests.support.nodes import node_state
from tests.support.servers import Server
from tests.support.waiting import wait_until

TOKENS = "s3cret-root\ns3cret-red jobs=red-1,red-2\ns3cret-blue jobs=blue-1\n"
# DescribeHost names no job, and has a test of its own.
METHODS = sorted(
    {*pb.DESCRIPTOR.services_by_name["Coordinator"].methods_by_name} - {"DescribeHost"}
)


def use(operator, method, job):
    """Calls the method on the job. A method that is added to the API fails here until it is."""
    named, listed = pb.NameRequest(name=job), pb.ListRequest(job=job)
    return {
        "Work": lambda: operator.run_job(job, "lane"),
        "Apply": lambda: operator.apply(line("red-1/extra"), line(f"{job}/extra")),
        "Export": operator.export,
        "Import": lambda: operator.load(b""),
        "ListTemplates": lambda: operator.stream(method, pb.ListRequest(template=job)),
        "DeleteTemplate": lambda: operator.call(method, named),
        "Evict": lambda: operator.call(method, pb.EvictRequest(job=job)),
        "Attend": lambda: operator.call(method, node_state(job)),
        "GetGoodput": lambda: operator.call(method, named),
        "Cordon": lambda: operator.call(method, CordonRequest(host="node-0", cordoned=True)),
        "Drain": lambda: operator.call(method, DrainRequest(job=job, host="node-0")),
        **{
            f"List{kind}": lambda: operator.stream(method, listed)
            for kind in ("Jobs", "Meshes", "Groups", "Workers", "Links", "Hosts")
        },
        **dict.fromkeys(
            ("GetMesh", "DescribeJob", "Diagnose", "GetTimeline", "DeleteMesh", "DeleteJob"),
            lambda: operator.call(method, named),
        ),
    }[method]()


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("guarded")
    (folder / "tokens").write_text(TOKENS)
    with Server(folder, "--token-file", folder / "tokens") as server:
        Operator(server.address, token="s3cret-root").apply(line("red-1"), line("blue-1"))
        yield server
    assert "s3cret" not in server.log.read_text()


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("token", "job", "message"),
    [
        ("", "blue-1", "requires a token: set MESHKEEPER_TOKEN"),
        ("s3cret-roo", "blue-1", "doesn't know this token"),
        ("s3cret-red", "blue-1", "no access to (the template )?blue-1|needs an operator's token"),
        ("s3cret-red", "red-10", "no access to (the template )?red-10|needs an operator's token"),
    ],
)
def test_every_call_is_refused_without_the_right_token(guarded, method, token, job, message):
    root = Operator(guarded.address, token="s3cret-root")
    before = root.export()
    with pytest.raises(AccessDeniedError, match=message) as caught:
        use(Operator(guarded.address, token=token), method, job)
    assert "s3cret" not in str(caught.value)
    assert root.export() == before


def test_a_limited_token_does_everything_for_its_own_jobs(guarded):
    red = Operator(guarded.address, token="s3cret-red")
    red.apply(line("red-2"))
    tag = red.run_job("red-2", "lane")
    assert [(group.job, group.tag) for group in red.get("groups")] == [("red-2", tag)]
    assert red.jobs() == ["red-1", "red-2"]
    assert [m.mesh.name for m in red.get("meshes")] == ["red-1", "red-2"]
    red.call("DeleteJob", pb.NameRequest(name="red-2"))
    assert red.jobs() == ["red-1"]


def test_a_host_exists_only_for_the_tokens_whose_jobs_have_used_it(guarded):
    root, red, blue = (
        Operator(guarded.address, token=f"s3cret-{name}") for name in ("root", "red", "blue")
    )
    host = pb.NameRequest(name="host")
    red.run_job("red-2", "lane")
    assert red.call("DescribeHost", host).state == root.call("DescribeHost", host).state == "ok"
    assert ([h.name for h in red.get("hosts")], blue.get("hosts")) == (["host"], [])
    with pytest.raises(MeshNotFoundError, match=r"named 'host'\.$"):
        blue.call("DescribeHost", host)
    with pytest.raises(AccessDeniedError):
        Operator(guarded.address).call("DescribeHost", host)
    red.call("DeleteJob", pb.NameRequest(name="red-2"))


def test_a_worker_learns_nothing_of_other_jobs(guarded):
    def ask_for(name, **request):
        def attempt(rpc):
            with lone_worker(rpc, "red-1") as worker:
                return worker.ask(mesh=pb.MeshRequest(request=2, name=name, **request))

        with pytest.raises(MeshNotFoundError) as caught:
            Operator(guarded.address, token="s3cret-red").retrying("Work", attempt)
        return str(caught.value).replace(name, "NAME")

    assert ask_for("blue-1") == ask_for("blue-1", definition=codec.write_mesh(line("blue-1")))
    assert ask_for("blue-1") == ask_for("glue-1")
    assert "blue-1" not in ask_for("blue-2")


def test_only_health_and_the_probes_are_open(guarded):
    with Operator(guarded.address).dialer.channel() as channel:
        check = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        assert check.status == check.SERVING
        request = reflection_pb2.ServerReflectionRequest(list_services="")
        reflect = reflection_pb2_grpc.ServerReflectionStub(channel).ServerReflectionInfo
        with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
            list(reflect(iter([request])))
        assert list(reflect(iter([request]), metadata=[("authorization", "bearer s3cret-red")]))
    assert guarded.http("/readyz")[0] == 200


class Secret:
    """A folder that changes as the kubelet changes a mounted Secret."""

    def __init__(self, folder, text):
        self._folder = folder
        self._version = 0
        self.path = folder / "tokens"
        self.swap(text)
        self.path.symlink_to("..data/tokens")

    def swap(self, text):
        self._version += 1
        version = self._folder / f"..{self._version}"
        version.mkdir(parents=True)
        (version / "tokens").write_text(text)
        os.utime(version / "tokens", (0, 0))
        (self._folder / "..next").symlink_to(version.name)
        (self._folder / "..next").replace(self._folder / "..data")


def accepted(operator):
    try:
        return operator.jobs() is not None
    except AccessDeniedError:
        return False


def test_rotation_needs_no_restart_and_ends_only_revoked_streams(tmp_path):
    secret, mine = Secret(tmp_path / "server", "old\nkept\n"), Secret(tmp_path / "client", "old\n")
    with Server(tmp_path, "--token-file", secret.path) as server:
        client = Operator(server.address, token_file=mine.path)
        with client.dialer.channel() as channel:

            def work(token):
                metadata = [("authorization", f"Bearer {token}")]
                return functools.partial(
                    CoordinatorStub(channel).Work, metadata=metadata, timeout=60
                )

            with lone_worker(work("old"), "a") as revoked, lone_worker(work("kept"), "b") as kept:
                secret.swap("new\nkept\n")
                with pytest.raises(grpc.RpcError, match="revoked") as caught:
                    next(revoked.replies)
                assert client.dialer.refusal(caught.value) is None, "it may have a new token"
                assert kept.acquire("lane")

        assert not accepted(client)
        mine.swap("new\n")
        assert accepted(client)

        secret.swap("new operater\n")
        wait_until(lambda: "keeping the previous tokens" in server.log.read_text())
        assert accepted(client)
        secret.swap("# nobody\n")
        wait_until(lambda: not accepted(client))
        assert not accepted(Operator(server.address))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_file_reads_as_people_save_it(tmp_path, encoding):
    text = "a#1\r\n# comment\r\n\r\n b\toperator # ops\r\nc== jobs=x, y\r\na#1"
    (tmp_path / "tokens").write_bytes(text.encode(encoding))
    tokens = Tokens(tmp_path / "tokens")
    scopes = [tokens.caller([("authorization", f"Bearer {t}")]).scope for t in ("a#1", "b", "c==")]
    assert scopes == [None, None, {"x", "y"}]


@pytest.mark.parametrize(
    ("size", "value"), [("7", 7), ("2 KB", 2000), ("3MiB", 3 << 20), ("1Gi", 1 << 30)]
)
def test_a_line_gives_templates_and_quotas_in_any_order(tmp_path, size, value):
    (tmp_path / "tokens").write_text(f"t max-bytes={size} jobs=a, b-* templates=* max-jobs=0 # x")
    rights = Tokens(tmp_path / "tokens").caller([("authorization", "Bearer t")])
    assert rights.quota == Quota(rights.scope, jobs=0, bytes=value)
    assert list(filter(rights.may_use, ["a", "ab", "b", "b-1", "ab-1"])) == ["a", "b-1"]
    assert "any" in rights.templates


def test_a_changed_quota_applies_to_open_streams_and_ends_none(tmp_path):
    secret = Secret(tmp_path / "secret", "t jobs=a,b\n")
    with Server(tmp_path, "--token-file", secret.path) as server:
        team = Operator(server.address, token="t")

        def attempt(rpc):
            with lone_worker(rpc, "a") as worker:
                tag = worker.acquire("old")
                secret.swap("t jobs=a,b max-bytes=1\n")
                wait_until(lambda: "reloaded the tokens" in server.log.read_text())
                with pytest.raises(QuotaExceededError, match="max-bytes=1"):
                    worker.acquire("new")
                assert worker.acquire("old") == tag

        team.retrying("Work", attempt)
        with pytest.raises(QuotaExceededError, match="max-bytes=1"):
            team.apply(line("b"))
        assert team.jobs() == ["a"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# nothing\n", "holds no token"),
        ("s3cret s3cret\n", "line 1 .* is none of"),
        ("ok\ns3cret job=a\n", "line 2 .* is none of"),
        ("s3cret operator jobs=a\n", "is none of"),
        ("s3cret jobs=\n", "no job name"),
        ("s3cret jobs=a s3cret\n", "no job name"),
        (" jobs=a\n", "must start with a token"),
        ("s3cret,jobs=a\n", "must start with a token"),
        (" operator\n", "must start with a token"),
        ("s3cret jobs=a\ns3cret\n", "line 2 .* repeats a token"),
        ("s3cret max-jobs=1\n", "needs jobs="),
        ("s3cret operator max-jobs=1\n", "is none of"),
        (" templates=a jobs=a\n", "must start with a token"),
        ("s3cret jobs=*\n", "start of a job name"),
        ("s3cret jobs=a*b\n", "no job name"),
        ("s3cret jobs=a templates=\n", "no template name"),
        ("s3cret jobs=a max-job=1\n", "may also have .*max-jobs="),
        ("s3cret jobs=a max-jobs=1 max-jobs=2\n", "max-jobs= twice"),
        ("s3cret jobs=a max-ranks=1,024\n", "whole number after max-ranks="),
        ("s3cret jobs=a max-ranks=1k\n", "whole number after max-ranks="),
        ("s3cret jobs=a max-bytes=s3cret\n", "whole number after max-bytes="),
        ("s3cret-é\n", "ASCII"),
    ],
)
def test_a_doubtful_file_is_refused_without_quoting_it(tmp_path_factory, text, message):
    path = tmp_path_factory.mktemp("file") / "tokens"
    path.write_text(text, encoding="utf-8")
    with pytest.raises(InvalidConfigError, match=message) as caught:
        Tokens(path)
    assert "s3cret" not in str(caught.value)


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"TOKEN": "s3cret jobs=a"}, "MESHKEEPER_TOKEN must hold one token"),
        ({"TOKEN": "s3cret", "TOKEN_FILE": __file__}, "not both"),
        ({"TOKEN_FILE": __file__}, "MESHKEEPER_TOKEN_FILE must hold one token"),
        ({"TOKEN_FILE": __file__ + ".missing"}, "can't be read: No such file"),
        ({"TLS_CA": __file__}, "holds no PEM certificate"),
        ({"TLS_CERT": __file__}, "go together"),
        ({"TLS_CERT": __file__, "TLS_KEY": "-----BEGIN s3cret"}, "PEM text, not a path"),
        ({"TLS_SERVER_NAME": "https://a/"}, "is no host name"),
    ],
)
def test_unusable_client_variables_are_refused(variables, message):
    with pytest.raises(InvalidConfigError, match=message) as caught:
        Credentials.from_environment({f"MESHKEEPER_{k}": v for k, v in variables.items()})
    assert "s3cret" not in str(caught.value)

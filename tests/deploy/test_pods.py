"""The chart's and the examples' containers, run as local processes."""

import json
import re

import pytest
from aetcd import rpc

from tests.deploy.chart import EXAMPLE_VALUES, MODES, example, find, render
from tests.deploy.pods import Pod, fetch
from tests.support.certificates import Authority
from tests.support.etcd import EtcdCluster
from tests.support.resuming import STEPS, assert_resumed, await_a_spare


def install(namespace, values, count=1):
    """Start the coordinators. The last one stands for the Service."""
    namespace.objects += render(values)
    pods = []
    for _ in range(count):
        pods.append(Pod(namespace, find(namespace.objects, "Deployment")))
        pods[-1].await_ready()
    namespace.names["meshkeeper:7470"] = f"{pods[-1].ip}:7470"
    return pods


def get(container, *what, **env):
    result = container.exec("meshkeeper", "get", *what, "-o", "json", **env)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def metric(pod, name):
    """The sum of the samples, or None if there are none."""
    text = fetch(f"http://{pod.ip}:7471/metrics")
    values = re.findall(rf"^meshkeeper_{name}\b.* (\S+)$", text, re.MULTILINE)
    return sum(map(float, values)) if values else None


def tls_secret(authority, *names):
    pair = authority.issue(*names)
    files = {"ca.crt": authority.ca, "tls.crt": pair.cert, "tls.key": pair.key}
    return {key: path.read_bytes() for key, path in files.items()}


def test_the_default_install_wants_a_token_and_keeps_its_data(namespace, tmp_path):
    [pod] = install(namespace, {})
    (tmp_path / "mesh.yaml").write_text("{name: a, dims: [{name: dp, size: 2}]}")
    apply = ("meshkeeper", "apply", "-f", tmp_path / "mesh.yaml")
    assert "token" in pod.main.exec(*apply, MESHKEEPER_TOKEN_FILE="").stderr
    assert pod.main.exec(*apply).returncode == 0
    pod.kill()
    replacement = Pod(namespace, find(namespace.objects, "Deployment"))
    replacement.await_ready()
    assert [mesh["name"] for mesh in get(replacement.main, "meshes")] == ["a"]


def test_replicas_with_every_option_redirect_and_fail_over(namespace, tmp_path):
    ours, etcds = Authority(tmp_path, "ours"), Authority(tmp_path, "etcd")
    namespace.add_secret("tls", tls_secret(ours, "meshkeeper.default.svc"))
    namespace.add_secret("etcd-tls", tls_secret(etcds))
    namespace.add_secret("etcd-user", {"password": b"secret"})
    with EtcdCluster(tmp_path, authority=etcds, flags=["--bcrypt-cost=4"]) as etcd:
        [member] = etcd.members
        with member.channel() as channel:
            auth = rpc.AuthStub(channel)
            for user in ("root", "meshkeeper"):
                auth.UserAdd(rpc.AuthUserAddRequest(name=user, password="secret"))
                auth.UserGrantRole(rpc.AuthUserGrantRoleRequest(user=user, role="root"))
            auth.AuthEnable(rpc.AuthEnableRequest())
        values = {**MODES["everything"], "ipv6": False}
        values["etcd"] = {**values["etcd"], "endpoints": [member.address]}
        declared = [mesh["name"] for mesh in values["meshes"]]
        leader, standby = install(namespace, values, count=2)
        assert [metric(pod, "leader") for pod in (leader, standby)] == [1, 0]
        assert [metric(pod, "workers_expected") for pod in (leader, standby)] == [0, None]
        assert [mesh["name"] for mesh in get(standby.main, "meshes")] == declared
        leader.main.process.terminate()
        assert leader.main.process.wait(30) == 0
        standby.main.await_(lambda: metric(standby, "leader"))
        assert [mesh["version"] for mesh in get(standby.main, "meshes")] == [1] * len(declared)


def shorten(container):
    """One rank in each pod, and a few seconds of steps."""
    script = container["args"].index("/app/examples/resume.py")
    container["args"].insert(script, "--nproc-per-node=1")
    container["args"].append(f"--steps={STEPS}")


def lose_a_pod(pods):
    """Kills a pod that trains, and checks that the other two finish."""
    by_node = {pod.main.env["MESHKEEPER_NODE_NAME"]: pod for pod in pods}

    def output():
        return "".join(pod.main.log.read_text() for pod in pods)

    spare = await_a_spare(output)
    lost = min(by_node.keys() - {spare})
    by_node.pop(lost).kill()
    assert [pod.main.process.wait(90) for pod in by_node.values()] == [0, 0]
    assert_resumed(output(), lost)


@pytest.mark.slow
def test_the_example_job_s_spare_takes_over_from_a_killed_pod(namespace, cores):
    install(namespace, EXAMPLE_VALUES)
    job = find(example("job.yaml"), "Job")
    shorten(job["spec"]["template"]["spec"]["containers"][0])
    lose_a_pod([Pod(namespace, job, index) for index in range(3)])

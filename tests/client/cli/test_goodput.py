"""`goodput` and the commands for hosts, on a coordinator that has a history."""

import pytest

from meshkeeper_proto.limits import MAX_FAULTY_HOSTS, MAX_LOSSES, MAX_STRETCHES
from meshkeeper_proto.v1 import meshkeeper_pb2 as pb
from meshkeeper_server.monitoring.goodput import MOST_HOSTS
from tests.support.accounts import check_report
from tests.support.calls import Operator
from tests.support.history import DAY, fill_store, simulate
from tests.support.servers import Server
from tests.support.waiting import wait_until

BAD = "gpu-00000.cluster.example"
ODD = "rack 7/é <b>"


@pytest.fixture(scope="module")
def history():
    return simulate("month", 30, 400) | simulate("day", 1, 6, hosts=1)


@pytest.fixture
def server(tmp_path, history):
    fill_store(tmp_path / "server", history)
    with Server(tmp_path / "server") as running:
        yield running


def test_a_month_of_failures_adds_up_within_its_bounds(server, cli, history):
    report = server.call("GetGoodput", pb.NameRequest(name="month"))
    check_report(report, now=report.stretches[-1].end)
    assert report.seconds == pytest.approx(30 * DAY, abs=600)
    assert (len(report.lost), len(report.stretches)) == (MAX_LOSSES, MAX_STRETCHES)
    assert sum(host.faults > 0 for host in server.get("hosts", "month")) == MAX_FAULTY_HOSTS
    assert len(history["month/account/"]) < 64 << 10

    document = cli.json("goodput", "month")
    assert document["goodput"] == report.useful_seconds / report.seconds
    assert set(document["lost"][0]) == {"cause", "seconds", "rank_seconds", "host", "site"}
    lines = cli.ok("goodput", "month").splitlines()
    assert len(lines) <= 12 and lines[0].startswith("month has a goodput of 9")
    assert lines[2].split()[0] == "restarting" and "may have been redone" in lines[-1]

    assert server.http("/metrics")[1].count("meshkeeper_host_faults{") == MOST_HOSTS
    assert server.metric("meshkeeper_host_faults", host=BAD) == server.get("hosts")[0].faults


@pytest.mark.slow
def test_hosts_are_listed_described_and_cordoned(server, cli):
    worst = cli.json("get", "hosts")[0]
    assert (worst["name"], worst["state"]) == (BAD, "suspect") and worst["lost_rank_seconds"] > 0
    assert "death  day" in cli.ok("describe", "host", BAD)
    assert BAD in cli.fails("describe", "host", BAD[:-1])
    assert "unprintable" in cli.fails("cordon", "a\nb")
    assert cli.ok("cordon", ODD) == f"{ODD} is cordoned\n"
    cli.ok("cordon", "rack 7")
    cli.ok("uncordon", "rack 7")
    server.kill()
    server.start()
    assert [host.name for host in server.get("hosts") if host.state == "cordoned"] == [ODD]
    assert server.metric("meshkeeper_hosts", state="cordoned") == 1


def test_accounts_and_cordons_travel_in_an_archive_and_faults_follow_retention(
    server, cli, tmp_path
):
    cli.ok("cordon", ODD)
    month = pb.NameRequest(name="month")
    with Server(tmp_path / "other") as other:
        Operator(other.address).load(Operator(server.address).export())
        assert other.call("GetGoodput", month) == server.call("GetGoodput", month)
        assert other.get("hosts") == server.get("hosts")
    with Server(tmp_path / "other", "--retention", "1s") as other:
        wait_until(lambda: [host.name for host in other.get("hosts")] == [ODD])

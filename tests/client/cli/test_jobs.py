"""What an operator sees of real ranks."""

import json
import linecache
import re

import pytest

from tests.support.waiting import wait_until


def source_at(site):
    """A rank's pickled code keeps its lines' numbers, but not its file's name."""
    return linecache.getline(__file__, int(site.rpartition(":")[2]))


@pytest.mark.slow
def test_a_job_from_running_through_stuck_to_dead(cli, server, ranks):
    def program(me):
        import pytest

        from meshkeeper import MeshClient, RankLostError

        with MeshClient(job="job-42") as client:
            client.get_mesh("job-42", mesh_shape=(-1, 2))
            client.get_mesh("job-42/flat", (-1, 2), ("dp", "tp"), flatten={"all": ("dp", "tp")})
            if me.rank == 3:
                me.wait_for("the end")
            if me.rank == 2:
                with pytest.raises(RankLostError):
                    client.new_group([2, 3], lane="late")
                me.signal("failed")
            me.wait_for("failed")

    launch = ranks.start(program)
    wait_until(lambda: server.get("jobs") and "late" in str(server.describe("job-42").waits))
    wait_until(lambda: server.get("jobs")[0].groups_live == 5)

    assert re.search(r"job-42 +running +\w+ +1 +4/4 +2 +5 +1 ", cli.ok("get", "jobs"))
    workers = cli.json("get", "workers", "job-42")
    assert [(w["rank"], w["pid"]) for w in workers] == [(r, launch.pid(r)) for r in range(4)]
    assert re.search(rf"job-42 +2 +\S+ +{launch.pid(2)} +waiting", cli.ok("get", "workers"))
    groups = cli.json("get", "groups")
    live = [group for group in groups if group["live"]]
    assert sorted(g["ranks"] for g in live) == [[0, 1], [0, 1, 2, 3], [0, 2], [1, 3], [2, 3]]
    assert {(g["backend"], g["lane"]) for g in live} == {("gloo", "")}
    assert re.search(rf"{live[0]['tag']} +yes +gloo", cli.ok("get", "groups"))

    assert {str(g["ranks"]): (g["mesh"], g["dim"]) for g in live} == {
        "[0, 1]": ("job-42", None),
        "[2, 3]": ("job-42", None),
        "[0, 2]": ("job-42", None),
        "[1, 3]": ("job-42", None),
        "[0, 1, 2, 3]": ("job-42/flat", "all"),
    }
    sites = {g["lane"] or g["dim"]: g["site"] for g in groups}
    assert sites["all"] is None, "the default group was there before its mesh"
    assert "get_mesh" in source_at(sites[None]) and 'lane="late"' in source_at(sites["late"])

    stuck = cli.ok("describe", "job-42")
    assert re.search(r"Waiting\n.*ranks 2-3.*late.*\n(.+\n)*.*rank 3 ", stuck)
    assert "1, defined in code" in stuck
    assert stuck.splitlines()[-1].split() == ["dim0=1", "2", "3"]
    assert cli.fails("delete", "job", "job-42").startswith("MeshConflictError: ")

    defined, _ = cli.json("get", "meshes")
    assert "version 1" in cli.apply(json.dumps(defined))
    assert "keeps version 1" in cli.apply("{name: job-42, dims: [{size: 3}]}")
    changed = cli.ok("describe", "job-42")
    assert "pinned version 1" in changed
    assert "doesn't fit the job's latest world of 4" in changed
    cli.apply("{name: job-42/flat, dims: [{size: -1}, {size: 3}]}")
    assert re.search(
        r"don't fit\n.*\n.*job-42/flat.*no multiple of 3", cli.ok("describe", "job-42")
    )
    assert "all" in [g["dim"] for g in cli.json("get", "groups")], "the pinned version counts"

    launch.kill(3)
    launch.results(dead=[3])
    dead = cli.ok("describe", "job-42")
    assert "Waiting" not in dead
    assert re.search(r"Last errors\n.*RankLostError", dead)
    assert re.search(rf"Lost workers\n.*rank 3 .*{launch.pid(3)}", dead)
    wait_until(lambda: server.get("jobs")[0].state == "idle")
    described = cli.json("describe", "job-42")["job"]
    assert "rank 3" in described["lost"][0]["text"]
    assert described["failed"] and list(described["misfits"]) == ["job-42", "job-42/flat"]
    server.kill()
    server.start()
    assert {g["lane"] or g["dim"]: g["site"] for g in cli.json("get", "groups")} == sites
    assert re.search("job-42 +failed", cli.ok("get", "jobs"))


def test_describe_shows_a_recovery_in_progress(cli, server, ranks):
    def program(me):
        from meshkeeper import MeshClient

        client = MeshClient(job="job-42")
        me.sync()
        if me.rank == 1:
            me.die()
        client.recover()

    ranks.start(program, world_size=2)
    wait_until(lambda: server.get("jobs") and server.describe("job-42").recovery)
    assert re.search(
        r"State: +recovering\n(.*\n)*Recovery in progress\n  \S", cli.ok("describe", "job-42")
    )

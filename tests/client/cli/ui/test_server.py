"""The page's server, without a browser: its flags, its guards, and the load that it makes."""

import asyncio
import http.client
import json
import os
import signal
import socket
import ssl
import subprocess
import sys
import threading
from collections import Counter
from types import SimpleNamespace

import pytest
from aiohttp import test_utils

from meshkeeper.cli.ui import reader
from meshkeeper.cli.ui.access import Access
from meshkeeper.cli.ui.routes import application
from meshkeeper_proto.errors import CoordinatorUnavailableError
from tests.client.cli.ui.jobs import RawJob
from tests.support.browser import Ui
from tests.support.calls import Operator
from tests.support.certificates import Authority


def get(ui, path, method="GET", tls=None, **headers):
    if tls:
        connection = http.client.HTTPSConnection("127.0.0.1", ui.port, timeout=60, context=tls)
    else:
        connection = http.client.HTTPConnection("127.0.0.1", ui.port, timeout=60)
    try:
        connection.request(method, path, headers={k.replace("_", "-"): headers[k] for k in headers})
        response = connection.getresponse()
        return SimpleNamespace(
            status=response.status, headers=response.headers, text=response.read().decode()
        )
    finally:
        connection.close()


def test_it_is_read_only_and_answers_only_under_its_own_names(cli, server):
    with RawJob(server, "job-42", 2, 2).join(), Ui(cli) as ui:
        for host in ("127.0.0.1", f"LOCALHOST:{ui.port}", "[::1]:8000"):
            assert json.loads(get(ui, "/api/jobs", Host=host).text)["jobs"][0]["name"] == "job-42"
        for host in ("page.test", f"localhost.page.test:{ui.port}", "page.test@localhost", ""):
            for path in ("/", "/static/main.js", "/api/jobs"):
                assert get(ui, path, Host=host).status == 403
        assert get(ui, "/api/jobs", Sec_Fetch_Site="cross-site").status == 403
        assert get(ui, "/", Sec_Fetch_Site="cross-site").status == 200
        for method in ("POST", "PUT", "DELETE"):
            assert get(ui, "/api/jobs/job-42", method).status == 405
        for path, status in {
            "/": 200,
            "/static/../access.py": 404,
            "/api/jobs/job-43": 404,
            "/api/jobs/a%20b": 400,
            "/api/jobs/job-42/ranks/-1": 404,
            "/api/jobs/job-42/ranks/99": 200,
        }.items():
            response = get(ui, path)
            assert response.status == status, path
            assert "default-src 'none'" in response.headers["Content-Security-Policy"]
        ui.process.send_signal(signal.SIGINT)
        assert ui.process.communicate() == ("", "")


def test_under_another_name_everyone_needs_the_key(cli, tmp_path):
    authority = Authority(tmp_path)
    pair, tls = authority.issue(), ssl.create_default_context(cafile=authority.ca)
    with Ui(cli, "--host-name", "Page.test", "--tls-cert", pair.cert, "--tls-key", pair.key) as ui:
        assert ui.greeting.startswith(f"The page is at https://127.0.0.1:{ui.port}/#key={ui.key}\n")
        for host in ("page.test", "localhost"):
            for key, status in {"": 401, "é": 401, ui.key[:-1]: 401, ui.key: 200}.items():
                response = get(ui, "/api/jobs", tls=tls, Host=host, Authorization=f"Bearer {key}")
                assert response.status == status


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "192.0.2.7", "login.test"])
def test_beyond_loopback_nobody_is_trusted(host):
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.create_connection(listener.getsockname()) as client,
    ):
        ends = client.getsockname(), listener.getsockname()
        assert Access("127.0.0.1", []).trusts(*ends)
        assert not Access(host, []).trusts(*ends)
    assert Access(host, []).answers_under("192.0.2.7:7472") == (host != "login.test")
    assert not Access(host, []).answers_under("page.test:7472")


@pytest.mark.skipif(sys.platform != "linux" or os.geteuid() != 0, reason="it changes its user")
def test_another_user_of_the_machine_needs_the_key(cli):
    program = """if True:
        import http.client, os, sys, encodings.idna
        os.setuid(65534)
        for key in ("", sys.argv[2]):
            connection = http.client.HTTPConnection("127.0.0.1", int(sys.argv[1]))
            connection.request("GET", "/api/jobs", headers={"Authorization": f"Bearer {key}"})
            print(connection.getresponse().status)
    """
    with Ui(cli) as ui:
        statuses = subprocess.check_output([sys.executable, "-c", program, str(ui.port), ui.key])
    assert statuses.split() == [b"401", b"200"]


def test_unusable_flags_are_named(alone, nowhere, tmp_path):
    assert "'7472' is not HOST:PORT" in alone.fails("ui", "--listen", "7472")
    assert "is no host name" in alone.fails("ui", "--host-name", "https://page.test/")
    assert "give both" in alone.fails("ui", "--tls-cert", "page.crt")
    assert "as a PEM certificate" in alone.fails("ui", "--tls-cert", "no", "--tls-key", "no")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        assert "already in use" in alone.fails("ui", "--listen", address)
    alone.environment["MESHKEEPER_TLS_CA"] = str(Authority(tmp_path).ca)
    assert "in the clear" in alone.fails("ui", "--listen", ":0")


def test_an_update_of_a_running_job_lists_no_workers_or_groups(server, monkeypatch):
    clock, calls = SimpleNamespace(now=0), Counter()
    monkeypatch.setattr(reader, "time", SimpleNamespace(monotonic=lambda: clock.now))

    class Counting(Operator):
        def retrying(self, method, *rest):
            calls[method] += 1
            return super().retrying(method, *rest)

    async def twenty_tabs():
        shared = reader.SharedReader(lambda: Counting(server.address))
        app = application(shared, Access("127.0.0.1", []))
        async with test_utils.TestClient(test_utils.TestServer(app)) as client:
            for clock.now in (0, 2, 4):
                paths = ["/api/jobs/job-42", *(f"/api/jobs/job-42/ranks/{n}" for n in range(19))]
                responses = await asyncio.gather(*map(client.get, paths))
                assert {response.status for response in responses} == {200}

    with RawJob(server, "job-42", 2, 2).join():
        asyncio.run(twenty_tabs())
    each_time = dict.fromkeys(("DescribeJob", "Diagnose", "GetGoodput", "GetTimeline"), 3)
    assert calls == {**each_time, "ListGroups": 1, "ListWorkers": 1}


def test_other_commands_do_without_the_web_library():
    program = "import sys, meshkeeper.cli.arguments; sys.exit('aiohttp' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_tabs_share_each_call_and_long_lists_are_fetched_only_when_they_change(monkeypatch):
    clock, calls, answered = SimpleNamespace(now=0), [], threading.Event()
    monkeypatch.setattr(reader, "time", SimpleNamespace(monotonic=lambda: clock.now))

    def fetch(_):
        calls.append(clock.now)
        answered.wait()
        if clock.now == 100:
            raise CoordinatorUnavailableError
        return clock.now

    async def story():
        shared = reader.SharedReader(lambda: SimpleNamespace(address=""))

        async def read_at(now, version):
            clock.now = now
            return await shared.read("workers", fetch, pause=10, version=version)

        closed, *tabs = [asyncio.create_task(read_at(0, "a")) for _ in range(50)]
        await asyncio.sleep(0)
        closed.cancel()
        answered.set()
        assert await asyncio.gather(*tabs) == [0] * 49
        assert await read_at(30, "a") == 0
        assert await read_at(31, "b") == 31
        assert await read_at(35, "c") == 31
        with pytest.raises(CoordinatorUnavailableError):
            await read_at(100, "b")
        assert await read_at(102, "b") == 102

    asyncio.run(story())
    assert calls == [0, 31, 100, 102]

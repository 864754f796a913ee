import mmap
import platform
import re
from pathlib import Path

import psutil
import pytest

from meshkeeper_proto.limits import MAX_MESSAGE_BYTES
from meshkeeper_proto.v1 import meshkeeper_pb2 as pb
from meshkeeper_server.app.heap import RESERVE_BYTES
from tests.support.servers import Server
from tests.support.streams import Raw
from tests.support.waiting import wait_until

LINUX = [int(number) for number in re.findall(r"\d+", platform.release())[:2]]
PAGES = MAX_MESSAGE_BYTES // mmap.PAGESIZE

pytestmark = pytest.mark.skipif(
    platform.libc_ver()[0] != "glibc" or LINUX < [5, 14], reason="needs glibc and Linux 5.14"
)


def resident_heap(server):
    maps = psutil.Process(server.process.pid).memory_maps()
    return sum(each.rss for each in maps if each.path == "[heap]")


def faults_of_the_event_loop(server):
    pid = server.process.pid
    return int(Path(f"/proc/{pid}/task/{pid}/stat").read_text().rpartition(")")[2].split()[7])


def faults_for_the_longest_message(server):
    crash = pb.Crash(exception="a" * (MAX_MESSAGE_BYTES - 100))
    with Raw(server) as raw:
        before = faults_of_the_event_loop(server)
        raw.send(pb.WorkerMessage(worker=1, crash=crash))
        raw.send(pb.WorkerMessage(worker=1, acquire=pb.Acquire(request=1)))
        assert raw.read().HasField("failure")
        return faults_of_the_event_loop(server) - before


def test_the_longest_message_is_copied_into_memory_that_is_already_resident(tmp_path):
    with Server(tmp_path) as server:
        wait_until(lambda: resident_heap(server) > RESERVE_BYTES, what="the reserve")
        assert max(faults_for_the_longest_message(server) for _ in range(3)) < PAGES / 2


def test_without_the_reserve_the_event_loop_takes_a_fault_for_each_page(tmp_path):
    with Server(tmp_path, "--no-memory-reserve") as server:
        assert faults_for_the_longest_message(server) > PAGES

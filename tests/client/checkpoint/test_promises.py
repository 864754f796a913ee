"""Whole or absent, nothing is dropped, rotation, and storage as the authority."""

import errno
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import fsspec
import pytest

from meshkeeper._agent.memory import staging
from meshkeeper._agent.memory.holder import BlobHolder
from meshkeeper.checkpoint import _wire as wire
from tests.client.checkpoint.kit import Memories, load, names_in, save, save_shards
from tests.support.waiting import wait_until

MIB = 1 << 20


def test_a_checkpoint_is_readable_at_once_and_reaches_storage_whole(memories, gate, run, disk):
    files = memories.start_round("ab")
    with gate.closed():
        save(files, run / "step-1", "one", size=3 * MIB + 5)
        assert [load(each, run / "step-1") for each in files] == ["one", "one"]
        assert names_in(files[1], run) == ["step-1"]
        assert not (run / "step-1").exists()
        wait_until(lambda: memories.status().behind_since)
    files[1].flush()
    assert load(disk, run / "step-1") == "one"
    status = memories.status()
    assert (status.stored.path, status.behind_since) == (str(run / "step-1"), 0)
    assert memories.finish() == []
    assert os.listdir(run) == ["step-1"]


@pytest.mark.parametrize("is_in_memory", [True, False])
def test_readers_get_the_old_version_until_the_new_is_whole(memories, run, disk, is_in_memory):
    files = memories.start_round("ab")
    save(files if is_in_memory else [disk, disk], run / "last", "old")
    save_shards(files, run / "last", "new")
    files[0].rm(f"{run}/last/.metadata")
    with pytest.raises(KeyboardInterrupt), files[1].open(f"{run}/last/__1_0.distcp", "wb"):
        files[1].rm(f"{run}/last/__1_0.distcp")  # As torch does after an error.
        raise KeyboardInterrupt
    files[0].flush()
    assert (load(files[1], run / "last"), load(disk, run / "last")) == ("old", "old")
    files = memories.start_round("ab")
    assert load(files[0], run / "last") == "old"
    save(files, run / "last", "newer")
    assert memories.finish() == []
    assert load(disk, run / "last") == "newer"


def test_files_saved_before_the_metadata_belong_to_its_version_and_later_ones_do_not(memories, run):
    (files,) = memories.start_round("a")
    for label in (b"1", b"2"):
        files.pipe(f"{run}/last/before", label)
        assert files.cat(f"{run}/last/before") == b"1"
        save([files], run / "last", label.decode())
        files.pipe(f"{run}/last/after", label)
        assert files.cat(f"{run}/last/before") == files.cat(f"{run}/last/after") == label
    files.pipe(f"{run}/last/before", b"3")
    assert memories.finish() == []
    assert (run / "last/before").read_bytes() == b"3"


@pytest.mark.parametrize(("lost", "seated"), [("a", "dbc"), ("b", "ac"), ("c", "ba")])
def test_a_node_is_lost_and_the_others_have_its_files(memories, gate, run, disk, lost, seated):
    with gate.closed():
        files = memories.start_round("abc")
        save(files, run / "step-1", "one")
        memories.has_safe(run / "step-1")
        save_shards(files, run / "step-2", "two")
        memories.lose(lost)
        files = memories.start_round(seated)
        assert [load(each, run / "step-1") for each in files] == ["one"] * len(seated)
        assert names_in(files[0], run) == ["step-1"]
        status = memories.status()
        assert (status.restored.path, status.restored_from) == (str(run / "step-1"), "memory")
    assert memories.finish() == []
    assert (os.listdir(run), load(disk, run / "step-1")) == (["step-1"], "one")


def test_a_deletion_is_void_if_the_checkpoint_after_it_is_lost(memories, gate, run):
    files = memories.start_round("abc")
    save(files, run / "step-1", "one")
    files[0].flush()
    with gate.closed():
        save(files, run / "step-2", "two")
        files[0].rm(f"{run}/step-1", recursive=True)
        memories.has_safe(run / "step-2")
        memories.lose("a", "b")
        (files,) = memories.start_round("c")
    assert (names_in(files, run), load(files, run / "step-1")) == (["step-1"], "one")
    assert f"drops {run}/step-2, of which a part was only on a lost node" in memories.said


def test_slow_storage_skips_checkpoints_and_is_never_without_one(memories, gate, run, disk):
    files = memories.start_round("ab")
    with gate.closed():
        save(files, run / "step-0", "0")
        wait_until(lambda: gate.waiting)
        for step in range(1, 6):
            files[0].rm(f"{run}/step-{step - 1}", recursive=True)
            save(files, run / f"step-{step}", str(step))
        files[0].rm(f"{run}/step-5", recursive=True)
    files[0].flush()
    assert (names_in(files[0], run), load(disk, run / "step-0")) == ([], "0")
    save(files, run / "step-6", "6")
    files[0].flush()
    assert [name for name in os.listdir(run) if name[0] != "."] == ["step-6"]
    files[0].rm(f"{run}/step-6", recursive=True)
    assert (memories.finish(), os.listdir(run)) == ([], [])


def test_a_script_that_dies_between_deleting_and_saving_gets_its_checkpoint_back(memories, run):
    files = memories.start_round("ab")
    save(files, run / "last", "one")
    files[0].flush()
    files[0].rm(f"{run}/last", recursive=True)
    files[0].flush()
    files = memories.start_round("ab")
    assert load(files[0], run / "last") == "one"
    files[0].rm(f"{run}/last", recursive=True)
    save(files[:1], run / "last", "two")
    assert memories.finish() == []
    assert sorted(os.listdir(run / "last")) == [".metadata", "__0_0.distcp"]


def test_what_changes_at_storage_wins_over_the_copy_in_memory(memories, run, disk):
    files = memories.start_round("a")
    save(files, run / "last", "ours")
    files[0].flush()
    with files[0].open(f"{run}/last/__0_0.distcp") as stream:
        assert type(stream).__name__ == "MemoryReader"
    save([disk], run / "last", "theirs", size=10)
    assert load(files[0], run / "last") == "theirs"
    shutil.rmtree(run)
    assert load(files[0], run / "last") is None
    save(files, run / "last", "again")
    wait_until(lambda: load(disk, run / "last") == "again", 20)


def test_a_node_that_was_given_up_changes_nothing_at_storage(memories, gate, run, disk):
    given_up = memories.start_round("a")
    with gate.closed():
        save(given_up, run / "last", "stale")
        wait_until(lambda: gate.waiting)
        files = memories.start_round("b")
        save(files, run / "last", "new")
    files[0].flush()
    assert memories.finish() == []
    assert (os.listdir(run), load(disk, run / "last")) == (["last"], "new")


def test_the_survivor_of_the_first_node_writes_while_it_waits_for_more(memories, gate, run, disk):
    with gate.closed():
        save(memories.start_round("ab"), run / "step-1", "one")
        memories.has_safe(run / "step-1")
        memories.lose("a")
        memories.nodes["b"].end_round()
    wait_until(lambda: load(disk, run / "step-1") == "one", 20)
    assert (memories.finish(has_succeeded=False), os.listdir(run)) == ([], ["step-1"])


def test_nodes_that_leave_hand_their_copies_over_before_storage_has_them(memories, gate, run):
    with gate.closed():
        save(memories.start_round("abc"), run / "step-1", "one")
        assert all(memories.nodes[host].hand_over(False) for host in "ab")
        (files,) = memories.start_round("c")
        assert [memories.nodes[host].finish(False) for host in "ab"] == [[], []]
        memories.lose("a", "b")
        assert load(files, run / "step-1") == "one"


def test_full_memory_makes_a_save_wait_and_a_big_file_is_written_through(memories, gate, run, disk):
    files = memories.start_round("a", limit=3 * MIB)
    with ThreadPoolExecutor() as pool, gate.closed():
        save(files, run / "step-1", "1", size=2 * MIB)
        second = pool.submit(save, files, run / "step-2", "2", size=2 * MIB)
        wait_until(lambda: any("makes saves wait" in line for line in memories.said))
        assert not second.done()
    second.result()
    with gate.closed():
        files[0].pipe(f"{run}/note", b"")
        with files[0].open(f"{run}/big.pt", "wb") as stream:
            stream.writelines([b"a" * 1000, b"b" * 4 * MIB])
        assert files[0].cat(f"{run}/big.pt") == b"a" * 1000 + b"b" * 4 * MIB
    save(files * 2, run / "step-3", "3", size=2 * MIB)  # Each file fits, and the two don't.
    assert memories.nodes["a"].holder.pool.used <= 3 * MIB
    assert memories.finish() == []
    assert [load(disk, run / f"step-{step}") for step in "123"] == ["1", "2", "3"]
    assert (run / "big.pt").stat().st_size == 1000 + 4 * MIB


def test_full_storage_is_named_by_flush_by_a_save_and_at_exit(memories, gate, run):
    files, gate.error = memories.start_round("a", limit=3 * MIB), errno.ENOSPC
    save(files, run / "step-1", "1", size=2 * MIB)
    with pytest.raises(OSError, match=r"can't write .*step-1.*No space left"):
        files[0].flush()
    with pytest.raises(OSError, match=r"memory for checkpoints is full.*No space left"):
        save(files, run / "step-2", "2", size=2 * MIB)
    assert (load(files[0], run / "step-1"), load(files[0], run / "step-2")) == ("1", None)
    (complaint,) = memories.finish(has_succeeded=False)
    assert complaint.startswith(f"has not written {run}/step-1, because")
    assert [name for name in os.listdir(run) if name[0] != "."] == []


def test_a_damaged_copy_is_passed_over_and_two_are_never_written(memories, gate, run, disk):
    def damage(host):
        for buffer in memories.nodes[host].holder.pool.blobs.values():
            if buffer.size == 3000 and os.pread(buffer.descriptor, 3, 0) == label.encode():
                os.pwrite(buffer.descriptor, b"?", 100)

    files = memories.start_round("ab")
    for label, hosts in (("one", "a"), ("two", "ab")):
        with gate.closed():
            save(files, run / label, label)
            memories.has_safe(run / label)
            list(map(damage, hosts))
            if label == "one":
                assert load(files[0], run / label) == label
            else:
                with pytest.raises(OSError, match="damaged"):
                    load(files[0], run / label)
        wait_until(lambda: not memories.status().behind_since and not gate.waiting)
    assert f"has lost {run}/two: no good copy was left" in memories.finish()
    assert (os.listdir(run), load(disk, run / "one")) == (["one"], "one")


def test_a_path_of_another_running_job_is_refused_and_that_of_a_dead_one_is_not(memories, run):
    with Memories("another key", "other") as other:
        save(other.start_round("x"), run / "last", "theirs")
        files = memories.start_round("a")
        with pytest.raises(OSError, match="the job other on x is saving there too"):
            save(files, run / "last", "ours")
        save(files, run / "elsewhere", "ours")
        with pytest.raises(PermissionError, match="another launch"):
            wire.call(other.nodes["x"].own.address, "replica", key="key", term="9")
    save(files, run / "last", "ours")
    assert (memories.finish(), sorted(os.listdir(run))) == ([], ["elsewhere", "last"])


def test_storage_that_the_hosts_do_not_share_is_an_error_at_first_use(memories, run, monkeypatch):
    files = memories.start_round("ab")
    plain = wire.Channel.call

    def call_from_another_disk(channel, operation, **arguments):
        result = plain(channel, operation, **arguments)
        if operation == "create":
            shutil.rmtree(run)
        return result

    monkeypatch.setattr(wire.Channel, "call", call_from_another_disk)
    with pytest.raises(OSError, match="hosts don't share: the agent on a has made"):
        files[1].pipe(f"{run}/step-1/__1_0.distcp", b"")


def test_a_folder_is_copied_and_renamed_with_its_metadata_last(memories, run, disk, tmp_path):
    (files,) = memories.start_round("a")
    save([disk, disk], tmp_path / "local", "one")
    files.put(f"{tmp_path}/local", f"{run}/partial", recursive=True)
    files.mv(f"{run}/partial", f"{run}/final", recursive=True)
    assert (names_in(files, run), load(files, run / "final")) == (["final"], "one")
    assert (memories.finish(), os.listdir(run), load(disk, run / "final")) == ([], ["final"], "one")


def test_storage_may_be_any_url(memories, tmp_path):
    url, remote = f"memory://{tmp_path.name}/run", fsspec.filesystem("memory")
    for step in (1, 2):
        files = memories.start_round("ab")
        save(files, f"{url}/step-{step}", str(step))
        save(files, f"{url}/last", str(step))
        files[0].flush()
    files[0].rm(f"{url}/step-1", recursive=True)
    assert memories.finish() == []
    assert (names_in(remote, url), load(remote, f"{url}/last")) == (["last", "step-2"], "2")


def test_buffers_are_reused_and_memory_stays_flat(memories, run):
    files, used = memories.start_round("ab"), []
    for step in range(20):
        save(files, run / f"step-{step}", str(step), size=MIB)
        if step:
            files[0].rm(f"{run}/step-{step - 1}", recursive=True)
        used.append(memories.nodes["a"].holder.pool.used)
    assert max(used) < 24 * MIB
    files[0].flush()
    wait_until(lambda: len(memories.nodes["b"].holder.current.records) == 1, 20)


@pytest.mark.parametrize("key", ["key", "that of the next launch"])
def test_an_exchange_of_files_that_is_cut_short_is_completed(
    memories, gate, run, disk, monkeypatch, key
):
    def move_one_shard(source, target):
        if target.endswith("__1_0.distcp"):
            memories.lose("a", "b")
            raise OSError("killed")
        os.replace(source, target)

    save([disk, disk], run / "last", "old")
    with monkeypatch.context() as patch:
        patch.setattr(staging, "_move", move_one_shard)
        with gate.closed():
            save(memories.start_round("ab"), run / "last", "new")
        wait_until(lambda: not memories.nodes)
    assert load(disk, run / "last") is None
    memories.key = key
    assert load(memories.start_round("c")[0], run / "last") == load(disk, run / "last") == "new"
    assert (memories.finish(), os.listdir(run)) == ([], ["last"])


def test_a_process_that_steps_aside_finds_its_files_at_storage(memories, run, monkeypatch):
    memories.start_round("a")
    monkeypatch.setenv("MESHKEEPER_MEMORY", memories.agents[0])
    files = fsspec.filesystem("meshkeeper")
    save([files], run / "last", "one")
    files.step_aside()
    memories.lose("a")
    assert (files.has_memory, load(files, run / "last")) == (False, "one")


def test_a_copy_that_arrives_during_a_write_stands_in_for_a_damaged_file(
    memories, gate, run, monkeypatch
):
    def late_fetch(*arguments, **named):
        wait_until(lambda: gate.waiting)
        return plain(*arguments, **named)

    plain, files = BlobHolder.fetch, memories.start_round("ab")
    monkeypatch.setattr(BlobHolder, "fetch", late_fetch)
    with gate.closed():
        files[0].pipe(f"{run}/state.pt", b"state")
        memories.has_safe(run / "state.pt")
        (buffer,) = memories.nodes["a"].holder.pool.blobs.values()
        os.pwrite(buffer.descriptor, b"?", 0)
    assert (memories.finish(), (run / "state.pt").read_bytes()) == ([], b"state")

"""What counts against `disk`, and how the counting is shared out."""

import os

import pytest

from supervisor.quota import files
from supervisor.quota.cgroup import CgroupDelegation
from supervisor.quota.files import DiskMonitor, FolderCounter, UsageCounter
from supervisor.quota.limiter import Limiter
from supervisor.quota.rules import Isolation, OverQuotaError
from supervisor.settings import Quota
from tests.support.workbench import eventually

MIB = 1 << 20


@pytest.fixture
def admit(tmp_path):
    limiter = Limiter(CgroupDelegation(membership=os.devnull))
    return lambda disk: limiter.admit(Quota(disk=disk), Isolation(), [str(tmp_path)], None)


def test_a_launch_is_refused_until_there_is_room(tmp_path, admit):
    (tmp_path / "big").write_bytes(os.urandom(2 * MIB))
    with pytest.raises(OverQuotaError, match=f"2M used, over disk = 1M.*Raise disk.*{tmp_path}"):
        admit(MIB)
    admit(3 * MIB)
    (tmp_path / "big").unlink()
    admit(MIB)


def test_empty_files_are_not_free(tmp_path, admit):
    for name in range(300):
        (tmp_path / str(name)).touch()
    with pytest.raises(OverQuotaError):
        admit(MIB)
    admit(2 * MIB)


def test_holes_and_links_take_no_space(tmp_path, admit):
    (tmp_path / "file").write_bytes(os.urandom(MIB))
    for name in "abc":
        os.link(tmp_path / "file", tmp_path / name)
    os.truncate(tmp_path / "file", 100 * MIB)
    (tmp_path / "system").symlink_to("/usr")
    admit(2 * MIB)


def test_a_tree_too_deep_to_measure_is_refused(tmp_path, admit):
    deepest = tmp_path.joinpath(*"d" * files.MAX_DEPTH)
    deepest.mkdir(parents=True)
    admit(MIB)
    (deepest / "d").mkdir()
    with pytest.raises(OverQuotaError, match="nested over 100 deep"):
        admit(MIB)


def test_a_folder_swapped_for_a_symlink_during_the_walk_is_not_followed(tmp_path):
    (tmp_path / "folder").mkdir()
    steps = files.count_folders([str(tmp_path)], "disk", MIB)
    next(steps), next(steps)
    (tmp_path / "folder").rmdir()
    (tmp_path / "folder").symlink_to("/usr")
    assert not list(steps)


def test_a_resting_count_is_due_once_the_filesystem_has_grown(tmp_path, monkeypatch):
    filled = 50 * MIB
    monkeypatch.setattr(files, "used_bytes", lambda *_: filled)
    monkeypatch.setattr(FolderCounter, "REST_SECONDS", 3600)
    counter = FolderCounter([str(tmp_path)], "disk", 2 * MIB)
    counter.count_now()
    filled += MIB
    assert not counter.is_due()
    filled += MIB
    assert counter.is_due()


def test_an_endless_count_holds_up_no_other():
    def count(steps):
        for _ in range(steps):
            yield
        return files.FileUsage(disk=steps)

    monitor, results = DiskMonitor(), []
    endless, short = UsageCounter(lambda: count(10**9)), UsageCounter(lambda: count(1))
    endless.listeners.add(print)
    short.listeners.add(lambda: results.append(short.usage.disk))
    try:
        monitor.request(endless)
        eventually(lambda: endless.cpu_seconds)
        monitor.request(short)
        assert eventually(lambda: results) == [1]
    finally:
        endless.listeners.clear()


def test_a_bug_in_a_count_is_logged_and_the_monitor_goes_on(caplog):
    def broken():
        raise KeyError("a bug")

    def working():
        yield
        return files.FileUsage(disk=1)

    monitor, counters = DiskMonitor(), [UsageCounter(broken), UsageCounter(working)]
    for counter in counters:
        counter.listeners.add(lambda: None)
    monitor.request(*counters)
    eventually(lambda: counters[1].usage.disk and "in broken" in caplog.text)
    assert "the disk monitor failed with an unexpected error:\nKeyError" in caplog.text

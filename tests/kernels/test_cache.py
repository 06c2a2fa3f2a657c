import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from graphrun import limits
from graphrun.kernels import cache, jit, loader, scheduler
from graphrun.kernels.cpu import target_cpu
from graphrun.kernels.system import Routine


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("GRAPHRUN_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


cpu = target_cpu()


def test_code_is_compiled_once_and_again_if_its_entry_is_damaged(folder, monkeypatch):
    compiled, optimized = [], jit.optimized
    monkeypatch.setattr(jit, "optimized", lambda *given: compiled.append(1) or optimized(*given))

    def load():
        monkeypatch.setattr(loader, "_addresses", {})
        monkeypatch.setattr(loader, "_codes", {})
        assert loader.address(jit.compiled(Routine(scheduler.serve), cpu))
        return len(compiled)

    assert (load(), load()) == (1, 1)
    (entry,) = folder.iterdir()
    entry.write_bytes(entry.read_bytes()[:-9])
    assert (load(), load()) == (2, 2)
    assert folder.stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize("has_other_files", [False, True])
def test_entries_are_private_whoever_made_the_folder(folder, has_other_files):
    folder.mkdir()
    folder.chmod(0o755)
    if has_other_files:
        (folder / "notes.txt").touch()
    before = os.umask(0)
    try:
        cache.write("a", b"weights")
    finally:
        os.umask(before)
    assert (folder / "a.kernel").stat().st_mode & 0o777 == 0o600
    assert folder.stat().st_mode & 0o777 == (0o755 if has_other_files else 0o700)


def test_an_entry_under_another_name_is_not_used(folder):
    cache.write("a", b"code")
    (folder / "a.kernel").rename(folder / "b.kernel")
    assert cache.read("b") is None


def test_a_folder_that_others_can_write_to_is_not_used(folder):
    cache.write("a", b"code")
    folder.chmod(0o777)
    assert cache.read("a") is None


def test_no_folder_or_a_full_disk_is_no_error(folder, monkeypatch):
    def full(path, target):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", full)
        cache.write("a", b"code")
    assert not list(folder.iterdir())
    monkeypatch.setenv("GRAPHRUN_CACHE", os.devnull + "/cache")
    cache.write("a", b"code")
    assert cache.read("a") is None


def test_writers_at_once_leave_a_whole_entry(folder):
    def write_and_read(byte):
        cache.write("a", bytes([byte]) * 100_000)
        return cache.read("a")

    with ThreadPoolExecutor(4) as pool:
        assert all(len(set(code)) == 1 for code in pool.map(write_and_read, range(40)))


def test_the_oldest_entries_go_when_it_is_full(folder, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 35_000)
    for count in range(9):
        cache.write(f"00{count}", bytes(10_000))
        os.utime(folder / f"00{count}.kernel", (count, count))
    assert sorted(path.stem for path in folder.iterdir()) == ["006", "007", "008"]


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 6),
        ({"cpu.max": "max 100000"}, 6),
        ({"cpu.max": "150000 100000"}, 2),
        ({"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"}, 3),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 6),
        ({"jobs/mine/cpu.max": "100000 100000", "cpu.max": "400000 100000"}, 1),
        ({"jobs/cpu.max": "200000 100000", "jobs/mine/cpu.max": "max 100000"}, 2),
        ({"jobs/other/cpu.max": "100000 100000"}, 6),
        ({"cpu/old/cpu.cfs_quota_us": "400000", "cpu/old/cpu.cfs_period_us": "100000"}, 4),
    ],
)
def test_threads_follow_affinity_and_quota(tmp_path, monkeypatch, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(6)), raising=False)
    in_cgroups(tmp_path, monkeypatch, files)
    assert limits.usable_cpus() == expected


@pytest.mark.parametrize("name", ["jobs/mine/memory.max", "memory/old/memory.limit_in_bytes"])
def test_memory_follows_the_process_s_own_cgroup(tmp_path, monkeypatch, name):
    in_cgroups(tmp_path, monkeypatch, {name: "5000000", "memory.max": "max"})
    assert limits.machine_memory.__wrapped__() == 5_000_000


def in_cgroups(root, monkeypatch, files):
    membership = {"self": "4:memory:/old\n3:cpu,cpuacct:/old\n0::/jobs/mine\n"}
    for name, text in (files | membership).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    monkeypatch.setattr(limits, "_CGROUPS", root)
    monkeypatch.setattr(limits, "_MEMBERSHIP", root / "self")

"""What a process may use of its machine: its control groups' limits, and the cores that others leave free."""

import os
import threading
from types import SimpleNamespace

import pytest

from sapwood import InputError
from sapwood.system import cgroups, cores, memory

GROUPS = {
    "a container": ("0::/", {"memory.max": "3000", "cpu.max": "150000 100000"}, 3000, 2),
    "a job under Slurm": (
        "0::/slurm/job/task",
        {"slurm/job/memory.max": "5000", "slurm/job/task/memory.max": "max", "slurm/job/task/cpu.max": "max 100000"},
        5000,
        None,
    ),
    "version 1, in a container": (
        "4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n0::/",
        {"memory/memory.limit_in_bytes": "7000", "cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"},
        7000,
        1,
    ),
}


@pytest.fixture
def in_groups(tmp_path, monkeypatch):
    def enter(memberships, files):
        for name, text in {"memberships": memberships, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        monkeypatch.setattr(cgroups, "ROOT", tmp_path)
        monkeypatch.setattr(cgroups, "MEMBERSHIPS", tmp_path / "memberships")

    return enter


@pytest.mark.parametrize("case", GROUPS)
def test_limits_are_read_from_every_group_above_the_process(in_groups, case):
    in_groups(*GROUPS[case][:2])
    assert (memory.machine_bytes(), cores.quota_cores()) == GROUPS[case][2:]


def test_what_other_processes_take_of_a_container_is_not_available(in_groups):
    stat = "anon 5\nactive_file 100\ninactive_file 200"
    in_groups("0::/", {"memory.max": 10**12, "memory.current": 10**12 - 1000, "memory.stat": stat})
    assert memory.available_bytes() == 1300


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="needs Linux")
def test_cores_are_counted_over_all_threads():
    allowed, done = os.sched_getaffinity(0), threading.Event()
    threading.Thread(target=done.wait).start()
    os.sched_setaffinity(0, {min(allowed)})  # as OMP_PROC_BIND does to the main thread
    try:
        assert cores._others_seconds()[1] == len(allowed)
    finally:
        os.sched_setaffinity(0, allowed)
        done.set()


def test_a_variable_lowers_the_available_memory(monkeypatch):
    monkeypatch.setenv("SAPWOOD_MEMORY_GB", "0.001")
    assert memory.available_bytes() < 0
    monkeypatch.setenv("SAPWOOD_MEMORY_GB", "8GB")
    with pytest.raises(InputError, match="SAPWOOD_MEMORY_GB must be a number, not '8GB'"):
        memory.available_bytes()


def test_free_cores_follow_other_programs_within_the_quota(in_groups, monkeypatch):
    in_groups("0::/", {"cpu.max": "600000 100000"})
    now = SimpleNamespace(seconds=0.0, others=0.0)
    monkeypatch.setattr(cores, "time", SimpleNamespace(monotonic=lambda: now.seconds))
    monkeypatch.setattr(cores, "_others_seconds", lambda: (now.others, 8))
    free, found = cores.FreeCores(), []
    for seconds, busy in (1, 0), (1, 3.2), (1, 8), (1, 8), (1, 0.3), (60, 8), (60, 8):  # the last wait for rewards
        now.seconds, now.others = now.seconds + seconds, now.others + seconds * busy
        found.append(free())
    assert found == [6, 6, 5, 1, 6, 6, 6]

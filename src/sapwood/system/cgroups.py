"""Reads the limits that Linux's control groups put on this process, as a container, Slurm or systemd does."""

from collections.abc import Iterator
from pathlib import Path

ROOT, MEMBERSHIPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def memory_limits() -> list[int]:
    """In bytes."""
    found = _values("", "memory.max"), _values("memory", "memory.limit_in_bytes")
    return [int(limit) for values in found for (limit,) in values if limit != "max"]


def memory_left() -> list[int]:
    """The bytes under each limit that the group's processes don't use. Its file cache can be freed, so that is left."""
    found = _values("", "memory.max", "memory.current", "memory.stat")
    older, left = _values("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "memory.stat"), []
    for limit, used, *words in (*found, *older):
        stat = dict(zip(words[::2], map(int, words[1::2]), strict=True))
        cached = sum(stat.get(f"total_{name}", stat.get(name, 0)) for name in ("active_file", "inactive_file"))
        left += [] if limit == "max" else [int(limit) - int(used) + cached]
    return left


def cpu_limits() -> list[float]:
    """In cores."""
    found = _values("", "cpu.max"), _values("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    return [int(quota) / int(period) for values in found for quota, period in values if quota not in ("max", "-1")]


def _values(controller: str, *names: str) -> Iterator[list[str]]:
    """The words in these files, for the process's group and each above it. Version 2 has no name for a controller."""
    for line in MEMBERSHIPS.read_text().splitlines() if MEMBERSHIPS.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controller in controllers.split(","):
            for level in (own := Path(group.lstrip("/"))), *own.parents:
                if all(map(Path.exists, files := [ROOT / controller / level / name for name in names])):
                    yield [word for file in files for word in file.read_text().split()]

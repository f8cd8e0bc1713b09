"""How much memory and how many cores this process may use, within the limits of its cgroups."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil


def free_host_bytes(root: Path = Path("/")) -> int:
    """What can be used without swapping, and without passing the limit of any enclosing cgroup."""
    free = psutil.virtual_memory().available
    for group in _cgroups(root, "memory"):
        for limit_file, usage_file, prefix in (
            ("memory.max", "memory.current", ""),
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
        ):
            limit, usage = _numbers(group / limit_file), _numbers(group / usage_file)
            if limit and usage:
                # Usage counts the page cache, which the kernel gives back before it kills.
                words = _words(group / "memory.stat")
                stat = dict(zip(words[::2], words[1::2], strict=False))
                cache = sum(int(stat.get(f"{prefix}{k}_file", 0)) for k in ("active", "inactive"))
                free = min(free, limit[0] - usage[0] + cache)
    return max(free, 0)


def usable_cores(root: Path = Path("/")) -> int:
    cores = len(os.sched_getaffinity(0))
    for group in _cgroups(root, "cpu"):
        quota = _numbers(group / "cpu.max") or (
            _numbers(group / "cpu.cfs_quota_us") + _numbers(group / "cpu.cfs_period_us")
        )
        if len(quota) == 2:
            cores = min(cores, math.ceil(quota[0] / quota[1]))
    return cores


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and its ancestors, in versions 1 and 2.

    In a container the path may be the host's, and only the last of these folders then exists.
    """
    for line in _words(root / "proc/self/cgroup"):
        if line.count(":") < 2:
            continue
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            for folder in (group, *group.parents):
                yield root / "sys/fs/cgroup" / controllers / folder


def _words(file: Path) -> list[str]:
    try:
        return file.read_text().split()
    except OSError:
        return []


def _numbers(file: Path) -> list[int]:
    """Empty if the file is missing or says that there is no limit ("max" or -1)."""
    words = _words(file)
    return [int(word) for word in words] if all(word.isdigit() for word in words) else []

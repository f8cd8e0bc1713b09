import os
from pathlib import Path

import pytest

from kvrelay.loading.memory import size_gpu_pool, size_pool
from kvrelay.runtime.errors import StartupError
from kvrelay.runtime.machine import free_host_bytes, usable_cores


def machine(root: Path, cgroups: str, files: dict[str, str]) -> Path:
    paths = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (paths | {"proc/self/cgroup": cgroups}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")
    return root


def test_an_ancestors_limits_count_in_cgroup_v2(tmp_path: Path) -> None:
    files = {
        "pod/worker/memory.max": "max",
        "pod/worker/memory.current": "10",
        "pod/worker/cpu.max": "max 100000",
        "pod/memory.max": "1000",
        "pod/memory.current": "700",
        "pod/memory.stat": "anon 500\nactive_file 50\ninactive_file 150",
        "pod/cpu.max": "50000 100000",
    }
    root = machine(tmp_path, "0::/pod/worker", files)
    assert (free_host_bytes(root), usable_cores(root)) == (500, 1)


def test_a_container_sees_its_v1_limits_at_the_top_of_the_mount(tmp_path: Path) -> None:
    files = {
        "memory/memory.limit_in_bytes": "1000",
        "memory/memory.usage_in_bytes": "700",
        "memory/memory.stat": "inactive_file 1\ntotal_inactive_file 100",
        "cpu,cpuacct/cpu.cfs_quota_us": "-1",
        "cpu,cpuacct/cpu.cfs_period_us": "100000",
    }
    root = machine(tmp_path, "4:memory:/docker/a\n1:cpu,cpuacct:/docker/a", files)
    assert (free_host_bytes(root), usable_cores(root)) == (400, len(os.sched_getaffinity(0)))


def blocks(free_bytes: int, asked: int | None = None) -> int:
    return size_pool(
        asked, context_blocks=100, block_bytes=10, model_bytes=1000, free_bytes=free_bytes
    )


def test_the_default_pool_is_four_contexts_or_what_leaves_room_for_a_second_worker() -> None:
    assert blocks(10**9) == 400
    for free_bytes in (5000, 8000):
        first = blocks(free_bytes)
        assert first >= 100
        assert 2 * (1000 + 10 * first) <= free_bytes


def test_a_second_worker_that_starts_late_still_gets_a_context() -> None:
    # The first worker's model has left the free memory by then, but its untouched pool has not.
    first, second = blocks(5000), blocks(5000 - 1000)
    assert second >= 100
    assert 2 * 1000 + 10 * (first + second) <= 5000


def test_a_pool_that_does_not_fit_is_refused() -> None:
    assert blocks(2000, asked=100) == 100
    with pytest.raises(StartupError, match="lower --kv-blocks"):
        blocks(2000, asked=101)
    with pytest.raises(StartupError, match="smaller model"):
        blocks(1010)


def gpu_blocks(share: float, free_bytes: int, asked: int | None = None) -> int:
    sizes = {"block_bytes": 10, "model_bytes": 3000, "total_bytes": 10_000}
    return size_gpu_pool(asked, share=share, free_bytes=free_bytes, **sizes)


def test_a_gpu_pool_fills_the_workers_own_share_as_far_as_it_is_free() -> None:
    assert gpu_blocks(0.9, free_bytes=10_000) == 600
    assert gpu_blocks(0.9, free_bytes=5000) == 200
    # Two workers on one GPU get the same, whichever of them starts first.
    assert gpu_blocks(0.45, free_bytes=10_000) == gpu_blocks(0.45, free_bytes=5500) == 150
    assert gpu_blocks(0.45, free_bytes=10_000, asked=700) == 700


def test_a_gpu_pool_that_does_not_fit_names_the_flag_that_would_help() -> None:
    with pytest.raises(StartupError, match="share; raise --gpu-memory-utilization"):
        gpu_blocks(0.3, free_bytes=10_000)
    with pytest.raises(StartupError, match="free; raise --tensor-parallel-size"):
        gpu_blocks(0.9, free_bytes=3010)
    with pytest.raises(StartupError, match="free; lower --kv-blocks"):
        gpu_blocks(0.9, free_bytes=10_000, asked=701)

"""How much memory and how many cores this process may use, and how large a KV pool that allows."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

from kvrelay.runtime.errors import StartupError

_CONTEXTS_PER_POOL = 4
# The default pool leaves room for a second worker, and a tenth of the memory for everything else.
_WORKERS_PER_HOST = 2
_USABLE_SHARE = 0.9
# What a worker holds on a GPU besides its tensors: the CUDA context, compiled kernels, cuBLAS's
# workspace, graphs and UCX's buffers; and NCCL's, if there are several ranks.
_GPU_OVERHEAD_BYTES, _NCCL_BYTES = 3 << 29, 1 << 30
_SAMPLING_BYTES_PER_LOGIT, _MOST_LOGITS = 16, 1 << 26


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


def size_pool(
    asked: int | None, *, context_blocks: int, block_bytes: int, model_bytes: int, free_bytes: int
) -> int:
    """The number of KV blocks, or a StartupError if they and the model cannot both fit."""
    blocks = asked
    if blocks is None:
        alone = int(free_bytes * _USABLE_SHARE - model_bytes) // block_bytes
        shared = int(free_bytes * _USABLE_SHARE / _WORKERS_PER_HOST - model_bytes) // block_bytes
        # If two models do not fit, the other worker has loaded already or runs somewhere else.
        allowed = max(shared, min(context_blocks, alone // _WORKERS_PER_HOST))
        blocks = max(2, min(_CONTEXTS_PER_POOL * context_blocks, allowed))
    if model_bytes + blocks * block_bytes > free_bytes:
        fix = "lower --kv-blocks" if asked and model_bytes < free_bytes else "use a smaller model"
        raise StartupError(
            f"not enough memory: the model needs {format_bytes(model_bytes)} and {blocks} KV "
            f"blocks {format_bytes(blocks * block_bytes)}, but {format_bytes(free_bytes)} is "
            f"available; {fix}"
        )
    return blocks


def gpu_headroom_bytes(max_seqs: int, vocab_size: int, ranks: int) -> int:
    sampling = min(max_seqs * vocab_size, _MOST_LOGITS) * _SAMPLING_BYTES_PER_LOGIT
    return _GPU_OVERHEAD_BYTES + sampling + (_NCCL_BYTES if ranks > 1 else 0)


def size_gpu_pool(
    asked: int | None,
    *,
    block_bytes: int,
    model_bytes: int,
    share: float,
    free_bytes: int,
    total_bytes: int,
) -> int:
    """Like `size_pool`. The default fills this worker's share of the GPU, as far as it is free."""
    share_bytes = int(share * total_bytes)
    allowed_bytes = free_bytes if asked else min(share_bytes, free_bytes)
    blocks = asked or max(2, (allowed_bytes - model_bytes) // block_bytes)
    if model_bytes + blocks * block_bytes <= allowed_bytes:
        return blocks
    if model_bytes + 2 * block_bytes > free_bytes:
        fix = "raise --tensor-parallel-size, lower --max-num-batched-tokens, or use a smaller model"
    else:
        fix = "lower --kv-blocks" if asked else "raise --gpu-memory-utilization"
    limit = "is free" if allowed_bytes == free_bytes else "is this worker's share"
    raise StartupError(
        f"not enough GPU memory: the model and its working space need {format_bytes(model_bytes)} "
        f"and {blocks} KV blocks {format_bytes(blocks * block_bytes)}, but "
        f"{format_bytes(allowed_bytes)} of {format_bytes(total_bytes)} {limit}; {fix}"
    )


def format_bytes(size: int) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"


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

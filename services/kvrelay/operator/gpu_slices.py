"""Which GPUs each of `up`'s workers gets, and how much of their memory. Pure."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class GpuSlice:
    gpus: range
    """A worker's ranks take consecutive GPUs."""
    share: float
    """Its part, from 0 to 1, of what `--gpu-memory-utilization` allows on each of them."""


def spread(sizes: Sequence[int], gpus: range) -> list[GpuSlice]:
    """A slice for each worker, given its tensor-parallel size. They share only if they must."""
    users: Counter[int] = Counter()
    taken: dict[int, range] = {}
    # The widest first, as narrow ones fit into the gaps that they leave.
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        taken[index] = min(
            _windows(sizes[index], gpus),
            key=lambda window: (max(users[g] for g in window), sum(users[g] for g in window)),
        )
        users.update(taken[index])
    return [
        GpuSlice(taken[index], 1 / max(users[gpu] for gpu in taken[index]))
        for index in range(len(sizes))
    ]


def free_slice(size: int, gpus: range, slices: Iterable[GpuSlice]) -> GpuSlice | None:
    """What running workers have left for a new one, or None if that is too little."""
    left = dict.fromkeys(gpus, 1.0)
    slices = list(slices)
    for gpu_slice in slices:
        for gpu in gpu_slice.gpus:
            left[gpu] -= gpu_slice.share
    offers = [GpuSlice(window, min(left[gpu] for gpu in window)) for window in _windows(size, gpus)]
    best = max(offers, key=lambda offer: offer.share)
    # A sliver, such as rounding leaves, would not hold the model.
    smallest = min((gpu_slice.share for gpu_slice in slices), default=1.0)
    return best if best.share >= smallest - 1e-9 else None


def _windows(size: int, gpus: range) -> list[range]:
    return [gpus[start : start + size] for start in range(len(gpus) - size + 1)]

"""Which GPUs each of `up`'s workers gets, and how much of their memory. Pure."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Seat:
    gpus: range
    """A worker's ranks take consecutive GPUs."""
    share: float
    """Its part, from 0 to 1, of what `--gpu-memory-utilization` allows on each of them."""


def spread(sizes: Sequence[int], gpus: range) -> list[Seat]:
    """A seat for each worker, given its tensor-parallel size. They share only if they must."""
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
        Seat(taken[index], 1 / max(users[gpu] for gpu in taken[index]))
        for index in range(len(sizes))
    ]


def free_seat(size: int, gpus: range, seats: Iterable[Seat]) -> Seat | None:
    """For a worker that comes later: it takes what is left, as a running one gives up nothing."""
    left = dict.fromkeys(gpus, 1.0)
    seats = list(seats)
    for seat in seats:
        for gpu in seat.gpus:
            left[gpu] -= seat.share
    offers = [Seat(window, min(left[gpu] for gpu in window)) for window in _windows(size, gpus)]
    best = max(offers, key=lambda offer: offer.share)
    # A sliver, such as rounding leaves, would not hold the model.
    smallest = min((seat.share for seat in seats), default=1.0)
    return best if best.share >= smallest - 1e-9 else None


def _windows(size: int, gpus: range) -> list[range]:
    return [gpus[start : start + size] for start in range(len(gpus) - size + 1)]

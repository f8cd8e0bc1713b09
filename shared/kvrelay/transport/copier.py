"""Copies blocks between one rank's KV pool and its part of the host tier, on a thread of its own.

A block is copied as bytes, whatever it holds. On a GPU the copies go to a CUDA stream of their own,
which the card's copy engines serve while steps compute. The two streams never wait for each other:
the core starts a copy only of blocks whose steps have ended, and hears of its end only once the
bytes are in place. On the CPU, torch copies without the GIL.
"""

import queue
from collections.abc import Callable, Iterable, Iterator

import torch

from kvrelay.kv.layout import KvCache
from kvrelay.protocol.actions import Copied, Copy

_BURST_BYTES = 16 << 20
"""The most that is queued on a GPU at a time. A step's own transfers use the same copy engines."""


class Copier:
    def __init__(self, cache: KvCache, slots: torch.Tensor, emit: Callable[[Copied], None]) -> None:
        """`slots` is [slots, block bytes], and pinned for a GPU. `emit` is called on the thread."""
        self._blocks = cache.tensor.flatten(1).view(torch.uint8)
        self.slots = slots
        self._emit = emit
        self._burst = max(1, _BURST_BYTES // cache.layout.block_bytes)
        self._copies: queue.SimpleQueue[Copy] = queue.SimpleQueue()

    def do(self, copy: Copy) -> None:
        self._copies.put(copy)

    def run(self) -> None:
        """The thread's body."""
        if not len(self.slots):
            return
        wait = _enter_own_stream(self._blocks.device)
        while True:
            copy = self._copies.get()
            self._move(self._blocks, self.slots, copy.stores, wait)
            self._move(self.slots, self._blocks, copy.loads, wait)
            self._emit(Copied(copy.index))

    def _move(
        self,
        sources: torch.Tensor,
        targets: torch.Tensor,
        pairs: Iterable[tuple[int, int]],
        wait: Callable[[], None],
    ) -> None:
        ordered = sorted(pairs)
        for start in range(0, len(ordered), self._burst):
            for source, target, count in _runs(ordered[start : start + self._burst]):
                piece = sources[source : source + count]
                targets[target : target + count].copy_(piece, non_blocking=True)
            wait()


def _runs(pairs: list[tuple[int, int]]) -> Iterator[tuple[int, int, int]]:
    """(source, target, count) for each run of pairs that are neighbours on both sides."""
    first = 0
    for end, (source, target) in enumerate(pairs, 1):
        if end == len(pairs) or pairs[end] != (source + 1, target + 1):
            yield *pairs[first], end - first
            first = end


def _enter_own_stream(device: torch.device) -> Callable[[], None]:
    """Give this thread a stream. The function returned waits for all that it has put there."""
    if device.type != "cuda":
        return lambda: None
    torch.cuda.set_device(device)
    # Torch's streams are non-blocking: they do not wait for the default stream, which runs steps.
    torch.cuda.set_stream(torch.cuda.Stream(device))  # type: ignore[no-untyped-call]
    # A blocking event sleeps where the default one would spin a core.
    done = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]

    def wait() -> None:
        done.record()
        done.synchronize()

    return wait

"""What a search needs of a GPU: a tuner for the card, probes, comparisons and a stopwatch."""

import hashlib
import math
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from time import perf_counter

import torch
import triton
from torch import Tensor

from kvrelay.kernels.triton.stream import Stream
from kvrelay.kernels.tuner import CachingTuner, Tuner, Untuned

PROBE_BYTES = 128 << 20
"""A timed probe reads about this much. It is more than L2 holds, as a step's reads are."""
_REPLAYS = 3
_LEAST_COMPARED_ROWS = 150


def tuner_for(device: torch.device) -> Tuner:
    """The interpreter's times mean nothing. It serves tests, so it takes the newer kernels."""
    if device.type != "cuda":
        return Untuned(keeps_incumbents=False)
    card = torch.cuda.get_device_properties(device)
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    platform = (
        f"{card.name} with {card.multi_processor_count} processors, torch {torch.__version__}, "
        f"Triton {triton.__version__}, kernels {hashlib.sha256(sources).hexdigest()[:16]}"
    )
    return CachingTuner(Path(triton.knobs.cache.dir) / "kvrelay-tuning", platform)


def noise(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """The same numbers in every worker, so that all of them find the same candidates to agree."""
    generator = torch.Generator(device).manual_seed(shape[0])
    drawn_as = torch.float16 if dtype.itemsize == 1 else dtype
    return torch.randn(shape, generator=generator, dtype=drawn_as, device=device).to(dtype)


def rows_to_compare(shape: Sequence[int], dtype: torch.dtype) -> int:
    """How many rows of a product with such a matrix show that two tiles sum in different orders.

    Rounding to bf16 hides all but one in 65,536 of the differences in an fp32 sum's last place.
    A matrix with too few outputs for that gets 0, and its tile may not change.
    """
    (outputs, inputs), hidden = shape, torch.finfo(dtype).eps / torch.finfo(torch.float32).eps
    rows = max(_LEAST_COMPARED_ROWS, math.ceil(4 * hidden / outputs))
    return rows if rows * inputs * dtype.itemsize <= PROBE_BYTES else 0


def same_bits(expected: Tensor, found: Tensor) -> bool:
    return torch.equal(expected, found)


def close(expected: Tensor, found: Tensor) -> bool:
    """Whether they differ by no more than rounding, beside the size of each row's numbers."""
    tolerance = max(4 * torch.finfo(expected.dtype).eps, 1e-4)
    expected, found = expected.float(), found.float()
    return bool(((found - expected).abs().amax(-1) <= tolerance * expected.abs().amax(-1)).all())


def stopwatch(device: torch.device, work: Callable[[], object]) -> Callable[[], float]:
    """Times `work` as a graph, so that launching it does not count."""

    @cache
    def graph() -> Callable[[], object]:
        # It has its own pool of memory, which ends with the graph.
        return Stream(device, brief=True).capture(work)

    def now_s() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return perf_counter()

    def seconds() -> float:
        replay = graph()
        started_s = now_s()
        for _ in range(_REPLAYS):
            replay()
        return (now_s() - started_s) / _REPLAYS

    return seconds

"""A backend's Gated DeltaNet against the torch reference."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from harness.gpu.experts import REFERENCE
from kvrelay.kernels.ops import AnyBackend, DeltaWeights, StatePlacement
from kvrelay.kv.footprint import NO_BLOCK
from kvrelay.kv.layout import KvCache, KvLayout, StateLayout
from kvrelay.models.spec import DeltaNet


class Recurrence:
    """Random weights, and rows for sequences of these lengths, which `dtype` holds exactly."""

    def __init__(self, net: DeltaNet, lengths: Sequence[int], dtype: torch.dtype) -> None:
        generator = torch.Generator().manual_seed(net.key_dim)

        def noise(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator).to(dtype).float()

        heads, values = net.key_heads, net.value_heads * net.value_dim
        channels, self._lengths = 2 * heads * net.key_dim + values, lengths
        self._rows = (
            noise(sum(lengths), channels + values),
            noise(sum(lengths), 2 * net.value_heads),
        )
        per_value = noise(net.value_heads) - 3, noise(net.value_heads)
        self._weights = noise(net.taps, channels) / 2, *per_value, 1 + noise(net.value_dim) / 4
        self._widths = channels, values
        # A span of 48 floats, so that rows of the matrices straddle blocks.
        sizes = net.value_heads // heads, net.key_dim, net.value_dim, net.taps
        self._state = StateLayout(2, heads, range(heads), *sizes, span_floats=48)

    def run(self, ops: AnyBackend, most_rows: int | None = None, layer: int = 1) -> Any:
        """All sequences together, with at most so many rows of each in a step."""
        count, size = len(self._lengths), self._state.blocks
        layout = KvLayout(
            ops.kv_dtype, 3, 1, range(1), 16, len(self._state.heads), state=self._state
        )
        memory = torch.full((2 * count * size, *layout.block_shape), torch.nan, dtype=layout.dtype)
        cache = KvCache(layout, memory.to(ops.device))
        states = np.random.default_rng(0).permutation(len(memory)).reshape(count, 2, size)
        conv, a_log, step_bias, norm = (ops.upload(each.numpy()) for each in self._weights)
        weights = DeltaWeights(conv, a_log, step_bias, norm, 1e-6)
        firsts, most_rows = [0, *accumulate(self._lengths)], most_rows or max(self._lengths)
        results = np.empty((firsts[-1], self._widths[1]), np.float32)
        for step, start in enumerate(range(0, max(self._lengths), most_rows)):
            rows: list[int] = []
            lines = []
            for index, (first, length) in enumerate(zip(firsts, self._lengths, strict=False)):
                lines.append([len(rows), *(states[index, step % 2] if step else [NO_BLOCK] * size)])
                rows += range(first + start, first + min(length, start + most_rows))
                lines.append([len(rows), *states[index, 1 - step % 2]])
            bounds = np.arange(0, len(lines) + 1, 2, dtype=np.int32)
            paging = ops.page_states(cache, StatePlacement(bounds, np.array(lines, np.int32)))
            qkvz, rates = (ops.empty(len(rows), each.shape[1]) for each in self._rows)
            qkvz[:], rates[:] = (ops.upload(each[rows].numpy()) for each in self._rows)
            convolved, out = (ops.empty(len(rows), width) for width in self._widths)
            with ops.queue():
                ops.delta_net(qkvz, rates, weights, paging, layer, convolved, out)
            results[rows] = ops.download(out)
        return results


def check_delta_net(ops: AnyBackend, recurrence: Recurrence, tolerance: float) -> None:
    """Steps of two rows are shorter than the convolution, which then reads rows and its state."""
    whole = recurrence.run(ops)
    np.testing.assert_allclose(whole, recurrence.run(REFERENCE), rtol=tolerance, atol=tolerance)
    assert np.array_equal(recurrence.run(ops, most_rows=2), whole), "chunks have other bits"

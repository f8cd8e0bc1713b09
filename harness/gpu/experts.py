"""A backend's mixture of experts against the torch reference."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvrelay.kernels.chunks import Weight
from kvrelay.kernels.ops import AnyBackend, Mixture
from kvrelay.kernels.reference import TorchBackend

REFERENCE = TorchBackend(torch.device("cpu"), torch.float32, torch.float16)


class Experts:
    """Random experts, rows and scores, all of which `dtype` holds exactly."""

    def __init__(
        self, count: int, mixture: Mixture, hidden: int, rows: int, dtype: torch.dtype
    ) -> None:
        generator = torch.Generator().manual_seed(count)

        def noise(*shape: int, scale: float = 1) -> Tensor:
            return (scale * torch.randn(shape, generator=generator)).to(dtype)

        self.mixture, width = mixture, mixture.width
        self.x = noise(rows, hidden).float()
        # So coarse that most rows have a tie.
        self.scores = noise(rows, count).float().mul(2).round().div(2)
        self.stacks = [
            (noise(count, outputs, inputs, scale=inputs**-0.5), noise(count, outputs, scale=0.3))
            for outputs, inputs in ((2 * width, hidden), (hidden, width))
        ]

    def weights(self, stack: Tensor, own: slice) -> Weight:
        return stack[own].flatten(0, 1)

    def mix(self, ops: AnyBackend, rows: slice = slice(None), held: range | None = None) -> Any:
        mixture = replace(self.mixture, held=held or self.mixture.held)
        own, biased = slice(mixture.held.start, mixture.held.stop), mixture.limit is not None
        stacks = [
            ops.pack(self.weights(weight, own), bias[own].flatten() if biased else None)
            for weight, bias in self.stacks
        ]

        def activations(values: Tensor) -> Any:
            array = ops.empty(*values.shape)
            array[:] = ops.upload(values.numpy())
            return array

        x, scores = activations(self.x[rows]), activations(self.scores[rows])
        workspace = activations(
            torch.full((len(x), mixture.workspace_width(x.shape[1])), torch.nan)
        )
        with ops.queue():
            ops.mix_experts(x, scores, *stacks, mixture, workspace, x)
        return ops.download(x)


def check_experts(ops: AnyBackend, experts: Experts, tolerance: float) -> None:
    """Also where a row is NaN, and for a rank that holds only the later experts."""
    experts.x[1], experts.scores[1] = torch.nan, torch.nan
    count = len(experts.mixture.held)
    for held in (range(count), range(count // 2, count)):
        ours, theirs = experts.mix(ops, held=held), experts.mix(REFERENCE, held=held)
        assert held.start or np.isnan(ours[1]).all(), "a NaN was lost"
        ours[1] = theirs[1] = 0
        np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance)


def check_experts_bits(ops: AnyBackend, experts: Experts) -> None:
    whole = experts.mix(ops)
    for rows in (slice(-1, None), slice(1, 3), slice(3, None)):
        assert np.array_equal(experts.mix(ops, rows), whole[rows]), f"rows {rows} have other bits"

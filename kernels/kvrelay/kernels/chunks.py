"""A matrix on its way into a backend, a few outputs at a time. It is never in memory twice."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from kvrelay.kernels.quantized import Format, Quantized

Weight = Tensor | Quantized
"""[outputs, inputs]."""
WeightType = torch.dtype | Format


@dataclass(frozen=True, slots=True)
class Chunks:
    outputs: int
    inputs: int
    type: WeightType
    runs: Iterable[Weight]
    """Of outputs, in order. A backend reads them once, or not at all if it has the matrix."""

    @staticmethod
    def of(weight: "Weight | Chunks") -> "Chunks":
        if isinstance(weight, Chunks):
            return weight
        outputs, inputs = weight.shape
        kind = weight.format if isinstance(weight, Quantized) else weight.dtype
        return Chunks(outputs, inputs, kind, [weight])

    def placed(self) -> Iterator[tuple[int, Weight]]:
        """Each run, after the index of its first output."""
        first = 0
        for run in self.runs:
            yield first, run
            first += run.shape[0]
        assert first == self.outputs

    def gather(self, device: torch.device, dtype: torch.dtype) -> Weight:
        """The whole matrix. Unless it is quantized, it becomes `dtype`."""
        if not isinstance(self.type, Format):
            matrix = torch.empty(self.outputs, self.inputs, dtype=dtype, device=device)
            for first, run in self.placed():
                assert isinstance(run, Tensor)
                matrix[first : first + len(run)] = run
            return matrix
        whole = Quantized.empty(self.type, self.outputs, self.inputs, device)
        for first, run in self.placed():
            assert isinstance(run, Quantized)
            rows = slice(first, first + len(run.codes))
            whole.codes[rows], whole.scales[rows] = run.codes, run.scales
            if whole.zeros is not None and run.zeros is not None:
                whole.zeros[rows] = run.zeros
            if whole.group_of is not None:
                tables, expert = run.input_groups(), first * self.type.tables // self.outputs
                whole.group_of[expert : expert + len(tables)] = tables
        return whole

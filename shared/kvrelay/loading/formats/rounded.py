"""`--quantization fp8`: a matrix of floats, rounded as it is read."""

from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor

from kvrelay.kernels.fp8 import round_weights
from kvrelay.kernels.quantized import Format, Quantized
from kvrelay.loading.tensors import CHUNK_NUMBERS
from kvrelay.models.table import Parameter
from kvrelay.runtime.errors import StartupError


class RoundingReader:
    """Stands in for a `Reader`. It reads whole rows, so every rank finds the same scales."""

    def __init__(
        self,
        parameter: Parameter,
        fetch: Callable[[Parameter, slice | int], Tensor],
        content: Callable[[Parameter], Iterable[str | Tensor]],
        device: torch.device,
    ) -> None:
        """`fetch` and `content` are those of the `Weights` that has the floats."""
        self._parameter, self._fetch, self._content = parameter, fetch, content
        self._device = device
        self.outputs, self.inputs = parameter.shape()
        if parameter.stack and parameter.stack.only is None:
            self.outputs //= parameter.stack.experts.count
        self.format = Format("fp8", torch.float32, 1, self.inputs)

    def read(self, expert: int | None) -> Quantized:
        matrix = Quantized.empty(self.format, self.outputs, self.inputs, self._device)
        stacked = None if expert is None else self._fetch(self._parameter, expert)
        step = max(1, CHUNK_NUMBERS // self.inputs)
        for start in range(0, self.outputs, step):
            rows = slice(start, min(start + step, self.outputs))
            floats = self._fetch(self._parameter, rows) if stacked is None else stacked[rows]
            matrix.codes[rows], matrix.scales[rows] = round_weights(floats.to(self._device))
        if not matrix.scales.isfinite().all():
            raise StartupError(f"tensor {self._parameter.name} holds a NaN or an infinity")
        return matrix

    def content(self) -> Iterator[str | Tensor]:
        yield "rounded to fp8 by output"
        yield from self._content(self._parameter)

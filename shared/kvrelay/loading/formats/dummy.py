"""Made-up matrices in the format that a config claims for them."""

import math
import zlib
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from kvrelay.kernels.quantized import Code, Quantized
from kvrelay.loading.formats import READERS
from kvrelay.loading.formats.groups import consecutive
from kvrelay.models.quantization import Scheme
from kvrelay.models.table import Parameter

# A prime above any vocabulary's size, so that no two rows of a made-up matrix are equal.
PERIOD = 262_147
# The root mean square of the values that `DummyReader` draws.
_SIZES: dict[Code, float] = {"fp8": 0.55, "fp4": 2.9, "int4": 4.3}


def repeated(run: Tensor, start: int, rows: int, width: int) -> Tensor:
    """Rows from `start` on of a matrix that repeats `run`."""
    count = rows * width
    run = run.roll(-(start * width % len(run)))
    return run.repeat(-(-count // len(run)))[:count].view(rows, width)


class DummyReader:
    """Stands in for a `Reader`. Like other made-up matrices, its codes repeat a short run."""

    def __init__(self, parameter: Parameter, scheme: Scheme, device: torch.device) -> None:
        self._name, self._device = parameter.name, device
        self.outputs, self.inputs = parameter.shape()
        if parameter.stack and parameter.stack.only is None:
            self.outputs //= parameter.stack.experts.count
        code = READERS[scheme.storage].code
        dtype = torch.float32 if code == "fp8" else torch.bfloat16
        self.format = consecutive(code, dtype, scheme.group_size or self.inputs, range(self.inputs))
        self._group_size = scheme.group_size or self.inputs

    def read(self, expert: int | None) -> Quantized:
        format, width = self.format, self.format.row_bytes(self.inputs)
        generator = np.random.default_rng((zlib.crc32(self._name.encode()), expert or 0))
        run = generator.integers(0, 256, min(self.outputs * width, PERIOD), np.uint8)
        if format.code == "fp8":
            run &= 0xBF  # Below 2, and so no NaN.
        elif format.code == "int4":
            low, high = generator.integers(1, 16, (2, len(run)), np.uint8)  # Their mean is 8.
            run = low | high << 4
        made = Quantized.empty(format, self.outputs, self.inputs, self._device)
        made.codes.copy_(repeated(torch.from_numpy(run).to(self._device), 0, self.outputs, width))
        made.scales.fill_(1 / (_SIZES[format.code] * math.sqrt(self.inputs)))
        if made.zeros is not None:
            made.zeros.fill_(8)
        if made.group_of is not None:
            made.group_of.copy_(torch.arange(self.inputs) // self._group_size)
        return made

    def content(self) -> Iterator[str | Tensor]:
        yield f"dummy {self.format.code} {self._group_size}"

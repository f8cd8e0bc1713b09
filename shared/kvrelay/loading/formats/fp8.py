"""E4M3 weights, with a scale for the tensor, for each output or for each block.

DeepSeek's and Qwen's checkpoints call it `weight_scale_inv`, and the others `weight_scale`. It
multiplies the weights under either name.
"""

import torch
from torch import Tensor

from kvrelay.kernels.quantized import Format
from kvrelay.loading.formats.base import SCALE_DTYPES, Reader
from kvrelay.loading.tensors import TensorFiles


class Fp8(Reader):
    code = "fp8"
    codes = ""

    @classmethod
    def is_stored(cls, files: TensorFiles, matrix: str) -> bool:
        return matrix in files.headers and files.headers[matrix].dtype.startswith("F8")

    def check(self) -> Format:
        self.expect(self.codes, ("F8_E4M3",), (self.outputs, self.inputs))
        self._scales = "_scale" if self.header("_scale") else "_scale_inv"
        grid = self.expect(self._scales, SCALE_DTYPES).shape[len(self.stack_shape) :][:2]
        self.expect(self._scales, SCALE_DTYPES, grid)
        self._grid = rows, groups = (*grid, 1, 1)[:2]
        heights = (scheme.block_rows for scheme in self.schemes)
        self.block_rows = self.span(self._scales, self.outputs, rows, heights)
        return self.describe(self._scales, groups)

    def decode(self, expert: int | None) -> tuple[Tensor, Tensor, None]:
        codes = self.tensor(self.codes, expert).view(torch.uint8)
        if codes.max() == 0xFF or codes.view(torch.int8).max() == 0x7F:
            raise self.error(self.codes, "holds a NaN")
        scales = self.scales(self._scales, expert).reshape(self._grid)
        return codes, scales[torch.arange(self.outputs) // self.block_rows], None

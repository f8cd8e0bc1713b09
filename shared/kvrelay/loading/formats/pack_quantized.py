"""compressed-tensors' 4-bit integers: [outputs, inputs], with eight inputs in an int32.

Weights and zero points are signed, and both are stored plus 8. Zero points have eight outputs in an
int32, and a symmetric module has none.
"""

import torch
from torch import Tensor

from kvrelay.kernels.quantized import Format, split_nibbles
from kvrelay.loading.formats.base import Reader, ceil_div


class PackQuantized(Reader):
    code = "int4"
    codes = "_packed"

    def check(self) -> Format:
        self.expect(self.codes, ("I32",), (self.outputs, ceil_div(self.inputs, 8)))
        groups = self.expect_scales("_scale", groups_axis=1)
        if self.header("_shape"):
            self.expect("_shape", ("I32", "I64"))
        if self.header("_zero_point") or not any(scheme.symmetric for scheme in self.schemes):
            self.expect("_zero_point", ("I32",), (ceil_div(self.outputs, 8), groups))
        return self.describe("_scale", groups, table="_g_idx")

    def decode(self, expert: int | None) -> tuple[Tensor, Tensor, Tensor]:
        codes = self.tensor(self.codes, expert).view(torch.uint8)
        scales = self.scales("_scale", expert)
        if self.header("_zero_point"):
            zeros = split_nibbles(self.tensor("_zero_point", expert).T).T[: self.outputs]
        else:
            zeros = torch.full(scales.shape, 8, dtype=torch.uint8)
        return codes[:, : self.format.row_bytes(self.inputs)], scales, zeros

"""GPTQ: [inputs, outputs], with eight inputs in an int32. Zero points have eight outputs in one.

With `desc_act`, a group's inputs are scattered, and `g_idx` says where.
"""

from typing import ClassVar

import torch
from torch import Tensor

from kvrelay.kernels.quantized import Format, split_nibbles
from kvrelay.loading.formats.base import Reader, ceil_div
from kvrelay.loading.tensors import FLOATS


class Gptq(Reader):
    code = "int4"
    codes = ".qweight"
    zeros_offset: ClassVar[int] = 0x11111111
    """The first version stores each zero point less one. GPTQModel subtracts from the whole word,
    so that a zero point of 0 borrows from its neighbour."""

    def check(self) -> Format:
        self.expect(self.codes, ("I32",), (ceil_div(self.inputs, 8), self.outputs))
        groups = self.expect_scales(".scales", groups_axis=0)
        self.expect(".qzeros", ("I32",), (groups, ceil_div(self.outputs, 8)))
        # Early versions of AutoGPTQ gave a bias of zeros to modules that have none.
        if self.header(".bias") and not self.tensor(".bias", None).any():
            self.expect(".bias", FLOATS)
        return self.describe(".scales", groups, table=".g_idx")

    def decode(self, expert: int | None) -> tuple[Tensor, Tensor, Tensor]:
        words = self.tensor(self.codes, expert).T.clone(memory_format=torch.contiguous_format)
        codes = words.view(torch.uint8)[:, : self.format.row_bytes(self.inputs)]
        zeros = split_nibbles(self.tensor(".qzeros", expert) + self.zeros_offset)
        return codes, self.scales(".scales", expert).T, zeros[:, : self.outputs].T


class GptqV2(Gptq):
    zeros_offset = 0

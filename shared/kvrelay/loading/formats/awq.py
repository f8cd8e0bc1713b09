"""AutoAWQ's GEMM layout: [inputs, outputs], with eight outputs in an int32."""

import torch
from torch import Tensor

from kvrelay.kernels.quantized import Format, join_nibbles, split_nibbles
from kvrelay.loading.formats.base import Reader, ceil_div


class Awq(Reader):
    code = "int4"
    codes = ".qweight"

    def check(self) -> Format:
        words = ceil_div(self.outputs, 8)
        self.expect(self.codes, ("I32",), (self.inputs, words))
        groups = self.expect_scales(".scales", groups_axis=0)
        self.expect(".qzeros", ("I32",), (groups, words))
        return self.describe(".scales", groups)

    def decode(self, expert: int | None) -> tuple[Tensor, Tensor, Tensor]:
        codes = join_nibbles(self._by_output(self.codes, expert))
        return codes, self.scales(".scales", expert).T, self._by_output(".qzeros", expert)

    def _by_output(self, ending: str, expert: int | None) -> Tensor:
        """A word has its four even outputs first, and then the odd ones."""
        nibbles = torch.unflatten(split_nibbles(self.tensor(ending, expert)), 1, (-1, 2, 4))
        return nibbles.permute(1, 3, 2, 0).flatten(0, 2)[: self.outputs]

"""gpt-oss's experts: E2M1 weights, two to a byte, with a power of two for every 32."""

from torch import Tensor

from kvrelay.kernels.quantized import Format
from kvrelay.loading.formats.base import Reader, ceil_div


class Mxfp4(Reader):
    code = "fp4"
    codes = "_blocks"

    def check(self) -> Format:
        groups = ceil_div(self.inputs, 32)
        self.expect(self.codes, ("U8",), (self.outputs, groups, 16))
        self.expect("_scales", ("U8", "F8_E8M0"), (self.outputs, groups))
        return self.describe("_scales", groups)

    def decode(self, expert: int | None) -> tuple[Tensor, Tensor, None]:
        codes = self.tensor(self.codes, expert).flatten(1)
        return codes[:, : self.format.row_bytes(self.inputs)], self.scales("_scales", expert), None

"""A packed matrix of the backends that keep weights in tensors."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from kvrelay.kernels.chunks import Chunks, Weight
from kvrelay.kernels.fp8 import round_activations
from kvrelay.kernels.quantized import Quantized


@dataclass(frozen=True, slots=True)
class TorchMatrix:
    weight: Weight
    bias: Tensor | None
    joined: tuple["TorchMatrix", ...] = ()
    """Their outputs follow this one's."""
    fp8_inputs: bool = False
    """Whether a product rounds its activations to FP8."""

    @staticmethod
    def pack(
        weight: Weight | Chunks,
        bias: Tensor | None,
        device: torch.device,
        dtype: torch.dtype,
        fp8_activations: bool,
    ) -> "TorchMatrix":
        own_bias = None if bias is None else bias.to(device, dtype, copy=True).contiguous()
        whole = Chunks.of(weight).gather(device, dtype)
        rounds = fp8_activations and isinstance(whole, Quantized) and whole.format.code == "fp8"
        return TorchMatrix(whole, own_bias, fp8_inputs=rounds)

    def join(self, others: Sequence["TorchMatrix"]) -> "TorchMatrix":
        return replace(self, joined=(*self.joined, *others))

    def parts(self, out: Tensor) -> Iterator[tuple["TorchMatrix", Tensor]]:
        """This one and those joined to it, each with its columns of `out`."""
        if not self.joined:
            return iter(((self, out),))
        parts = self, *self.joined
        widths = [part.weight.shape[0] for part in parts]
        return zip(parts, torch.split(out, widths, 1), strict=True)

    def floats(self, dtype: torch.dtype, rows: slice = slice(None)) -> Tensor:
        """Some outputs of one expert. A quantized matrix is widened to `dtype` for the purpose."""
        if isinstance(self.weight, Quantized):
            return self.weight.widen(rows).to(dtype)
        return self.weight[rows]

    def inputs(self, x: Tensor) -> Tensor:
        """What a product sees of its activations."""
        return round_activations(x) if self.fp8_inputs else x

    def multiply(self, x: Tensor, out: Tensor) -> None:
        """By torch's own product, without the joined matrices."""
        if self.bias is None:
            torch.mm(self.inputs(x), self.floats(x.dtype).T, out=out)
        else:
            torch.addmm(self.bias, self.inputs(x), self.floats(x.dtype).T, out=out)

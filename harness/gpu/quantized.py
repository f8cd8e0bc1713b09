"""A backend's products with quantized weights, against those with the same weights in floats."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from harness.gpu.experts import Experts, check_experts, check_experts_bits
from harness.gpu.rig import Checks, Rig
from kvrelay.kernels.ops import AnyBackend, Mixture
from kvrelay.kernels.quantized import Code, Format, Quantized
from kvrelay.kernels.triton import TritonBackend

Kind = tuple[Code, torch.dtype, int | None]
"""A code, the type of its scales, and a group's size. None scatters the groups."""

KINDS: dict[str, Kind] = {
    "fp8 blocks": ("fp8", torch.float32, 128),
    "fp8 rows": ("fp8", torch.bfloat16, 1 << 20),
    "fp8 scattered": ("fp8", torch.float32, None),
    "mxfp4": ("fp4", torch.bfloat16, 32),
    "int4": ("int4", torch.float16, 128),
    "int4 small groups": ("int4", torch.bfloat16, 24),
    "int4 scattered": ("int4", torch.float16, None),
}
_PEAKS = {"fp8": 200, "fp4": 6, "int4": 12}


def checks(rig: Rig, ops: TritonBackend, tolerance: float) -> Checks:
    dtype, size = ops.dtype, rig.pick((200, 2880, 1100), (4, 40, 20))
    stacks = rig.pick((200, 1024, 768, 16), (4, 24, 16, 2))
    for name in rig.pick(list(KINDS), ["mxfp4"]):
        kind = KINDS[name]
        yield f"{name}, {dtype}", partial(check_quantized, ops, kind, *size, tolerance)
        yield f"{name} experts, {dtype}", partial(check_stacks, ops, kind, *stacks, 2 * tolerance)


def random_matrix(kind: Kind, outputs: int, inputs: int, experts: int = 1) -> Quantized:
    """Of every code but NaN, with scales that keep a product's outputs near 1."""
    (code, dtype, size), generator = kind, torch.Generator().manual_seed(outputs)
    groups = -(-inputs // (size or 32))
    format = Format(code, dtype, groups, size and min(size, inputs), 0 if size else experts)
    matrix = Quantized.empty(format, experts * outputs, inputs, torch.device("cpu"))
    matrix.codes.random_(256, generator=generator)
    if code == "fp8":
        matrix.codes[matrix.codes & 0x7F == 0x7F] = 1
    scales = 0.2 + torch.rand(matrix.scales.shape, generator=generator)
    matrix.scales.copy_(scales / (_PEAKS[code] * inputs**0.5))
    if matrix.zeros is not None:
        matrix.zeros.random_(16, generator=generator)
    if matrix.group_of is not None:
        matrix.group_of.random_(groups, generator=generator)
    return matrix


def multiply(ops: AnyBackend, x: Tensor, matrix: Any, outputs: int) -> np.ndarray:
    rows, fenced = ops.empty(*x.shape), ops.empty(len(x) + 2, outputs)
    rows[:], fenced[:] = ops.upload(x.numpy()), 7
    with ops.queue():
        ops.linear(rows, matrix, fenced[1:-1])
    result = ops.download(fenced)
    assert (result[[0, -1]] == 7).all(), "the product wrote outside its output"
    return result[1:-1]


def check_quantized(
    ops: AnyBackend, kind: Kind, rows: int, inputs: int, outputs: int, tolerance: float
) -> None:
    """Joined to a matrix of floats, as where a checkpoint leaves one module of a slot alone."""
    generator = torch.Generator().manual_seed(rows)
    x, floats, bias = (
        torch.randn(shape, generator=generator).bfloat16().float()
        for shape in ((rows, inputs), (8, inputs), (outputs,))
    )
    floats /= 2 ** (inputs.bit_length() // 2)
    quantized = random_matrix(kind, outputs, inputs)
    matrix = ops.join(
        ops.pack(quantized, bias), [ops.pack(floats, None), ops.pack(quantized, None)]
    )
    whole, products = multiply(ops, x, matrix, 2 * outputs + 8), x @ quantized.widen().T
    expected = torch.hstack((products + bias, x @ floats.T, products))
    np.testing.assert_allclose(whole, expected, rtol=tolerance, atol=tolerance)
    for count in {1, min(2, rows), min(3, rows), min(5, rows)}:
        part = multiply(ops, x[-count:], matrix, 2 * outputs + 8)
        same = np.array_equal(part[:, -outputs:], whole[-count:, -outputs:])
        assert same, f"{count} rows alone have other bits"


class QuantizedExperts(Experts):
    kind: Kind

    def weights(self, stack: Tensor, own: slice) -> Quantized:
        experts, outputs, inputs = stack.shape
        whole = random_matrix(self.kind, outputs, inputs, experts)
        part = whole.map_rows(lambda rows: rows[own.start * outputs : own.stop * outputs])
        if part.group_of is None:
            return part
        format = replace(part.format, tables=own.stop - own.start)
        return replace(part, format=format, group_of=part.group_of[own])


def check_stacks(
    ops: AnyBackend, kind: Kind, rows: int, hidden: int, width: int, count: int, tolerance: float
) -> None:
    mixture = Mixture(2, True, range(count), width)
    experts = QuantizedExperts(count, mixture, hidden, rows, torch.bfloat16)
    experts.kind = kind
    check_experts_bits(ops, experts)
    check_experts(ops, experts, tolerance)

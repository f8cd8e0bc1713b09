"""Products with quantized weights, on every instruction set and on Triton."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from harness.gpu.quantized import KINDS, check_quantized, check_stacks, multiply, random_matrix
from kvrelay.kernels.cpu.backend import NativeBackend, instruction_sets
from kvrelay.kernels.triton import TritonBackend

CPU = torch.device("cpu")
EVERY_KIND = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)


@pytest.fixture(params=instruction_sets())
def native(request):
    return NativeBackend(threads=2, instruction_set=request.param)


@EVERY_KIND
def test_native_products(native, kind):
    for size in ((1, 1, 1), (4, 1153, 33), (13, 7, 97), (270, 600, 65)):
        check_quantized(native, kind, *size, 2e-5)
    check_stacks(native, kind, 30, 600, 41, 5, 1e-4)


@EVERY_KIND
def test_native_weights_are_widened_exactly(native, kind):
    matrix = random_matrix(kind, 40, 131)
    widened = multiply(native, torch.eye(131), native.pack(matrix, None), 40)
    assert np.array_equal(widened.T, matrix.widen())


@EVERY_KIND
def test_triton_weights_are_widened_exactly(kind):
    ops, matrix = TritonBackend(CPU, torch.float32), random_matrix(kind, 40, 131)
    widened = multiply(ops, torch.eye(131)[::3], ops.pack(matrix, None), 40)
    assert np.array_equal(widened.T, matrix.widen()[:, ::3])


def test_triton_products():
    check_quantized(TritonBackend(CPU, torch.float16), KINDS["int4"], 2, 131, 130, 3e-3)
    check_stacks(TritonBackend(CPU, torch.float32), KINDS["int4 scattered"], 4, 40, 21, 3, 1e-4)


def test_a_group_without_scales_never_reaches_a_kernel():
    matrix = random_matrix(KINDS["int4 scattered"], 4, 64)
    with pytest.raises(ValueError, match="an input has no group"):
        NativeBackend().pack(replace(matrix, group_of=matrix.group_of + 1), None)
    matrix = random_matrix(KINDS["mxfp4"], 4, 64)
    with pytest.raises(ValueError, match="groups do not match"):
        NativeBackend().pack(replace(matrix, format=replace(matrix.format, group_size=8)), None)

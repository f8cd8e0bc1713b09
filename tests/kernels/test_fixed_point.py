"""Products in 16-bit and 8-bit fixed point, on each instruction set of this machine."""

import numpy as np
import pytest
import torch

from kvrelay.kernels.cpu.backend import NativeBackend, instruction_sets
from tests.kernels.test_ops import DTYPES, indices, noise, run

# The greatest error of one product, as a share of |x| |w| / sqrt(inputs), its typical size.
# Each is five standard deviations of the rounding at the coarsest step.
TOLERANCE = {"int16": 1.5e-3, "int8": 5e-2}


@pytest.fixture(params=TOLERANCE)
def kind(request):
    return request.param


@pytest.fixture(params=instruction_sets())
def native(request, kind):
    return NativeBackend(3, request.param, kind)


def as_weight(values):
    return values if isinstance(values, torch.Tensor) else torch.tensor(values).bfloat16()


def multiply(ops, x, weight, bias=None):
    matrix = ops.pack(as_weight(weight), None if bias is None else torch.tensor(bias))
    return run(ops, lambda out: ops.linear(x, matrix, out), len(x), len(weight))


def assert_close(ops, x, weight, bias=None):
    exact = as_weight(weight).double().numpy()
    sizes = np.outer(np.linalg.norm(x.astype(float), axis=1), np.linalg.norm(exact, axis=1))
    error = multiply(ops, x, weight, bias) - (x @ exact.T + (0 if bias is None else bias))
    assert (abs(error) / sizes).max() * x.shape[1] ** 0.5 < TOLERANCE[ops.fixed_point]


@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"),
    [(1, 1, 1), (1, 576, 96), (13, 7, 33), (16, 1153, 17), (70, 577, 161), (300, 130, 127)],
)
def test_linear(native, rows, inputs, outputs):
    for dtype in DTYPES if native.fixed_point == "int8" else [torch.bfloat16]:
        weight = torch.tensor(noise(outputs, inputs, seed=1)).to(dtype)
        assert_close(native, noise(rows, inputs), weight)
        assert_close(native, noise(rows, inputs), weight, noise(outputs))


def test_rows_and_columns_of_any_size_keep_their_precision(native):
    x = noise(9, 576) * np.logspace(-22, 22, 9, dtype=np.float32)[:, None]
    assert_close(native, x, noise(40, 576) * np.logspace(-9, 9, 40, dtype=np.float32)[:, None])


def test_the_greatest_possible_sums_do_not_overflow(native):
    # Parallel vectors have the greatest product. The sizes sweep the range of a power of two.
    shapes = np.vstack([np.ones(576), np.sign(noise(576)), noise(576), np.eye(576)[:1]])
    x = np.vstack([shapes, -shapes]).astype(np.float32)
    weight = np.vstack([x * size for size in np.linspace(1, 2, 97, dtype=np.float32)])
    exact = x @ as_weight(weight).float().numpy().T
    np.testing.assert_allclose(multiply(native, x, weight), exact, rtol=0.01, atol=2)


def test_what_is_not_finite_spoils_only_its_own_row_or_column(native):
    x, weight = noise(8, 600), noise(40, 600)
    x[1, 5], x[2, 599], x[3], weight[7, 0], weight[20, 400] = np.nan, np.inf, 0, np.nan, -np.inf
    weight[9] = 0
    spoiled = np.zeros((8, 40), bool)
    spoiled[[1, 2]] = spoiled[:, [7, 20]] = True
    result = multiply(native, x, weight)
    np.testing.assert_array_equal(np.isnan(result), spoiled)
    assert not np.nan_to_num(result[3]).any() and not np.nan_to_num(result[:, 9]).any()


def test_a_rows_product_has_the_same_bits_in_any_batch_and_on_any_instruction_set(native, kind):
    x, weight = noise(300, 601), noise(201, 601)
    whole = multiply(NativeBackend(1, "baseline", kind), x, weight)
    for rows in (*range(1, 27), 36, 37, 65, 300):
        native.threads = 1 + rows % 4
        np.testing.assert_array_equal(multiply(native, x[-rows:], weight), whole[-rows:])


def test_only_bf16_weights_fit_in_twelve_bits():
    with pytest.raises(ValueError, match="cannot be packed"):
        NativeBackend(fixed_point="int16").pack(torch.ones(2, 2, dtype=torch.float16), None)


def test_embedding_gives_back_the_rows_to_half_a_step(native, kind):
    weight = torch.tensor(noise(67, 601)).bfloat16()
    table, ids = native.pack(weight, None), indices([66, 0, 15, 16, 31, 32, 0])
    result = run(native, lambda out: native.embed(table, ids, out), len(ids), 601)
    expected = weight[ids].float().numpy()
    half_step = 2**-11 if kind == "int16" else abs(expected).max() / 254
    assert abs(result - expected).max() <= half_step
    assert kind == "int8" or (result == expected).mean() > 0.85

"""Each Triton op under the interpreter, against the torch reference."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import MagicMock, Mock

import numpy as np
import pytest
import torch

from harness.gpu import kernels as checks
from harness.gpu.kernels import Heads, Sequences
from harness.ops import kv_cache
from kvrelay.kernels.triton import TritonBackend
from kvrelay.kernels.triton.stream import Stream

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
DTYPES = pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
LENGTHS = (135, 1, 17)


def backend(dtype, deterministic=False):
    return TritonBackend(torch.device("cpu"), dtype, deterministic)


@DTYPES
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("size", [(1, 1, 1), (70, 130, 161)])
def test_triton_linear(dtype, deterministic, size):
    checks.check_linear(backend(dtype, deterministic), *size)


def test_triton_product_covers_several_bands_of_rows():
    checks.check_linear(backend(FP32, deterministic=True), 1100, 8, 130)


def test_triton_product_has_the_same_bits_in_any_batch():
    checks.check_linear_bits(backend(FP32, deterministic=True), 70, 130, 33)


@DTYPES
@pytest.mark.parametrize(("rows", "width"), [(70, 17), (5, 576), (2, 4100)])
def test_triton_norm_and_activation(dtype, rows, width):
    checks.check_norm(backend(dtype), rows, width)
    for op in ("silu_mul", "gelu_mul"):
        checks.check_activation(backend(dtype), rows, width, op)


@pytest.mark.parametrize(
    ("dtype", "shape", "norm"),
    [
        (BF16, Heads(4, 2, 128, 16), False),
        (FP16, Heads(9, 3, 64, 16), True),
        (FP32, Heads(4, 2, 22, 5), True),
    ],
    ids=str,
)
def test_triton_rotate_and_store(dtype, shape, norm):
    checks.check_store(backend(dtype), shape, (20, 1, 7), norm)


def test_triton_partial_rotary_leaves_the_rest_of_a_head_alone():
    checks.check_store(backend(FP32), Heads(4, 2, 22, 5), (20, 1, 7), norm=True, rotated=6)


@pytest.mark.parametrize(
    ("dtype", "shape", "window"),
    [
        (BF16, Heads(2, 1, 128, 16), None),
        (FP16, Heads(6, 2, 64, 16), None),
        (FP16, Heads(1, 1, 128, 200), 3),
        (FP32, Heads(2, 2, 22, 5), 70),
    ],
    ids=str,
)
def test_triton_attention(dtype, shape, window):
    checks.check_attention(backend(dtype), shape, LENGTHS, window)


def test_triton_attention_with_more_query_heads_to_a_kv_head_than_a_tile_holds():
    checks.check_attention(backend(FP32), Heads(20, 1, 8, 1), (9, 1), None)


@pytest.mark.parametrize("window", [None, 200])
def test_triton_decode_attention_merges_the_parts_of_a_long_context(window):
    ops = backend(FP32)
    ops.stream.processors = 4
    data = Sequences(ops, Heads(2, 1, 16, 16), (5, 2200, 130))
    merges = ops.plan(kv_cache(data.cache), data.placement.select(data.last_rows)).merges
    assert merges.tolist() == [[1, 0, 18], [2, 18, 2]]
    assert data.check_attend(data.queries(), data.last_rows, window).isfinite().all()


@pytest.mark.parametrize("window", [None, 40])
def test_triton_attention_has_the_same_bits_in_any_chunks(window):
    checks.check_attention_bits(backend(FP32, True), Heads(3, 1, 64, 16), LENGTHS, window)


@pytest.mark.parametrize("column", [20, 40], ids=["key", "value"])
def test_triton_nan_token_spoils_only_the_positions_after_it(column):
    data = Sequences(backend(FP16), Heads(1, 1, 16, 16), (30, 4))
    data.qkv[10, column] = torch.nan
    spoiled = data.attend(data.queries(), data.rows, None).ours.isnan().any(1)
    assert spoiled.nonzero().flatten().tolist() == list(range(10, 30))


def test_triton_results_are_awaited_on_their_own_gpu(monkeypatch):
    """A thread that has chosen no device makes a context on GPU 0, in another worker's memory."""
    thread, used = threading.local(), []
    cuda = Mock()
    cuda.set_device = lambda device: setattr(thread, "gpu", device.index)
    cuda.Event().synchronize = lambda: used.append(getattr(thread, "gpu", 0))
    monkeypatch.setattr(torch, "cuda", cuda)
    wait = Stream(torch.device("cuda", 3)).receive([])
    with ThreadPoolExecutor(1) as collector:
        collector.submit(wait).result()
    assert used == [3]


def test_triton_capture_is_safe_from_the_collection_of_an_earlier_graph(monkeypatch):
    monkeypatch.setattr(torch, "cuda", MagicMock())
    collecting = []
    Stream(torch.device("cuda", 0)).capture(lambda: collecting.append(gc.isenabled()))
    assert not collecting[-1] and gc.isenabled()


def test_triton_embed_and_keep_rows():
    ops = backend(BF16)
    table, x = checks.noise(ops, 9, 5), ops.empty(6, 5)
    ops.embed(ops.pack(table, None), np.array([8, 0, 3, 3, 1, 2], np.int32), x)
    ops.keep_rows(x, np.array([1, 2, 5], np.int32))
    assert torch.equal(x[:3], table[[0, 3, 2]])


@pytest.mark.parametrize("window", [None, 40])
def test_triton_attention_counts_a_sink_once_in_a_split_context(window):
    ops, shape, lengths = backend(FP32), Heads(4, 2, 16, 16), (600, 1)
    ops.stream.processors = 4
    data = Sequences(ops, shape, lengths)
    data.sinks = torch.tensor((7.0, 200.0, -torch.inf, 4.0))
    q = data.queries()
    assert len(ops.page(kv_cache(data.cache), data.placement.select(data.last_rows)).merges)
    for rows in (data.last_rows, data.rows[590:]):
        data.check_attend(q, rows, window)

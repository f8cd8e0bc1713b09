"""Each native op, on each instruction set of this machine, against the torch reference."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pytest
import torch

from harness.ops import kv_cache
from kvrelay.kernels.cpu.backend import NativeBackend, instruction_sets
from kvrelay.kernels.ops import AnyBackend, Floats, Placement
from kvrelay.kernels.reference import TorchBackend

REFERENCE = TorchBackend(torch.device("cpu"), torch.float32, torch.float16)
DTYPES = [torch.bfloat16, torch.float16, torch.float32]
LAYERS, LAYER = 2, 1


@pytest.fixture(params=instruction_sets())
def native(request: pytest.FixtureRequest) -> NativeBackend:
    return NativeBackend(threads=3, instruction_set=request.param)


def noise(*shape: int, seed: int = 0) -> Floats:
    return np.random.default_rng((seed, *shape)).standard_normal(shape, np.float32)


def indices(values: Any) -> Any:
    return np.array(values, np.int32)


def run(ops: AnyBackend, op: Callable[[Any], None], rows: int, width: int) -> Floats:
    """Run op(out), and check that it wrote nothing around `out`."""
    fenced = ops.upload(np.full((rows + 2, width), 7, np.float32))
    with ops.queue():
        op(fenced[1:-1])
    result = ops.download(fenced)
    assert (result[[0, -1]] == 7).all()
    return result[1:-1]


def linear(ops: AnyBackend, x: Floats, outputs: int, dtype: torch.dtype, bias: bool) -> Floats:
    weight = torch.tensor(noise(outputs, x.shape[1], seed=1) / x.shape[1] ** 0.5).to(dtype)
    matrix = ops.pack(weight, torch.tensor(noise(outputs)) if bias else None)
    return run(ops, lambda out: ops.linear(ops.upload(x), matrix, out), len(x), outputs)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"),
    [(1, 1, 1), (1, 576, 96), (13, 7, 33), (16, 1153, 17), (70, 577, 161), (300, 130, 127)],
)
def test_linear(
    native: NativeBackend, dtype: torch.dtype, rows: int, inputs: int, outputs: int
) -> None:
    for bias in (False, True):
        case = (noise(rows, inputs), outputs, dtype, bias)
        np.testing.assert_allclose(linear(native, *case), linear(REFERENCE, *case), atol=1e-5)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_rows_product_has_the_same_bits_in_any_batch(
    native: NativeBackend, dtype: torch.dtype
) -> None:
    x = noise(300, 601)
    whole = linear(native, x, 201, dtype, True)
    for rows in (*range(1, 27), 63, 64, 65):
        native.threads = 1 + rows % 4
        np.testing.assert_array_equal(linear(native, x[-rows:], 201, dtype, True), whole[-rows:])


@pytest.mark.parametrize("dtype", DTYPES)
def test_embedding_gives_back_exactly_the_packed_rows(
    native: NativeBackend, dtype: torch.dtype
) -> None:
    weight = torch.tensor(noise(67, 601) * np.logspace(-8, 3, 601, dtype=np.float32)).to(dtype)
    table, ids = native.pack(weight, None), indices([66, 0, 15, 16, 31, 32, 0])
    result = run(native, lambda out: native.embed(table, ids, out), len(ids), 601)
    np.testing.assert_array_equal(result, weight[ids].float())


@pytest.mark.parametrize("width", [1, 17, 576])
@pytest.mark.parametrize("add", [False, True])
def test_add_rms_norm(native: NativeBackend, width: int, add: bool) -> None:
    def compute(ops: AnyBackend) -> tuple[Floats, Floats]:
        residual, weight = ops.upload(noise(90, width)), ops.upload(noise(width))
        delta = ops.upload(noise(90, width, seed=1)) if add else None
        out = run(ops, lambda out: ops.add_rms_norm(residual, delta, weight, 0.1, out), 90, width)
        return out, ops.download(residual)

    np.testing.assert_allclose(compute(native), compute(REFERENCE), rtol=2e-6)


@pytest.mark.parametrize("width", [1, 23, 512])
@pytest.mark.parametrize(("op", "atol"), [("silu_mul", 1e-30), ("gelu_mul", 3e-6)])
def test_activation(native: NativeBackend, width: int, op: str, atol: float) -> None:
    x = 4 * noise(70, 2 * width)
    x[:6, 0] = (0, 200, -200, 1e30, -1e30, np.nan)

    def compute(ops: AnyBackend) -> Floats:
        return run(ops, lambda out: getattr(ops, op)(ops.upload(x), out), 70, width)

    np.testing.assert_allclose(compute(native), compute(REFERENCE), rtol=3e-6, atol=atol)


class Sequences:
    """Random queries, keys and values for a few sequences, in a pool that is otherwise NaN."""

    LENGTHS = (300, 1, 129, 17)

    def __init__(
        self, ops: AnyBackend, heads: int, kv_heads: int, head_dim: int, block_size: int
    ) -> None:
        self.ops, self.width, self.head_dim = ops, heads * head_dim, head_dim
        width = -(-max(self.LENGTHS) // block_size)
        blocks = np.random.default_rng(0).permutation(len(self.LENGTHS) * width)
        shape = kv_heads, LAYERS, 2, block_size, head_dim
        self.cache = torch.full((len(blocks), *shape), torch.nan, dtype=torch.float16)
        self.placement = Placement(
            indices(blocks.reshape(-1, width)),
            indices(np.arange(len(self.LENGTHS)).repeat(self.LENGTHS)),
            indices(np.concatenate([np.arange(length) for length in self.LENGTHS])),
        )
        self.rows = indices(range(sum(self.LENGTHS)))
        self.last_rows = indices(np.cumsum(self.LENGTHS) - 1)
        self.qkv = 1.5 * noise(len(self.rows), (heads + 2 * kv_heads) * head_dim)

    def store(self, *, norms: bool = False, rotated: int = 0) -> Floats:
        ops, angles = self.ops, noise(len(self.rows), (rotated or self.head_dim) // 2)
        qkv, cos_sin = ops.upload(self.qkv), ops.upload(np.hstack((np.cos(angles), np.sin(angles))))
        q_norm, k_norm = (
            ops.upload(noise(self.head_dim, seed=s)) if norms else None for s in (1, 2)
        )
        paging = ops.page(kv_cache(self.cache), self.placement)

        def op(q: Any) -> None:
            ops.rotate_and_store(qkv, cos_sin, q_norm, k_norm, 0.1, paging, LAYER, q)

        return run(ops, op, len(self.rows), self.width)

    def attend(
        self, q: Floats, rows: Any, window: int | None = None, sinks: Floats | None = None
    ) -> Floats:
        ops, paging = self.ops, self.ops.page(kv_cache(self.cache), self.placement.select(rows))
        queries, scale = ops.upload(q[rows]), 0.9 * self.head_dim**-0.5
        uploaded = None if sinks is None else ops.upload(sinks)
        return run(
            ops,
            lambda out: ops.attend(queries, paging, LAYER, window, scale, out, uploaded),
            len(rows),
            self.width,
        )


# heads, KV heads, head size, block size
SHAPES = [(9, 3, 64, 16), (2, 2, 8, 1), (7, 1, 128, 48), (4, 2, 22, 5), (2, 1, 256, 512)]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("norms", [False, True])
@pytest.mark.parametrize("rotated", [0, 6], ids=["whole", "partial"])
def test_rotate_and_store(
    native: NativeBackend, shape: tuple[int, ...], norms: bool, rotated: int
) -> None:
    ours, theirs = Sequences(native, *shape), Sequences(REFERENCE, *shape)
    np.testing.assert_allclose(
        ours.store(norms=norms, rotated=rotated),
        theirs.store(norms=norms, rotated=rotated),
        atol=1e-5,
    )
    torch.testing.assert_close(ours.cache, theirs.cache, equal_nan=True)


def test_stored_values_round_to_nearest_and_saturate(native: NativeBackend) -> None:
    ours, theirs = Sequences(native, 1, 1, 64, 16), Sequences(REFERENCE, 1, 1, 64, 16)
    for sequences in (ours, theirs):
        sequences.qkv[:, 128:] *= np.logspace(-9, 7, 64, dtype=np.float32)
        sequences.qkv[0, 128:132] = (np.inf, -np.inf, 1 + 2**-11, 1 + 3 * 2**-11)
        sequences.qkv[1, 64] = 1e9
        sequences.store()
    assert not ours.cache.isinf().any()
    np.testing.assert_array_equal(ours.cache[:, :, :, 1], theirs.cache[:, :, :, 1])


@pytest.mark.parametrize("shape", [*SHAPES, (200, 1, 8, 16)])
@pytest.mark.parametrize("window", [None, 1, 37, 150])
def test_attend(native: NativeBackend, shape: tuple[int, ...], window: int | None) -> None:
    ours, theirs = Sequences(native, *shape), Sequences(REFERENCE, *shape)
    q = ours.store()
    theirs.cache = ours.cache
    for rows in (ours.rows[::3] if shape[0] > 100 else ours.rows, ours.last_rows):
        result = ours.attend(q, rows, window)
        assert np.isfinite(result).all()
        np.testing.assert_allclose(result, theirs.attend(q, rows, window), atol=3e-5)


@pytest.mark.parametrize("head_dim", [64, 22])
@pytest.mark.parametrize("window", [None, 140])
def test_attention_has_the_same_bits_for_any_chunks_blocks_and_threads(
    native: NativeBackend, head_dim: int, window: int | None
) -> None:
    first = Sequences(native, 6, 2, head_dim, 16)
    q = first.store()
    whole = first.attend(q, first.rows, window)
    for threads, (chunk, block_size) in enumerate([(1, 16), (3, 32), (7, 3), (130, 200)], start=1):
        native.threads = threads
        other = Sequences(native, 6, 2, head_dim, block_size)
        other.store()
        chunks = np.split(other.rows, range(chunk, len(q), chunk))
        np.testing.assert_array_equal(
            np.vstack([other.attend(q, c, window) for c in chunks]), whole
        )


@pytest.mark.parametrize("part", ["key", "value"])
def test_a_nan_token_spoils_only_the_positions_after_it(native: NativeBackend, part: str) -> None:
    for ops in (native, REFERENCE):
        sequences = Sequences(ops, 1, 1, 64, 16)
        sequences.qkv[100, 70 if part == "key" else 140] = np.nan
        spoiled = np.isnan(sequences.attend(sequences.store(), sequences.rows)).any(axis=1)
        assert np.flatnonzero(spoiled).tolist() == list(range(100, 300))


def test_keep_rows(native: NativeBackend) -> None:
    for ops in (native, REFERENCE):
        x = ops.upload(noise(9, 5))
        with ops.queue():
            ops.keep_rows(x, indices([0, 2, 3, 8]))
        np.testing.assert_array_equal(ops.download(x)[:4], noise(9, 5)[[0, 2, 3, 8]])


def test_scale(native: NativeBackend) -> None:
    for ops in (native, REFERENCE):
        scaled = run(ops, partial(ops.scale, factor=0.22), 3, 37)
        np.testing.assert_array_equal(scaled, np.full((3, 37), 7 * np.float32(0.22)))


@pytest.mark.parametrize("window", [None, 50])
def test_attention_with_sinks(native: NativeBackend, window: int | None) -> None:
    sinks = np.array([3, 0, -4, 200, -np.inf, 6], np.float32)
    ours, theirs = (Sequences(ops, 6, 2, 64, 16) for ops in (native, REFERENCE))
    q, theirs.cache = ours.store(), ours.cache
    whole = ours.attend(q, ours.rows, window, sinks)
    np.testing.assert_allclose(whole, theirs.attend(q, ours.rows, window, sinks), atol=2e-5)
    alone = ours.attend(q, ours.last_rows, window, sinks)
    np.testing.assert_array_equal(alone, whole[ours.last_rows])

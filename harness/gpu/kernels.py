"""Each Triton op against the torch reference, which runs on the CPU in fp32.

The tests run these same checks under the interpreter.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from harness.gpu import quantized
from harness.gpu.delta_net import Recurrence, check_delta_net
from harness.gpu.experts import Experts, check_experts, check_experts_bits
from harness.gpu.rig import Checks, Rig
from harness.ops import kv_cache
from kvrelay.kernels.ops import Indices, Mixture, Placement
from kvrelay.kernels.reference import TorchBackend
from kvrelay.kernels.triton import TritonBackend
from kvrelay.models.spec import DeltaNet

LAYERS, LAYER = 2, 1
_TOLERANCES = {torch.bfloat16: 2e-2, torch.float16: 3e-3, torch.float32: 3e-5}


class Heads(NamedTuple):
    heads: int
    kv_heads: int
    head_dim: int
    block_size: int


def checks(rig: Rig) -> Checks:
    llama, odd = Heads(32, 8, 128, 16), Heads(4, 2, 22, 5)
    lengths = rig.pick((1500, 1, 129, 17, 400), (20, 1))
    for dtype in rig.pick((torch.bfloat16, torch.float16), (torch.bfloat16,)):
        ops, fixed = TritonBackend(rig.device, dtype), TritonBackend(rig.device, dtype, True)
        size = rig.pick((300, 4096, 1100), (3, 24, 20))
        yield f"cuBLAS, {dtype}", partial(check_linear, ops, *size)
        yield f"batch-invariant product, {dtype}", partial(check_linear, fixed, *size)
        yield f"its bits in any batch, {dtype}", partial(check_linear_bits, fixed, *size)
        yield f"residual and norm, {dtype}", partial(check_norm, ops, *size[:2])
        yield f"activation, {dtype}", partial(check_activation, ops, *size[:2])
        yield f"GELU, {dtype}", partial(check_activation, ops, *size[:2], "gelu_mul")
        count, hidden, width = rig.pick((32, 1024, 768), (3, 16, 8))
        for limit in (None, 1.5):
            mixture = Mixture(rig.pick(8, 2), True, range(count), width, limit)
            case = partial(Experts, count, mixture, hidden, rig.pick(500, 4), dtype)
            check = partial(check_experts, ops, case(), 2 * _TOLERANCES[dtype])
            yield f"experts, limit {limit}, {dtype}", check
        yield f"experts' bits in any batch, {dtype}", partial(check_experts_bits, ops, case())
        net = rig.pick(DeltaNet(4, 8, 128, 128, 4), DeltaNet(1, 1, 4, 4, 4))
        recurrence = Recurrence(net, rig.pick((70, 1, 17), (3,)), dtype)
        yield (
            f"DeltaNet, {dtype}",
            partial(check_delta_net, ops, recurrence, 4 * _TOLERANCES[dtype]),
        )
        yield from quantized.checks(rig, ops, _TOLERANCES[dtype])
        for shape in rig.pick(
            (llama, Heads(9, 3, 64, 16), Heads(8, 4, 256, 16), odd), (Heads(2, 1, 16, 16),)
        ):
            name = f"{shape}, {dtype}"
            yield f"rotary and KV write, {name}", partial(check_store, ops, shape, lengths, True)
            yield f"partial rotary, {name}", partial(check_store, ops, shape, lengths, True, 12)
            for window in rig.pick((None, 200), (None,)):
                check = partial(check_attention, ops, shape, lengths, window)
                yield f"attention, window {window}, {name}", check
        sunk = rig.pick(Heads(64, 8, 64, 16), shape), lengths, rig.pick(128, 8), True
        yield f"attention with sinks, {dtype}", partial(check_attention, ops, *sunk)
        check = partial(check_attention_bits, fixed, rig.pick(llama, shape), lengths, None)
        yield f"attention's bits in any chunks, {dtype}", check
    check = partial(check_far_blocks, ops, rig.pick(llama, shape), lengths[-2:])
    yield "blocks beyond 32-bit offsets", check


def noise(ops: TritonBackend, *shape: int, seed: int = 0, scale: float = 1) -> Tensor:
    values = scale * np.random.default_rng((seed, *shape)).standard_normal(shape, np.float32)
    return torch.from_numpy(values).to(ops.device, ops.dtype)


def reference(ops: TritonBackend) -> TorchBackend:
    return TorchBackend(torch.device("cpu"), torch.float32, ops.kv_dtype)


def exact(x: Tensor | None) -> Tensor | None:
    """The reference's copy."""
    return None if x is None else x.to("cpu", torch.float32, copy=True)


def compare(ours: Tensor, theirs: Tensor) -> None:
    tolerance = _TOLERANCES[ours.dtype]
    torch.testing.assert_close(
        exact(ours), exact(theirs), rtol=tolerance, atol=tolerance, equal_nan=True
    )


class Output:
    """Room for an op's result and for the reference's, with a row on each side to stay as it is."""

    def __init__(self, ops: TritonBackend, rows: int, width: int) -> None:
        self._fenced = ops.empty(rows + 2, width).fill_(7)
        self.ours, self.theirs = self._fenced[1:-1], torch.empty(rows, width)

    def check(self) -> None:
        assert (self._fenced[[0, -1]] == 7).all(), "the op wrote outside its output"
        compare(self.ours, self.theirs)


def check_linear(ops: TritonBackend, rows: int, inputs: int, outputs: int) -> None:
    x, weight = noise(ops, rows, inputs), noise(ops, outputs, inputs, seed=1, scale=inputs**-0.5)
    for bias in (None, noise(ops, outputs)):
        out, theirs = Output(ops, rows, outputs), reference(ops)
        ops.linear(x, ops.pack(weight, bias), out.ours)
        theirs.linear(exact(x), theirs.pack(weight, bias), out.theirs)
        out.check()


def check_linear_bits(ops: TritonBackend, rows: int, inputs: int, outputs: int) -> None:
    x, matrix = noise(ops, rows, inputs), ops.pack(noise(ops, outputs, inputs, seed=1), None)
    whole = ops.empty(rows, outputs)
    ops.linear(x, matrix, whole)
    for count in (1, 2, rows - 1):
        part = ops.empty(count, outputs)
        ops.linear(x[-count:].clone(), matrix, part)
        assert torch.equal(part, whole[-count:]), f"{count} rows alone have other bits"


def check_norm(ops: TritonBackend, rows: int, width: int) -> None:
    weight = noise(ops, width).float()
    for add in (False, True):
        residual, out = noise(ops, rows, width), Output(ops, rows, width)
        delta = out.ours.copy_(noise(ops, rows, width, seed=1)) if add else None
        expected = exact(residual)
        reference(ops).add_rms_norm(expected, exact(delta), exact(weight), 0.1, out.theirs)
        ops.add_rms_norm(residual, delta, weight, 0.1, out.ours)
        out.check()
        compare(residual, expected)


def check_activation(ops: TritonBackend, rows: int, width: int, op: str = "silu_mul") -> None:
    x, out = noise(ops, rows, 2 * width, scale=4), Output(ops, rows, width)
    x[0, :4] = torch.tensor((0, 200, -200, torch.nan))
    getattr(ops, op)(x, out.ours)
    getattr(reference(ops), op)(exact(x), out.theirs)
    out.check()


class Sequences:
    """Random queries, keys and values, in scattered blocks of a pool that is otherwise NaN."""

    def __init__(
        self, ops: TritonBackend, shape: Heads, lengths: Sequence[int], rotated: int = 0
    ) -> None:
        """`rotated` is how many of a head's dimensions turn, if not all do."""
        heads, kv_heads, head_dim, block_size = shape
        self.ops, self.width = ops, heads * head_dim
        self.scale = 0.9 * head_dim**-0.5
        self.sinks: Tensor | None = None
        width = -(-max(lengths) // block_size)
        blocks = np.random.default_rng(0).permutation(len(lengths) * width).astype(np.int32)
        size = (len(blocks), kv_heads, LAYERS, 2, block_size, head_dim)
        self.cache = torch.full(size, torch.nan, dtype=ops.kv_dtype, device=ops.device)
        self.placement = Placement(
            blocks.reshape(-1, width),
            np.arange(len(lengths), dtype=np.int32).repeat(lengths),
            np.concatenate([np.arange(length, dtype=np.int32) for length in lengths]),
        )
        self.rows = np.arange(sum(lengths), dtype=np.int32)
        self.last_rows = np.cumsum(lengths, dtype=np.int32) - 1
        self.qkv = noise(ops, len(self.rows), (heads + 2 * kv_heads) * head_dim, scale=1.2)
        angles = noise(ops, len(self.rows), (rotated or head_dim) // 2).float()
        self.cos_sin = torch.hstack((angles.cos(), angles.sin()))

    def store(self, q: Tensor, norms: tuple[Tensor | None, ...] = (None, None)) -> Tensor:
        paging = self.ops.page(kv_cache(self.cache), self.placement)
        self.ops.rotate_and_store(self.qkv, self.cos_sin, *norms, 0.1, paging, LAYER, q)
        return q

    def queries(self) -> Tensor:
        return self.store(self.ops.empty(len(self.rows), self.width))

    def attend(self, q: Tensor, rows: Indices, window: int | None) -> Output:
        out = Output(self.ops, len(rows), self.width)
        paging = self.ops.page(kv_cache(self.cache), self.placement.select(rows))
        self.ops.attend(q[rows.tolist()], paging, LAYER, window, self.scale, out.ours, self.sinks)
        return out

    def check_attend(self, q: Tensor, rows: Indices, window: int | None) -> Tensor:
        out, theirs = self.attend(q, rows, window), reference(self.ops)
        paging = theirs.page(kv_cache(self.cache.cpu()), self.placement.select(rows))
        queries, sinks = exact(q[rows.tolist()]), exact(self.sinks)
        theirs.attend(queries, paging, LAYER, window, self.scale, out.theirs, sinks)
        out.check()
        return out.ours


def check_store(
    ops: TritonBackend, shape: Heads, lengths: Sequence[int], norm: bool, rotated: int = 0
) -> None:
    data, theirs = Sequences(ops, shape, lengths, rotated), reference(ops)
    data.qkv[0, -3:] = torch.tensor((torch.inf, -torch.inf, torch.nan))
    norms = tuple(noise(ops, shape.head_dim, seed=s).float() if norm else None for s in (1, 2))
    cache, out = data.cache.to("cpu", copy=True), Output(ops, len(data.rows), data.width)
    data.store(out.ours, norms)
    arrays = map(exact, (data.qkv, data.cos_sin, *norms))
    theirs.rotate_and_store(
        *arrays, 0.1, theirs.page(kv_cache(cache), data.placement), LAYER, out.theirs
    )
    out.check()
    compare(data.cache, cache)


def check_attention(
    ops: TritonBackend,
    shape: Heads,
    lengths: Sequence[int],
    window: int | None,
    sinks: bool = False,
) -> None:
    """Whole prompts, a late chunk with gaps beside rows that decode, and those rows alone."""
    data = Sequences(ops, shape, lengths)
    if sinks:
        data.sinks = 4 + noise(ops, shape.heads, scale=3).float()
    q = data.queries()
    late = np.union1d(data.rows[lengths[0] // 2 : lengths[0] : 3], data.last_rows)
    for rows in (data.rows, late, data.last_rows):
        assert data.check_attend(q, rows, window).isfinite().all()


def check_far_blocks(ops: TritonBackend, shape: Heads, lengths: Sequence[int]) -> None:
    """Most of a real pool lies past its 2**31st number. On the CPU, the rest is never touched."""
    near, far = (Sequences(ops, shape, lengths) for _ in range(2))
    first = 2**31 // near.cache[0].numel() + 1
    far.cache = near.cache.new_empty((first + len(near.cache), *near.cache.shape[1:]))
    far.cache[first:] = near.cache
    far.placement = replace(near.placement, tables=near.placement.tables + first)
    results = [data.attend(data.queries(), data.rows, None).ours for data in (far, near)]
    torch.testing.assert_close(far.cache[first:], near.cache, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(*results), "attention reads other numbers there"


def check_attention_bits(
    ops: TritonBackend, shape: Heads, lengths: Sequence[int], window: int | None
) -> None:
    data = Sequences(ops, shape, lengths)
    q = data.queries()
    whole = data.check_attend(q, data.rows, window)
    for rows in (data.last_rows, data.rows[lengths[0] - 7 :], data.rows[5:6]):
        part = data.attend(q, rows, window).ours
        assert torch.equal(part, whole[rows.tolist()]), f"{len(rows)} rows alone have other bits"

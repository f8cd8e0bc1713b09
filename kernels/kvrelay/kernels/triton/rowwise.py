# Triton reads a kernel's annotations as its own types, so they cannot also serve mypy.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls
"""The fused ops that read each row once. They compute in fp32, whatever they load and store."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.kernels.triton.fp8 import as_operand, narrow, saturate
from kvrelay.kernels.triton.paging import TritonPaging

_TILE = 2048
"""The elements that one program takes, where rows are narrow enough to choose."""


def add_rms_norm(
    residual: Tensor, delta: Tensor | None, weight: Tensor, eps: float, out: Tensor
) -> None:
    rows, width = residual.shape
    tile_w = triton.next_power_of_2(width)
    tile_r = max(1, _TILE // tile_w)
    _add_rms_norm[(triton.cdiv(rows, tile_r),)](
        residual, delta, weight, out, rows, eps, width, tile_r, tile_w, num_warps=8
    )


@triton.jit(do_not_specialize=["rows"])
def _add_rms_norm(
    residual,
    delta,
    weight,
    out,
    rows,
    eps,
    WIDTH: tl.constexpr,
    TILE_R: tl.constexpr,
    TILE_W: tl.constexpr,
):
    row = (tl.program_id(0) * TILE_R + tl.arange(0, TILE_R)).to(tl.int64)[:, None]
    column = tl.arange(0, TILE_W)[None, :]
    at, live = row * WIDTH + column, (row < rows) & (column < WIDTH)
    x = tl.load(residual + at, live, 0.0).to(tl.float32)
    if delta is not None:
        x += tl.load(delta + at, live, 0.0).to(tl.float32)
        stored = x.to(residual.dtype.element_ty)
        tl.store(residual + at, stored, live)
        x = stored.to(tl.float32)
    scale = tl.rsqrt(tl.sum(x * x, 1) / WIDTH + eps)[:, None]
    tl.store(out + at, x * scale * tl.load(weight + column, column < WIDTH, 0.0), live)


def silu_mul(gate_up: Tensor, out: Tensor) -> None:
    _launch_gated(gate_up, out, gelu=False)


def gelu_mul(gate_up: Tensor, out: Tensor) -> None:
    _launch_gated(gate_up, out, gelu=True)


def _launch_gated(gate_up: Tensor, out: Tensor, gelu: bool) -> None:
    rows, width = out.shape
    tile_w = min(triton.next_power_of_2(width), _TILE)
    tile_r = _TILE // tile_w
    grid = (triton.cdiv(rows, tile_r), triton.cdiv(width, tile_w))
    _gated[grid](gate_up, out, rows, gelu, width, tile_r, tile_w)


@triton.jit(do_not_specialize=["rows"])
def _gated(
    gate_up,
    out,
    rows,
    GELU: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_R: tl.constexpr,
    TILE_W: tl.constexpr,
):
    row = (tl.program_id(0) * TILE_R + tl.arange(0, TILE_R)).to(tl.int64)[:, None]
    column = (tl.program_id(1) * TILE_W + tl.arange(0, TILE_W))[None, :]
    live = (row < rows) & (column < WIDTH)
    gate = tl.load(gate_up + row * 2 * WIDTH + column, live, 0.0).to(tl.float32)
    up = tl.load(gate_up + row * 2 * WIDTH + WIDTH + column, live, 0.0).to(tl.float32)
    # Both are the gate times a sigmoid, since (1 + tanh(z)) / 2 is the sigmoid of 2z.
    logit = gate * (1.5957691216 + 0.0713548163 * gate * gate) if GELU else gate
    tl.store(out + row * WIDTH + column, gate / (1 + tl.exp(-logit)) * up, live)


def rotate_and_store(
    qkv: Tensor,
    cos_sin: Tensor,
    q_norm: Tensor | None,
    k_norm: Tensor | None,
    eps: float,
    paging: TritonPaging,
    layer: int,
    q: Tensor,
) -> None:
    cache = paging.cache.tensor
    kv_heads, layers, _, block_size, head_dim = paging.cache.layout.block_shape
    heads = q.shape[1] // head_dim
    tile_d = triton.next_power_of_2(head_dim // 2)
    tile_h = max(1, _TILE // (2 * tile_d))
    _rotate_and_store[(triton.cdiv(len(q) * (heads + kv_heads), tile_h),)](
        *(qkv, cos_sin, q_norm, k_norm, paging.positions, paging.blocks, q, as_operand(cache)),
        *(len(q), layer, eps, torch.finfo(cache.dtype).max),
        *(heads, kv_heads, layers, block_size, head_dim, cos_sin.shape[1], tile_h, tile_d),
    )


@triton.jit(do_not_specialize=["rows", "layer"])
def _rotate_and_store(
    qkv,
    cos_sin,
    q_norm,
    k_norm,
    positions,
    blocks,
    q,
    cache,
    rows,
    layer,
    eps,
    LIMIT: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    LAYERS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    ROTATED: tl.constexpr,
    TILE_H: tl.constexpr,
    TILE_D: tl.constexpr,
):
    """A line of the tile is one query head or key head of one row. A key brings its value along."""
    HALF: tl.constexpr = HEAD_DIM // 2
    line = (tl.program_id(0) * TILE_H + tl.arange(0, TILE_H))[:, None]
    row, head = (line // (HEADS + KV_HEADS)).to(tl.int64), line % (HEADS + KV_HEADS)
    d = tl.arange(0, TILE_D)[None, :]
    live = (row < rows) & (d < HALF)

    # Lane d holds dimensions d_a and d_b: a pair that turns, or else two that stay as they are.
    PAIRS: tl.constexpr = ROTATED // 2
    if ROTATED == HEAD_DIM:
        d_a, d_b = d, d + HALF
    else:
        d_a, d_b = tl.where(d < PAIRS, d, d + PAIRS), tl.where(d < PAIRS, d + PAIRS, d + HALF)

    source = qkv + (row * (HEADS + 2 * KV_HEADS) + head) * HEAD_DIM
    a = tl.load(source + d_a, live, 0.0).to(tl.float32)
    b = tl.load(source + d_b, live, 0.0).to(tl.float32)
    if q_norm is not None:
        scale = tl.rsqrt(tl.sum(a * a + b * b, 1) / HEAD_DIM + eps)[:, None]
        a *= scale * _norm_weights(q_norm + d_a, k_norm + d_a, head < HEADS, d < HALF)
        b *= scale * _norm_weights(q_norm + d_b, k_norm + d_b, head < HEADS, d < HALF)
    turns = (row < rows) & (d < PAIRS)
    cos = tl.load(cos_sin + row * ROTATED + d, turns, 1.0)
    sin = tl.load(cos_sin + row * ROTATED + PAIRS + d, turns, 0.0)
    a, b = a * cos - b * sin, b * cos + a * sin

    query = q + (row * HEADS + head) * HEAD_DIM
    tl.store(query + d_a, a, live & (head < HEADS))
    tl.store(query + d_b, b, live & (head < HEADS))

    block = tl.load(blocks + row, row < rows, -1).to(tl.int64)
    slot = tl.load(positions + row, row < rows, 0) % BLOCK_SIZE
    kept = live & (head >= HEADS) & (block >= 0)
    plane = ((block * KV_HEADS + head - HEADS) * LAYERS + layer) * (2 * BLOCK_SIZE * HEAD_DIM)
    keys = cache + plane + slot
    values = cache + plane + (BLOCK_SIZE + slot) * HEAD_DIM
    source += KV_HEADS * HEAD_DIM
    _store_pair(keys + d_a * BLOCK_SIZE, a, values + d_a, source + d_a, kept, LIMIT)
    _store_pair(keys + d_b * BLOCK_SIZE, b, values + d_b, source + d_b, kept, LIMIT)


@triton.jit
def _norm_weights(of_queries, of_keys, is_query, live):
    return tl.where(is_query, tl.load(of_queries, live, 0.0), tl.load(of_keys, live, 0.0))


@triton.jit
def _store_pair(keys, key, values, source, live, LIMIT: tl.constexpr):
    value = tl.load(source, live, 0.0).to(tl.float32)
    key, value = tl.where(value == value, key, value), tl.where(value == value, value, 0.0)
    tl.store(keys, narrow(saturate(key, LIMIT), keys.dtype.element_ty), live)
    tl.store(values, narrow(saturate(value, LIMIT), values.dtype.element_ty), live)

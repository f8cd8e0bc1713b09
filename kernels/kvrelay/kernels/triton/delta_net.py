# Triton reads a kernel's annotations as its own types, so they cannot also serve mypy.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls
"""Gated DeltaNet: a convolution over a sequence's rows, and then the recurrence, row by row.

A program keeps one value head's matrix in registers for all of a sequence's rows. The same code
serves one row and many, so a row has the same bits in any chunk or batch. No state is both read
and written in a step, so programs need no order among them.
"""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from kvrelay.kernels.ops import DeltaWeights
from kvrelay.kv.layout import KvCache

_TILE_ROWS, _TILE_CHANNELS = 16, 128


@dataclass(frozen=True, slots=True)
class TritonStates:
    """The cache, and a `StatePlacement` on the device."""

    cache: KvCache
    bounds: Tensor
    lines: Tensor


def delta_net(
    qkvz: Tensor,
    rates: Tensor,
    weights: DeltaWeights[Tensor],
    states: TritonStates,
    layer: int,
    convolved: Tensor,
    out: Tensor,
) -> None:
    layout, memory = states.cache.layout.state, states.cache.floats
    assert layout
    sequences, heads = len(states.bounds) - 1, len(layout.heads)
    common = (
        *(memory, states.bounds, states.lines, layer * layout.layer_floats),
        *(states.lines.shape[1], memory.shape[1], layout.span_floats),
        *(heads, layout.values, layout.key_dim, layout.value_dim),
    )
    _convolve[(sequences, heads, triton.cdiv(layout.channels, _TILE_CHANNELS))](
        qkvz, weights.conv, convolved, *common, layout.taps, _TILE_ROWS, _TILE_CHANNELS
    )
    _recur[(sequences, heads * layout.values)](
        *(qkvz, convolved, rates, weights.a_log, weights.step_bias, weights.norm, weights.eps, out),
        *(*common, *map(triton.next_power_of_2, (layout.key_dim, layout.value_dim))),
        num_warps=8,
    )


@triton.jit
def _in_state(memory, line, head, at, live, BLOCK: tl.constexpr, SPAN: tl.constexpr):
    """Where a line's blocks have the floats `at` of a key head's state, and whether they do."""
    block = tl.load(line + 1 + at // SPAN, live, -1).to(tl.int64)
    return memory + block * BLOCK + head * SPAN + at % SPAN, block >= 0


@triton.jit(do_not_specialize=["layer_at"])
def _convolve(
    qkvz,
    conv,
    convolved,
    memory,
    bounds,
    lines,
    layer_at,
    LINE: tl.constexpr,
    BLOCK: tl.constexpr,
    SPAN: tl.constexpr,
    HEADS: tl.constexpr,
    VALUES: tl.constexpr,
    DK: tl.constexpr,
    DV: tl.constexpr,
    TAPS: tl.constexpr,
    TILE_R: tl.constexpr,
    TILE_C: tl.constexpr,
):
    """Some of one key head's own channels, for one sequence. It also saves their history."""
    OWN: tl.constexpr = 2 * DK + VALUES * DV
    WIDTH: tl.constexpr = HEADS * (OWN + VALUES * DV)
    first, end = tl.load(bounds + tl.program_id(0)), tl.load(bounds + tl.program_id(0) + 1)
    if first == end:
        return
    head, source = tl.program_id(1), lines + first * LINE
    own = (tl.program_id(2) * TILE_C + tl.arange(0, TILE_C))[None, :]
    of_values = 2 * HEADS * DK + head * VALUES * DV + own - 2 * DK
    channel = tl.where(own < 2 * DK, (own // DK * HEADS + head) * DK + own % DK, of_values)
    history = layer_at + VALUES * DK * DV + own
    first_row, end_row = tl.load(source), tl.load(lines + (end - 1) * LINE)

    for top in range(first_row, end_row, TILE_R):
        row = (top + tl.arange(0, TILE_R))[:, None]
        live = (row < end_row) & (own < OWN)
        total = tl.zeros((TILE_R, TILE_C), tl.float32)
        for tap in tl.static_range(TAPS):
            x = _input(
                *(qkvz + channel, memory, source, head, history, row + tap - (TAPS - 1), live),
                *(WIDTH, OWN, TAPS, BLOCK, SPAN),
            )
            total += x * tl.load(conv + tap * HEADS * OWN + channel, own < OWN, 0.0)
        at = row.to(tl.int64) * HEADS * OWN + channel
        tl.store(convolved + at, total / (1 + tl.exp(-total)), live)

    for index in range(first + 1, end):
        line = lines + index * LINE
        for tap in tl.static_range(TAPS - 1):
            kept = _input(
                *(qkvz + channel, memory, source, head, history, tl.load(line) + tap - (TAPS - 1)),
                *(own < OWN, WIDTH, OWN, TAPS, BLOCK, SPAN),
            )
            to, saved = _in_state(memory, line, head, history + tap * OWN, own < OWN, BLOCK, SPAN)
            tl.store(to, kept, saved)


@triton.jit
def _input(
    channels,
    memory,
    source,
    head,
    history,
    row,
    live,
    WIDTH: tl.constexpr,
    OWN: tl.constexpr,
    TAPS: tl.constexpr,
    BLOCK: tl.constexpr,
    SPAN: tl.constexpr,
):
    """What the convolution takes from a row. Those before the sequence's first are in its state."""
    age = tl.load(source) - row + tl.zeros(live.shape, tl.int32)
    new = tl.load(channels + row.to(tl.int64) * WIDTH, live & (age <= 0), 0.0).to(tl.float32)
    at = history + (TAPS - 1 - age) * OWN
    old, saved = _in_state(memory, source, head, at, live & (age > 0), BLOCK, SPAN)
    return tl.where(age > 0, tl.load(old, saved, 0.0), new)


@triton.jit(do_not_specialize=["layer_at"])
def _recur(
    qkvz,
    convolved,
    rates,
    a_log,
    step_bias,
    norm,
    eps,
    out,
    memory,
    bounds,
    lines,
    layer_at,
    LINE: tl.constexpr,
    BLOCK: tl.constexpr,
    SPAN: tl.constexpr,
    HEADS: tl.constexpr,
    VALUES: tl.constexpr,
    DK: tl.constexpr,
    DV: tl.constexpr,
    TILE_K: tl.constexpr,
    TILE_V: tl.constexpr,
):
    """One value head of one sequence."""
    OUT: tl.constexpr = HEADS * VALUES * DV
    CHANNELS: tl.constexpr = 2 * HEADS * DK + OUT
    first, end = tl.load(bounds + tl.program_id(0)), tl.load(bounds + tl.program_id(0) + 1)
    if first == end:
        return
    value, head = tl.program_id(1), tl.program_id(1) // VALUES
    i, j = tl.arange(0, TILE_K), tl.arange(0, TILE_V)
    at = layer_at + (value % VALUES * DK + i)[:, None] * DV + j[None, :]
    inside = (i < DK)[:, None] & (j < DV)[None, :]
    source, given = _in_state(memory, lines + first * LINE, head, at, inside, BLOCK, SPAN)
    matrix = tl.load(source, given, 0.0)
    speed, bias = tl.exp(tl.load(a_log + value)), tl.load(step_bias + value)
    weight = tl.load(norm + j, j < DV, 0.0)

    for index in range(first + 1, end):
        line = lines + index * LINE
        for row in range(tl.load(line - LINE), tl.load(line)):
            wide_row = tl.cast(row, tl.int64)
            x = convolved + wide_row * CHANNELS
            q = _unit(tl.load(x + head * DK + i, i < DK, 0.0)) * DK**-0.5
            k = _unit(tl.load(x + (HEADS + head) * DK + i, i < DK, 0.0))[:, None]
            v = tl.load(x + 2 * HEADS * DK + value * DV + j, j < DV, 0.0).to(tl.float32)
            own_rates = rates + wide_row * 2 * HEADS * VALUES + value
            step = tl.load(own_rates + HEADS * VALUES).to(tl.float32) + bias
            softplus = tl.maximum(step, 0.0) + tl.log(1 + tl.exp(-tl.abs(step)))
            matrix *= tl.exp(-speed * softplus)
            change = (v - tl.sum(matrix * k, 0)) / (1 + tl.exp(-tl.load(own_rates).to(tl.float32)))
            matrix += k * change[None, :]
            read = tl.sum(matrix * q[:, None], 0)
            read *= tl.rsqrt(tl.sum(read * read, 0) / DV + eps) * weight
            gate = qkvz + wide_row * (CHANNELS + OUT) + CHANNELS + value * DV + j
            z = tl.load(gate, j < DV, 0.0).to(tl.float32)
            tl.store(out + wide_row * OUT + value * DV + j, read * z / (1 + tl.exp(-z)), j < DV)
        to, saved = _in_state(memory, line, head, at, inside, BLOCK, SPAN)
        tl.store(to, matrix, saved)


@triton.jit
def _unit(x):
    x = x.to(tl.float32)
    return x * tl.rsqrt(tl.sum(x * x, 0) + 1e-6)

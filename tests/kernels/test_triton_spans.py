"""The span kernel under the interpreter: its plans, its bits, and how a worker comes to use it."""

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.gpu import kernels as checks
from harness.gpu import tiles
from harness.gpu.kernels import Heads, Sequences
from harness.ops import kv_cache
from kvrelay.kernels.ops import Placement
from kvrelay.kernels.triton import TritonBackend, paging
from kvrelay.kernels.triton.paging import SPAN_EDGES, Cutting
from kvrelay.kernels.triton.span_attention import Tile, _starts_span
from tests.support.tiers import exhaustive

TALL, SHORT = Tile(64, 4, 3), Tile(16, 4, 3)


def backend(dtype=torch.float32, processors=1, **options):
    ops = TritonBackend(torch.device("cpu"), dtype, True, **options)
    ops.stream.processors = processors
    return ops


@triton.jit
def _mark_edges(positions, marks, COUNT: tl.constexpr):
    at = tl.arange(0, COUNT)
    tl.store(marks + at, _starts_span(tl.load(positions + at)))


def test_triton_kernel_and_plan_agree_on_where_spans_begin():
    positions = torch.arange(16, 2**22 + 16, 16, dtype=torch.int32)
    marks = torch.zeros_like(positions)
    _mark_edges[(1,)](positions, marks, len(positions))
    assert [0, *positions[marks > 0].tolist()] == SPAN_EDGES[SPAN_EDGES <= 2**22].tolist()
    # These decide the bits of answers, so workers of two releases must have the same.
    assert SPAN_EDGES[[1, 32, 33, 80]].tolist() == [512, 16_384, 17_408, 131_072]


@settings(deadline=None, max_examples=50)
@given(
    st.lists(
        st.tuples(st.integers(0, 600) | st.integers(0, 100_000), st.integers(1, 12)),
        min_size=1,
        max_size=20,
    ),
    st.just(Cutting(0))
    | st.integers(1, 140).map(Cutting)
    | st.builds(Cutting, st.integers(1, 140), st.just(True), st.integers(1, 8)),
)
def test_triton_padded_plan_covers_each_rows_context_once_and_in_order(runs, cutting):
    sequences = np.arange(len(runs), dtype=np.int32).repeat([count for _, count in runs])
    positions = np.int32([first + row for first, count in runs for row in range(count)])
    tables, rows, none = np.ones((len(runs), 99), np.int32), len(positions), positions[:0]
    plan = paging.plan(Placement(tables, sequences, positions), 1024, cutting, rows)
    empty = paging.plan(Placement(tables, none, none), 1024, cutting, rows)
    assert [array.shape for array in plan] == [array.shape for array in empty]

    merges = {row: (first, count) for row, first, count in plan.merges.tolist() if count}
    together, tasks, lines = cutting.rows_together, plan.singles, []
    assert tasks[:, 1].max() <= together
    for row, position in enumerate(positions):
        own = tasks[(tasks[:, 0] <= row) & (row < tasks[:, 0] + tasks[:, 1])]
        firsts, _, starts, begins, ends, partials = own[own[:, 3].argsort()].T.tolist()
        assert set(starts) == {99 * sequences[row]}
        assert begins == [0, *ends[:-1]] and ends[-1] > position
        if cutting.at_edges and len(own) > 1:  # Each part but the first is one whole span.
            second = SPAN_EDGES.tolist().index(begins[1])
            assert [*begins[1:]] == SPAN_EDGES[second : second + len(own) - 1].tolist()
            assert ends[-1] <= SPAN_EDGES[second + len(own) - 1]
        assert all(begin % paging.SPAN_STEP == 0 for begin in begins)
        if row in merges:
            line, count = merges[row]
            written = [partial * together + row - firsts[0] for partial in partials]
            assert written == list(range(line, line + count * together, together))
            lines += written
        else:
            assert partials == [-1]
    assert len(set(lines)) == len(lines) and max(lines, default=0) < len(tasks) * together


def test_triton_one_long_stream_fills_an_h100_and_a_full_batch_is_not_split():
    def tasks(streams, context):
        rows = np.arange(streams, dtype=np.int32)
        tables = np.ones((streams, context // 16 + 1), np.int32)
        placement = Placement(tables, rows, np.full_like(rows, context - 1))
        return len(paging.plan(placement, 16, Cutting(132, True, 4)).singles)

    assert [tasks(1, 8000), tasks(1, 131_072), tasks(256, 1000)] == [16, 79, 256]


@pytest.mark.parametrize(
    ("context", "processors", "window", "sinks"),
    [
        (1040, 1, None, False),
        exhaustive(1040, 1, 300, True),
        exhaustive(2580, 1, None, True),
        exhaustive(5140, 1, 4700, False),  # The first part keeps several spans.
    ],
)
def test_triton_prompts_drafts_and_decoding_have_the_same_bits(context, processors, window, sinks):
    """Rows lie on both sides of an edge, which prompts fold in place and the others merge."""
    ops, shape = backend(processors=processors), Heads(2, 1, 16, 16)
    report = tiles.check_span_tiles(ops, shape, context, 40, window, sinks, (SHORT, TALL))
    assert report == tiles.SAME


@pytest.mark.parametrize(
    ("dtype", "shape", "window", "fixed_order"),
    [
        (torch.bfloat16, Heads(3, 1, 22, 5), 70, False),
        exhaustive(torch.float16, Heads(20, 1, 8, 1), None, True),
        exhaustive(torch.float32, Heads(4, 2, 128, 200), 3, True),
    ],
    ids=str,
)
def test_triton_span_kernel_agrees_with_the_reference(dtype, shape, window, fixed_order):
    ops = backend(dtype)
    tiles.use_spans(ops, shape, TALL, fixed_order)
    checks.check_attention(ops, shape, (135, 1, 17), window, sinks=True)


@pytest.mark.exhaustive
def test_triton_span_kernel_reads_an_fp8_cache_and_far_blocks():
    shape = Heads(2, 1, 16, 16)
    ops = backend(torch.bfloat16, kv_dtype=torch.float8_e4m3fn)
    assert tiles.check_span_tiles(ops, shape, 530, 40, None, False, (SHORT, TALL)) == tiles.SAME
    checks.check_far_blocks(ops, shape, (40, 3))


@pytest.mark.parametrize("column", [20, exhaustive(40)], ids=["key", "value"])
def test_triton_span_kernel_lets_a_nan_spoil_only_the_positions_after_it(column):
    ops, shape = backend(torch.float16), Heads(1, 1, 16, 16)
    tiles.use_spans(ops, shape, TALL)
    data = Sequences(ops, shape, (40, 4))
    data.qkv[10, column] = torch.nan
    spoiled = data.attend(data.queries(), data.rows, None).ours.isnan().any(1)
    assert spoiled.nonzero().flatten().tolist() == list(range(10, 40))


def test_triton_drafts_share_their_loads_of_keys():
    ops, shape = backend(), Heads(4, 1, 16, 16)
    tiles.use_spans(ops, shape, SHORT)
    data = Sequences(ops, shape, (600,))
    plan = ops.plan(kv_cache(data.cache), data.placement.select(data.rows[-4:]))
    assert plan.singles.tolist() == [[0, 4, 0, 0, 512, 0], [0, 4, 0, 512, 600, 1]]


@pytest.mark.parametrize("hopper", [True, exhaustive(False)])
def test_triton_product_has_the_same_bits_in_every_tile(hopper):
    ops = backend(torch.float16)
    ops.hopper = hopper
    assert tiles.check_product_tiles(ops, 33, 72, 70) == tiles.SAME

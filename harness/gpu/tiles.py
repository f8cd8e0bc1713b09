"""The tiles among which a worker chooses: each against the reference, and their bits.

A worker drops a tile that has other bits than the first, so on a GPU that is reported and does not
fail. The tests run these same checks under the interpreter, where none may differ.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch

from harness.gpu.kernels import Heads, Output, Sequences, exact, noise
from harness.gpu.rig import Checks, Rig
from harness.ops import kv_cache
from kvrelay.kernels.triton import TritonBackend, attention_tuning, matmul, product_tuning
from kvrelay.kernels.triton.attention import Kernels
from kvrelay.kernels.triton.span_attention import Tile

SAME = "every tile has the same bits"


def checks(rig: Rig) -> Checks:
    ops = TritonBackend(rig.device, torch.bfloat16, True)
    cases = [(Heads(32, 8, 128, 16), None, False), (Heads(64, 8, 64, 16), 700, True)]
    for shape, window, sinks in rig.pick(cases, [(Heads(1, 1, 16, 16), None, False)]):
        sizes = rig.pick((17_500, 300), (20, 3))
        check = partial(check_span_tiles, ops, shape, *sizes, window, sinks)
        yield f"attention in prompts, drafts and decoding, window {window}, {shape}", check
    yield "products", partial(check_product_tiles, ops, *rig.pick((300, 4096, 1100), (3, 24, 20)))


def use_spans(ops: TritonBackend, shape: Heads, tile: Tile, fixed_order: bool = True) -> None:
    ops.attention_kernels = Kernels(fixed_order, shape.heads // shape.kv_heads, tile, tile, tile)


def check_span_tiles(
    ops: TritonBackend,
    shape: Heads,
    context: int,
    rows: int,
    window: int | None,
    sinks: bool,
    tiles: Sequence[Tile] = (),
) -> str:
    """A context's last `rows` as a prompt; and some of them as drafts, and as one decoding row."""
    data = Sequences(ops, shape, (context, 3))
    if sinks:
        data.sinks = 4 + noise(ops, shape.heads, scale=3).float()
    model = attention_tuning.Model(kv_cache(data.cache).layout, ops.dtype, shape.heads, (), None)
    offered = partial(attention_tuning.tiles_for, model, ops.hopper)
    tiles = tiles or list(dict.fromkeys([*offered(prompts=True), *offered(prompts=False)]))
    q, first = data.queries(), context - rows
    use_spans(ops, shape, tiles[0])
    whole = data.check_attend(q, data.rows[first:], window)

    drafts = data.rows[first + 1 : min(first + 10, context)]
    batches = data.rows[first + rows // 8 :], np.append(drafts, data.rows[-1]), drafts[-1:]
    others = []
    for tile in tiles:
        use_spans(ops, shape, tile)
        results = (data.attend(q, batch, window).ours for batch in batches)
        expected = (whole[(batch - first).tolist()] for batch in batches)
        if not all(map(torch.equal, results, expected)):
            assert tile != tiles[0], "a row's bits depend on its batch"
            others.append(tile)
    return _report(others)


def check_product_tiles(ops: TritonBackend, rows: int, inputs: int, outputs: int) -> str:
    x, weight = noise(ops, rows, inputs), noise(ops, outputs, inputs, seed=1, scale=inputs**-0.5)
    bias, results = noise(ops, outputs), {}
    for tile in (matmul.FIRST_TILE, *product_tuning.tiles_for(weight, ops.hopper)):
        out = Output(ops, rows, outputs)
        matmul.linear(x, weight, bias, out.ours, tile)
        torch.addmm(exact(bias), exact(x), exact(weight).T, out=out.theirs)
        out.check()
        results[tile] = out.ours
    first = results[matmul.FIRST_TILE]
    return _report([tile for tile, result in results.items() if not torch.equal(result, first)])


def _report(others: Sequence[object]) -> str:
    return f"other bits, so never chosen: {'; '.join(map(str, others))}" if others else SAME

"""Which of a slot's matrices a backend gets as one. Each module keeps its stored format."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby

from kvrelay.kernels.chunks import Chunks, Weight
from kvrelay.kernels.quantized import Format
from kvrelay.loading.weights import Weights
from kvrelay.models.table import Parameter

log = logging.getLogger(__name__)


def fuse(weights: Weights, slot: Sequence[Parameter]) -> list[Chunks]:
    """The matrices whose outputs, side by side, are the slot's. None of them is read yet."""
    held = [each for each in slot if each.form == "matrix" and each.shape(weights.shard)[0]]
    if not held:
        return []
    if held[0].slot == "embedding":  # A look-up takes rows of floats.
        return [_chain(weights, held, None)]
    if held[0].stack:
        return [_chain(weights, held, _stack_format(weights, held))]
    return [_chain(weights, list(run), format) for format, run in groupby(held, weights.format_of)]


def _chain(weights: Weights, matrices: Sequence[Parameter], format: Format | None) -> Chunks:
    def runs() -> Iterator[Weight]:
        for matrix in matrices:
            yield from weights.quantized_chunks(matrix) if format else weights.chunks(matrix)

    shapes = [matrix.shape(weights.shard) for matrix in matrices]
    return Chunks(sum(shape[0] for shape in shapes), shapes[0][1], format or weights.dtype, runs())


def _stack_format(weights: Weights, matrices: Sequence[Parameter]) -> Format | None:
    """One product runs all the experts, so only their tables of groups may differ."""
    by_expert = [
        {weights.format_of(matrix) for matrix in own}
        for _, own in groupby(matrices, lambda matrix: matrix.stack)
    ]
    formats = set().union(*by_expert)
    if formats == {None}:
        return None
    known = [format for format in formats if format]
    kinds = {replace(format, group_size=None, tables=0, table_id="") for format in known}
    if None in formats or len(kinds) > 1 or any(len(own) > 1 for own in by_expert):
        log.warning("the experts beside %s differ in format, so they are widened", matrices[0].name)
        return None
    if len(known) == 1 and not known[0].tables:
        return known[0]
    assert matrices[0].stack
    return replace(kinds.pop(), tables=len(weights.shard.part(matrices[0].stack.experts.count)))

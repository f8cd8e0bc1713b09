"""Chooses the tiles of a model's products. Every candidate has the bits of the first tile."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from functools import cache, partial

import torch
from torch import Tensor

from kvrelay.kernels.chunks import Weight
from kvrelay.kernels.quantized import Quantized
from kvrelay.kernels.search import Candidate
from kvrelay.kernels.torch_matrix import TorchMatrix
from kvrelay.kernels.triton import matmul
from kvrelay.kernels.triton.matmul import BATCHES, FIRST_TILE, Kind, Tile, Tiles
from kvrelay.kernels.triton.trials import PROBE_BYTES, noise, rows_to_compare, same_bits, stopwatch
from kvrelay.kernels.tuner import Tuner

# Narrow tiles give a small batch enough programs, and deep pipelines keep their loads in flight.
_TILES = (
    Tile(16, 32, 4, 8),
    Tile(16, 128, 4, 4),
    Tile(64, 32, 4, 8),
    Tile(64, 64, 4, 6),
    Tile(64, 128, 4, 4),
    Tile(128, 128, 8, 3),
)
_HOPPER_TILES = (*_TILES, Tile(128, 64, 4, 6), Tile(128, 256, 8, 4))
"""It has more than twice the shared memory of the smallest cards."""
_MOST_TIMED_MATRICES = 16


def tiles_for(weight: Weight, hopper: bool) -> list[Tile]:
    if hopper and matmul.suits_tma(weight):
        return [tile._replace(tma=True) for tile in _HOPPER_TILES]
    return list(_TILES)


def tune(tuner: Tuner, matrices: Iterable[TorchMatrix], dtype: torch.dtype, hopper: bool) -> Tiles:
    """`matrices` are those that `matmul.linear` will be given. What is joined to one is not."""
    kinds: dict[Kind, list[TorchMatrix]] = defaultdict(list)
    for matrix in matrices:
        kinds[matmul.kind(matrix.weight)].append(matrix)
    return {
        kind: tuple(_choose(tuner, alike, dtype, rows, hopper) for rows in BATCHES)
        for kind, alike in kinds.items()
    }


def compile(tiles: Tiles, matrices: Iterable[TorchMatrix], dtype: torch.dtype) -> None:
    """Run each tile as the model will, so that no step waits for a build."""

    def form(matrix: TorchMatrix) -> Hashable:
        parts = matrix, *matrix.joined
        return tuple((matmul.kind(part.weight), part.bias is None) for part in parts)

    for matrix in {form(matrix): matrix for matrix in matrices}.values():
        width = sum(part.weight.shape[0] for part in (matrix, *matrix.joined))
        x = _stored(matrix.weight).new_zeros(1, matrix.weight.shape[1], dtype=dtype)
        for part, columns in matrix.parts(x.new_empty(1, width)):
            for tile in set(tiles.get(matmul.kind(part.weight), ())):
                matmul.linear(x, part.weight, part.bias, columns, tile)


def _choose(
    tuner: Tuner, alike: Sequence[TorchMatrix], dtype: torch.dtype, rows: int, hopper: bool
) -> Tile:
    weight, bias = alike[0].weight, alike[0].bias
    (outputs, inputs), stored = weight.shape, _stored(weight)
    if not (compared_rows := rows_to_compare(weight.shape, dtype)):
        return FIRST_TILE
    # Several layers' matrices take turns, so that they come from memory and not from L2.
    timed = alike[: min(1 + PROBE_BYTES // stored.nbytes, _MOST_TIMED_MATRICES)]

    @cache
    def arrays(count: int) -> tuple[Tensor, Tensor]:
        x = noise((count, inputs), dtype, stored.device)
        return x, x.new_empty(count, outputs)

    def result(tile: Tile) -> Tensor:
        x, out = arrays(compared_rows)
        out.fill_(torch.nan)
        matmul.linear(x[:-1], weight, bias, out[:-1], tile)
        matmul.linear(x[-1:].clone(), weight, bias, (alone := out[:1].clone()), tile)
        return torch.vstack((out[:-1], alone))

    def work(tile: Tile) -> None:
        x, out = arrays(min(rows, max(1, PROBE_BYTES // outputs)))
        for matrix in timed:
            matmul.linear(x, matrix.weight, bias, out, tile)

    def candidate(tile: Tile) -> Candidate[Tensor]:
        seconds = stopwatch(stored.device, partial(work, tile))
        return Candidate(str(tile), partial(result, tile), seconds)

    # A tile much taller than the batch is mostly padding, and a much shorter one rereads weights.
    heights = range(min(rows // 4, 64), max(rows, 64) + 1)
    tiles = [tile for tile in tiles_for(weight, hopper) if tile.rows in heights]
    form = weight.format if isinstance(weight, Quantized) else "floats"
    subject = f"the product of {rows} rows of {dtype} and {outputs} x {inputs} {form}"
    winner = tuner.choose(subject, candidate(FIRST_TILE), [*map(candidate, tiles)], same_bits)
    return next(tile for tile in (FIRST_TILE, *tiles) if str(tile) == winner)


def _stored(weight: Weight) -> Tensor:
    return weight.codes if isinstance(weight, Quantized) else weight

"""Which kernel multiplies an FP8 matrix by activations that are rounded to FP8.

Whether they are rounded follows from the settings and the card, and is in the fingerprint. What is
chosen here, as a worker starts, changes at most the order of a sum. With `deterministic` it
changes no bit.
"""

import logging
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

import torch
from torch import Tensor

from kvrelay.kernels.quantized import Format, Quantized
from kvrelay.kernels.search import Candidate, objection
from kvrelay.kernels.torch_matrix import TorchMatrix
from kvrelay.kernels.triton import experts, fp8_matmul, matmul, trials
from kvrelay.kernels.triton.experts import Groups
from kvrelay.kernels.triton.fp8_matmul import Tile
from kvrelay.kernels.tuner import Tuner
from kvrelay.runtime.errors import StartupError

log = logging.getLogger(__name__)

STANDARD_TILE = Tile(64, 128, 4, 4)
TILES = {
    16: (Tile(64, 16, 4, 6),),
    64: (Tile(64, 64, 4, 5), Tile(64, 16, 4, 6)),
    256: (Tile(128, 128, 8, 4), Tile(64, 64, 4, 5)),
    2048: (Tile(128, 128, 8, 4),),
}
"""Those that challenge the standard one in batches of up to so many rows. The last has no end."""
_BATCHES = tuple(TILES)
_CHECKED_ROWS, _CHECKED_ROWS_PER_EXPERT = 128, 16
_MOST_COPIES = 16

_Kind = tuple[tuple[int, int], Format, bool]
"""A matrix's shape, its format, and whether it has a bias."""
_Product = Callable[[Tensor, TorchMatrix, Tensor], None]


class Fp8Products:
    """A matrix is widened, unless `prepare` has sent its kind to the tensor cores."""

    def __init__(self, device: torch.device, dtype: torch.dtype, deterministic: bool) -> None:
        self._device, self._dtype = device, dtype
        self._deterministic = deterministic
        self._tiles: dict[_Kind, list[Tile]] = {}
        """For each of `_BATCHES`. A kind that failed its check has none."""
        self._stacks: dict[_Kind, bool] = {}
        """Whether each kind of stacked experts passed its check."""
        self._built: set[tuple[_Kind, int, int]] = set()

    def prepare(self, matrix: TorchMatrix, stacked: int, tuner: Tuner) -> None:
        """For a matrix with `fp8_inputs`, which stacks so many experts or none.

        With `deterministic`, raises StartupError if this card's tensor cores give a wrong result.
        """
        kind = _kind(matrix)
        if not (fp8_matmul.runs_on(self._device) and fp8_matmul.takes(_codes(matrix).format)):
            return
        if stacked and kind not in self._stacks:
            self._stacks[kind] = self._check(matrix, stacked, tuner)
        elif not stacked and kind not in self._tiles:
            batches = _BATCHES if self._check(matrix, 0, tuner) else ()
            self._tiles[kind] = [self._choose_tile(matrix, rows, tuner) for rows in batches]

    def compile(self, matrix: TorchMatrix, out: Tensor) -> None:
        """Run its tiles into a row of the model's own width, so that no step waits for a build."""
        if (form := (_kind(matrix), out.stride(0), int(out.storage_offset()))) not in self._built:
            self._built.add(form)
            for tile in set(self._tiles.get(_kind(matrix), ())):
                _tensor_cores(tile, out.new_zeros(1, matrix.weight.shape[1]), matrix, out)

    def on_tensor_cores(self, matrix: TorchMatrix) -> bool:
        return bool(self._tiles.get(_kind(matrix)) or self._stacks.get(_kind(matrix)))

    def linear(self, x: Tensor, matrix: TorchMatrix, out: Tensor) -> None:
        """For a matrix with `fp8_inputs`, without those that are joined to it."""
        if tiles := self._tiles.get(_kind(matrix)):
            _tensor_cores(tiles[bisect_left(_BATCHES[:-1], len(x))], x, matrix, out)
        else:
            _widening(x, matrix, out)

    def grouped_linear(self, x: Tensor, stack: TorchMatrix, groups: Groups, out: Tensor) -> None:
        """An `experts.Product`, for a stack of any type."""
        if not stack.fp8_inputs:
            experts.multiply(x, stack, groups, out)
        elif self._stacks.get(_kind(stack)):
            _grouped_tensor_cores(x, stack, groups, out)
        else:
            _grouped_widening(x, stack, groups, out)

    def _check(self, matrix: TorchMatrix, stacked: int, tuner: Tuner) -> bool:
        """Whether the tensor cores agree with the product that widens, and are faster."""
        rows = stacked * _CHECKED_ROWS_PER_EXPERT or _CHECKED_ROWS
        old: _Product = _widening
        new = partial(_tensor_cores, STANDARD_TILE)
        if stacked:
            old, new = (
                partial(_spread_evenly, p) for p in (_grouped_widening, _grouped_tensor_cores)
            )
        candidate = self._candidates(matrix, rows, rows, matrix.weight.shape[0] // (stacked or 1))
        widening, tensor_cores = candidate("widening", old), candidate("tensor cores", new)
        subject = self._describe(matrix) + (f", {stacked} experts" if stacked else "")
        if self._deterministic:  # The two differ in their last bits, so the clock has no say.
            if reason := objection(tensor_cores, widening.result(), _close):
                raise StartupError(
                    f"this GPU's tensor cores fail the {subject} ({reason}): "
                    "give every worker --fp8-activations off"
                )
            return True
        winner = tuner.choose(subject, widening, [tensor_cores], _close, required=True)
        if winner == widening.name:
            log.warning("the %s widens its weights: --fp8-activations off is more exact", subject)
        return winner == tensor_cores.name

    def _choose_tile(self, matrix: TorchMatrix, rows: int, tuner: Tuner) -> Tile:
        compared_rows = trials.rows_to_compare(matrix.weight.shape, self._dtype)
        candidate = self._candidates(matrix, compared_rows, rows, matrix.weight.shape[0])
        tiles = (STANDARD_TILE, *TILES[rows]) if compared_rows else (STANDARD_TILE,)
        standard, *others = (candidate(str(t), partial(_tensor_cores, t)) for t in tiles)
        subject = f"{self._describe(matrix)}, {rows} rows"
        winner = tuner.choose(subject, standard, others, trials.same_bits)
        return next(tile for tile in tiles if str(tile) == winner)

    def _candidates(
        self, matrix: TorchMatrix, compared_rows: int, timed_rows: int, outputs: int
    ) -> Callable[[str, _Product], Candidate[Tensor]]:
        """Makes them on one probe, which takes no memory until one of them runs."""
        weight = _codes(matrix)

        @cache
        def probe() -> tuple[Tensor, list[TorchMatrix], Tensor]:
            """A step reads a matrix from memory, so there are more copies than L2 holds."""
            x = trials.noise((timed_rows, weight.inputs), self._dtype, self._device)
            more = min(trials.PROBE_BYTES // weight.codes.nbytes, _MOST_COPIES)
            copies = [replace(matrix, weight=weight.map_rows(torch.clone)) for _ in range(more)]
            return x, [matrix, *copies], x.new_empty(timed_rows, outputs)

        def candidate(name: str, product: _Product) -> Candidate[Tensor]:
            def result() -> Tensor:
                x = trials.noise((compared_rows, weight.inputs), self._dtype, self._device)
                product(x, matrix, found := x.new_full((compared_rows, outputs), torch.nan))
                return found

            def work() -> None:
                x, copies, out = probe()
                for copy in copies:
                    product(x, copy, out)

            return Candidate(name, result, trials.stopwatch(self._device, work))

        return candidate

    def _describe(self, matrix: TorchMatrix) -> str:
        (outputs, inputs), format, biased = _kind(matrix)
        scales = f"{format.groups} scales in {format.scale_dtype}{' and a bias' * biased}"
        return f"FP8 product of {outputs} x {inputs} with {scales}, in {self._dtype}"


def _close(expected: Tensor, found: Tensor) -> bool:
    """Several rows at a time, since all of a narrow matrix's outputs may be near zero in one."""
    width = _CHECKED_ROWS_PER_EXPERT * expected.shape[1]
    return trials.close(expected.view(-1, width), found.view(-1, width))


def _codes(matrix: TorchMatrix) -> Quantized:
    assert isinstance(matrix.weight, Quantized)
    return matrix.weight


def _kind(matrix: TorchMatrix) -> _Kind:
    return _codes(matrix).shape, _codes(matrix).format, matrix.bias is not None


def _widening(x: Tensor, matrix: TorchMatrix, out: Tensor) -> None:
    matmul.linear(fp8_matmul.round_activations(x), matrix.weight, matrix.bias, out)


def _tensor_cores(tile: Tile, x: Tensor, matrix: TorchMatrix, out: Tensor) -> None:
    fp8_matmul.linear(x, _codes(matrix), matrix.bias, out, tile)


def _grouped_widening(x: Tensor, stack: TorchMatrix, groups: Groups, out: Tensor) -> None:
    experts.multiply(fp8_matmul.round_activations(x), stack, groups, out)


def _grouped_tensor_cores(x: Tensor, stack: TorchMatrix, groups: Groups, out: Tensor) -> None:
    fp8_matmul.grouped_linear(x, _codes(stack), stack.bias, groups, out)


def _spread_evenly(product: experts.Product, x: Tensor, stack: TorchMatrix, out: Tensor) -> None:
    """Each expert takes as many of the rows."""
    pairs = torch.arange(len(x), dtype=torch.int32, device=x.device)
    members = pairs.view(-1, _CHECKED_ROWS_PER_EXPERT)
    product(x, stack, Groups(members, members.new_full((len(members),), members.shape[1])), out)

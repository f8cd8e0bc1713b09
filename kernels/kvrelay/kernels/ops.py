"""The ops from which every model is built. A backend brings its own three opaque types.

Ops write into arrays that the caller owns, and may run as late as the end of the enclosing
`queue()`. Activations are [rows, width]; a range of an array's rows is an array too.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, Literal, NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from kvrelay.kernels.chunks import Chunks, Weight
from kvrelay.kv.layout import KvCache

if TYPE_CHECKING:
    from kvrelay.kernels.sampling import Sampler

Floats = NDArray[np.float32]
Indices = NDArray[np.int32]
FixedPoint = Literal["int16", "int8"]
Reduce = Callable[[torch.Tensor], object]
"""Sums a tensor, in place, across the ranks that share a model."""

Array = TypeVar("Array")
Matrix = TypeVar("Matrix")
Paging = TypeVar("Paging")


@dataclass(frozen=True, slots=True)
class Placement:
    """Where a batch's rows belong. A sequence's rows are adjacent, and their positions ascend."""

    tables: Indices
    """[sequences, width]: block tables. Entries that no row needs name any valid block."""
    sequences: Indices
    """[rows]: which table."""
    positions: Indices
    """[rows]."""

    def select(self, rows: Indices) -> "Placement":
        return Placement(self.tables, self.sequences[rows], self.positions[rows])

    def by_group(self, groups: int) -> list["Placement"]:
        """From tables with an entry for each group of layers in each row, as a chunk has them.

        The results share one array of tables.
        """
        if groups == 1:
            return [self]
        count = len(self.tables)
        apart = np.ascontiguousarray(self.tables.reshape(count, -1, groups).transpose(2, 0, 1))
        tables = apart.reshape(groups * count, -1)
        firsts = range(0, len(tables), count)
        return [Placement(tables, self.sequences + first, self.positions) for first in firsts]


class StatePlacement(NamedTuple):
    """Where each sequence of a batch finds its recurrent state, and where it leaves it.

    A line is a row of the batch, and then the blocks for the state as it is before that row. A
    sequence reads its first line and writes its others, of which the last ends its rows. Blocks
    that are NO_BLOCK read as zeros, and are not written.
    """

    bounds: Indices
    """[sequences + 1]: where each sequence's lines start."""
    lines: Indices
    """[lines, 1 + the blocks of a state]."""


class DeltaWeights(NamedTuple, Generic[Array]):
    """Those of a Gated DeltaNet layer that are no matrices."""

    conv: Array
    """[taps, channels], the oldest tap first."""
    a_log: Array
    step_bias: Array
    """This and `a_log` have a number for each value head."""
    norm: Array
    eps: float


@dataclass(frozen=True, slots=True)
class Mixture:
    """How a layer's rows go through its experts, on one rank."""

    chosen: int
    """How many experts a row goes through: its highest scores, and the lower index among equals."""
    normalized: bool
    """Whether the softmax that weighs them is over the chosen scores alone, or over all."""
    held: range
    """This rank's experts. The others add nothing here."""
    width: int
    limit: float | None = None
    """None is silu(gate) * up. Otherwise gate * sigmoid(1.702 gate) * (up + 1), as in gpt-oss,
    with gate clamped from above and up from both sides."""

    def workspace_width(self, hidden_size: int) -> int:
        """Each choice's three results. The CPU may round two of them out, to panels of 32."""
        return self.chosen * (3 * self.width + hidden_size + 4 * 32)


class Backend(Protocol[Array, Matrix, Paging]):
    """One thread at a time may use a backend."""

    device: torch.device
    kv_dtype: torch.dtype
    threads: int
    """May be changed between two queues."""
    asynchronous: bool
    """Whether ops may still be running after their queue has ended, as on a GPU."""
    fixed_point: FixedPoint | None
    """The integers in which weights are multiplied, if any."""
    fp8_activations: bool
    """Whether a product with FP8 weights rounds its other operand too, as `fp8.py` says."""

    @property
    def description(self) -> str: ...

    def weight_bytes(self, dtype: torch.dtype) -> float:
        """What one weight of this type occupies once packed."""

    def pack(self, weight: Weight | Chunks, bias: torch.Tensor | None) -> Matrix:
        """Copy a linear layer's [outputs, inputs] weights. No reference to them is kept.

        Quantized weights stay so, and are widened in each product. `embed` does not take them.
        """

    def join(self, first: Matrix, others: Sequence[Matrix]) -> Matrix:
        """For `linear` alone: the outputs of matrices of different types, side by side."""

    def upload(self, values: Floats) -> Array:
        """Copy a norm's weights or a rotary table, which stay fp32."""

    def empty(self, rows: int, width: int) -> Array: ...

    def download(self, x: Array) -> Floats:
        """Read an array after its queue has ended. The result may be a view."""

    def page(self, cache: KvCache, placement: Placement) -> Paging:
        """Prepare a batch's addressing once for all layers."""

    def page_states(self, cache: KvCache, placement: StatePlacement) -> Any:
        """As `page`, for `delta_net`."""

    def sampler(self, vocab_size: int, max_rows: int, max_seqs: int) -> "Sampler":
        """For steps of about this many tokens and sequences. A larger one is still served."""

    def survives(self, error: Exception) -> bool:
        """Whether the backend can still be used after an op has raised this."""

    def queue(self) -> AbstractContextManager[object]:
        """Enclose ops. After an exception, those that have not run never will."""

    def embed(self, table: Matrix, ids: Indices, out: Array) -> None:
        """out[i] = row ids[i] of the weights."""

    def linear(self, x: Array, matrix: Matrix, out: Array) -> None: ...

    def add_rms_norm(
        self, residual: Array, delta: Array | None, weight: Array, eps: float, out: Array
    ) -> None:
        """residual += delta; out = norm(residual). `out` may be `delta`."""

    def scale(self, x: Array, factor: float) -> None:
        """x *= factor."""

    def silu_mul(self, gate_up: Array, out: Array) -> None:
        """out = silu(the left half of each row) * its right half."""

    def gelu_mul(self, gate_up: Array, out: Array) -> None:
        """As `silu_mul`, with GELU in its tanh form."""

    def rotate_and_store(
        self,
        qkv: Array,
        cos_sin: Array,
        q_norm: Array | None,
        k_norm: Array | None,
        eps: float,
        paging: Paging,
        layer: int,
        q: Array,
    ) -> None:
        """Norm and rotate each query and key head. Queries go to `q`, the rest to the cache.

        A row of `cos_sin` is n cosines, then n sines. They turn the pairs (i, i + n) of a head, and
        its dimensions from 2n on stay as they are. Stored numbers saturate. A NaN value is stored
        as 0 with a NaN key, so that it cannot reach an earlier position.
        """

    def attend(
        self,
        q: Array,
        paging: Paging,
        layer: int,
        window: int | None,
        scale: float,
        out: Array,
        sinks: Array | None = None,
    ) -> None:
        """Each row attends to its own position and those before it: at most `window` in all.

        `scale` multiplies the scores. The cache past a sequence's last row has no effect.
        `sinks` has one more score for each head, which takes its share of the softmax and has no
        value. It is not scaled.
        """

    def mix_experts(
        self,
        x: Array,
        scores: Array,
        gate_up: Matrix,
        down: Matrix,
        mixture: Mixture,
        workspace: Array,
        out: Array,
    ) -> None:
        """out = the weighted sum of each row's experts, added from the highest score down.

        The matrices are the held experts', stacked along the outputs. Only chosen experts are read.
        `scores` is [rows, all experts], and may be overwritten. `out` may be `x`.
        """

    def add_gated(self, x: Array, delta: Array, scores: Array) -> None:
        """x += sigmoid(scores) * delta, with one score for each row."""

    def delta_net(
        self,
        qkvz: Array,
        rates: Array,
        weights: DeltaWeights[Array],
        states: Any,
        layer: int,
        convolved: Array,
        out: Array,
    ) -> None:
        """Take each sequence's rows through its state, one by one and in fp32.

        A row of `qkvz` is every head's q, then k, v and z. One of `rates` is each value head's b,
        then its a. After a causal convolution and SiLU of q, k and v, for which `convolved` is
        working space, and with q and k of length 1, each value head's matrix S becomes

            S = S * exp(-exp(a_log) * softplus(a + step_bias))
            S = S + outer(k, sigmoid(b) * (v - k @ S))

        and out = norm(q @ S / sqrt(key_dim)) * silu(z).
        """

    def split_gates(self, gated: Array, head_dim: int, qkv: Array, gates: Array) -> None:
        """`gated` is like `qkv`, but each query head is followed by its gate."""

    def sigmoid_mul(self, x: Array, gates: Array) -> None:
        """x *= sigmoid(gates)."""

    def keep_rows(self, x: Array, rows: Indices) -> None:
        """Move these rows, which ascend, to the top of `x`."""

    def reduce(self, x: Array, across_ranks: Reduce) -> None:
        """Apply `across_ranks` to `x`, after the ops before this one and before those after."""


AnyBackend = Backend[Any, Any, Any]

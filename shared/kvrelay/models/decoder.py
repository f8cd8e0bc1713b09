"""The decoder that Llama, Mistral, Qwen2 and Qwen3 share, written in a backend's ops."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from kvrelay.kernels.ops import AnyBackend, Floats, Indices, Placement, Reduce
from kvrelay.loading.weights import EMBEDDING, HEAD, Weights
from kvrelay.models.config import Architecture
from kvrelay.models.rotary import Rotary

# Raise this when matrices come to be packed in another order: a worker may find an older one's.
PACKING_VERSION = 1
# Scoring a prompt needs logits for every row, so they are computed this many bytes at a time.
_LOGITS_BYTES = 32 << 20


@dataclass(frozen=True, slots=True)
class Batch:
    tokens: Indices
    """[rows]."""
    placement: Placement
    wanted: Indices
    """The rows whose logits are needed, ascending."""


class Inputs(NamedTuple):
    """A batch in the backend's own types."""

    tokens: Any
    cos_sin: Any
    paging: Any
    wanted: Any | None = None
    """None is every row."""
    wanted_paging: Any | None = None


@dataclass(frozen=True, slots=True)
class _Layer:
    """The backend's arrays and matrices."""

    attention_norm: Any
    qkv: Any
    q_norm: Any | None
    k_norm: Any | None
    output: Any
    mlp_norm: Any
    gate_up: Any
    down: Any


class _Activations(NamedTuple):
    """The backend's arrays, a row for each token. They are reused from step to step."""

    residual: Any
    hidden: Any
    """A sublayer's input, and then its output."""
    qkv: Any
    q: Any
    attended: Any
    gate_up: Any
    gated: Any

    def top(self, rows: int) -> "_Activations":
        return _Activations(*(array[:rows] for array in self))


def _widths(model: Architecture) -> tuple[int, ...]:
    """Of the fields of `_Activations`."""
    hidden, inner, q = model.hidden_size, model.intermediate_size, model.heads * model.head_dim
    return hidden, hidden, q + 2 * model.kv_heads * model.head_dim, q, q, 2 * inner, inner


def activation_bytes(model: Architecture, rows: int) -> int:
    return 4 * rows * sum(_widths(model)) + _LOGITS_BYTES


class Decoder:
    def __init__(
        self,
        model: Architecture,
        weights: Weights,
        ops: AnyBackend,
        rows: int,
        reduce: Reduce | None = None,
    ) -> None:
        """`rows` is the largest batch to prepare for. A larger one is still served.

        With `reduce`, `model` and `weights` are one rank's share of the heads and of the MLP.
        """
        self.model = model
        self.rotary = Rotary(model)
        self.sharded = reduce is not None
        self._reduce = reduce
        self._ops = ops
        self._embedding = ops.pack(weights.matrix(EMBEDDING), None)
        self._layers = [self._load_layer(weights, index) for index in range(model.layers)]
        self._norm = ops.upload(weights.read("model.norm.weight").numpy())
        self._head = ops.pack(weights.matrix(HEAD), None) if HEAD in weights else self._embedding
        # These are never replaced, since a CUDA graph holds their addresses.
        self._activations = self._allocate(rows)
        logit_rows = max(1, _LOGITS_BYTES // (4 * model.vocab_size))
        self._logits = ops.empty(min(rows, logit_rows), model.vocab_size)

    def forward(self, batch: Batch, cache: torch.Tensor) -> Any:
        """`compute` for a batch that the host knows in full."""
        ops, placement = self._ops, batch.placement
        inputs = Inputs(
            batch.tokens,
            ops.upload(self.rotary.cos_sin(placement.positions)),
            ops.page(cache, placement),
        )
        if len(batch.wanted) < len(batch.tokens):
            inputs = inputs._replace(
                wanted=batch.wanted, wanted_paging=ops.page(cache, placement.select(batch.wanted))
            )
        return self.compute(inputs)

    def compute(self, inputs: Inputs) -> Any:
        """Write the keys and values. Return the wanted rows' last states, valid until next time."""
        model, ops, eps = self.model, self._ops, self.model.norm_eps
        tokens, cos_sin, paging, wanted, wanted_paging = inputs
        fits = len(tokens) <= len(self._activations.hidden)
        x = self._activations.top(len(tokens)) if fits else self._allocate(len(tokens))

        with ops.queue():
            ops.embed(self._embedding, tokens, x.residual)
            for index, layer in enumerate(self._layers):
                delta = x.hidden if index else None
                ops.add_rms_norm(x.residual, delta, layer.attention_norm, eps, x.hidden)
                ops.linear(x.hidden, layer.qkv, x.qkv)
                ops.rotate_and_store(
                    x.qkv, cos_sin, layer.q_norm, layer.k_norm, eps, paging, index, x.q
                )
                if index == model.layers - 1 and wanted is not None:
                    # The cache is complete, so a row that needs no logits has nothing left to do.
                    if not len(wanted):
                        return x.hidden[:0]
                    ops.keep_rows(x.residual, wanted)
                    ops.keep_rows(x.q, wanted)
                    x, paging = x.top(len(wanted)), wanted_paging
                ops.attend(x.q, paging, index, model.windows[index], x.attended)
                self._project(x.attended, layer.output, x.hidden)
                ops.add_rms_norm(x.residual, x.hidden, layer.mlp_norm, eps, x.hidden)
                ops.linear(x.hidden, layer.gate_up, x.gate_up)
                ops.silu_mul(x.gate_up, x.gated)
                self._project(x.gated, layer.down, x.hidden)
            ops.add_rms_norm(x.residual, x.hidden, self._norm, eps, x.hidden)
        return x.hidden

    def states(self, rows: int) -> Any:
        """Where `compute` leaves its result, for a batch of a size that was prepared for."""
        return self._activations.hidden[:rows]

    def head(self, states: Any, logits: Any) -> None:
        with self._ops.queue():
            self._ops.linear(states, self._head, logits)

    def logits(self, states: Any) -> Iterator[Floats]:
        """[vocab_size] on the host for each row, valid until the next is asked for."""
        for first in range(0, len(states), len(self._logits)):
            rows = states[first : first + len(self._logits)]
            logits = self._logits[: len(rows)]
            self.head(rows, logits)
            yield from self._ops.download(logits)

    def _project(self, x: Any, matrix: Any, out: Any) -> None:
        """A linear layer whose inputs are divided among the ranks."""
        self._ops.linear(x, matrix, out)
        if self._reduce:
            self._ops.reduce(out, self._reduce)

    def _allocate(self, rows: int) -> _Activations:
        return _Activations(*(self._ops.empty(rows, width) for width in _widths(self.model)))

    def _load_layer(self, weights: Weights, index: int) -> _Layer:
        prefix = f"model.layers.{index}"

        def norm(module: str) -> Any:
            name = f"{prefix}.{module}.weight"
            return self._ops.upload(weights.read(name).numpy()) if name in weights else None

        def linear(*modules: str) -> Any:
            """Layers that read the same input become one, with their outputs side by side."""
            biases = [f"{prefix}.{module}.bias" for module in modules]
            bias = torch.cat([*map(weights.read, biases)]) if biases[0] in weights else None
            matrix = weights.matrix(*(f"{prefix}.{module}.weight" for module in modules))
            return self._ops.pack(matrix, bias)

        return _Layer(
            attention_norm=norm("input_layernorm"),
            qkv=linear("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
            q_norm=norm("self_attn.q_norm"),
            k_norm=norm("self_attn.k_norm"),
            output=linear("self_attn.o_proj"),
            mlp_norm=norm("post_attention_layernorm"),
            gate_up=linear("mlp.gate_proj", "mlp.up_proj"),
            down=linear("mlp.down_proj"),
        )

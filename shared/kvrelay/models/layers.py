"""The kinds of layer, written in a backend's ops. Each runs one kind of spec.

A layer reads the normed residual from `x.hidden`, and leaves its output there. Under tensor
parallelism that output is this rank's term of a sum. A layer takes its weights by slot, and learns
its rank's sizes from their shapes.
"""

from collections.abc import Mapping
from typing import Any

from kvrelay.kernels.ops import AnyBackend, Mixture
from kvrelay.models.spec import Attention, Experts, Mlp
from kvrelay.models.table import Shape, Shard

Buffer = tuple[str, int]
"""The name and width of an array that has a row for each token. Layers that name one share it."""


class Activations:
    """The backend's arrays for one forward pass."""

    def __init__(self, arrays: Mapping[Buffer, Any], hidden_size: int) -> None:
        self.arrays = arrays
        self.residual = arrays["residual", hidden_size]
        self.hidden = arrays["hidden", hidden_size]

    def top(self, rows: int) -> "Activations":
        arrays = {buffer: array[:rows] for buffer, array in self.arrays.items()}
        return Activations(arrays, self.hidden.shape[1])


class AttentionLayer:
    """Its slots are qkv and output, and optionally q_norm, k_norm and sinks."""

    @staticmethod
    def buffers(spec: Attention, shapes: Mapping[str, Shape]) -> tuple[Buffer, ...]:
        projected, queries = shapes["qkv"][0], shapes["output"][1]
        own = ("qkv", projected - spec.gated * queries), ("q", queries), ("attended", queries)
        return (*own, ("gated_qkv", projected), ("gates", queries)) if spec.gated else own

    def __init__(
        self,
        spec: Attention,
        ops: AnyBackend,
        weights: Mapping[str, Any],
        shapes: Mapping[str, Shape],
        *,
        kv_layer: int,
        norm_eps: float,
    ) -> None:
        self._ops = ops
        self._weights = weights
        self._norms = weights.get("q_norm"), weights.get("k_norm"), norm_eps
        self._kv_layer = kv_layer
        self._window = spec.window
        self._scale = spec.scale or spec.head_dim**-0.5
        self._head_dim = spec.head_dim
        self._qkv, self._q, self._attended, *gating = self.buffers(spec, shapes)
        self._gated_qkv = gating[0] if gating else None
        self._gates = gating[1] if gating else None

    def store(self, x: Activations, cos_sin: Any, paging: Any) -> None:
        """The first half: write every row's key and value to the cache."""
        ops, qkv, q = self._ops, x.arrays[self._qkv], x.arrays[self._q]
        projected = x.arrays[self._gated_qkv] if self._gated_qkv else qkv
        ops.linear(x.hidden, self._weights["qkv"], projected)
        if self._gates:
            ops.split_gates(projected, self._head_dim, qkv, x.arrays[self._gates])
        ops.rotate_and_store(qkv, cos_sin, *self._norms, paging, self._kv_layer, q)

    def keep_rows(self, x: Activations, rows: Any) -> None:
        """Between the halves: only these rows go on."""
        for buffer in filter(None, (self._q, self._gates)):
            self._ops.keep_rows(x.arrays[buffer], rows)

    def mix(self, x: Activations, paging: Any) -> None:
        ops, q, attended = self._ops, x.arrays[self._q], x.arrays[self._attended]
        sinks = self._weights.get("sinks")
        ops.attend(q, paging, self._kv_layer, self._window, self._scale, attended, sinks)
        if self._gates:
            ops.sigmoid_mul(attended, x.arrays[self._gates])
        ops.linear(attended, self._weights["output"], x.hidden)


class MlpLayer:
    """Its slots are gate_up and down."""

    @staticmethod
    def buffers(spec: Mlp, shapes: Mapping[str, Shape]) -> tuple[Buffer, ...]:
        return ("gate_up", shapes["gate_up"][0]), ("gated", shapes["down"][1])

    def __init__(
        self,
        spec: Mlp,
        ops: AnyBackend,
        weights: Mapping[str, Any],
        shapes: Mapping[str, Shape],
        shard: Shard,
    ) -> None:
        self._ops = ops
        self._weights = weights
        self._activate = ops.gelu_mul if spec.activation == "gelu" else ops.silu_mul
        self._gate_up, self._gated = self.buffers(spec, shapes)

    def run(self, x: Activations, out: Any) -> None:
        ops, gate_up, gated = self._ops, x.arrays[self._gate_up], x.arrays[self._gated]
        ops.linear(x.hidden, self._weights["gate_up"], gate_up)
        self._activate(gate_up, gated)
        ops.linear(gated, self._weights["down"], out)


class ExpertsLayer:
    """Its slots are router, experts_gate_up and experts_down.

    A shared expert has those of `MlpLayer`, and shared_gate.
    """

    @staticmethod
    def buffers(spec: Experts, shapes: Mapping[str, Shape]) -> tuple[Buffer, ...]:
        hidden = shapes["router"][1]
        workspace = _mixture(spec, Shard()).workspace_width(hidden)
        own = ("scores", spec.count), ("experts", workspace)
        if spec.shared is None:
            return own
        return *own, ("shared", hidden), ("shared_score", 1), *MlpLayer.buffers(spec.shared, shapes)

    def __init__(
        self,
        spec: Experts,
        ops: AnyBackend,
        weights: Mapping[str, Any],
        shapes: Mapping[str, Shape],
        shard: Shard,
    ) -> None:
        self._ops = ops
        self._weights = weights
        self._mixture = _mixture(spec, shard)
        self._buffers = self.buffers(spec, shapes)
        self._shared = spec.shared and MlpLayer(spec.shared, ops, weights, shapes, shard)

    def run(self, x: Activations, out: Any) -> None:
        ops, weights = self._ops, self._weights
        scores, workspace, *for_shared = (x.arrays[buffer] for buffer in self._buffers[:4])
        if self._shared:  # First, since `out` may be the input.
            shared, shared_score = for_shared
            self._shared.run(x, shared)
            ops.linear(x.hidden, weights["shared_gate"], shared_score)
        ops.linear(x.hidden, weights["router"], scores)
        stacks = weights["experts_gate_up"], weights["experts_down"]
        ops.mix_experts(x.hidden, scores, *stacks, self._mixture, workspace, out)
        if self._shared:
            ops.add_gated(out, *for_shared)


def _mixture(spec: Experts, shard: Shard) -> Mixture:
    return Mixture(spec.chosen, spec.normalized, shard.part(spec.count), spec.width, spec.limit)


FeedForward = MlpLayer | ExpertsLayer

FEED_FORWARDS: dict[type, Any] = {Mlp: MlpLayer, Experts: ExpertsLayer}

"""The Gated DeltaNet layer. Like those of layers.py, it is written in a backend's ops."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from kvrelay.kernels.ops import AnyBackend, DeltaWeights
from kvrelay.models.layers import Activations, Buffer
from kvrelay.models.spec import DeltaNet
from kvrelay.models.table import Shape


class DeltaNetLayer:
    """Its slots are qkvz, rates, conv, a_log, step_bias, head_norm and output."""

    @staticmethod
    def buffers(spec: DeltaNet, shapes: Mapping[str, Shape]) -> tuple[Buffer, ...]:
        projected, values = shapes["qkvz"][0], shapes["output"][1]
        rates, convolved = ("rates", shapes["rates"][0]), ("convolved", projected - values)
        return ("qkvz", projected), rates, convolved, ("attended", values)

    def __init__(
        self,
        spec: DeltaNet,
        ops: AnyBackend,
        weights: Mapping[str, Any],
        shapes: Mapping[str, Shape],
        *,
        kv_layer: int,
        norm_eps: float,
    ) -> None:
        """`kv_layer` counts the recurrent layers alone."""
        self._ops = ops
        self._weights = weights
        self._layer = kv_layer
        self._buffers = self.buffers(spec, shapes)
        conv = np.ascontiguousarray(ops.download(weights["conv"]).reshape(-1, spec.taps).T)
        vectors = weights["a_log"], weights["step_bias"], weights["head_norm"]
        self._vectors = DeltaWeights(ops.upload(conv), *vectors, norm_eps)

    def store(self, x: Activations, cos_sin: None, states: Any) -> None:
        """The first half: take every row through the state."""
        ops, (qkvz, rates, convolved, read) = self._ops, (x.arrays[b] for b in self._buffers)
        ops.linear(x.hidden, self._weights["qkvz"], qkvz)
        ops.linear(x.hidden, self._weights["rates"], rates)
        ops.delta_net(qkvz, rates, self._vectors, states, self._layer, convolved, read)

    def keep_rows(self, x: Activations, rows: Any) -> None:
        """Between the halves: only these rows go on."""
        self._ops.keep_rows(x.arrays[self._buffers[-1]], rows)

    def mix(self, x: Activations, states: Any) -> None:
        self._ops.linear(x.arrays[self._buffers[-1]], self._weights["output"], x.hidden)

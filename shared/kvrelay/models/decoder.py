"""Any family's forward pass: the embedding, each layer's mixer and feed-forward, and the head."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from kvrelay.kernels.ops import AnyBackend, Indices, Placement, Reduce
from kvrelay.kernels.sampling import fill_in
from kvrelay.kv.layout import KvCache
from kvrelay.models.layers import (
    FEED_FORWARDS,
    MIXERS,
    Activations,
    AttentionLayer,
    Buffer,
    FeedForward,
)
from kvrelay.models.rotary import Rotary
from kvrelay.models.spec import ModelSpec
from kvrelay.models.table import WHOLE, Shape, Shard

_T = TypeVar("_T")


@dataclass(frozen=True, slots=True)
class Rows:
    """The tokens of one forward pass, on the host."""

    tokens: Indices
    """[rows]. A negative one is a stand-in: see `kernels/sampling.py`."""
    placement: Placement
    rotary_rows: Indices
    """[rows]: where each token's angles are in a `Rotary`. Without LongRoPE, its position."""
    wanted: Indices
    """The rows whose logits are needed, ascending."""


class Inputs(NamedTuple):
    """`Rows` in the backend's own types."""

    tokens: Any
    cos_sin: list[Any]
    """From each of the decoder's `rotaries`."""
    paging: Any
    wanted: Any | None = None
    """None is every row."""
    wanted_paging: Any | None = None


class _Layer(NamedTuple):
    mixer_norm: Any
    mixer: AttentionLayer
    rotary: int
    feed_forward_norm: Any
    feed_forward: FeedForward
    mixer_output_norm: Any | None
    feed_forward_output_norm: Any | None


def buffers(spec: ModelSpec, shapes: Mapping[str, Shape]) -> list[Buffer]:
    """The activations of a rank whose matrices have these shapes."""
    found = [("residual", spec.hidden_size), ("hidden", spec.hidden_size)]
    for index, layer in enumerate(spec.layers):
        own = _of_layer(shapes, index)
        found += MIXERS[type(layer.mixer)].buffers(own)
        found += FEED_FORWARDS[type(layer.feed_forward)].buffers(layer.feed_forward, own)
    return list(dict.fromkeys(found))


class Decoder:
    def __init__(
        self,
        spec: ModelSpec,
        ops: AnyBackend,
        weights: Mapping[str, Any],
        shapes: Mapping[str, Shape],
        max_rows: int,
        reduce: Reduce | None = None,
        shard: Shard = WHOLE,
    ) -> None:
        """`weights` are packed, by slot, and `shapes` are those of the matrices among them.

        `max_rows` is the largest batch to prepare for. A larger one is still served.
        """
        self.spec = spec
        self.sharded = reduce is not None
        self._reduce = reduce
        self._ops = ops
        self._embedding, self._norm = weights["embedding"], weights["norm"]
        self._head = weights.get("head", self._embedding)
        ropes = list(dict.fromkeys(attention.rope for attention in spec.attention))
        self.rotaries = [Rotary(rope, spec.attention[0].head_dim) for rope in ropes]
        self._layers = []
        for index, layer in enumerate(spec.layers):
            own, own_shapes = _of_layer(weights, index), _of_layer(shapes, index)
            mixer = MIXERS[type(layer.mixer)](
                layer.mixer, ops, own, own_shapes, kv_layer=index, norm_eps=spec.norm_eps
            )
            feed_forward = FEED_FORWARDS[type(layer.feed_forward)](
                layer.feed_forward, ops, own, own_shapes, shard
            )
            rotary = ropes.index(layer.mixer.rope)
            self._layers.append(
                _Layer(
                    own["mixer_norm"],
                    mixer,
                    rotary,
                    own["feed_forward_norm"],
                    feed_forward,
                    own.get("mixer_output_norm"),
                    own.get("feed_forward_output_norm"),
                )
            )
        self._buffers = buffers(spec, shapes)
        # These are never replaced, since a CUDA graph holds their addresses.
        self._activations = self._allocate(max_rows)

    def forward(self, rows: Rows, cache: KvCache, drawn_before: Indices | None) -> Any:
        """Upload the rows and `compute` them. A GPU's steps come by `runner/graphs.py` instead."""
        ops, placement = self._ops, rows.placement
        inputs = Inputs(
            rows.tokens if drawn_before is None else fill_in(rows.tokens, drawn_before),
            [ops.upload(rotary.cos_sin(rows.rotary_rows)) for rotary in self.rotaries],
            ops.page(cache, placement),
        )
        if len(rows.wanted) < len(rows.tokens):
            wanted_paging = ops.page(cache, placement.select(rows.wanted))
            inputs = inputs._replace(wanted=rows.wanted, wanted_paging=wanted_paging)
        return self.compute(inputs)

    def compute(self, inputs: Inputs) -> Any:
        """Write the keys and values. Return the wanted rows' last states, valid until next time."""
        ops, eps, last = self._ops, self.spec.norm_eps, self._layers[-1]
        tokens, cos_sin, paging, wanted, wanted_paging = inputs
        fits = len(tokens) <= len(self._activations.hidden)
        x = self._activations.top(len(tokens)) if fits else self._allocate(len(tokens))

        with ops.queue():
            ops.embed(self._embedding, tokens, x.residual)
            self._scale(x.residual, self.spec.embedding_scale)
            delta = None
            for layer in self._layers:
                ops.add_rms_norm(x.residual, delta, layer.mixer_norm, eps, x.hidden)
                layer.mixer.store(x, cos_sin[layer.rotary], paging)
                if layer is last and wanted is not None:
                    # The cache is complete, so a row that needs no logits has nothing left to do.
                    if not len(wanted):
                        return x.hidden[:0]
                    ops.keep_rows(x.residual, wanted)
                    layer.mixer.keep_rows(x, wanted)
                    x, paging = x.top(len(wanted)), wanted_paging
                layer.mixer.mix(x, paging)
                delta = self._sum_output(x, layer.mixer_output_norm)
                ops.add_rms_norm(x.residual, delta, layer.feed_forward_norm, eps, x.hidden)
                layer.feed_forward.run(x, x.hidden)
                delta = self._sum_output(x, layer.feed_forward_output_norm)
            ops.add_rms_norm(x.residual, delta, self._norm, eps, x.hidden)
        return x.hidden

    def states(self, rows: int) -> Any:
        """Where `compute` leaves its result, for a batch of a size that was prepared for."""
        return self._activations.hidden[:rows]

    def head(self, states: Any, logits: Any) -> None:
        with self._ops.queue():
            self._ops.linear(states, self._head, logits)
            self._scale(logits, self.spec.logit_scale)

    def _sum_output(self, x: Activations, norm: Any | None) -> Any:
        """Turn this rank's term of a layer's output into what is added to the residual."""
        if self._reduce:
            self._ops.reduce(x.hidden, self._reduce)
        if norm is not None:
            self._ops.add_rms_norm(x.hidden, None, norm, self.spec.norm_eps, x.hidden)
        self._scale(x.hidden, self.spec.residual_scale)
        return x.hidden

    def _scale(self, array: Any, factor: float) -> None:
        if factor != 1:
            self._ops.scale(array, factor)

    def _allocate(self, rows: int) -> Activations:
        arrays = {buffer: self._ops.empty(rows, buffer[1]) for buffer in self._buffers}
        return Activations(arrays, self.spec.hidden_size)


def _of_layer(by_slot: Mapping[str, _T], index: int) -> dict[str, _T]:
    prefix = f"{index}."
    return {
        slot.removeprefix(prefix): value
        for slot, value in by_slot.items()
        if slot.startswith(prefix)
    }

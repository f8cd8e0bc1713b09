"""Any family's forward pass: the embedding, each layer's mixer and feed-forward, and the head."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple, TypeVar

from kvrelay.kernels.ops import AnyBackend, Indices, Placement, Reduce, StatePlacement
from kvrelay.kernels.sampling import fill_in
from kvrelay.kv.layout import KvCache
from kvrelay.models.delta_net import DeltaNetLayer
from kvrelay.models.groups import group_layers
from kvrelay.models.layers import (
    FEED_FORWARDS,
    Activations,
    AttentionLayer,
    Buffer,
    FeedForward,
)
from kvrelay.models.rotary import Rotary
from kvrelay.models.spec import Attention, DeltaNet, ModelSpec
from kvrelay.models.table import WHOLE, Shape, Shard

_T = TypeVar("_T")
_MIXERS: dict[type, Any] = {Attention: AttentionLayer, DeltaNet: DeltaNetLayer}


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
    states: StatePlacement | None = None
    """For a model with recurrent layers."""


class Inputs(NamedTuple):
    """`Rows` in the backend's own types."""

    tokens: Any
    cos_sin: list[Any]
    """From each of the decoder's `rotaries`."""
    pagings: list[Any]
    """For each group of attention layers, and then for the recurrent state if there is one."""
    wanted: Any | None = None
    """None is every row."""
    wanted_paging: Any | None = None
    """For the last layer's group."""


class _Layer(NamedTuple):
    mixer_norm: Any
    mixer: AttentionLayer | DeltaNetLayer
    paging: int
    rotary: int | None
    feed_forward_norm: Any
    feed_forward: FeedForward
    mixer_output_norm: Any | None
    feed_forward_output_norm: Any | None


def buffers(spec: ModelSpec, shapes: Mapping[str, Shape]) -> list[Buffer]:
    """The activations of a rank whose matrices have these shapes."""
    found = [("residual", spec.hidden_size), ("hidden", spec.hidden_size)]
    for index, layer in enumerate(spec.layers):
        own = _of_layer(shapes, index)
        found += _MIXERS[type(layer.mixer)].buffers(layer.mixer, own)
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
        self.sums_per_pass = 2 * len(spec.layers) * self.sharded
        self.sums_launched = 0
        """Across ranks, by all passes so far."""
        self._reduce = reduce
        self._ops = ops
        self._embedding, self._norm = weights["embedding"], weights["norm"]
        self._head = weights.get("head", self._embedding)
        ropes = list(dict.fromkeys(attention.rope for attention in spec.attention))
        self.rotaries = [Rotary(rope, spec.attention[0].head_dim) for rope in ropes]
        groups = group_layers(spec)
        self._groups = len(groups.windows)
        self.last_group = groups.places[-1][0]
        places, state_layers = iter(groups.places), count()
        self._layers = []
        for index, layer in enumerate(spec.layers):
            own, own_shapes = _of_layer(weights, index), _of_layer(shapes, index)
            if isinstance(layer.mixer, Attention):
                (paging, kv_layer), rotary = next(places), ropes.index(layer.mixer.rope)
            else:
                paging, kv_layer, rotary = self._groups, next(state_layers), None
            mixer = _MIXERS[type(layer.mixer)](
                layer.mixer, ops, own, own_shapes, kv_layer=kv_layer, norm_eps=spec.norm_eps
            )
            feed_forward = FEED_FORWARDS[type(layer.feed_forward)](
                layer.feed_forward, ops, own, own_shapes, shard
            )
            self._layers.append(
                _Layer(
                    own["mixer_norm"],
                    mixer,
                    paging,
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
        ops, placements = self._ops, rows.placement.by_group(self._groups)
        inputs = Inputs(
            rows.tokens if drawn_before is None else fill_in(rows.tokens, drawn_before),
            [ops.upload(rotary.cos_sin(rows.rotary_rows)) for rotary in self.rotaries],
            [ops.page(cache, placement) for placement in placements],
        )
        if rows.states:
            inputs.pagings.append(ops.page_states(cache, rows.states))
        if len(rows.wanted) < len(rows.tokens):
            wanted_paging = ops.page(cache, placements[self.last_group].select(rows.wanted))
            inputs = inputs._replace(wanted=rows.wanted, wanted_paging=wanted_paging)
        return self.compute(inputs)

    def compute(self, inputs: Inputs) -> Any:
        """Write the KV and the states. Return the wanted rows' outputs, valid until next time."""
        ops, eps, last = self._ops, self.spec.norm_eps, self._layers[-1]
        tokens, cos_sin, pagings, wanted, wanted_paging = inputs
        fits = len(tokens) <= len(self._activations.hidden)
        x = self._activations.top(len(tokens)) if fits else self._allocate(len(tokens))

        with ops.queue():
            ops.embed(self._embedding, tokens, x.residual)
            self._scale(x.residual, self.spec.embedding_scale)
            delta = None
            for layer in self._layers:
                ops.add_rms_norm(x.residual, delta, layer.mixer_norm, eps, x.hidden)
                angles: Any = None if layer.rotary is None else cos_sin[layer.rotary]
                paging = pagings[layer.paging]
                layer.mixer.store(x, angles, paging)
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

    def sum_across_ranks(self, term: Any) -> None:
        if self._reduce:
            self._ops.reduce(term, self._reduce)
            self.sums_launched += 1

    def _sum_output(self, x: Activations, norm: Any | None) -> Any:
        """Turn this rank's term of a layer's output into what is added to the residual."""
        self.sum_across_ranks(x.hidden)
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

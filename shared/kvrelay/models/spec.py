"""What a model computes. With its weights, a spec decides every logit.

Sizes are those of the whole model, however many ranks share it. A spec is part of a worker's
fingerprint, less the fields that have their defaults. So give a new field the default that leaves
older models as they were, and do not rename a field or a class.
"""

from typing import Annotated, Literal

from msgspec import Meta, Struct

Size = Annotated[int, Meta(ge=1, le=2**31 - 1)]
ExpertCount = Annotated[int, Meta(ge=1, le=4096)]
Positive = Annotated[float, Meta(gt=0)]


class _Spec(Struct, frozen=True, omit_defaults=True, tag=True, tag_field="kind"):
    pass


class LinearScaling(_Spec, frozen=True):
    """Slows down every rotary frequency alike."""

    factor: Positive


class Llama3Scaling(_Spec, frozen=True):
    """Llama 3.1's way to a longer context: it slows down the slow rotary frequencies."""

    factor: Positive
    low_freq_factor: Positive
    high_freq_factor: Positive
    original_max_position_embeddings: Size


class YarnScaling(_Spec, frozen=True):
    """YaRN also slows down the slow frequencies, and sharpens attention to make up for it."""

    factor: Positive
    attention_factor: Positive
    original_max_position_embeddings: Size
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    truncate: bool = True


class LongRopeScaling(_Spec, frozen=True):
    """A divisor for each frequency. A sequence longer than the original context takes the long
    ones, at all of its positions.
    """

    short_factor: tuple[Positive, ...]
    long_factor: tuple[Positive, ...]
    attention_factor: Positive
    original_max_position_embeddings: Size


class Rope(_Spec, frozen=True):
    """Rotary position embedding."""

    theta: float
    dims: int
    """How many of a head's leading dimensions are rotated."""
    scaling: LinearScaling | Llama3Scaling | YarnScaling | LongRopeScaling | None = None


class Attention(_Spec, frozen=True):
    heads: int
    kv_heads: int
    head_dim: int
    rope: Rope | None
    window: int | None = None
    """How many positions a token attends to, itself included. None is all."""
    scale: float | None = None
    """Multiplies the scores. None is 1 / sqrt(head_dim)."""
    gated: bool = False
    """Whether each query head comes with a gate, whose sigmoid multiplies the head's result."""


class DeltaNet(_Spec, frozen=True):
    """Gated DeltaNet. In place of KV it keeps a state: a matrix for each value head."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int
    """The width of its convolution, in tokens."""


class Mlp(_Spec, frozen=True):
    """down(activation(gate(x)) * up(x))."""

    width: int
    activation: Literal["silu", "gelu"] = "silu"


class Experts(_Spec, frozen=True):
    """A router scores `count` MLPs for each token, and the best are added by their softmax."""

    count: int
    chosen: int
    width: int
    normalized: bool = True
    """Whether that softmax is over the chosen scores alone, or over all."""
    limit: float | None = None
    """Where gpt-oss's activation clamps. None is the activation of `Mlp`."""
    shared: Mlp | None = None
    """An expert that every token goes through, weighed by the sigmoid of a score of its own."""


class Layer(_Spec, frozen=True):
    """Each of the two reads the normed residual, and its output is added to the residual.

    That output is normed first, if the table has a norm for it.
    """

    mixer: Attention | DeltaNet
    feed_forward: Mlp | Experts


class ModelSpec(_Spec, frozen=True):
    vocab_size: int
    hidden_size: int
    layers: tuple[Layer, ...]
    norm_eps: float
    tied_head: bool
    """Whether the embedding table also gives the logits."""
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    """Multiplies the output of each mixer and feed-forward."""
    logit_scale: float = 1.0

    @property
    def attention(self) -> tuple[Attention, ...]:
        """The layers that keep keys and values. All have the same kv_heads and head_dim."""
        return tuple(layer.mixer for layer in self.layers if isinstance(layer.mixer, Attention))

    @property
    def recurrent(self) -> tuple[DeltaNet, ...]:
        """The layers that keep a state. All are alike."""
        return tuple(layer.mixer for layer in self.layers if isinstance(layer.mixer, DeltaNet))

    @property
    def is_plain(self) -> bool:
        """Whether the first release could describe it. Then its blocks keep that format."""
        first, mlp = self.attention[0], self.layers[0].feed_forward
        if first.rope is None or not isinstance(first.rope.scaling, Llama3Scaling | None):
            return False
        rope = Rope(first.rope.theta, first.head_dim, first.rope.scaling)
        sizes = first.heads, first.kv_heads, first.head_dim
        layers = tuple(
            Layer(Attention(*sizes, rope, each.window), Mlp(mlp.width)) for each in self.attention
        )
        return self == ModelSpec(
            self.vocab_size, self.hidden_size, layers, self.norm_eps, self.tied_head
        )

    @property
    def long_rope_after(self) -> int | None:
        """With LongRoPE, the length past which a sequence's keys are rotated differently."""
        for attention in self.attention:
            if attention.rope and isinstance(attention.rope.scaling, LongRopeScaling):
                return attention.rope.scaling.original_max_position_embeddings
        return None

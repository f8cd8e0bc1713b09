"""The plain decoder from which every family departs.

A family is a subclass. Its fields are keys of config.json, with the defaults that transformers
gives them; a worker cannot ask transformers itself, whose import would double its start-up time.
Its methods turn those fields into a spec and a table, and it overrides only those that differ.
"""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar

from msgspec import Meta, Struct

from kvrelay.models.families.rope import parse_rope
from kvrelay.models.spec import (
    Attention,
    DeltaNet,
    Experts,
    Layer,
    Mlp,
    ModelSpec,
    Positive,
    Rope,
    Size,
    YarnScaling,
)
from kvrelay.models.table import Parameter, Units, linear, norm
from kvrelay.runtime.errors import unsupported

Window = Annotated[int, Meta(ge=0, le=2**31 - 1)] | None


class Family(Struct, kw_only=True):
    architecture: ClassVar[str]
    """The class that config.json names under `architectures`."""
    partial_rotary: ClassVar[bool] = False
    """Whether a rope may leave some of a head's dimensions alone."""
    norms_plus_one: ClassVar[bool] = False
    """Whether the norms of the residual multiply by 1 + their weights."""
    overflows_float16: ClassVar[bool] = False
    """Whether the trained models' activations pass 65,504."""

    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Annotated[int, Meta(ge=1, le=4096)]
    num_attention_heads: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    max_position_embeddings: Size = 2048
    hidden_act: str = "silu"
    rms_norm_eps: Annotated[float, Meta(ge=0)] = 1e-6
    tie_word_embeddings: bool = False
    layer_types: list[str] | None = None
    quantization_config: dict[str, Any] | None = None
    eos_token_id: int | list[int] | None = None
    # Transformers 5 writes the first of each of these groups, and transformers 4 the others.
    rope_parameters: dict[str, Any] | None = None
    rope_theta: Positive | None = None
    rope_scaling: dict[str, Any] | None = None
    partial_rotary_factor: float | None = None
    dtype: str | None = None
    torch_dtype: str | None = None

    # The spec.

    def spec(self) -> ModelSpec:
        indices = range(self.num_hidden_layers)
        layers = tuple(Layer(self.mixer(index), self.feed_forward(index)) for index in indices)
        return ModelSpec(
            self.vocab_size, self.hidden_size, layers, self.rms_norm_eps, self.tie_word_embeddings
        )

    def mixer(self, index: int) -> Attention | DeltaNet:
        return self.attention(index)

    def attention(self, index: int) -> Attention:
        heads, kv_heads = self.heads.count, self.kv_heads.count
        if heads % kv_heads:
            raise unsupported(f"num_key_value_heads {kv_heads}", f": it must divide {heads} heads")
        if self.head_size == 0 or self.head_size % 2:
            raise unsupported(f"head_dim {self.head_size}", ": it must be even")
        return Attention(heads, kv_heads, self.head_size, self.rope(index), self.window_of(index))

    def feed_forward(self, index: int) -> Mlp | Experts:
        if self.hidden_act not in ("silu", "swish"):
            raise unsupported(f"hidden_act {self.hidden_act}")
        return Mlp(self.intermediate_size)

    def rope(self, index: int) -> Rope | None:
        rope = parse_rope(self.rope_fields(index), self.head_size, self.max_position_embeddings)
        if rope.dims < self.head_size and not self.partial_rotary:
            raise unsupported(f"partial_rotary_factor {rope.dims / self.head_size:g}")
        return rope

    def rope_fields(self, index: int) -> dict[str, Any]:
        """A layer's `rope_parameters`, as transformers 5 would write them."""
        older = {"rope_theta": self.rope_theta, "partial_rotary_factor": self.partial_rotary_factor}
        return older | (self.rope_scaling or self.rope_parameters or {})

    def window(self) -> int | None:
        """Of the layers that slide."""
        return None

    def slides(self, index: int) -> bool:
        """Whether a layer has the window, if the config has no `layer_types`."""
        return True

    def max_positions(self) -> int:
        # Model cards tell users to add YaRN to a config, and not to raise its context as well.
        stretched = [
            int(min(yarn.factor * yarn.original_max_position_embeddings, 2**31 - 1))
            for rope in map(self.rope, range(self.num_hidden_layers))
            if rope and isinstance(yarn := rope.scaling, YarnScaling)
        ]
        return max([self.max_position_embeddings, *stretched])

    def window_of(self, index: int) -> int | None:
        window = self.window()
        if window == 0:
            raise unsupported("sliding_window 0")
        if self.layer_types is None:
            return window if self.slides(index) else None
        if len(self.layer_types) != self.num_hidden_layers:
            raise unsupported("layer_types", f": it must have {self.num_hidden_layers} entries")
        kind = self.layer_types[index]
        if kind == "full_attention":
            return None
        if kind != "sliding_attention" or window is None:
            raise unsupported(f"layer_types entry {kind}", "" if window else " without a window")
        return window

    # The table. `models/layers.py` says which slots each kind of layer reads.

    def table(self) -> Iterator[Parameter]:
        hidden = self.hidden_size
        yield from linear("model.embed_tokens", "embedding", self.vocab_size, hidden)
        for index in range(self.num_hidden_layers):
            for parameter in self.layer_table(index):
                yield parameter.within(f"model.layers.{index}", str(index))
        yield norm("model.norm", "norm", hidden, plus_one=self.norms_plus_one)
        # Listed even if it is tied, since some tied checkpoints store it.
        yield from linear("lm_head", "head", self.vocab_size, hidden)

    def layer_table(self, index: int) -> Iterator[Parameter]:
        hidden, plus_one = self.hidden_size, self.norms_plus_one
        yield norm("input_layernorm", "mixer_norm", hidden, plus_one=plus_one)
        yield from self.mixer_table(index)
        yield norm("post_attention_layernorm", "feed_forward_norm", hidden, plus_one=plus_one)
        yield from self.feed_forward_table(index)

    def mixer_table(self, index: int) -> Iterator[Parameter]:
        return self.attention_table()

    def feed_forward_table(self, index: int) -> Iterator[Parameter]:
        return self.mlp_table()

    def attention_table(
        self, *, qkv_bias: bool = False, output_bias: bool = False, queries: Units | None = None
    ) -> Iterator[Parameter]:
        hidden, q, kv = self.hidden_size, (self.heads,), (self.kv_heads,)
        yield from linear(
            "self_attn.q_proj", "qkv", (queries or self.heads,), hidden, bias=qkv_bias
        )
        yield from linear("self_attn.k_proj", "qkv", kv, hidden, bias=qkv_bias)
        yield from linear("self_attn.v_proj", "qkv", kv, hidden, bias=qkv_bias)
        yield from linear("self_attn.o_proj", "output", hidden, q, bias=output_bias)

    def mlp_table(self, *, bias: bool = False) -> Iterator[Parameter]:
        hidden, inner = self.hidden_size, (self.neurons,)
        yield from linear("mlp.gate_proj", "gate_up", inner, hidden, bias=bias)
        yield from linear("mlp.up_proj", "gate_up", inner, hidden, bias=bias)
        yield from linear("mlp.down_proj", "down", hidden, inner, bias=bias)

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def heads(self) -> Units:
        return Units("num_attention_heads", self.num_attention_heads, self.head_size)

    @property
    def kv_heads(self) -> Units:
        count = self.num_key_value_heads or self.num_attention_heads
        return Units("num_key_value_heads", count, self.head_size, shareable=True)

    @property
    def neurons(self) -> Units:
        return Units("intermediate_size", self.intermediate_size)

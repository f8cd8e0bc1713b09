"""Gemma 3: GELU, a norm on each side of each half of a layer, and one rope for the sliding layers
and another for the full ones.
"""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar

from msgspec import Meta, convert
from msgspec.structs import replace

from kvrelay.models.families.base import Family, Window
from kvrelay.models.spec import Attention, Mlp, ModelSpec, Positive, Size
from kvrelay.models.table import Parameter, norm
from kvrelay.runtime.errors import unsupported


class Gemma3(Family, kw_only=True):
    architecture: ClassVar[str] = "Gemma3ForCausalLM"
    norms_plus_one: ClassVar[bool] = True
    overflows_float16: ClassVar[bool] = True

    # The published wrappers leave out every size that has its default.
    vocab_size: Size = 262_208
    hidden_size: Size = 2304
    intermediate_size: Size = 9216
    num_hidden_layers: Annotated[int, Meta(ge=1, le=4096)] = 26
    num_attention_heads: Size = 8
    num_key_value_heads: Size | None = 4
    head_dim: Size | None = 256
    max_position_embeddings: Size = 131_072
    tie_word_embeddings: bool = True
    eos_token_id: int | list[int] | None = 1
    hidden_activation: str = "gelu_pytorch_tanh"
    attention_bias: bool = False
    query_pre_attn_scalar: Positive = 256
    sliding_window: Window = 4096
    sliding_window_pattern: Size = 6
    rope_theta: Positive | None = 1e6
    rope_local_base_freq: Positive = 1e4

    def spec(self) -> ModelSpec:
        return replace(super().spec(), embedding_scale=self.hidden_size**0.5)

    def attention(self, index: int) -> Attention:
        return replace(super().attention(index), scale=self.query_pre_attn_scalar**-0.5)

    def feed_forward(self, index: int) -> Mlp:
        if self.hidden_activation != "gelu_pytorch_tanh":
            raise unsupported(f"hidden_activation {self.hidden_activation}")
        return Mlp(self.intermediate_size, activation="gelu")

    def rope_fields(self, index: int) -> dict[str, Any]:
        by_type = convert(self.rope_parameters or {}, dict[str, dict[str, Any] | None])
        if self.window_of(index):
            local = {"rope_theta": self.rope_local_base_freq}
            return local | (by_type.get("sliding_attention") or {})
        full = (by_type.get("full_attention") or {}) | (self.rope_scaling or {})
        return {"rope_theta": self.rope_theta} | full

    def window(self) -> int | None:
        return self.sliding_window

    def slides(self, index: int) -> bool:
        return (index + 1) % self.sliding_window_pattern != 0

    def layer_table(self, index: int) -> Iterator[Parameter]:
        bias = self.attention_bias
        yield from self.attention_table(qkv_bias=bias, output_bias=bias)
        yield from self.mlp_table()
        for module, slot, width in (
            ("input_layernorm", "mixer_norm", self.hidden_size),
            ("self_attn.q_norm", "q_norm", self.head_size),
            ("self_attn.k_norm", "k_norm", self.head_size),
            ("post_attention_layernorm", "mixer_output_norm", self.hidden_size),
            ("pre_feedforward_layernorm", "feed_forward_norm", self.hidden_size),
            ("post_feedforward_layernorm", "feed_forward_output_norm", self.hidden_size),
        ):
            yield norm(module, slot, width, plus_one=True)

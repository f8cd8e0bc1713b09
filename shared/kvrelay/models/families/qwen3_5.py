"""Qwen3.5: Gated DeltaNet on most layers, gated attention on the rest, and norms of 1 + weight."""

from collections.abc import Iterator
from dataclasses import replace as replace_units
from typing import Annotated, Any, ClassVar

from msgspec import Meta
from msgspec.structs import replace

from kvrelay.models.families.base import Family
from kvrelay.models.families.experts import checked, router_table, stacked_table
from kvrelay.models.spec import Attention, DeltaNet, ExpertCount, Experts, Mlp, ModelSpec, Size
from kvrelay.models.table import Parameter, Units, linear, norm
from kvrelay.runtime.errors import unsupported

_HeadSize = Annotated[int, Meta(ge=1, le=1024)]


class Qwen35(Family, kw_only=True):
    architecture: ClassVar[str] = "Qwen3_5ForCausalLM"
    partial_rotary: ClassVar[bool] = True
    norms_plus_one: ClassVar[bool] = True

    head_dim: Size | None = 256
    num_key_value_heads: Size | None = 4
    max_position_embeddings: Size = 32768
    partial_rotary_factor: float | None = 0.25
    attention_bias: bool = False
    full_attention_interval: Size = 4
    output_gate_type: str | None = None
    linear_num_key_heads: Size = 16
    linear_num_value_heads: Size = 32
    linear_key_head_dim: _HeadSize = 128
    linear_value_head_dim: _HeadSize = 128
    linear_conv_kernel_dim: Annotated[int, Meta(ge=1, le=16)] = 4

    def spec(self) -> ModelSpec:
        spec = super().spec()
        if not spec.attention:
            raise unsupported("layer_types", ": at least one layer must be full_attention")
        if self.output_gate_type not in (None, "silu", "swish"):
            raise unsupported(f"output_gate_type {self.output_gate_type}", ": it must be swish")
        return spec

    def mixer(self, index: int) -> Attention | DeltaNet:
        if not self._is_recurrent(index):
            return replace(self.attention(index), gated=True)
        keys, values = self.linear_num_key_heads, self.linear_num_value_heads
        if values % keys:
            raise unsupported(f"linear_num_key_heads {keys}", f": it must divide {values} heads")
        sizes = self.linear_key_head_dim, self.linear_value_head_dim, self.linear_conv_kernel_dim
        return DeltaNet(keys, values, *sizes)

    def rope_fields(self, index: int) -> dict[str, Any]:
        # M-RoPE's three axes all have the token's position when there is only text.
        fields = super().rope_fields(index)
        return {key: value for key, value in fields.items() if not key.startswith("mrope_")}

    def mixer_table(self, index: int) -> Iterator[Parameter]:
        mixer = self.mixer(index)
        if isinstance(mixer, DeltaNet):
            yield from self._delta_net_table(mixer)
            return
        bias, with_gates = self.attention_bias, replace_units(self.heads, width=2 * self.head_size)
        yield from self.attention_table(qkv_bias=bias, output_bias=bias, queries=with_gates)
        for name in ("q_norm", "k_norm"):
            yield norm(f"self_attn.{name}", name, self.head_size, plus_one=True)

    def _delta_net_table(self, net: DeltaNet) -> Iterator[Parameter]:
        """Ranks divide the key heads, and each key head's value heads go with it."""
        hidden, each = self.hidden_size, net.value_heads // net.key_heads
        keys, values, rates = (
            Units("linear_num_key_heads", net.key_heads, width)
            for width in (net.key_dim, each * net.value_dim, each)
        )
        channels = keys, keys, values
        yield from linear("linear_attn.in_proj_qkv", "qkvz", channels, hidden)
        yield from linear("linear_attn.in_proj_z", "qkvz", (values,), hidden)
        yield from linear("linear_attn.in_proj_b", "rates", (rates,), hidden)
        yield from linear("linear_attn.in_proj_a", "rates", (rates,), hidden)
        yield Parameter("linear_attn.conv1d.weight", "conv", "bias", (channels, 1, net.taps))
        yield Parameter("linear_attn.A_log", "a_log", "bias", ((rates,),))
        yield Parameter("linear_attn.dt_bias", "step_bias", "bias", ((rates,),))
        yield norm("linear_attn.norm", "head_norm", net.value_dim)
        yield from linear("linear_attn.out_proj", "output", hidden, (values,))

    def _is_recurrent(self, index: int) -> bool:
        if self.layer_types is None:
            return (index + 1) % self.full_attention_interval != 0
        return self.layer_types[index : index + 1] == ["linear_attention"]


class Qwen35Moe(Qwen35, kw_only=True):
    architecture: ClassVar[str] = "Qwen3_5MoeForCausalLM"

    intermediate_size: Size = 1
    """Unused: no layer is dense."""
    num_key_value_heads: Size | None = 2
    num_experts: ExpertCount = 256
    num_experts_per_tok: ExpertCount = 8
    moe_intermediate_size: Size = 512
    shared_expert_intermediate_size: Size = 512

    def feed_forward(self, index: int) -> Experts:
        super().feed_forward(index)  # It refuses another activation.
        sizes = self.num_experts, self.num_experts_per_tok, self.moe_intermediate_size
        return checked(Experts(*sizes, shared=Mlp(self.shared_expert_intermediate_size)))

    def feed_forward_table(self, index: int) -> Iterator[Parameter]:
        experts, hidden = self.feed_forward(index), self.hidden_size
        inner = (Units("shared_expert_intermediate_size", self.shared_expert_intermediate_size),)
        yield from router_table("mlp.gate", experts, hidden)
        names = "mlp.experts.gate_up_proj", "mlp.experts.down_proj"
        yield from stacked_table(*names, experts, hidden)
        yield from linear("mlp.shared_expert.gate_proj", "gate_up", inner, hidden)
        yield from linear("mlp.shared_expert.up_proj", "gate_up", inner, hidden)
        yield from linear("mlp.shared_expert.down_proj", "down", hidden, inner)
        yield from linear("mlp.shared_expert_gate", "shared_gate", 1, hidden)

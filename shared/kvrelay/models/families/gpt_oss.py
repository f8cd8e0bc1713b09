"""OpenAI's gpt-oss: experts with biases and a clamped activation, attention sinks, and a window on
every other layer.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any, ClassVar

from msgspec import Meta

from kvrelay.models.families.base import Family, Window
from kvrelay.models.families.experts import checked, router_table, stacked_table
from kvrelay.models.spec import ExpertCount, Experts, Positive, Size
from kvrelay.models.table import Parameter
from kvrelay.runtime.errors import unsupported

_ALPHA = 1.702
"""The slope of the activation's sigmoid, which the kernels have built in."""
_YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "original_max_position_embeddings": 4096,
    "truncate": False,
}


class GptOss(Family, kw_only=True):
    architecture: ClassVar[str] = "GptOssForCausalLM"

    num_key_value_heads: Size | None = 8
    head_dim: Size | None = 64
    max_position_embeddings: Size = 131_072
    rms_norm_eps: Annotated[float, Meta(ge=0)] = 1e-5
    rope_theta: Positive | None = 150_000.0
    attention_bias: bool = True
    sliding_window: Window = 128
    num_local_experts: ExpertCount = 128
    num_experts_per_tok: ExpertCount = 4
    swiglu_alpha: float = _ALPHA
    swiglu_limit: Positive = 7.0

    def rope_fields(self, index: int) -> dict[str, Any]:
        fields = super().rope_fields(index)
        return fields if self.rope_scaling or self.rope_parameters else fields | _YARN

    def window(self) -> int | None:
        return self.sliding_window

    def slides(self, index: int) -> bool:
        return index % 2 == 0

    def feed_forward(self, index: int) -> Experts:
        if self.swiglu_alpha != _ALPHA:
            raise unsupported(f"swiglu_alpha {self.swiglu_alpha}", f": it must be {_ALPHA}")
        count, chosen = self.num_local_experts, self.num_experts_per_tok
        return checked(Experts(count, chosen, self.intermediate_size, limit=self.swiglu_limit))

    def mixer_table(self, index: int) -> Iterator[Parameter]:
        bias = self.attention_bias
        yield from self.attention_table(qkv_bias=bias, output_bias=bias)
        yield Parameter("self_attn.sinks", "sinks", "bias", ((replace(self.heads, width=1),),))

    def feed_forward_table(self, index: int) -> Iterator[Parameter]:
        experts, hidden = self.feed_forward(index), self.hidden_size
        yield from router_table("mlp.router", experts, hidden, bias=True)
        names = "mlp.experts.gate_up_proj", "mlp.experts.down_proj"
        yield from stacked_table(*names, experts, hidden, as_gpt_oss=True)

"""Qwen3: each query and key head is normed before it is rotated."""

from collections.abc import Iterator
from typing import ClassVar

from kvrelay.models.families.qwen2 import Qwen2
from kvrelay.models.spec import Size
from kvrelay.models.table import Parameter, norm


class Qwen3(Qwen2, kw_only=True):
    architecture: ClassVar[str] = "Qwen3ForCausalLM"

    head_dim: Size | None = 128
    attention_bias: bool = False

    def mixer_table(self, index: int) -> Iterator[Parameter]:
        bias = self.attention_bias
        yield from self.attention_table(qkv_bias=bias, output_bias=bias)
        yield norm("self_attn.q_norm", "q_norm", self.head_size)
        yield norm("self_attn.k_norm", "k_norm", self.head_size)

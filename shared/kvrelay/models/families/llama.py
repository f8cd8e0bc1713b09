"""Llama 1 to 3, and the many models that share their layout."""

from collections.abc import Iterator
from typing import ClassVar

from kvrelay.models.families.base import Family
from kvrelay.models.table import Parameter


class Llama(Family, kw_only=True):
    architecture: ClassVar[str] = "LlamaForCausalLM"

    eos_token_id: int | list[int] | None = 2
    attention_bias: bool = False
    mlp_bias: bool = False

    def mixer_table(self, index: int) -> Iterator[Parameter]:
        return self.attention_table(qkv_bias=self.attention_bias, output_bias=self.attention_bias)

    def feed_forward_table(self, index: int) -> Iterator[Parameter]:
        return self.mlp_table(bias=self.mlp_bias)

"""Qwen2 and 2.5: biases on queries, keys and values, and an optional window on the upper layers."""

from collections.abc import Iterator
from typing import ClassVar

from kvrelay.models.families.base import Family, Window
from kvrelay.models.spec import Size
from kvrelay.models.table import Parameter


class Qwen2(Family, kw_only=True):
    architecture: ClassVar[str] = "Qwen2ForCausalLM"

    max_position_embeddings: Size = 32768
    num_key_value_heads: Size | None = 32
    use_sliding_window: bool = False
    sliding_window: Window = 4096
    max_window_layers: int = 28

    def window(self) -> int | None:
        return self.sliding_window if self.use_sliding_window else None

    def slides(self, index: int) -> bool:
        return index >= self.max_window_layers

    def mixer_table(self, index: int) -> Iterator[Parameter]:
        return self.attention_table(qkv_bias=True)

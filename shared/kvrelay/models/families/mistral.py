"""Mistral: every layer may have a sliding window."""

from typing import ClassVar

from kvrelay.models.families.base import Family, Window
from kvrelay.models.spec import Size


class Mistral(Family, kw_only=True):
    architecture: ClassVar[str] = "MistralForCausalLM"

    max_position_embeddings: Size = 131072
    num_key_value_heads: Size | None = 8
    eos_token_id: int | list[int] | None = 2
    sliding_window: Window = 4096

    def window(self) -> int | None:
        return self.sliding_window

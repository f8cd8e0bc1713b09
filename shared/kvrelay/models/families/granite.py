"""IBM's Granite: Llama with four multipliers."""

from typing import ClassVar

from msgspec.structs import replace

from kvrelay.models.families.llama import Llama
from kvrelay.models.spec import Attention, ModelSpec, Positive


class Granite(Llama, kw_only=True):
    architecture: ClassVar[str] = "GraniteForCausalLM"

    embedding_multiplier: Positive = 1.0
    attention_multiplier: Positive = 1.0
    residual_multiplier: Positive = 1.0
    logits_scaling: Positive = 1.0

    def spec(self) -> ModelSpec:
        return replace(
            super().spec(),
            embedding_scale=self.embedding_multiplier,
            residual_scale=self.residual_multiplier,
            logit_scale=1 / self.logits_scaling,
        )

    def attention(self, index: int) -> Attention:
        return replace(super().attention(index), scale=self.attention_multiplier)

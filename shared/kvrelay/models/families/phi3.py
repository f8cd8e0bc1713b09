"""Phi-3, 3.5 and 4: matrices that are stored fused, partial rotary embedding and LongRoPE."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar

from msgspec import Meta

from kvrelay.models.families.base import Family, Window
from kvrelay.models.spec import Size
from kvrelay.models.table import Parameter, linear


class Phi3(Family, kw_only=True):
    architecture: ClassVar[str] = "Phi3ForCausalLM"
    partial_rotary: ClassVar[bool] = True

    max_position_embeddings: Size = 4096
    original_max_position_embeddings: Size = 4096
    rms_norm_eps: Annotated[float, Meta(ge=0)] = 1e-5
    eos_token_id: int | list[int] | None = 32000
    sliding_window: Window = None

    def rope_fields(self, index: int) -> dict[str, Any]:
        fields = super().rope_fields(index)
        # Early checkpoints have two other names for LongRoPE.
        if fields.get("rope_type", fields.get("type")) in ("su", "yarn"):
            fields["rope_type"] = "longrope"
        return fields | {"original_max_position_embeddings": self.original_max_position_embeddings}

    def window(self) -> int | None:
        return self.sliding_window

    def mixer_table(self, index: int) -> Iterator[Parameter]:
        qkv = self.heads, self.kv_heads, self.kv_heads
        yield from linear("self_attn.qkv_proj", "qkv", qkv, self.hidden_size)
        yield from linear("self_attn.o_proj", "output", self.hidden_size, (self.heads,))

    def feed_forward_table(self, index: int) -> Iterator[Parameter]:
        gate_up = self.neurons, self.neurons
        yield from linear("mlp.gate_up_proj", "gate_up", gate_up, self.hidden_size)
        yield from linear("mlp.down_proj", "down", self.hidden_size, (self.neurons,))

"""SmolLM3: Llama, but some layers have no rotary embedding, and those may have a window."""

from typing import ClassVar

from kvrelay.models.families.base import Window
from kvrelay.models.families.llama import Llama
from kvrelay.models.spec import Positive, Rope, Size
from kvrelay.runtime.errors import unsupported


class SmolLm3(Llama, kw_only=True):
    architecture: ClassVar[str] = "SmolLM3ForCausalLM"

    max_position_embeddings: Size = 32768
    num_key_value_heads: Size | None = 4
    eos_token_id: int | list[int] | None = 128001
    tie_word_embeddings: bool = True
    rope_theta: Positive | None = 2e6
    use_sliding_window: bool = False
    sliding_window: Window = None
    no_rope_layers: list[int] | None = None
    """Despite its name, 1 for a layer that has a rope."""
    no_rope_layer_interval: Size = 4

    def rope(self, index: int) -> Rope | None:
        return super().rope(index) if self._rotates(index) else None

    def window(self) -> int | None:
        return self.sliding_window if self.use_sliding_window else None

    def slides(self, index: int) -> bool:
        return not self._rotates(index)

    def _rotates(self, index: int) -> bool:
        if self.no_rope_layers is None:
            return (index + 1) % self.no_rope_layer_interval != 0
        if len(self.no_rope_layers) < self.num_hidden_layers:
            raise unsupported("no_rope_layers", f": it must have {self.num_hidden_layers} entries")
        return bool(self.no_rope_layers[index])

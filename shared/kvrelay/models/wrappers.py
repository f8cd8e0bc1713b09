"""The text model inside a checkpoint that also has a vision encoder, or layers that draft tokens.

Only the text model is served. These functions present it as if it had been saved by itself.
"""

import re
from dataclasses import dataclass
from typing import Any

import msgspec

_UNUSED = re.compile(
    r"(model\.)?(language_model\.)?(vision_tower|multi_modal_projector|visual|mtp)\."
)
# Transformers 4 nested a whole causal model. Transformers 5 nests its trunk, beside the head.
# Some of its releases save Qwen3.5 with the trunk nested three deep, and the vision encoder one.
_NESTED_MODEL = re.compile(r"^(model\.)?language_model\.(?=model\.|lm_head\.)")
_NESTED_TRUNK = re.compile(r"^(model\.)?(language_model\.)+")
_OUTER_KEYS = (
    "dtype",
    "torch_dtype",
    "eos_token_id",
    "tie_word_embeddings",
    "quantization",
    "quantization_config",
)
"""Where a wrapper's config has one of these, it overrides that of the text model."""


@dataclass(frozen=True, slots=True)
class Wrapper:
    architecture: str
    """The class that config.json names under `architectures`."""
    text_type: str
    """The `model_type` of its `text_config`."""

    def text_config(self, config: dict[str, Any]) -> dict[str, Any]:
        text = msgspec.convert(config.get("text_config") or {}, dict[str, Any])
        outer = {key: config[key] for key in _OUTER_KEYS if config.get(key) is not None}
        return text | outer | {"model_type": self.text_type, "architectures": None}


def table_name(stored_name: str) -> str | None:
    """A stored tensor's name in a family's table. None if it is no part of the text model."""
    if _UNUSED.match(stored_name):
        return None
    return _NESTED_TRUNK.sub("model.", _NESTED_MODEL.sub("", stored_name))

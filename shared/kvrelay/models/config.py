"""Reads a model's config.json and generation_config.json, or refuses the model by name."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from kvrelay.models.families import FAMILIES, WRAPPERS
from kvrelay.models.families.base import Family
from kvrelay.models.quantization import Quantization, parse_quantization
from kvrelay.models.spec import ModelSpec
from kvrelay.models.table import Parameter
from kvrelay.runtime.errors import StartupError, unsupported
from kvrelay.runtime.files import read_json

# Keys that change the arithmetic. One that is set is refused, unless the family has a field for it.
_SIGNIFICANT_KEYS = (
    "quantization",
    "num_experts",
    "num_local_experts",
    "rope_interleaved",
    "dual_chunk_attention_config",
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "use_bidirectional_attention",
)


class SamplingDefaults(Struct, frozen=True):
    """What generation_config.json recommends. None where it says nothing."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None


class _GenerationConfig(SamplingDefaults, frozen=True):
    eos_token_id: int | list[int] | None = None


@dataclass(frozen=True, slots=True)
class ModelCard:
    """All that a frontend needs to know of a model."""

    vocab_size: int
    max_positions: int
    eos_token_ids: tuple[int, ...]
    sampling_defaults: SamplingDefaults

    def context_len(self, max_model_len: int | None) -> int:
        if max_model_len is not None and max_model_len > self.max_positions:
            raise StartupError(
                f"--max-model-len {max_model_len} is above the model's limit "
                f"of {self.max_positions} tokens"
            )
        return max_model_len or self.max_positions


@dataclass(frozen=True, slots=True)
class ModelConfig:
    card: ModelCard
    spec: ModelSpec
    table: tuple[Parameter, ...]
    dtype: str | None
    """The type that the config declares. The tensors themselves have the last word."""
    overflows_float16: bool = False
    quantization: Quantization | None = None


def read_config(folder: Path) -> ModelConfig:
    raw, generation = read_json(folder / "config.json"), _read_generation_config(folder)
    try:
        family = _parse(raw)
        spec, card = family.spec(), _card(family, generation)
        quantization = parse_quantization(family.quantization_config)
    except msgspec.ValidationError as error:
        raise StartupError(f"{folder / 'config.json'} is invalid: {error}") from error
    dtype = family.dtype or family.torch_dtype
    table = tuple(family.table())
    return ModelConfig(card, spec, table, dtype, family.overflows_float16, quantization)


def _read_generation_config(folder: Path) -> _GenerationConfig:
    file = folder / "generation_config.json"
    try:
        return msgspec.convert(read_json(file, optional=True), _GenerationConfig)
    except msgspec.ValidationError as error:
        raise StartupError(f"{file} is invalid: {error}") from error


def _parse(raw: dict[str, Any]) -> Family:
    model_type = str(raw.get("model_type"))
    classes = msgspec.convert(raw.get("architectures") or [], list[str])
    wrapper = WRAPPERS.get(model_type)
    if wrapper and (not classes or wrapper.architecture in classes):
        return _parse(wrapper.text_config(raw))
    family = FAMILIES.get(model_type)
    if family is None or (classes and family.architecture not in classes):
        name = f"{', '.join(classes)} (model_type {model_type})" if classes else model_type
        known = ", ".join(each.architecture for each in (FAMILIES | WRAPPERS).values())
        raise unsupported(f"architecture {name}", f": use {known}")
    for key in _SIGNIFICANT_KEYS:
        if raw.get(key) and key not in family.__struct_fields__:
            raise unsupported(key)
    return msgspec.convert(raw, family)


def _card(family: Family, generation: _GenerationConfig) -> ModelCard:
    eos: set[int] = set()
    for ids in (family.eos_token_id, generation.eos_token_id):
        eos.update([ids] if isinstance(ids, int) else ids or [])
    return ModelCard(
        vocab_size=family.vocab_size,
        max_positions=family.max_positions(),
        eos_token_ids=tuple(sorted(i for i in eos if 0 <= i < family.vocab_size)),
        sampling_defaults=SamplingDefaults(
            *(getattr(generation, name) for name in SamplingDefaults.__struct_fields__)
        ),
    )

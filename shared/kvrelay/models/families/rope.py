"""Reads a config's `rope_parameters`, filling in what transformers would."""

import math
from typing import Annotated, Any

from msgspec import Meta, Struct, convert

from kvrelay.models.spec import (
    LinearScaling,
    Llama3Scaling,
    LongRopeScaling,
    Positive,
    Rope,
    Size,
    YarnScaling,
)
from kvrelay.runtime.errors import unsupported


class _Common(Struct):
    original_max_position_embeddings: Size
    rope_theta: Positive = 1e4
    partial_rotary_factor: Annotated[float, Meta(gt=0, le=1)] = 1.0
    factor: Positive | None = None
    mscale: float = 0.0
    mscale_all_dim: float = 0.0


def parse_rope(fields: dict[str, Any], head_dim: int, max_positions: int) -> Rope:
    if any(isinstance(value, dict) for value in fields.values()):
        raise unsupported("rope_parameters by layer type")
    given = {key: value for key, value in fields.items() if value is not None}
    given.setdefault("original_max_position_embeddings", max_positions)
    common = convert(given, _Common)
    dims = int(head_dim * common.partial_rotary_factor)
    if dims == 0 or dims % 2:
        fraction = common.partial_rotary_factor
        raise unsupported(f"partial_rotary_factor {fraction}", f": it rotates {dims} dimensions")
    factor = common.factor or max_positions / common.original_max_position_embeddings

    match given.get("rope_type", given.get("type", "default")):
        case "default":
            return Rope(common.rope_theta, dims)
        case "linear":
            return Rope(common.rope_theta, dims, convert(given, LinearScaling))
        case "llama3":
            return Rope(common.rope_theta, dims, _llama3(given))
        case "yarn":
            return Rope(common.rope_theta, dims, _yarn(given, common, factor))
        case "longrope":
            return Rope(common.rope_theta, dims, _long_rope(given, common, factor, dims))
        case kind:
            raise unsupported(
                f"rope_type {kind}", ": use default, linear, llama3, yarn or longrope"
            )


def _llama3(given: dict[str, Any]) -> Llama3Scaling:
    scaling = convert(given, Llama3Scaling)
    if scaling.high_freq_factor < scaling.low_freq_factor:
        raise unsupported("high_freq_factor", ": it is below low_freq_factor")
    return scaling


def _yarn(given: dict[str, Any], common: _Common, factor: float) -> YarnScaling:
    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    if common.rope_theta <= 1:
        raise unsupported(f"rope_theta {common.rope_theta}", ": YaRN needs one above 1")
    weighted = common.mscale and common.mscale_all_dim
    usual = gain(common.mscale) / gain(common.mscale_all_dim) if weighted else gain(1)
    return convert({"factor": factor, "attention_factor": usual} | given, YarnScaling)


def _long_rope(given: dict[str, Any], common: _Common, factor: float, dims: int) -> LongRopeScaling:
    original = max(common.original_max_position_embeddings, 2)
    usual = math.sqrt(1 + math.log(max(factor, 1)) / math.log(original))
    scaling = convert({"attention_factor": usual} | given, LongRopeScaling)
    for name in ("short_factor", "long_factor"):
        if len(getattr(scaling, name)) != dims // 2:
            raise unsupported(name, f": it must have {dims // 2} entries")
    return scaling

"""Reads a config's `quantization_config`, or refuses it by name.

The config says how to read a quantized module's tensors. Which modules are quantized is up to the
tensors themselves; only made-up weights go by the config for that. The settings decide how
activations and KV are rounded, so what a config says of them is ignored.
"""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from kvrelay.models.spec import Size
from kvrelay.models.wrappers import table_name
from kvrelay.runtime.errors import StartupError, unsupported

Storage = Literal["fp8", "mxfp4", "awq", "gptq", "gptq_v2", "pack-quantized"]
"""A way to lay a matrix out in tensors. Each has a reader in `loading/formats`."""

_GroupSize = Annotated[int, Meta(ge=-1, le=2**31 - 1)]
"""Below 1, all the inputs are one group."""
_SUPPORTED = (
    "fp8 (E4M3), mxfp4, awq (4-bit, gemm), gptq (4-bit), and compressed-tensors "
    "(8-bit float-quantized or 4-bit pack-quantized)"
)


@dataclass(frozen=True, slots=True)
class Scheme:
    storage: Storage
    group_size: int | None = None
    """How many inputs share a scale. None is all."""
    block_rows: int | None = None
    """How many outputs share a scale, if they are scaled in blocks."""
    targets: tuple[str, ...] = (".*",)
    """Regular expressions for the starts of modules' names."""
    symmetric: bool = True
    """If not, a format in which zero points are optional must have them."""


@dataclass(frozen=True, slots=True)
class Quantization:
    schemes: tuple[Scheme, ...]
    skipped: tuple[str, ...] = ()
    """Like `Scheme.targets`."""

    def scheme_of(self, module: str) -> Scheme | None:
        """What the config claims for a linear module."""

        def among(patterns: Iterable[str]) -> bool:
            return any(re.match(pattern, module) for pattern in patterns)

        if among(self.skipped):
            return None
        return next((scheme for scheme in self.schemes if among(scheme.targets)), None)


def parse_quantization(fields: dict[str, Any] | None) -> Quantization | None:
    """May raise StartupError, or msgspec's ValidationError."""
    if not fields:
        return None
    method = str(fields.get("quant_method")).lower()
    if method not in _METHODS:
        raise _refuse(method if fields.get("quant_method") else "config without a quant_method")
    found = _METHODS[method](fields)
    for pattern in (*found.skipped, *(p for scheme in found.schemes for p in scheme.targets)):
        try:
            re.compile(pattern)
        except re.error as error:
            raise unsupported(f"quantization pattern {pattern!r}", f": {error}") from error
    return found


def _refuse(what: str) -> StartupError:
    return unsupported(f"quantization {what}", f": use {_SUPPORTED}")


def _require(method: str, key: str, value: object, *allowed: object) -> None:
    if value not in allowed:
        raise _refuse(f"{method} with {key} {value}")


def _containing(names: list[str] | None) -> tuple[str, ...]:
    """Most configs name modules by a part of their names, with a star for any layer."""
    parts = (_literal(name).replace(r"\*", ".*") for name in names or [])
    return tuple(rf"(.*\.)?{part}(\.|$)" for part in parts)


def _literal(module: str) -> str:
    """A pattern for a module's name in the table, which has no vision wrapper around it."""
    return re.escape(table_name(module) or module)


class _Plain(Struct):
    modules_to_not_convert: list[str] | None = None
    ignored_layers: list[str] | None = None

    @property
    def skipped(self) -> tuple[str, ...]:
        return _containing(self.modules_to_not_convert) + _containing(self.ignored_layers)


class _Fp8(_Plain):
    fmt: str = "e4m3"
    weight_block_size: tuple[Size, Size] | None = None


def _fp8(fields: dict[str, Any]) -> Quantization:
    config = msgspec.convert(fields, _Fp8)
    _require("fp8", "fmt", config.fmt.lower(), "e4m3")
    _require("fp8", "expert_dtype", fields.get("expert_dtype"), None, "fp8")
    rows, columns = config.weight_block_size or (None, None)
    return Quantization((Scheme("fp8", columns, rows),), config.skipped)


def _mxfp4(fields: dict[str, Any]) -> Quantization:
    scheme = Scheme("mxfp4", 32, targets=_containing(["experts"]))
    return Quantization((scheme,), msgspec.convert(fields, _Plain).skipped)


class _Integers(_Plain):
    bits: float = 4
    group_size: _GroupSize = 128

    @property
    def group(self) -> int | None:
        return self.group_size if self.group_size > 0 else None


def _layout_key(fields: dict[str, Any], *keys: str) -> tuple[str, str | None]:
    """The first of several names for one setting that is set, and its value."""
    key = next((key for key in keys if fields.get(key)), None)
    return (key, str(fields[key]).lower()) if key else (keys[0], None)


def _awq(fields: dict[str, Any]) -> Quantization:
    config = msgspec.convert(fields, _Integers)
    _require("awq", "bits", f"{config.bits:g}", "4")
    _require("awq", *_layout_key(fields, "version", "format"), None, "gemm")
    _require("awq", "zero_point", fields.get("zero_point", True), True)
    if fields.get("backend") == "llm-awq":
        raise _refuse("awq with backend llm-awq")
    return Quantization((Scheme("awq", config.group),), config.skipped)


class _Gptq(_Integers):
    dynamic: dict[str, dict[str, Any]] | None = None
    """By a regular expression: other settings after `+:`, or no quantization after `-:`."""


def _gptq(fields: dict[str, Any]) -> Quantization:
    config = msgspec.convert(fields, _Gptq)
    key, layout = _layout_key(fields, "checkpoint_format", "format")
    _require("gptq", key, layout, None, "gptq", "gptq_v2")
    _require("gptq", "is_marlin_format", fields.get("is_marlin_format"), None, False)
    _require("gptq", "pack_dtype", fields.get("pack_dtype"), None, "int32")
    _require("gptq", "rotation", fields.get("rotation"), None)
    storage: Storage = "gptq_v2" if layout == "gptq_v2" else "gptq"
    schemes, skipped = [], list(config.skipped)
    for pattern, changes in (*(config.dynamic or {}).items(), (".*", {})):
        if pattern.startswith("-:"):
            skipped.append(pattern[2:])
            continue
        own = msgspec.convert(fields | changes, _Integers)
        _require("gptq", "bits", f"{own.bits:g}", "4")
        schemes.append(Scheme(storage, own.group, targets=(pattern.removeprefix("+:"),)))
    return Quantization(tuple(schemes), tuple(skipped))


class _CompressedWeights(Struct):
    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: _GroupSize | None = None
    block_structure: tuple[Size, Size] | None = None


class _CompressedGroup(Struct):
    targets: list[str] = []
    weights: _CompressedWeights | None = None
    format: str | None = None


class _Compressed(Struct):
    format: str | None = None
    config_groups: dict[str, _CompressedGroup] | None = None
    ignore: list[str] | None = None
    sparsity_config: dict[str, Any] | None = None
    transform_config: dict[str, Any] | None = None


def _compressed_tensors(fields: dict[str, Any]) -> Quantization:
    method, config = "compressed-tensors", msgspec.convert(fields, _Compressed)
    if config.transform_config:
        raise _refuse(f"{method} with a transform_config")
    _require(method, "sparsity format", (config.sparsity_config or {}).get("format"), None, "dense")
    schemes = []
    for group in (config.config_groups or {}).values():
        if not (weights := group.weights):
            continue
        layout, numbers = group.format or config.format, f"{weights.type}{weights.num_bits}"
        _require(method, "weights of type", numbers, "float8", "int4")
        storage: Storage = "fp8" if numbers == "float8" else "pack-quantized"
        layouts = ("float-quantized", "naive-quantized") if storage == "fp8" else (storage,)
        _require(f"{method} {numbers}", "format", layout, *layouts)
        strategies = (None, "channel", "group", *(("tensor", "block") if storage == "fp8" else ()))
        _require(f"{method} {numbers}", "strategy", weights.strategy, *strategies)
        rows, columns = weights.block_structure or (None, weights.group_size)
        group_size = columns if columns and columns > 0 else None
        targets = _compressed_patterns(group.targets)
        schemes.append(Scheme(storage, group_size, rows, targets, weights.symmetric))
    return Quantization(tuple(schemes), _compressed_patterns(config.ignore or []))


def _compressed_patterns(names: list[str]) -> tuple[str, ...]:
    """Each is a class, a whole name, or `re:` and a regular expression."""
    return tuple(
        ".*" if name == "Linear" else name[3:] if name.startswith("re:") else f"{_literal(name)}$"
        for name in names
    )


_METHODS: dict[str, Callable[[dict[str, Any]], Quantization]] = {
    "fp8": _fp8,
    "mxfp4": _mxfp4,
    "awq": _awq,
    "gptq": _gptq,
    "compressed-tensors": _compressed_tensors,
}

"""Read config.json into the few values that decide a model's arithmetic, or refuse it by name."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct

from kvrelay.runtime.errors import StartupError

_T = TypeVar("_T")
_Size = Annotated[int, Meta(ge=1, le=2**31 - 1)]
_Positive = Annotated[float, Meta(gt=0)]

_CLASSES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
}
# What transformers assumes when a key is absent. A key that is null may mean something else.
_QWEN = {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096}
_DEFAULTS: dict[str, dict[str, int]] = {
    "llama": {"max_position_embeddings": 2048, "eos_token_id": 2},
    "mistral": {
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
        "eos_token_id": 2,
    },
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
}
# Keys that change the arithmetic unless they are absent, null, false or zero.
_UNSUPPORTED = (
    "quantization_config",
    "quantization",
    "num_experts",
    "num_local_experts",
    "rope_interleaved",
    "dual_chunk_attention_config",
    "attn_logit_softcapping",
    "final_logit_softcapping",
)


class Llama3Scaling(Struct, frozen=True):
    """Llama 3.1's stretch of the slow rotary frequencies."""

    factor: _Positive
    low_freq_factor: _Positive
    high_freq_factor: _Positive
    original_max_position_embeddings: _Size


class SamplingDefaults(Struct, frozen=True):
    """What generation_config.json recommends. None where it says nothing."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None


@dataclass(frozen=True, slots=True)
class Architecture:
    """With the weights, this decides every logit. The four families differ in nothing else."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_dim: int
    windows: tuple[int | None, ...]
    """For each layer, how many positions a token attends to, itself included. None is all."""
    norm_eps: float
    rope_theta: float
    rope_scaling: Llama3Scaling | None
    qk_norm: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    tied_head: bool

    @property
    def layers(self) -> int:
        return len(self.windows)


@dataclass(frozen=True, slots=True)
class ModelConfig:
    model_type: str
    architecture: Architecture
    max_positions: int
    eos_token_ids: tuple[int, ...]
    sampling_defaults: SamplingDefaults
    dtype: str | None
    """The type that the config declares. The tensors themselves have the last word."""

    @property
    def vocab_size(self) -> int:
        return self.architecture.vocab_size

    def context_len(self, max_model_len: int | None) -> int:
        if max_model_len is not None and max_model_len > self.max_positions:
            raise StartupError(
                f"--max-model-len {max_model_len} is above the model's limit "
                f"of {self.max_positions} tokens"
            )
        return max_model_len or self.max_positions


class _Config(Struct):
    """config.json, in the spellings of both transformers 4 and 5."""

    model_type: str
    vocab_size: _Size
    hidden_size: _Size
    intermediate_size: _Size
    num_hidden_layers: Annotated[int, Meta(ge=1, le=4096)]
    num_attention_heads: _Size
    max_position_embeddings: _Size
    num_key_value_heads: _Size | None = None
    head_dim: _Size | None = None
    hidden_act: str = "silu"
    rms_norm_eps: Annotated[float, Meta(ge=0)] = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    rope_theta: _Positive | None = None
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None
    partial_rotary_factor: float | None = None
    sliding_window: Annotated[int, Meta(ge=0, le=2**31 - 1)] | None = None
    use_sliding_window: bool = False
    max_window_layers: int = 28
    layer_types: list[str] | None = None
    eos_token_id: int | list[int] | None = None
    dtype: str | None = None
    torch_dtype: str | None = None


class _Generation(SamplingDefaults, frozen=True):
    eos_token_id: int | list[int] | None = None


def read_config(folder: Path) -> ModelConfig:
    try:
        return _interpret(_read_json(folder / "config.json"), _read_generation(folder))
    except msgspec.ValidationError as error:
        raise StartupError(f"{folder / 'config.json'} is invalid: {error}") from error


def _read_json(file: Path) -> dict[str, Any]:
    return _decode(file, dict[str, Any])


def _read_generation(folder: Path) -> _Generation:
    file = folder / "generation_config.json"
    return _decode(file, _Generation) if file.is_file() else _Generation()


def _decode(file: Path, kind: type[_T]) -> _T:
    try:
        return msgspec.json.decode(file.read_bytes(), type=kind)
    except OSError as error:
        raise StartupError(f"cannot read {file}: {error.strerror}") from error
    except msgspec.DecodeError as error:
        raise StartupError(f"{file} is invalid: {error}") from error


def _unsupported(what: str, hint: str = "") -> StartupError:
    return StartupError(f"the model's {what} is not supported{hint}")


def _interpret(raw: dict[str, Any], generation: _Generation) -> ModelConfig:
    family = _family(raw)
    for key in _UNSUPPORTED:
        if raw.get(key):
            raise _unsupported(key)
    config = msgspec.convert(_DEFAULTS[family] | raw, _Config)
    eos: set[int] = set()
    for ids in (config.eos_token_id, generation.eos_token_id):
        eos.update([ids] if isinstance(ids, int) else ids or [])
    return ModelConfig(
        model_type=family,
        architecture=_architecture(config),
        max_positions=config.max_position_embeddings,
        eos_token_ids=tuple(sorted(i for i in eos if 0 <= i < config.vocab_size)),
        sampling_defaults=SamplingDefaults(
            *(getattr(generation, name) for name in SamplingDefaults.__struct_fields__)
        ),
        dtype=config.dtype or config.torch_dtype,
    )


def _family(raw: dict[str, Any]) -> str:
    family = str(raw.get("model_type"))
    classes = msgspec.convert(raw.get("architectures") or [], list[str])
    if family not in _CLASSES or (classes and _CLASSES[family] not in classes):
        name = f"{', '.join(classes)} (model_type {family})" if classes else family
        raise _unsupported(f"architecture {name}", f": use {', '.join(_CLASSES.values())}")
    return family


def _architecture(config: _Config) -> Architecture:
    family, heads = config.model_type, config.num_attention_heads
    kv_heads = config.num_key_value_heads or heads
    head_dim = config.head_dim or config.hidden_size // heads
    if config.hidden_act not in ("silu", "swish"):
        raise _unsupported(f"hidden_act {config.hidden_act}")
    if heads % kv_heads:
        raise _unsupported(f"num_key_value_heads {kv_heads}", f": it must divide {heads} heads")
    if head_dim == 0 or head_dim % 2:
        raise _unsupported(f"head_dim {head_dim}", ": it must be even")
    rope_theta, rope_scaling = _rope(config)
    attention_bias = config.attention_bias and family in ("llama", "qwen3")
    return Architecture(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        windows=_windows(config),
        norm_eps=config.rms_norm_eps,
        rope_theta=rope_theta,
        rope_scaling=rope_scaling,
        qk_norm=family == "qwen3",
        qkv_bias=attention_bias or family == "qwen2",
        output_bias=attention_bias,
        mlp_bias=config.mlp_bias and family == "llama",
        tied_head=config.tie_word_embeddings,
    )


def _rope(config: _Config) -> tuple[float, Llama3Scaling | None]:
    rope = config.rope_scaling or config.rope_parameters or {}
    if any(isinstance(value, dict) for value in rope.values()):
        raise _unsupported("rope_parameters by layer type")
    partial = rope.get("partial_rotary_factor", config.partial_rotary_factor)
    if partial not in (None, 1):
        raise _unsupported(f"partial_rotary_factor {partial}")
    theta: float = msgspec.convert(rope.get("rope_theta", config.rope_theta or 1e4), _Positive)
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "default":
        return theta, None
    if kind != "llama3":
        raise _unsupported(f"rope_type {kind}", ": only default and llama3 are")
    original = {"original_max_position_embeddings": config.max_position_embeddings}
    scaling = msgspec.convert(original | rope, Llama3Scaling)
    if scaling.high_freq_factor < scaling.low_freq_factor:
        raise _unsupported("high_freq_factor", ": it is below low_freq_factor")
    return theta, scaling


def _windows(config: _Config) -> tuple[int | None, ...]:
    layers, family = config.num_hidden_layers, config.model_type
    slides = family == "mistral" or (family != "llama" and config.use_sliding_window)
    window = config.sliding_window if slides else None
    if window == 0:
        raise _unsupported("sliding_window 0")
    if config.layer_types is None:
        first = 0 if family == "mistral" else config.max_window_layers
        return tuple(window if layer >= first else None for layer in range(layers))
    if len(config.layer_types) != layers:
        raise _unsupported("layer_types", f": it must have {layers} entries")
    for kind in config.layer_types:
        if kind != "full_attention" and (kind != "sliding_attention" or window is None):
            raise _unsupported(f"layer_types entry {kind}", "" if window else " without a window")
    return tuple(window if kind == "sliding_attention" else None for kind in config.layer_types)

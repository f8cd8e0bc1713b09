"""A checkpoint's tensors: checked against the config before any is read, then read one by one."""

import hashlib
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from kvrelay.models.checkpoint import weight_files
from kvrelay.models.config import Architecture
from kvrelay.runtime.errors import StartupError

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"

_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
# Old checkpoints saved this buffer. Like transformers, we compute it from the config.
_IGNORED = "rotary_emb.inv_freq"

Shape = tuple[int, ...]


@dataclass(frozen=True, slots=True)
class _Entry:
    file: Path
    shape: Shape
    dtype: str


class Weights:
    def __init__(self, folder: Path, architecture: Architecture, dtype: torch.dtype | None) -> None:
        """Matrices will be read as `dtype`. None is their own type, or fp32 if they differ."""
        self._entries = _list_tensors(folder)
        self._digests: dict[str, bytes] = {}
        self.on_read: Callable[[int], None] = lambda parameters: None

        expected = _expected_shapes(architecture)
        if architecture.tied_head and HEAD in self._entries:
            expected[HEAD] = expected[EMBEDDING]
        _check(self._entries, expected)
        # Some tied checkpoints store the head too. If it differs, transformers uses it; so do we.
        if architecture.tied_head and HEAD in self._entries and self._equal(HEAD, EMBEDDING):
            del self._entries[HEAD]

        stored = {_DTYPES[e.dtype] for e in self._entries.values() if len(e.shape) == 2}
        self.dtype = dtype or (stored.pop() if len(stored) == 1 else torch.float32)
        sizes = [math.prod(entry.shape) for entry in self._entries.values()]
        self.parameters = sum(sizes)

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def read(self, name: str) -> torch.Tensor:
        """A matrix as `dtype`, or a vector as fp32. It may map the file until it is dropped."""
        stored = self._map(name)
        digest = hashlib.sha256(f"{name} {stored.dtype}".encode())
        digest.update(stored.view(torch.uint8).numpy().data)
        self._digests[name] = digest.digest()
        tensor = stored.to(self.dtype if stored.ndim == 2 else torch.float32)
        if tensor.dtype == torch.float16 != stored.dtype and tensor.isinf().any():
            raise StartupError(f"tensor {name} overflows float16: use another --dtype")
        self.on_read(tensor.numel())
        return tensor

    def digest(self) -> str:
        """Of the content of every tensor, however it was sharded. All must have been read."""
        return hashlib.sha256(b"".join(self._digests[n] for n in sorted(self._entries))).hexdigest()

    def _map(self, name: str) -> torch.Tensor:
        # Opened anew for each tensor, so that the pages of those before it have left this process.
        with _open(self._entries[name].file) as file:
            tensor: torch.Tensor = file.get_tensor(name)
        return tensor

    def _equal(self, first: str, second: str) -> bool:
        return torch.equal(self._map(first), self._map(second))


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="pt") as file:
            yield file
    except (OSError, SafetensorError) as error:
        raise StartupError(f"cannot read {path}: {error}") from error


def _list_tensors(folder: Path) -> dict[str, _Entry]:
    entries: dict[str, _Entry] = {}
    for path in weight_files(folder):
        with _open(path) as file:
            names: list[str] = file.keys()
            for name in names:
                if name.endswith(_IGNORED):
                    continue
                if name in entries:
                    raise StartupError(f"the checkpoint holds tensor {name} twice")
                header = file.get_slice(name)
                entries[name] = _Entry(path, tuple(header.get_shape()), header.get_dtype())
    return entries


def _expected_shapes(model: Architecture) -> dict[str, Shape]:
    hidden, inner = model.hidden_size, model.intermediate_size
    q, kv = model.heads * model.head_dim, model.kv_heads * model.head_dim
    linears = {
        "self_attn.q_proj": (q, hidden, model.qkv_bias),
        "self_attn.k_proj": (kv, hidden, model.qkv_bias),
        "self_attn.v_proj": (kv, hidden, model.qkv_bias),
        "self_attn.o_proj": (hidden, q, model.output_bias),
        "mlp.gate_proj": (inner, hidden, model.mlp_bias),
        "mlp.up_proj": (inner, hidden, model.mlp_bias),
        "mlp.down_proj": (hidden, inner, model.mlp_bias),
    }
    norms = {"input_layernorm": hidden, "post_attention_layernorm": hidden}
    if model.qk_norm:
        norms |= {"self_attn.q_norm": model.head_dim, "self_attn.k_norm": model.head_dim}

    shapes: dict[str, Shape] = {EMBEDDING: (model.vocab_size, hidden)}
    for layer in range(model.layers):
        for name, (outputs, inputs, bias) in linears.items():
            shapes[f"model.layers.{layer}.{name}.weight"] = (outputs, inputs)
            if bias:
                shapes[f"model.layers.{layer}.{name}.bias"] = (outputs,)
        for name, width in norms.items():
            shapes[f"model.layers.{layer}.{name}.weight"] = (width,)
    shapes["model.norm.weight"] = (hidden,)
    if not model.tied_head:
        shapes[HEAD] = shapes[EMBEDDING]
    return shapes


def _check(entries: dict[str, _Entry], expected: dict[str, Shape]) -> None:
    for problem, names in (
        ("lacks tensor", [name for name in expected if name not in entries]),
        ("has an unexpected tensor", [name for name in entries if name not in expected]),
    ):
        if names:
            more = f" and {len(names) - 1} more" if len(names) > 1 else ""
            raise StartupError(f"the checkpoint {problem} {names[0]}{more}")
    for name, shape in expected.items():
        entry = entries[name]
        if entry.dtype not in _DTYPES:
            raise StartupError(f"tensor {name} is {entry.dtype}: only BF16, F16 and F32 are served")
        if entry.shape != shape:
            raise StartupError(
                f"tensor {name} has shape {entry.shape}, but the config implies {shape}"
            )

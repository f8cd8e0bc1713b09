"""A model's tensors, handed out one by one and cut to one rank's share.

They come from a checkpoint, which is checked against the config before any is read, or are made up.
"""

import hashlib
import math
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open

from kvrelay.loading.checkpoint import weight_files
from kvrelay.models.config import Architecture
from kvrelay.models.shard import WHOLE, Shard
from kvrelay.runtime.errors import StartupError

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"

_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
# Old checkpoints saved this buffer. Like transformers, we compute it from the config.
_IGNORED = "rotary_emb.inv_freq"
# A prime above any vocabulary's size, so that no two rows of a made-up matrix are equal.
_DUMMY_PERIOD = 262_147

Shape = tuple[int, ...]


@dataclass(frozen=True, slots=True)
class _Entry:
    file: Path
    shape: Shape
    dtype: str


class Weights(ABC):
    def __init__(
        self, model: Architecture, shapes: dict[str, Shape], dtype: torch.dtype, shard: Shard
    ) -> None:
        """`model` and `shapes` are of the whole. Matrices will be read as `dtype`."""
        self.dtype = dtype
        self.on_read: Callable[[int], None] = lambda parameters: None
        self._shapes = shapes
        self._model = model
        self._shard = shard
        self._digests = dict.fromkeys(sorted(shapes)[shard.rank :: shard.size], 0)
        """The ranks divide the hashing, so that none has to read the whole checkpoint."""
        own_shapes = _expected_shapes(shard.of(model))
        self.own_shapes = {name: own_shapes.get(name, shapes[name]) for name in shapes}
        """Of this rank."""
        self.parameters = sum(map(math.prod, self.own_shapes.values()))
        self._known_digest: int | None = None

    def __contains__(self, name: str) -> bool:
        return name in self._shapes

    def read(self, name: str) -> torch.Tensor:
        """A matrix as `dtype`, or a vector as fp32. It may map a file until it is dropped."""
        whole, content = self._fetch(name)
        if name in self._digests:
            digest = hashlib.sha256(f"{name} {content.dtype}".encode())
            digest.update(content.view(torch.uint8).numpy().data)
            self._digests[name] = int.from_bytes(digest.digest())
        tensor = self._cut(name, whole).to(self.dtype if whole.ndim == 2 else torch.float32)
        if tensor.dtype == torch.float16 != whole.dtype and tensor.isinf().any():
            raise StartupError(f"tensor {name} overflows float16: use another --dtype")
        self.on_read(tensor.numel())
        return tensor

    def matrix(self, *names: str) -> torch.Tensor:
        """Matrices that read the same input, with their outputs side by side."""
        if self._known_digest is None:
            return torch.cat([*map(self.read, names)]) if len(names) > 1 else self.read(names[0])
        outputs = sum(self.own_shapes[name][0] for name in names)
        return torch.empty((), dtype=self.dtype).expand(outputs, self.own_shapes[names[0]][1])

    def skip_matrices(self, digest: int) -> None:
        """They are in memory already. From now on, `matrix` gives only a shape and a type."""
        self._known_digest = digest

    @property
    def identity(self) -> str:
        """On one host, this changes with what `read` gives. It takes no reading."""
        return repr((self._origin(), self._model, self.dtype, self._shard))

    def digest(self) -> int:
        """Summed over the ranks, this stands for the content of every tensor, however the files
        and the ranks divide them. All must have been read.
        """
        if self._known_digest is not None:
            return self._known_digest
        assert all(self._digests.values())
        return sum(self._digests.values())

    @abstractmethod
    def _origin(self) -> object: ...

    @abstractmethod
    def _fetch(self, name: str) -> tuple[torch.Tensor, torch.Tensor]:
        """A whole tensor, and one in host memory that determines it."""

    def _cut(self, name: str, whole: torch.Tensor) -> torch.Tensor:
        model = self._model
        match name.split(".")[-2:]:
            case ["q_proj", _]:
                axis, units = 0, model.heads
            case ["k_proj" | "v_proj", _]:
                axis, units = 0, model.kv_heads
            case ["gate_proj" | "up_proj", _]:
                axis, units = 0, model.intermediate_size
            case ["o_proj", "weight"]:
                axis, units = 1, model.heads
            case ["down_proj", "weight"]:
                axis, units = 1, model.intermediate_size
            case ["o_proj" | "down_proj", "bias"] if self._shard.rank:
                return torch.zeros_like(whole)  # The ranks' outputs are summed.
            case _:
                return whole
        part, width = self._shard.part(units), whole.shape[axis] // units
        return whole.narrow(axis, part.start * width, len(part) * width).contiguous()


class DummyWeights(Weights):
    """Random, but the same in every process and on every device.

    A GPU's own generator would not be: its numbers depend on the GPU's type. So each matrix repeats
    a short run of numbers that are drawn on the host, and only that run crosses to the device.
    """

    def __init__(
        self, model: Architecture, dtype: torch.dtype, device: torch.device, shard: Shard = WHOLE
    ) -> None:
        super().__init__(model, _expected_shapes(model), dtype, shard)
        self._device = device

    def _origin(self) -> object:
        return "dummy"

    def _fetch(self, name: str) -> tuple[torch.Tensor, torch.Tensor]:
        shape = self._shapes[name]
        count = math.prod(shape)
        generator = np.random.default_rng(zlib.crc32(name.encode()))
        run = torch.from_numpy(generator.random(min(count, _DUMMY_PERIOD), np.float32) - 0.5)
        if len(shape) == 1:
            vector = 0.2 * run.repeat(-(-count // len(run)))[:count] + ("norm" in name)
            return vector, vector
        # A variance of 1 / inputs keeps every activation near 1, at any width and depth.
        run = (run * math.sqrt(12 / shape[1])).to(self.dtype)
        return run.to(self._device).repeat(-(-count // len(run)))[:count].view(shape), run


class CheckpointWeights(Weights):
    def __init__(
        self, folder: Path, model: Architecture, dtype: torch.dtype | None, shard: Shard = WHOLE
    ) -> None:
        """With no `dtype`, matrices are read as their own type, or as fp32 if they differ."""
        self._entries = _list_tensors(folder)
        shapes = _expected_shapes(model)
        if model.tied_head and HEAD in self._entries:
            shapes[HEAD] = shapes[EMBEDDING]
        _check(self._entries, shapes)
        # Some tied checkpoints store the head too. If it differs, transformers uses it; so do we.
        if model.tied_head and HEAD in shapes and self._equal(HEAD, EMBEDDING):
            del shapes[HEAD]

        stored = {_DTYPES[self._entries[name].dtype] for name in shapes if len(shapes[name]) == 2}
        dtype = dtype or (stored.pop() if len(stored) == 1 else torch.float32)
        super().__init__(model, shapes, dtype, shard)

    def _origin(self) -> object:
        files = [file.stat() for file in sorted({entry.file for entry in self._entries.values()})]
        return [(f.st_dev, f.st_ino, f.st_size, f.st_mtime_ns, f.st_ctime_ns) for f in files]

    def _fetch(self, name: str) -> tuple[torch.Tensor, torch.Tensor]:
        stored = self._map(name)
        return stored, stored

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

"""A model's tensors, read one by one and cut to one rank's share.

They come from a checkpoint, which is checked against the model's table before any is read, or they
are made up.
"""

import hashlib
import math
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from kvrelay.loading.backends import choose_dtype
from kvrelay.loading.checkpoint import weight_files
from kvrelay.models.config import ModelConfig
from kvrelay.models.table import WHOLE, Parameter, Shape, Shard, Stack, matrix_shapes
from kvrelay.models.wrappers import table_name
from kvrelay.runtime.errors import StartupError
from kvrelay.runtime.settings import EngineSettings

_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
# Old checkpoints saved this buffer. Like transformers, we compute it from the config.
_IGNORED = "rotary_emb.inv_freq"
# A prime above any vocabulary's size, so that no two rows of a made-up matrix are equal.
_DUMMY_PERIOD = 262_147


def open_weights(
    settings: EngineSettings, folder: Path, config: ModelConfig, device: torch.device, shard: Shard
) -> "Weights":
    dtype = choose_dtype(settings, config)
    if settings.load_format != "dummy":
        return CheckpointWeights(folder, config, dtype, shard)
    declared = {"float16": torch.float16, "float32": torch.float32}.get(config.dtype or "")
    return DummyWeights(config, dtype or declared or torch.bfloat16, device, shard)


class Weights(ABC):
    def __init__(
        self, table: Sequence[Parameter], dtype: torch.dtype, shard: Shard, origin: object
    ) -> None:
        """`origin` must change whenever the tensors do."""
        self.table = table
        """The model's, less a head that is tied."""
        self.dtype = dtype
        """Of matrices, as they are read."""
        self.shard = shard
        self.shapes = matrix_shapes(table, shard)
        self.description = f"{str(dtype).removeprefix('torch.')} weights"
        self.identity = repr((origin, table, dtype, shard))
        """Equal, on one host, between weights that read the same."""
        # The ranks divide the hashing, so that none has to read the whole checkpoint.
        names = sorted(parameter.name for parameter in table)
        self._digests = dict.fromkeys(names[shard.rank :: shard.size], 0)

    def read(self, parameter: Parameter) -> Tensor:
        """A matrix as `dtype`, or a vector as fp32. It may map a file until it is dropped."""
        name = parameter.name
        whole, content = self._fetch(parameter)
        if name in self._digests:
            digest = hashlib.sha256(f"{name} {content.dtype}".encode())
            digest.update(content.view(torch.uint8).numpy().data)
            self._digests[name] = int.from_bytes(digest.digest())
        dtype = self.dtype if parameter.form == "matrix" else torch.float32
        tensor = _cut(whole, parameter, self.shard).to(dtype)
        if dtype == torch.float16 != whole.dtype and tensor.isinf().any():
            raise StartupError(f"tensor {name} overflows float16: use another --dtype")
        return tensor + 1 if parameter.plus_one else tensor

    def digest(self) -> int:
        """Summed over the ranks, this stands for the content of every tensor, however the files
        and the ranks divide them. All must have been read.
        """
        assert all(self._digests.values())
        return sum(self._digests.values())

    @abstractmethod
    def _fetch(self, parameter: Parameter) -> tuple[Tensor, Tensor]:
        """A whole tensor, and one in host memory that determines it."""


def _cut(tensor: Tensor, parameter: Parameter, shard: Shard) -> Tensor:
    if parameter.first_rank_only and shard.rank:
        return torch.zeros_like(tensor)
    for axis, spans in enumerate(parameter.spans(shard)):
        if sum(map(len, spans)) < tensor.shape[axis]:
            tensor = torch.cat([tensor.narrow(axis, span.start, len(span)) for span in spans], axis)
    return tensor


def _unstack(tensor: Tensor, stack: Stack | None) -> Tensor:
    """From a parameter's `stored_shape` to its `shape`."""
    if stack is None or stack.only is not None:
        return tensor
    if stack.transposed:
        tensor = tensor.transpose(1, -1)
    if stack.interleaved:
        return torch.unflatten(tensor, 1, (-1, 2)).transpose(1, 2).flatten(0, 2)
    return tensor.flatten(0, 1)


def _without_head(table: Sequence[Parameter]) -> list[Parameter]:
    return [parameter for parameter in table if parameter.slot != "head"]


class DummyWeights(Weights):
    """Random, but the same in every process and on every device.

    A GPU's own generator would not be: its numbers depend on the GPU's type. So each matrix repeats
    a short run of numbers that are drawn on the host, and only that run crosses to the device.
    """

    def __init__(
        self, config: ModelConfig, dtype: torch.dtype, device: torch.device, shard: Shard = WHOLE
    ) -> None:
        table = _without_head(config.table) if config.spec.tied_head else config.table
        super().__init__(table, dtype, shard, "dummy")
        self.description = f"dummy {self.description}"
        self._device = device

    def _fetch(self, parameter: Parameter) -> tuple[Tensor, Tensor]:
        shape = parameter.shape()
        count = math.prod(shape)
        generator = np.random.default_rng(zlib.crc32(parameter.name.encode()))
        run = torch.from_numpy(generator.random(min(count, _DUMMY_PERIOD), np.float32) - 0.5)
        repeats = -(-count // len(run))
        if parameter.form != "matrix":
            mean = parameter.form == "norm" and not parameter.plus_one
            vector = 0.2 * run.repeat(repeats)[:count] + mean
            return vector, vector
        # A variance of 1 / inputs keeps every activation near 1, at any width and depth.
        run = (run * math.sqrt(12 / shape[1])).to(self.dtype)
        return run.to(self._device).repeat(repeats)[:count].view(shape), run


@dataclass(frozen=True, slots=True)
class _Stored:
    """A tensor as its file's header describes it."""

    file: Path
    name: str
    shape: Shape
    dtype: str


class CheckpointWeights(Weights):
    def __init__(
        self, folder: Path, config: ModelConfig, dtype: torch.dtype | None, shard: Shard = WHOLE
    ) -> None:
        """With no `dtype`, matrices are read as their own type, or as fp32 if they differ."""
        self._stored = _list_tensors(folder)
        table: Sequence[Parameter] = config.table
        names = {parameter.slot: parameter.name for parameter in table}
        tied, head = config.spec.tied_head, names["head"]
        if tied and head in self._stored and names["embedding"] not in self._stored:
            self._stored[names["embedding"]] = self._stored.pop(head)
        _check(self._stored, _without_head(table) if tied and head not in self._stored else table)
        # Some tied checkpoints store the head too. If it differs, transformers uses it; so do we.
        if tied and (head not in self._stored or self._equal(head, names["embedding"])):
            table = _without_head(table)

        dtypes = {_DTYPES[self._stored[each.name].dtype] for each in table if each.form == "matrix"}
        dtype = dtype or (dtypes.pop() if len(dtypes) == 1 else torch.float32)
        files = [file.stat() for file in weight_files(folder)]
        origin = [(f.st_dev, f.st_ino, f.st_size, f.st_mtime_ns, f.st_ctime_ns) for f in files]
        super().__init__(table, dtype, shard, origin)

    def _fetch(self, parameter: Parameter) -> tuple[Tensor, Tensor]:
        tensor = self._map(parameter.name)
        return _unstack(tensor, parameter.stack), tensor

    def _map(self, name: str) -> Tensor:
        # Opened anew for each tensor, so that the pages of those before it have left this process.
        with _open(self._stored[name].file) as file:
            tensor: Tensor = file.get_tensor(self._stored[name].name)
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


def _list_tensors(folder: Path) -> dict[str, _Stored]:
    """Those of the text model, by their names in its table."""
    stored: dict[str, _Stored] = {}
    for path in weight_files(folder):
        with _open(path) as file:
            names: list[str] = file.keys()
            for key in names:
                if (name := table_name(key)) is None or name.endswith(_IGNORED):
                    continue
                if name in stored:
                    raise StartupError(f"the checkpoint holds tensor {name} twice")
                header = file.get_slice(key)
                stored[name] = _Stored(path, key, tuple(header.get_shape()), header.get_dtype())
    return stored


def _check(stored: dict[str, _Stored], table: Sequence[Parameter]) -> None:
    expected = {parameter.name: parameter.stored_shape() for parameter in table}
    for problem, names in (
        ("lacks tensor", [name for name in expected if name not in stored]),
        ("has an unexpected tensor", [name for name in stored if name not in expected]),
    ):
        if names:
            more = f" and {len(names) - 1} more" if len(names) > 1 else ""
            raise StartupError(f"the checkpoint {problem} {names[0]}{more}")
    for name, shape in expected.items():
        found = stored[name]
        if found.dtype not in _DTYPES:
            raise StartupError(f"tensor {name} is {found.dtype}: only BF16, F16 and F32 are served")
        if found.shape != shape:
            raise StartupError(
                f"tensor {name} has shape {found.shape}, but the config implies {shape}"
            )

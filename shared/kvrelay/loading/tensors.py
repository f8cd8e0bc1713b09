"""The tensors in a checkpoint's safetensors files."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from kvrelay.loading.checkpoint import weight_files
from kvrelay.models.table import Shape
from kvrelay.models.wrappers import table_name
from kvrelay.runtime.errors import StartupError
from kvrelay.runtime.recent import Recent

FLOATS = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
CHUNK_NUMBERS = 1 << 20
"""A larger tensor is read in parts, so that loading takes little more memory than its result."""

# Old checkpoints saved this buffer. Like transformers, we compute it from the config.
_IGNORED = "rotary_emb.inv_freq"
# Pages that were read stay in this process until their file is closed, but opening it again parses
# a header that may list 100,000 tensors. So a file is closed each time this share has been read.
_SHARE_PER_OPENING = 1 / 128
_MOST_OPEN_FILES = 4
"""A quantized matrix's weights, scales and zero points may each be in another file."""


@dataclass(frozen=True, slots=True)
class Header:
    file: Path
    name: str
    """In the file."""
    shape: Shape
    dtype: str


@dataclass(slots=True)
class _OpenFile:
    tensors: Any
    bytes_left: float
    """To be read before it is closed."""


class TensorFiles:
    def __init__(self, folder: Path) -> None:
        self.headers: dict[str, Header] = {}
        """Of the text model's tensors, by their names in its table."""
        self._open: Recent[Path, _OpenFile] = Recent(_MOST_OPEN_FILES)
        for path in weight_files(folder):
            with _reading(path), safe_open(path, framework="pt") as file:
                keys: list[str] = file.keys()
                for key in keys:
                    if (name := table_name(key)) is None or name.endswith(_IGNORED):
                        continue
                    if name in self.headers:
                        raise StartupError(f"the checkpoint holds tensor {name} twice")
                    part = file.get_slice(key)
                    self.headers[name] = Header(
                        path, key, tuple(part.get_shape()), part.get_dtype()
                    )

    def read(self, name: str, part: slice | int | None = None) -> Tensor:
        """A tensor, or a part of its first axis. It maps its file until it is dropped."""
        header = self.headers[name]
        with _reading(header.file):
            file = self._open.pop(header.file, None) or _OpenFile(
                safe_open(header.file, framework="pt"),
                header.file.stat().st_size * _SHARE_PER_OPENING,
            )
            tensor: Tensor = file.tensors.get_tensor(header.name)
        tensor = tensor if part is None else tensor[part]
        file.bytes_left -= tensor.nbytes
        if file.bytes_left >= 0:
            self._open[header.file] = file
        return tensor

    def chunks(self, name: str) -> Iterator[Tensor]:
        """The whole tensor, in order."""
        length, *rest = self.headers[name].shape or (1,)
        if not rest:
            yield self.read(name).view(-1)
            return
        step = max(1, CHUNK_NUMBERS // max(1, torch.Size(rest).numel()))
        for start in range(0, length, step):
            yield self.read(name, slice(start, start + step))

    def equal(self, first: str, second: str) -> bool:
        """Of two tensors of one shape."""
        return all(map(torch.equal, self.chunks(first), self.chunks(second)))


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise StartupError(f"cannot read {path}: {error}") from error

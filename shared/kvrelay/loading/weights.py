"""A model's tensors, read a part at a time and cut to one rank's share.

They come from a checkpoint, which is checked against the model's table before any is read, or they
are made up.
"""

import hashlib
import math
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from operator import itemgetter
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from kvrelay.kernels.quantized import Code, Format, Quantized
from kvrelay.loading import formats
from kvrelay.loading.backends import choose_dtype
from kvrelay.loading.checkpoint import weight_files
from kvrelay.loading.formats.base import Reader
from kvrelay.loading.formats.dummy import PERIOD, DummyReader, repeated
from kvrelay.loading.formats.groups import cut_format, cut_inputs
from kvrelay.loading.formats.rounded import RoundingReader
from kvrelay.loading.tensors import CHUNK_NUMBERS, FLOATS, Header, TensorFiles
from kvrelay.models.config import ModelConfig
from kvrelay.models.families.experts import as_stored
from kvrelay.models.table import WHOLE, Parameter, Shard, matrix_shapes
from kvrelay.runtime.errors import StartupError
from kvrelay.runtime.settings import EngineSettings

# Slots that quantizers leave alone, whether or not a config says so.
_NEVER_QUANTIZED = ("embedding", "head", "router", "shared_gate")
# DeltaNet's rates are a few outputs, and an error in one compounds over the whole sequence.
_NEVER_ROUNDED = (*_NEVER_QUANTIZED, "rates")


def open_weights(
    settings: EngineSettings, folder: Path, config: ModelConfig, device: torch.device, shard: Shard
) -> "Weights":
    dtype = choose_dtype(settings, config)
    weights: Weights
    if settings.load_format == "dummy":
        declared = {"float16": torch.float16, "float32": torch.float32}.get(config.dtype or "")
        weights = DummyWeights(config, dtype or declared or torch.bfloat16, device, shard)
    else:
        weights = CheckpointWeights(folder, config, dtype, shard)
    if settings.quantization == "fp8":
        weights.round_to_fp8(device)
    return weights


class Weights(ABC):
    def __init__(
        self,
        table: Sequence[Parameter],
        dtype: torch.dtype,
        shard: Shard,
        origin: object,
        readers: Mapping[str, Reader | DummyReader],
    ) -> None:
        """`origin` must change whenever the tensors do. Quantized matrices have `readers`."""
        self.table = table
        """The model's, less a head that is tied."""
        self.dtype = dtype
        """Of the matrices that are not quantized, as they are read."""
        self.shard = shard
        self.shapes = matrix_shapes(table, shard)
        self.identity = repr((origin, table, dtype, shard))
        """Equal, on one host, between weights that read the same."""
        self._readers: Mapping[str, Reader | DummyReader | RoundingReader] = readers
        # The ranks divide the hashing, so that none has to read the whole checkpoint.
        names = sorted(parameter.name for parameter in table)
        self._unhashed, self._digest = set(names[shard.rank :: shard.size]), 0

    @property
    def codes(self) -> list[Code]:
        """Of the whole model's quantized matrices."""
        return sorted({reader.format.code for reader in self._readers.values()})

    @property
    def description(self) -> str:
        return " and ".join([*self.codes, str(self.dtype).removeprefix("torch.")]) + " weights"

    def round_to_fp8(self, device: torch.device) -> None:
        """Have the layers' matrices rounded on `device` as they are read. Call this before any is.

        An FP8 checkpoint stays as it is: its makers chose what to leave in floats.
        """
        if others := [code for code in self.codes if code != "fp8"]:
            raise StartupError(
                f"the checkpoint is quantized already, to {others[0]}: leave out --quantization fp8"
            )
        if not self._readers:
            self.identity += " rounded to fp8"
            self._readers = {
                each.name: RoundingReader(each, self._fetch, self._content, device)
                for each in self.table
                if each.form == "matrix" and not each.slot.endswith(_NEVER_ROUNDED)
            }

    def format_of(self, parameter: Parameter) -> Format | None:
        """Of this rank's share of one expert, if the matrix is quantized."""
        if reader := self._readers.get(parameter.name):
            return cut_format(reader.format, parameter.spans(self.shard)[1])
        return None

    def read(self, parameter: Parameter) -> Tensor:
        """All the `chunks`."""
        return torch.cat(list(self.chunks(parameter)) or [torch.empty(parameter.shape(self.shard))])

    def chunks(self, parameter: Parameter) -> Iterator[Tensor]:
        """Runs of a matrix's outputs as `dtype`, or of a vector as fp32. They may map a file."""
        dtype = self.dtype if parameter.form == "matrix" else torch.float32
        for stored in self._floats(parameter):
            tensor = stored.to(dtype)
            if dtype == torch.float16 != stored.dtype and tensor.isinf().any():
                raise StartupError(
                    f"tensor {parameter.name} overflows float16: use another --dtype"
                )
            if parameter.first_rank_only and self.shard.rank:
                tensor = torch.zeros_like(tensor)
            yield tensor + 1 if parameter.plus_one else tensor

    def quantized_chunks(self, parameter: Parameter) -> Iterator[Quantized]:
        """Likewise, for a matrix that has a format. No run has outputs of two experts."""
        reader, (outputs, inputs) = self._readers[parameter.name], parameter.spans(self.shard)
        if (experts := self._stacked_experts(parameter)) is not None:
            for expert in experts:
                yield reader.read(expert).map_rows(partial(_in_order, parameter))
        elif any(outputs):
            whole = reader.read(None)
            for span in outputs:
                yield cut_inputs(whole.map_rows(itemgetter(slice(span.start, span.stop))), inputs)

    def hash(self, parameters: Iterable[Parameter]) -> None:
        """Do part of the work of `digest`, best while the system still caches these tensors."""
        for parameter in parameters:
            if (name := parameter.name) not in self._unhashed:
                continue
            digest, reader = hashlib.sha256(f"{name} ".encode()), self._readers.get(name)
            for part in reader.content() if reader else self._content(parameter):
                digest.update(
                    part.encode() if isinstance(part, str) else part.view(torch.uint8).numpy().data
                )
            self._unhashed.remove(name)
            self._digest += int.from_bytes(digest.digest())

    def digest(self) -> int:
        """Summed over the ranks, this stands for the content of every tensor, however the files
        and the ranks divide them.
        """
        self.hash(self.table)
        return self._digest

    def _floats(self, parameter: Parameter) -> Iterator[Tensor]:
        spans = parameter.spans(self.shard)
        step = max(1, CHUNK_NUMBERS // math.prod(parameter.shape()[1:]))
        if parameter.name in self._readers:
            for run in self.quantized_chunks(parameter):
                for start in range(0, len(run.codes), step):
                    yield run.widen(slice(start, start + step))
        elif (experts := self._stacked_experts(parameter)) is not None:
            for expert in experts:
                yield _in_order(parameter, self._fetch(parameter, expert))
        else:
            for span in spans[0]:
                for start in span[::step]:
                    rows = self._fetch(parameter, slice(start, min(start + step, span.stop)))
                    if rows.ndim > 1 and sum(map(len, spans[1])) < rows.shape[1]:
                        rows = torch.cat([rows.narrow(1, s.start, len(s)) for s in spans[1]], 1)
                    yield rows

    def _stacked_experts(self, parameter: Parameter) -> range | None:
        """This rank's, if the tensor holds all."""
        if parameter.stack and parameter.stack.only is None:
            return self.shard.part(parameter.stack.experts.count)
        return None

    @abstractmethod
    def _fetch(self, parameter: Parameter, part: slice | int) -> Tensor:
        """Some outputs of a whole tensor, or one expert of a stack with its outputs first."""

    @abstractmethod
    def _content(self, parameter: Parameter) -> Iterable[str | Tensor]:
        """A type's name, and then what determines the tensor, in host memory."""


def _in_order(parameter: Parameter, rows: Tensor) -> Tensor:
    """One expert's rows, from the order in which they are stored."""
    if parameter.stack and parameter.stack.interleaved:
        return torch.cat((rows[::2], rows[1::2]))
    return rows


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
        readers = {
            each.name: DummyReader(each, scheme, device)
            for each in table
            if each.form == "matrix" and not each.slot.endswith(_NEVER_QUANTIZED)
            if config.quantization
            and (scheme := config.quantization.scheme_of(each.name.removesuffix(".weight")))
        }
        super().__init__(table, dtype, shard, ("dummy", config.quantization), readers)
        self._device = device
        self._runs: dict[str, Tensor] = {}
        """On the device, for the matrix whose chunks are being read."""

    @property
    def description(self) -> str:
        return f"dummy {super().description}"

    def _fetch(self, parameter: Parameter, part: slice | int) -> Tensor:
        outputs, *rest = parameter.shape()
        if isinstance(part, int):
            assert parameter.stack
            each = outputs // parameter.stack.experts.count
            part = slice(part * each, (part + 1) * each)
        if parameter.form != "matrix":
            return self._run(parameter)[part]
        if parameter.name not in self._runs:
            self._runs = {parameter.name: self._run(parameter).to(self._device)}
        return repeated(self._runs[parameter.name], part.start, part.stop - part.start, *rest)

    def _content(self, parameter: Parameter) -> Iterable[str | Tensor]:
        run = self._run(parameter)
        return str(run.dtype), run

    def _run(self, parameter: Parameter) -> Tensor:
        """What a matrix repeats, or a whole vector."""
        shape = parameter.shape()
        count = math.prod(shape)
        generator = np.random.default_rng(zlib.crc32(parameter.name.encode()))
        run = torch.from_numpy(generator.random(min(count, PERIOD), np.float32) - 0.5)
        if parameter.form != "matrix":
            mean = parameter.form == "norm" and not parameter.plus_one
            return 0.2 * repeated(run, 0, 1, count).view(shape) + mean
        # A variance of 1 / inputs keeps every activation near 1, at any width and depth.
        return (run * math.sqrt(12 / shape[1])).to(self.dtype)


class CheckpointWeights(Weights):
    def __init__(
        self, folder: Path, config: ModelConfig, dtype: torch.dtype | None, shard: Shard = WHOLE
    ) -> None:
        """With no `dtype`, matrices are read as their own type, or as fp32 if they differ."""
        self._files = files = TensorFiles(folder)
        table = list(as_stored(config.table, files.headers))
        names = {parameter.slot: parameter.name for parameter in table}
        tied, head, embedding = config.spec.tied_head, names["head"], names["embedding"]
        readers = formats.find_readers(files, table, config.quantization)
        if tied and head not in readers:
            if head in files.headers and embedding not in files.headers.keys() | readers.keys():
                files.headers[embedding] = files.headers.pop(head)
            table = table if head in files.headers else _without_head(table)
        plain = [parameter for parameter in table if parameter.name not in readers]
        others = formats.accounted_for(files, readers) if config.quantization else set()
        _check(files.headers, plain, others)
        # Some tied checkpoints store the head too. If it differs, transformers uses it; so do we.
        if tied and {head, embedding} <= {p.name for p in plain} and files.equal(head, embedding):
            table, plain = _without_head(table), _without_head(plain)

        dtypes = {FLOATS[files.headers[each.name].dtype] for each in plain if each.form == "matrix"}
        dtype = dtype or (dtypes.pop() if len(dtypes) == 1 else torch.float32)
        stats = [file.stat() for file in weight_files(folder)]
        origin = [(f.st_dev, f.st_ino, f.st_size, f.st_mtime_ns, f.st_ctime_ns) for f in stats]
        super().__init__(table, dtype, shard, (origin, config.quantization), readers)

    def _fetch(self, parameter: Parameter, part: slice | int) -> Tensor:
        tensor = self._files.read(parameter.name, part)
        return tensor.t() if parameter.stack and parameter.stack.transposed else tensor

    def _content(self, parameter: Parameter) -> Iterator[str | Tensor]:
        yield str(FLOATS[self._files.headers[parameter.name].dtype])
        yield from self._files.chunks(parameter.name)


def _check(stored: Mapping[str, Header], plain: Sequence[Parameter], others: set[str]) -> None:
    """`stored` must be the `plain` parameters, and the `others`, which have been checked."""
    expected = {parameter.name: parameter.stored_shape() for parameter in plain}
    known = others.union(expected)
    for problem, names in (
        ("lacks tensor", [name for name in expected if name not in stored]),
        ("has an unexpected tensor", [name for name in stored if name not in known]),
    ):
        if names:
            more = f" and {len(names) - 1} more" if len(names) > 1 else ""
            raise StartupError(f"the checkpoint {problem} {names[0]}{more}")
    for name, shape in expected.items():
        found = stored[name]
        if found.dtype not in FLOATS:
            raise StartupError(
                f"tensor {name} is {found.dtype}: only BF16, F16 and F32 are served, "
                "and what the quantization_config describes"
            )
        if found.shape != shape:
            raise StartupError(
                f"tensor {name} has shape {found.shape}, but the config implies {shape}"
            )

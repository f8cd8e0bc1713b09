"""What the formats' readers share: finding and checking a module's tensors, and its groups."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import ClassVar

import torch
from torch import Tensor

from kvrelay.kernels.quantized import Code, Format, Quantized
from kvrelay.loading.formats.groups import consecutive
from kvrelay.loading.tensors import FLOATS, Header, TensorFiles
from kvrelay.models.quantization import Scheme
from kvrelay.models.table import Parameter, Shape
from kvrelay.runtime.errors import StartupError

# A byte is a power of two, which bf16 holds exactly.
SCALE_DTYPES = FLOATS | {"U8": torch.bfloat16, "F8_E8M0": torch.bfloat16}


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


class Reader(ABC):
    """One quantized matrix of a checkpoint, or a stack of them. Making a reader checks the headers.

    A format names tensors by their endings. One that starts with a dot follows the module's name,
    and any other the name that the matrix would have if it were not quantized.
    """

    code: ClassVar[Code]
    codes: ClassVar[str]
    """The ending of the tensor by which the format is recognised."""

    @classmethod
    def is_stored(cls, files: TensorFiles, matrix: str) -> bool:
        return _name(matrix, cls.codes) in files.headers

    def __init__(self, files: TensorFiles, parameter: Parameter, schemes: Sequence[Scheme]) -> None:
        self._files, self._matrix, self.schemes = files, parameter.name, schemes
        self.outputs, self.inputs = parameter.shape()
        """Of one expert."""
        self.stack_shape: Shape = ()
        """Comes before each tensor's shape, if it holds all the experts."""
        if parameter.stack and parameter.stack.only is None:
            self.stack_shape = (parameter.stack.experts.count,)
            self.outputs //= parameter.stack.experts.count
        self.names: list[str] = []
        """Of the tensors that belong to this matrix."""
        self._table_ending: str | None = None
        self._group_size = 0
        self.block_rows = 1
        """How many outputs share their scales in the checkpoint."""
        self.format = self.check()

    @abstractmethod
    def check(self) -> Format:
        """`expect` each tensor, and return `describe`."""

    @abstractmethod
    def decode(self, expert: int | None) -> tuple[Tensor, Tensor, Tensor | None]:
        """The codes, scales and zeros, as in `Quantized`."""

    def read(self, expert: int | None) -> Quantized:
        """`expert` is its index in a stack."""
        table = None
        if self._table_ending:
            table = self.tensor(self._table_ending, None).int()[None]
        elif self.format.tables:
            table = torch.arange(self.inputs, dtype=torch.int32)[None] // self._group_size
        return Quantized(self.format, self.inputs, *self.decode(expert), table)

    def content(self) -> Iterator[str | Tensor]:
        """All that determines the weights."""
        yield f"{self.schemes[0].storage} {self.block_rows} {self._group_size}"
        for name in self.names:
            header = self._files.headers[name]
            yield f"{name} {header.dtype} {header.shape}"
            yield from self._files.chunks(name)

    def header(self, ending: str) -> Header | None:
        return self._files.headers.get(_name(self._matrix, ending))

    def expect(self, ending: str, dtypes: Collection[str], shape: Shape | None = None) -> Header:
        """The tensor must be there. `shape` is that of one expert's."""
        name, header = _name(self._matrix, ending), self.header(ending)
        if header is None:
            raise StartupError(f"the checkpoint lacks tensor {name}")
        if header.dtype not in dtypes:
            raise self.error(ending, f"is {header.dtype}, but its format needs {', '.join(dtypes)}")
        if shape is not None and header.shape != (whole := self.stack_shape + shape):
            raise self.error(ending, f"has shape {header.shape}, but the config implies {whole}")
        if name not in self.names:
            self.names.append(name)
        return header

    def expect_scales(self, ending: str, *, groups_axis: int) -> int:
        """With a scale for each output and group. Returns the number of groups."""
        shape = self.expect(ending, SCALE_DTYPES).shape[len(self.stack_shape) :]
        groups = max(1, shape[groups_axis]) if len(shape) == 2 else 1
        expected = (self.outputs, groups) if groups_axis else (groups, self.outputs)
        self.expect(ending, SCALE_DTYPES, expected)
        return groups

    def describe(self, scales: str, groups: int, table: str | None = None) -> Format:
        """`table` is the ending of a tensor that gives each input's group, if it is stored."""
        dtype = SCALE_DTYPES[self.expect(scales, SCALE_DTYPES).dtype]
        sizes = (scheme.group_size for scheme in self.schemes)
        self._group_size = self.span(scales, self.inputs, groups, sizes)
        if table and self.header(table):
            self.expect(table, ("I32", "I64"), (self.inputs,))
            group_of = self.tensor(table, None)
            if group_of.min() < 0 or group_of.max() >= groups:
                raise self.error(table, f"names a group that is not among the {groups} with scales")
            if (group_of != torch.arange(self.inputs) // self._group_size).any():
                self._table_ending = table
                table_id = hashlib.sha256(group_of.numpy().data).hexdigest()
                return Format(self.code, dtype, groups, None, 1, table_id)
        return consecutive(self.code, dtype, self._group_size, range(self.inputs))

    def span(self, ending: str, length: int, count: int, sizes: Iterable[int | None]) -> int:
        """How much of an axis each of its `count` scales covers. The last may cover less."""
        for size in (*sizes, length if count == 1 else None, 1 if count == length else None):
            if size and ceil_div(length, size) == count:
                return size
        raise self.error(
            ending, f"has {count} scales for {length} weights, against the quantization_config"
        )

    def tensor(self, ending: str, expert: int | None) -> Tensor:
        return self._files.read(_name(self._matrix, ending), expert)

    def scales(self, ending: str, expert: int | None) -> Tensor:
        stored = self.tensor(ending, expert)
        return stored.view(torch.float8_e8m0fnu).bfloat16() if stored.itemsize == 1 else stored

    def error(self, ending: str, problem: str) -> StartupError:
        return StartupError(f"tensor {_name(self._matrix, ending)} {problem}")


def _name(matrix: str, ending: str) -> str:
    return (matrix.removesuffix(".weight") if ending.startswith(".") else matrix) + ending

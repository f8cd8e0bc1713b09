"""A model's table of parameters: each tensor of its checkpoint, described once.

Checking a checkpoint, dividing it among ranks, making dummy weights, packing and sizing memory all
read this table, and know nothing else about a family.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Literal

from kvrelay.runtime.errors import StartupError

Shape = tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Shard:
    """One rank's share of a model under tensor parallelism. The default is the whole."""

    rank: int = 0
    size: int = 1

    def part(self, count: int) -> range:
        """This rank's among `count` things. Where ranks outnumber them, neighbours share one."""
        start = self.rank * count // self.size
        return range(start, start + max(1, count // self.size))


WHOLE = Shard()


@dataclass(frozen=True, slots=True)
class Units:
    """Things that ranks divide among them, such as heads. No rank gets part of one."""

    config_key: str
    """The key that counts them in config.json, for errors."""
    count: int
    width: int = 1
    """How many rows or columns each takes."""
    shareable: bool = False
    """Whether several ranks may hold the same one."""

    def obstacle(self, ranks: int) -> str | None:
        if self.shareable and self.count % ranks and ranks % self.count:
            return f"is no divisor or multiple of the model's {self.config_key}, {self.count}"
        if not self.shareable and self.count % ranks:
            return f"does not divide the model's {self.config_key}, {self.count}"
        return None


Axis = int | tuple[Units, ...]
"""A length that every rank holds whole; or runs of units, each of which the ranks divide."""


@dataclass(frozen=True, slots=True)
class Stack:
    """How a tensor stores experts. A rank holds whole experts, stacked along the outputs."""

    experts: Units
    only: int | None = None
    """The one expert that the tensor holds. With None it holds all, along a first axis."""
    transposed: bool = False
    """Whether each expert's matrix is stored as [inputs, outputs]."""
    interleaved: bool = False
    """Whether the two halves of each expert's outputs are stored alternating."""

    def span(self, outputs: int, shard: Shard) -> range:
        """A rank's outputs, where each expert has so many."""
        held = shard.part(self.experts.count)
        if self.only is None:
            return range(held.start * outputs, held.stop * outputs)
        return range(outputs if self.only in held else 0)


@dataclass(frozen=True, slots=True)
class Parameter:
    name: str
    """In the checkpoint."""
    slot: str
    """The decoder's name for it. Matrices of one slot are fused, with their outputs side by side in
    the table's order, and so are their biases."""
    form: Literal["matrix", "bias", "norm"]
    axes: tuple[Axis, ...]
    """A matrix is [outputs, inputs]."""
    first_rank_only: bool = False
    """For a bias of outputs that the ranks sum: the others take zeros."""
    plus_one: bool = False
    """For a norm that multiplies by 1 + its stored weights. The 1 is added as they are read."""
    stack: Stack | None = None
    """For experts. `axes` are then those of one expert."""

    def within(self, module: str, layer: str) -> "Parameter":
        """The same, named from the root of the checkpoint and of the decoder."""
        return replace(self, name=f"{module}.{self.name}", slot=f"{layer}.{self.slot}")

    def shape(self, shard: Shard = WHOLE) -> Shape:
        return tuple(sum(map(len, spans)) for spans in self.spans(shard))

    def spans(self, shard: Shard) -> list[list[range]]:
        """For each axis, the runs of indices that a rank holds."""
        spans = [
            [range(axis)] if isinstance(axis, int) else list(_divide(axis, shard))
            for axis in self.axes
        ]
        if self.stack:
            spans[0] = [self.stack.span(len(spans[0][0]), shard)]
        return spans

    def divided(self) -> Iterator[Units]:
        """What the ranks divide in this tensor."""
        if self.stack:
            yield self.stack.experts
        for axis in self.axes:
            if not isinstance(axis, int):
                yield from axis

    def stored_shape(self) -> Shape:
        """In the checkpoint."""
        shape, stack = self.shape(), self.stack
        if stack is None or stack.only is not None:
            return shape
        one = shape[0] // stack.experts.count, *shape[1:]
        return stack.experts.count, *(one[::-1] if stack.transposed else one)


def _divide(axis: tuple[Units, ...], shard: Shard) -> Iterator[range]:
    start = 0
    for units in axis:
        part = shard.part(units.count)
        yield range(start + part.start * units.width, start + part.stop * units.width)
        start += units.count * units.width


def linear(
    module: str, slot: str, outputs: Axis, inputs: Axis, *, bias: bool = False
) -> Iterator[Parameter]:
    yield Parameter(f"{module}.weight", slot, "matrix", (outputs, inputs))
    if bias:
        summed = not isinstance(inputs, int)
        yield Parameter(f"{module}.bias", slot, "bias", (outputs,), first_rank_only=summed)


def norm(module: str, slot: str, width: int, *, plus_one: bool = False) -> Parameter:
    return Parameter(f"{module}.weight", slot, "norm", (width,), plus_one=plus_one)


def matrix_shapes(table: Iterable[Parameter], shard: Shard) -> dict[str, Shape]:
    """Of each slot's fused matrix on one rank, in the table's order."""
    shapes: dict[str, Shape] = {}
    for parameter in table:
        if parameter.form == "matrix":
            outputs, inputs = parameter.shape(shard)
            shapes[parameter.slot] = shapes.get(parameter.slot, (0,))[0] + outputs, inputs
    return shapes


def check_divisible(table: Iterable[Parameter], ranks: int) -> None:
    """Raise StartupError unless this many ranks can share the model."""
    divided = dict.fromkeys(units for parameter in table for units in parameter.divided())

    def obstacle(size: int) -> str | None:
        return next(filter(None, (units.obstacle(size) for units in divided)), None)

    if problem := obstacle(ranks):
        most = min(units.count for units in divided if not units.shareable)
        sizes = ", ".join(str(size) for size in range(1, most + 1) if not obstacle(size))
        raise StartupError(
            f"a tensor-parallel size of {ranks} {problem}: the sizes that fit are {sizes}"
        )

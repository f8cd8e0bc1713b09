"""What the families with experts share: a router, and the two ways to store experts."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import product

from kvrelay.models.spec import Experts
from kvrelay.models.table import Parameter, Stack, Units, linear
from kvrelay.runtime.errors import unsupported


def checked(experts: Experts) -> Experts:
    if experts.chosen > experts.count:
        cause = f": there are only {experts.count} experts"
        raise unsupported(f"num_experts_per_tok {experts.chosen}", cause)
    return experts


def router_table(
    module: str, experts: Experts, hidden: int, *, bias: bool = False
) -> Iterator[Parameter]:
    return linear(module, "router", experts.count, hidden, bias=bias)


def separate_table(
    module: str, names: tuple[str, str, str], experts: Experts, hidden: int
) -> Iterator[Parameter]:
    """Each expert is a module of its own, whose gate, up and down matrices have these names."""
    gate, up, down = names
    for index in range(experts.count):
        stack = Stack(_units(experts), only=index)
        for name, slot, axes in (
            (gate, "experts_gate_up", (experts.width, hidden)),
            (up, "experts_gate_up", (experts.width, hidden)),
            (down, "experts_down", (hidden, experts.width)),
        ):
            yield Parameter(f"{module}.{index}.{name}.weight", slot, "matrix", axes, stack=stack)


def stacked_table(
    gate_up: str, down: str, experts: Experts, hidden: int, *, as_gpt_oss: bool = False
) -> Iterator[Parameter]:
    """Two tensors hold all the experts. gpt-oss stores them transposed, with gate and up
    alternating, and has a bias beside each.
    """
    for name, slot, axes in (
        (gate_up, "experts_gate_up", (2 * experts.width, hidden)),
        (down, "experts_down", (hidden, experts.width)),
    ):
        interleaved = as_gpt_oss and name == gate_up
        stack = Stack(_units(experts), transposed=as_gpt_oss, interleaved=interleaved)
        yield Parameter(name, slot, "matrix", axes, stack=stack)
        if as_gpt_oss:
            yield Parameter(f"{name}_bias", slot, "bias", axes[:1], stack=stack)


def as_stored(table: Iterable[Parameter], stored: Iterable[str]) -> Iterator[Parameter]:
    """The table for a checkpoint with these tensors, which may keep stacked experts separate.

    Qwen's experts come both ways, depending on the release and on the tool that saved them.
    """
    separate = {name.partition(".0.gate_proj.")[0] for name in stored}
    for parameter in table:
        module, stack = parameter.name.rpartition(".")[0], parameter.stack
        if stack is None or stack.only is not None or module not in separate:
            yield parameter
            continue
        names = ("down_proj",) if parameter.slot.endswith("down") else ("gate_proj", "up_proj")
        outputs, inputs = parameter.shape()
        axes = outputs // stack.experts.count // len(names), inputs
        for index, name in product(range(stack.experts.count), names):
            one = replace(parameter, axes=axes, stack=Stack(stack.experts, only=index))
            yield replace(one, name=f"{module}.{index}.{name}.weight")


def _units(experts: Experts) -> Units:
    return Units("number of experts", experts.count)

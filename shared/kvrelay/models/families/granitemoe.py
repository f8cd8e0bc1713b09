"""IBM's Granite with experts."""

from collections.abc import Iterator
from typing import ClassVar

from kvrelay.models.families.experts import checked, router_table, stacked_table
from kvrelay.models.families.granite import Granite
from kvrelay.models.spec import ExpertCount, Experts
from kvrelay.models.table import Parameter


class GraniteMoe(Granite, kw_only=True):
    architecture: ClassVar[str] = "GraniteMoeForCausalLM"

    num_local_experts: ExpertCount = 8
    num_experts_per_tok: ExpertCount = 2

    def feed_forward(self, index: int) -> Experts:
        width = super().feed_forward(index).width
        return checked(Experts(self.num_local_experts, self.num_experts_per_tok, width))

    def feed_forward_table(self, index: int) -> Iterator[Parameter]:
        experts, hidden, block = self.feed_forward(index), self.hidden_size, "block_sparse_moe"
        yield from router_table(f"{block}.router.layer", experts, hidden)
        names = f"{block}.input_linear.weight", f"{block}.output_linear.weight"
        yield from stacked_table(*names, experts, hidden)

"""Mixtral: Mistral with experts."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar

from msgspec import Meta

from kvrelay.models.families.base import Window
from kvrelay.models.families.experts import checked, router_table, separate_table
from kvrelay.models.families.mistral import Mistral
from kvrelay.models.spec import ExpertCount, Experts
from kvrelay.models.table import Parameter


class Mixtral(Mistral, kw_only=True):
    architecture: ClassVar[str] = "MixtralForCausalLM"

    rms_norm_eps: Annotated[float, Meta(ge=0)] = 1e-5
    sliding_window: Window = None
    num_local_experts: ExpertCount = 8
    num_experts_per_tok: ExpertCount = 2

    def rope_fields(self, index: int) -> dict[str, Any]:
        fields = super().rope_fields(index)
        return fields | {"rope_theta": fields["rope_theta"] or 1e6}

    def feed_forward(self, index: int) -> Experts:
        width = super().feed_forward(index).width
        return checked(Experts(self.num_local_experts, self.num_experts_per_tok, width))

    def feed_forward_table(self, index: int) -> Iterator[Parameter]:
        experts, hidden = self.feed_forward(index), self.hidden_size
        yield from router_table("block_sparse_moe.gate", experts, hidden)
        yield from separate_table("block_sparse_moe.experts", ("w1", "w3", "w2"), experts, hidden)

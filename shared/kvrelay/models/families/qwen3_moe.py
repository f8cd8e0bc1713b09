"""Qwen3 with experts. Some layers may be dense."""

from collections.abc import Iterator
from typing import ClassVar

from kvrelay.models.families.experts import checked, router_table, stacked_table
from kvrelay.models.families.qwen3 import Qwen3
from kvrelay.models.spec import ExpertCount, Experts, Mlp, Size
from kvrelay.models.table import Parameter


class Qwen3Moe(Qwen3, kw_only=True):
    architecture: ClassVar[str] = "Qwen3MoeForCausalLM"

    head_dim: Size | None = None
    num_key_value_heads: Size | None = 4
    # Published configs have the first name, and transformers 5 writes the second.
    num_experts: ExpertCount = 128
    num_local_experts: ExpertCount | None = None
    num_experts_per_tok: ExpertCount = 8
    moe_intermediate_size: Size = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: Size = 1
    mlp_only_layers: frozenset[int] | None = None

    def slides(self, index: int) -> bool:
        return True

    def feed_forward(self, index: int) -> Mlp | Experts:
        dense = super().feed_forward(index)
        if index in (self.mlp_only_layers or ()) or (index + 1) % self.decoder_sparse_step:
            return dense
        count, chosen = self.num_local_experts or self.num_experts, self.num_experts_per_tok
        return checked(Experts(count, chosen, self.moe_intermediate_size, self.norm_topk_prob))

    def feed_forward_table(self, index: int) -> Iterator[Parameter]:
        experts, hidden = self.feed_forward(index), self.hidden_size
        if isinstance(experts, Mlp):
            yield from self.mlp_table()
            return
        yield from router_table("mlp.gate", experts, hidden)
        names = "mlp.experts.gate_up_proj", "mlp.experts.down_proj"
        yield from stacked_table(*names, experts, hidden)

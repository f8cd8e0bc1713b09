"""A backend's ops by themselves, with no model around them."""

from collections.abc import Sequence

import numpy as np
import torch

from kvrelay.kernels.ops import AnyBackend
from kvrelay.kernels.reference import TorchBackend
from kvrelay.kv.layout import KvCache, KvLayout
from kvrelay.models.spec import ModelSpec
from kvrelay.protocol.sampling import Sampling
from kvrelay.runner.arrays import indices
from kvrelay.runner.batch import Batcher
from kvrelay.runner.grammar import Grammars
from kvrelay.runner.picks import PickPlanner, read_results
from kvrelay.runner.tables import PackedTables
from kvrelay.scheduling.step import Chunk, ChunkResult, Draw


def kv_cache(tensor: torch.Tensor) -> KvCache:
    """For a tensor of [blocks, kv_heads, layers, 2, block_size, head_dim]."""
    _, kv_heads, layers, _, block_size, head_dim = tensor.shape
    layout = KvLayout(tensor.dtype, layers, kv_heads, range(kv_heads), head_dim, block_size)
    return KvCache(layout, tensor)


class GivenLogits:
    """Samples as the runner does, but from given logits. With no `ops`, on the host."""

    def __init__(
        self,
        vocab_size: int,
        ops: AnyBackend | None = None,
        max_seqs: int = 8,
        grammars: Grammars | None = None,
    ) -> None:
        self._ops = ops or TorchBackend(torch.device("cpu"), torch.float32, torch.float16)
        spec, cache = ModelSpec(vocab_size, 1, (), 0, False), torch.zeros(2, 1, 1, 2, 16, 2)
        self._batcher = Batcher(spec, kv_cache(cache), 32, PackedTables(kv_cache(cache), max_seqs))
        self._planner = PickPlanner(vocab_size, max_seqs, grammars)
        self._sampler = self._ops.sampler(vocab_size, max_seqs, max_seqs)
        self._before = self._sampler.hold(indices([0]))

    def run(self, chunks: Sequence[Chunk], logits: np.ndarray) -> list[ChunkResult]:
        """`logits` has a row for each of the chunks' rows that is scored or drawn from."""
        batch, table = self._batcher.build(chunks), torch.tensor(logits, device=self._ops.device)
        picks, errors = self._planner.plan(batch, self._before, indices([0]))
        # A row's state is its number, and the head looks that up.
        states = torch.arange(len(table), device=self._ops.device)
        picked = self._sampler.sample(
            states, lambda rows, out: out.copy_(table[rows]), picks, self._before.tokens
        )
        return read_results(batch, picks, errors, picked)

    def draw(self, cases: Sequence[tuple[Sampling, Draw]], logits: np.ndarray) -> list[ChunkResult]:
        """Draw each case from its row."""
        return self.run([Chunk((0,), 0, (0,), sampling, (d,)) for sampling, d in cases], logits)

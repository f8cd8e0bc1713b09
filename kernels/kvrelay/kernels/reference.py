"""The ops in plain torch: what the other backends are tested against. It also runs on CUDA."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from kvrelay.kernels import torch_delta_net
from kvrelay.kernels.chunks import Chunks, Weight
from kvrelay.kernels.host_sampler import HostSampler
from kvrelay.kernels.ops import (
    FixedPoint,
    Floats,
    Indices,
    Mixture,
    Placement,
    Reduce,
    StatePlacement,
)
from kvrelay.kernels.torch_delta_net import TorchStates
from kvrelay.kernels.torch_matrix import TorchMatrix
from kvrelay.kv.layout import KvCache, KvLayout

# Attention is batched up to this many (row, position) pairs, which bounds the scores' memory,
# and up to this many positions, which bounds that of the gathered keys and values.
_GROUP_PAIRS = 1 << 19
_GROUP_POSITIONS = 1 << 15


@dataclass(frozen=True, slots=True)
class _Group:
    """Runs of equally many rows, each of one sequence, padded to the longest context."""

    rows: Tensor  # [runs, length]
    positions: Tensor  # [runs, length]
    blocks: Tensor  # [runs, context]; the padding repeats a run's last position
    slots: Tensor  # [runs, context]


@dataclass(frozen=True, slots=True)
class TorchPaging:
    layout: KvLayout
    keys: Tensor  # [blocks, kv_heads, layers, block_size, head_dim], a view of the cache
    values: Tensor  # likewise
    blocks: Tensor  # [rows]
    slots: Tensor  # [rows]
    groups: list[_Group]


class TorchBackend:
    """Implements `Backend`. `dtype` is that of the activations, and weights are cast to it."""

    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        kv_dtype: torch.dtype,
        threads: int = 1,
        *,
        fp8_activations: bool = False,
    ) -> None:
        self.device = device
        self.kv_dtype = kv_dtype
        self.threads = threads
        self.asynchronous = False
        self.fixed_point: FixedPoint | None = None
        self.fp8_activations = fp8_activations
        self._dtype = dtype
        self.delta_net = torch_delta_net.delta_net
        self.split_gates = torch_delta_net.split_gates
        self.sigmoid_mul = torch_delta_net.sigmoid_mul

    @property
    def description(self) -> str:
        if self.device.type == "cuda":
            return f"torch kernels, {torch.cuda.get_device_name(self.device)}"
        return f"torch kernels, cpu, {self.threads} thread{'s' if self.threads > 1 else ''}"

    def weight_bytes(self, dtype: torch.dtype) -> int:
        return self._dtype.itemsize

    def pack(self, weight: Weight | Chunks, bias: Tensor | None) -> TorchMatrix:
        return TorchMatrix.pack(weight, bias, self.device, self._dtype, self.fp8_activations)

    def join(self, first: TorchMatrix, others: Sequence[TorchMatrix]) -> TorchMatrix:
        return first.join(others)

    def upload(self, values: Floats) -> Tensor:
        return torch.tensor(values, device=self.device)

    def empty(self, rows: int, width: int) -> Tensor:
        return torch.empty(rows, width, dtype=self._dtype, device=self.device)

    def download(self, x: Tensor) -> Floats:
        return x.float().cpu().numpy()

    def page(self, cache: KvCache, placement: Placement) -> TorchPaging:
        block_size, head_dim, memory = cache.layout.block_size, cache.layout.head_dim, cache.tensor
        tables, sequences, positions = placement.tables, placement.sequences, placement.positions
        if tables.min() < 0 or tables.max() >= cache.num_blocks:
            raise ValueError("a block is outside the pool")
        groups = []
        for rows in _group_rows(placement):
            last = positions[rows[:, -1:]]
            context = np.minimum(np.arange(last.max() + 1, dtype=np.int32), last)
            blocks = tables[sequences[rows[:, :1]], context // block_size]
            indices = (rows, positions[rows], blocks, context % block_size)
            groups.append(_Group(*map(self._index, indices)))
        return TorchPaging(
            layout=cache.layout,
            keys=memory[:, :, :, 0].view(*memory.shape[:3], head_dim, block_size).mT,
            values=memory[:, :, :, 1],
            blocks=self._index(tables[sequences, positions // block_size]),
            slots=self._index(positions % block_size),
            groups=groups,
        )

    def page_states(self, cache: KvCache, placement: StatePlacement) -> TorchStates:
        if placement.lines[:, 1:].max(initial=0) >= cache.num_blocks:
            raise ValueError("a block is outside the pool")
        return TorchStates(cache, placement)

    def sampler(self, vocab_size: int, max_rows: int, max_seqs: int) -> HostSampler:
        return HostSampler(self, vocab_size, max_rows)

    def survives(self, error: Exception) -> bool:
        return not isinstance(error, torch.AcceleratorError)

    @contextmanager
    def queue(self) -> Iterator[None]:
        if torch.get_num_threads() != self.threads:
            torch.set_num_threads(self.threads)
        yield
        if self.device.type == "cuda":  # The caller may now hand the blocks to another process.
            torch.cuda.synchronize(self.device)

    def embed(self, table: TorchMatrix, ids: Indices, out: Tensor) -> None:
        # Checked on the host, because a bad index on a GPU ends the whole process.
        if ids.min() < 0 or ids.max() >= table.weight.shape[0]:
            raise ValueError("a token is outside the vocabulary")
        torch.index_select(table.floats(out.dtype), 0, self._index(ids), out=out)

    def linear(self, x: Tensor, matrix: TorchMatrix, out: Tensor) -> None:
        for part, columns in matrix.parts(out):
            part.multiply(x, columns)

    def add_rms_norm(
        self, residual: Tensor, delta: Tensor | None, weight: Tensor, eps: float, out: Tensor
    ) -> None:
        if delta is not None:
            residual += delta
        out.copy_(functional.rms_norm(residual.float(), weight.shape, weight, eps))

    def scale(self, x: Tensor, factor: float) -> None:
        x *= factor

    def silu_mul(self, gate_up: Tensor, out: Tensor) -> None:
        gate, up = gate_up.chunk(2, dim=-1)
        torch.mul(functional.silu(gate), up, out=out)

    def gelu_mul(self, gate_up: Tensor, out: Tensor) -> None:
        gate, up = gate_up.chunk(2, dim=-1)
        torch.mul(functional.gelu(gate, approximate="tanh"), up, out=out)

    def rotate_and_store(
        self,
        qkv: Tensor,
        cos_sin: Tensor,
        q_norm: Tensor | None,
        k_norm: Tensor | None,
        eps: float,
        paging: TorchPaging,
        layer: int,
        q: Tensor,
    ) -> None:
        kv_heads, head_dim = len(paging.layout.heads), paging.layout.head_dim
        heads = qkv.float().view(len(qkv), -1, head_dim)
        queries, keys, values = heads.tensor_split([-2 * kv_heads, -kv_heads], dim=1)
        cos, sin = cos_sin[:, None].chunk(2, dim=-1)

        def rotate(x: Tensor, norm: Tensor | None) -> Tensor:
            if norm is not None:
                x = functional.rms_norm(x, norm.shape, norm, eps)
            a, b, rest = x.tensor_split([cos.shape[-1], 2 * cos.shape[-1]], dim=-1)
            return torch.cat((a * cos - b * sin, b * cos + a * sin, rest), dim=-1)

        q.copy_(rotate(queries, q_norm).flatten(1))
        keys = torch.where(values.isnan(), values, rotate(keys, k_norm))
        limit = torch.finfo(self.kv_dtype).max
        for pool, new in ((paging.keys, keys), (paging.values, values.nan_to_num())):
            pool[:, :, layer][paging.blocks, :, paging.slots] = new.clamp(-limit, limit).to(pool)

    def attend(
        self,
        q: Tensor,
        paging: TorchPaging,
        layer: int,
        window: int | None,
        scale: float,
        out: Tensor,
        sinks: Tensor | None = None,
    ) -> None:
        kv_heads, head_dim = len(paging.layout.heads), paging.layout.head_dim
        for group in paging.groups:
            # Axes: run b, row r, context position p, KV head h, query head g within it, and d.
            queries = q[group.rows].view(*group.rows.shape, kv_heads, -1, head_dim).float()
            keys = paging.keys[:, :, layer][group.blocks, :, group.slots].float()
            values = paging.values[:, :, layer][group.blocks, :, group.slots].float()
            scores = torch.einsum("brhgd,bphd->bhgrp", queries * scale, keys)
            age = group.positions[..., None] - torch.arange(keys.shape[1], device=self.device)
            hidden = age < 0 if window is None else (age < 0) | (age >= window)
            weights = scores.masked_fill_(hidden[:, None, None], -torch.inf).softmax(-1)
            if sinks is not None:
                weights *= (scores.logsumexp(-1, True) - sinks.view(kv_heads, -1, 1, 1)).sigmoid()
            out[group.rows] = torch.einsum("bhgrp,bphd->brhgd", weights, values).flatten(2).to(out)

    def mix_experts(
        self,
        x: Tensor,
        scores: Tensor,
        gate_up: TorchMatrix,
        down: TorchMatrix,
        mixture: Mixture,
        workspace: Tensor,
        out: Tensor,
    ) -> None:
        ranked, choices = scores.float().sort(dim=-1, descending=True, stable=True)
        counted = ranked[:, : mixture.chosen] if mixture.normalized else ranked
        weights, choices = counted.softmax(-1)[:, : mixture.chosen], choices[:, : mixture.chosen]
        terms = x.new_zeros(*choices.shape, x.shape[1])

        def multiply(rows: Tensor, stack: TorchMatrix, expert: int) -> Tensor:
            outputs = stack.weight.shape[0] // len(mixture.held)
            start = (expert - mixture.held.start) * outputs
            own = slice(start, start + outputs)
            bias = None if stack.bias is None else stack.bias[own]
            return functional.linear(stack.inputs(rows), stack.floats(rows.dtype, own), bias)

        for expert in set(choices.flatten().tolist()).intersection(mixture.held):
            rows, places = torch.where(choices == expert)
            gate, up = multiply(x[rows], gate_up, expert).chunk(2, dim=-1)
            if (limit := mixture.limit) is None:
                gated = functional.silu(gate) * up
            else:
                gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
                gated = gate * (1.702 * gate).sigmoid() * (up + 1)
            terms[rows, places] = multiply(gated, down, expert)
        out.copy_((terms * weights[..., None]).sum(1))

    def add_gated(self, x: Tensor, delta: Tensor, scores: Tensor) -> None:
        x.addcmul_(delta, scores.sigmoid())

    def keep_rows(self, x: Tensor, rows: Indices) -> None:
        x[: len(rows)] = x[self._index(rows)]

    def reduce(self, x: Tensor, across_ranks: Reduce) -> None:
        across_ranks(x)

    def _index(self, indices: Indices) -> Tensor:
        return torch.tensor(indices, dtype=torch.int64, device=self.device)


def _group_rows(placement: Placement) -> Iterator[Indices]:
    """Cut the rows into [runs, length] groups: decoding sequences together, a prompt in parts."""
    positions = placement.positions
    rows = np.arange(len(positions), dtype=np.int32)
    singles: list[int] = []
    for run in np.split(rows, np.flatnonzero(np.diff(placement.sequences)) + 1):
        if len(run) == 1:
            singles.append(int(run[0]))
        elif len(run):
            length = max(1, _GROUP_PAIRS // (int(positions[run[-1]]) + 1))
            yield from (run[None, first : first + length] for first in range(0, len(run), length))
    singles.sort(key=lambda row: -int(positions[row]))
    while singles:
        runs = max(1, _GROUP_POSITIONS // (int(positions[singles[0]]) + 1))
        yield rows[singles[:runs], None]
        del singles[:runs]

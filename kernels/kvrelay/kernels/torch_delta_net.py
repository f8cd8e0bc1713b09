"""Gated DeltaNet in plain torch, for the reference; and the gates of Qwen3.5's attention."""

from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from kvrelay.kernels.ops import DeltaWeights, StatePlacement
from kvrelay.kv.footprint import NO_BLOCK
from kvrelay.kv.layout import KvCache


@dataclass(frozen=True, slots=True)
class TorchStates:
    cache: KvCache
    placement: StatePlacement


def delta_net(
    qkvz: Tensor,
    rates: Tensor,
    weights: DeltaWeights[Tensor],
    states: TorchStates,
    layer: int,
    convolved: Tensor,
    out: Tensor,
) -> None:
    layout, memory = states.cache.layout.state, states.cache.floats
    assert layout
    heads, dk, dv, taps = len(layout.heads), layout.key_dim, layout.value_dim, layout.taps
    matrix_floats, channels = layout.values * dk * dv, convolved.shape[1]

    def by_head(x: Tensor) -> Tensor:
        """From all queries, keys and values to [..., heads, a head's own channels]."""
        parts = x.float().tensor_split([heads * dk, 2 * heads * dk], dim=-1)
        return torch.cat([torch.unflatten(part, -1, (heads, -1)) for part in parts], dim=-1)

    inputs, conv = by_head(qkvz[:, :channels]), by_head(weights.conv)
    writing, steps = rates.float().view(len(rates), 2, heads, -1, 1).unbind(1)
    steps = functional.softplus(steps + weights.step_bias.view(heads, -1, 1))
    decays = torch.exp(-weights.a_log.view(heads, -1, 1).exp() * steps)
    read = out.new_zeros(len(out), heads, layout.values, dv, dtype=torch.float32)

    floats = matrix_floats + (taps - 1) * layout.channels
    at = layer * layout.layer_floats + torch.arange(floats, device=out.device)
    parts, first_head = at // layout.span_floats, torch.arange(heads, device=out.device)[:, None]
    offsets = first_head * layout.span_floats + at % layout.span_floats
    for first, end in pairwise(states.placement.bounds.tolist()):
        lines = torch.tensor(states.placement.lines[first:end], device=out.device).long()
        if not len(lines):
            continue
        fresh = lines[0, 1] == NO_BLOCK
        state = memory.new_zeros(heads, floats) if fresh else memory[lines[0, 1 + parts], offsets]
        # Axes: key head, value head within it, key dimension, value dimension.
        matrices = state[:, :matrix_floats].view(heads, layout.values, dk, dv)
        history = state[:, matrix_floats:].view(heads, taps - 1, layout.channels)
        for before, line in pairwise(lines):
            for row in range(before[0], line[0]):
                history = torch.cat((history, inputs[row, :, None]), dim=1)
                mixed = functional.silu((history * conv.transpose(0, 1)).sum(1))
                history = history[:, 1:]
                q, k = (_unit(mixed[:, at : at + dk])[:, None, :, None] for at in (0, dk))
                matrices = matrices * decays[row, ..., None]
                change = mixed[:, 2 * dk :].view(heads, -1, dv) - (matrices * k).sum(2)
                matrices = matrices + k * (change * writing[row].sigmoid())[:, :, None]
                read[row] = (matrices * q).sum(2) * dk**-0.5
            if line[1] != NO_BLOCK:
                state = torch.cat((matrices.flatten(1), history.flatten(1)), dim=1)
                memory[line[1 + parts], offsets] = state
    normed = functional.rms_norm(read, (dv,), weights.norm, weights.eps).flatten(1)
    out.copy_(normed * functional.silu(qkvz[:, channels:].float()))


def _unit(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6)


def split_gates(gated: Tensor, head_dim: int, qkv: Tensor, gates: Tensor) -> None:
    width = gates.shape[1]
    pairs = torch.unflatten(gated[:, : 2 * width], 1, (-1, 2, head_dim))
    for index, target in enumerate((qkv[:, :width], gates)):
        torch.unflatten(target, 1, (-1, head_dim)).copy_(pairs[:, :, index])
    qkv[:, width:] = gated[:, 2 * width :]


def sigmoid_mul(x: Tensor, gates: Tensor) -> None:
    x *= gates.sigmoid()

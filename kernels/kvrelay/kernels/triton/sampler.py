"""The sampling op on the device. The host launches it, and sees its results after one event."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvrelay.kernels.ops import Indices
from kvrelay.kernels.sampling import DEVICE_LOGITS, LIMIT, TOP_K, TOP_P, Edits, Head, Picked, Picks
from kvrelay.kernels.triton import sampling as kernels
from kvrelay.kernels.triton.stream import Stream


class TritonSampler:
    """Implements `Sampler`."""

    def __init__(
        self,
        stream: Stream,
        device: torch.device,
        dtype: torch.dtype,
        vocab_size: int,
        max_seqs: int,
    ) -> None:
        self.stream = stream
        # A multiple of 4, which keeps every group's slice of the tokens aligned.
        group = 4 * max(1, min(-(-max_seqs // 4), DEVICE_LOGITS // (4 * vocab_size)))
        self.logits = torch.zeros(group, vocab_size, dtype=dtype, device=device)
        self.adjusted = torch.empty_like(self.logits, dtype=torch.float32)

    def sample(self, states: Tensor, head: Head, picks: Picks, drawn_before: Tensor) -> Picked:
        with self.stream.current():
            rules, rows = self.stream.send([picks.rules, picks.rows])
            outputs, one_each = self.outputs(picks), len(picks.rows) == len(states)
            for group in self.groups(picks):
                logits = self.logits[: group.stop - group.start]
                head(states[group] if one_each else states.index_select(0, rows[group]), logits)
                adjusted = self._adjust(logits, picks, group, rules[group], drawn_before)
                kernels.choose(logits, adjusted, rules[group], outputs[0][group])
                self.report(picks, group, rules[group], outputs)
            return Picked(outputs[0], self.stream.receive(outputs))

    def hold(self, tokens: Indices) -> Picked:
        with self.stream.current():
            sent = self.stream.send([tokens])
            return Picked(sent[0], self.stream.receive(sent))

    def groups(self, picks: Picks) -> list[slice]:
        """Runs of picks whose logits fit at once."""
        count, most = len(picks.rows), len(self.logits)
        return [slice(first, min(first + most, count)) for first in range(0, count, most)]

    def outputs(self, picks: Picks) -> list[Tensor]:
        """Room for the tokens and, if any pick has logprobs, for the reports."""
        count, width = len(picks.rows), picks.report_width
        tokens = self.logits.new_empty(count, dtype=torch.int32)
        return [tokens, tokens.new_empty(count, width, dtype=torch.float64)] if width else [tokens]

    def report(self, picks: Picks, group: slice, rules: Tensor, outputs: list[Tensor]) -> None:
        """Fill in the reports of the group that has just been drawn."""
        if picks.report_width:
            logits, tokens = self.logits[: group.stop - group.start], outputs[0][group]
            kernels.report(logits, rules, tokens, outputs[1][group])
            if picks.ranked:
                outputs[1][group, -1] = self._ranks(logits, tokens)

    def _ranks(self, logits: Tensor, tokens: Tensor) -> Tensor:
        """It overwrites the adjusted logits. Sums in fp32 are exact for any vocabulary's size."""
        own = logits.gather(1, tokens.clamp(0, logits.shape[1] - 1).long()[:, None])
        return self.adjusted[: len(logits)].copy_(logits).ge_(own.float()).sum(1)

    def _adjust(
        self, logits: Tensor, picks: Picks, group: slice, rules: Tensor, drawn_before: Tensor
    ) -> Tensor:
        """The logits to draw from. The model's own are kept, for logprobs."""
        edits, (top_k, top_p) = edits_of(picks, group), filters_of(picks, group)
        if not (edits or top_k or top_p):
            return logits
        adjusted = self.adjusted[: len(logits)].copy_(logits)
        if edits:
            edit(adjusted, edits, self.stream, drawn_before)
        if top_k:
            kernels.narrow(adjusted, rules, by_mass=False)
        if top_p:
            kernels.narrow(adjusted, rules, by_mass=True)
        return adjusted


def edits_of(picks: Picks, group: slice) -> dict[int, Edits]:
    """By row of the group's logits."""
    first, end = group.start, group.stop
    return {pick - first: own for pick, own in picks.edits.items() if first <= pick < end}


def filters_of(picks: Picks, group: slice) -> tuple[bool, bool]:
    """Whether any of the group's picks has top-k, and whether any has top-p."""
    return bool(picks.rules[group, TOP_K].any()), bool(picks.rules[group, TOP_P].min() < 1)


def edit(logits: Tensor, edits: Mapping[int, Edits], stream: Stream, drawn_before: Tensor) -> None:
    """Each stage is a list of (row, token) pairs, applied to all rows at once.

    Where a pair repeats, each of its copies writes the same number.
    """
    flat, vocab_size = logits.view(-1), logits.shape[1]
    penalties = np.zeros((len(logits), 3))
    for row, own in edits.items():
        penalties[row] = own.repetition_penalty, own.frequency_penalty, own.presence_penalty

    def locate(
        by_row: Mapping[int, Indices], numbers: Sequence[float] | NDArray[np.float64]
    ) -> list[Tensor]:
        """On the device: the pairs' rows, their places in `flat`, their logits, and `numbers`."""
        host_rows = np.array(list(by_row), np.int32).repeat([*map(len, by_row.values())])
        # A history's tokens were checked as inputs. Still, no index may leave its row.
        host_ids = np.minimum(np.concatenate(list(by_row.values())), vocab_size - 1)
        rows, ids, sent = stream.send([host_rows, host_ids, np.asarray(numbers, np.float64)])
        kernels.fill_in(ids, drawn_before)
        places = rows.long() * vocab_size + ids
        return [rows, places, flat.index_select(0, places).double(), sent]

    def assign(places: Tensor, values: Tensor) -> None:
        flat.scatter_(0, places, values.clamp(-LIMIT, LIMIT).float())

    if repeated := {row: own.repeated for row, own in edits.items() if own.repeated is not None}:
        rows, places, seen, sent = locate(repeated, penalties)
        penalty = sent[:, 0].index_select(0, rows)
        assign(places, torch.where(seen > 0, seen / penalty, seen * penalty))
    if counted := {row: own.counted for row, own in edits.items() if own.counted is not None}:
        rows, places, seen, sent = locate(counted, penalties)
        ordered = places.sort().values
        count = torch.searchsorted(ordered, places, right=True)
        count -= torch.searchsorted(ordered, places)
        _, frequency, presence = sent.index_select(0, rows).unbind(1)
        assign(places, seen - (count * frequency + presence))
    if biased := {row: own.biased for row, own in edits.items() if own.biased is not None}:
        _, places, seen, sent = locate(biased, [b for row in biased for b in edits[row].biases])
        assign(places, seen + sent)
    if banned := {row: own.forbidden for row, own in edits.items() if own.forbidden is not None}:
        flat.index_fill_(0, locate(banned, [0])[1], -torch.inf)
    if masks := {row: own.allowed for row, own in edits.items() if own.allowed is not None}:
        rows, allowed = stream.send([np.array(list(masks), np.int64), np.stack([*masks.values()])])
        masked = logits.index_select(0, rows).masked_fill_(~allowed, -torch.inf)
        logits.index_copy_(0, rows, masked)

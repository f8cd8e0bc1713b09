"""What some requests do to their logits before a draw: penalties, biases and forbidden tokens.

Each kind is a list of (row, token) pairs, applied to all rows at once. The arithmetic is that of
the host's sampler.
"""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvrelay.kernels.ops import Indices
from kvrelay.kernels.triton.link import Link
from kvrelay.kernels.triton.sampling import fill_in
from kvrelay.protocol.sampling import Sampling
from kvrelay.runner.batch import pack_ids
from kvrelay.runner.sampler import forbidden_ids
from kvrelay.scheduling.step import Draw

LIMIT = 1e30
"""Keeps extreme penalties and temperatures within fp32."""


class Prompts:
    """Spares converting a prompt again while its request is in every step."""

    def __init__(self) -> None:
        # By identity, as hashing one takes about as long. An entry keeps its prompt's id in use.
        self._now: dict[int, tuple[tuple[int, ...], bytes]] = {}
        self._before = self._now.copy()

    def pack(self, prompt: tuple[int, ...]) -> bytes:
        entry = self._now[id(prompt)] = self._before.get(id(prompt)) or (prompt, pack_ids(prompt))
        return entry[1]

    def end_step(self) -> None:
        self._before, self._now = self._now, {}


class _Pairs:
    def __init__(self) -> None:
        self.rows: list[int] = []
        self._ids: list[bytes] = []

    def add(self, row: int, packed_ids: bytes) -> None:
        self.rows.append(row)
        self._ids.append(packed_ids)

    def arrays(self) -> tuple[Indices, Indices]:
        counts = [len(ids) // 4 for ids in self._ids]
        rows = np.array(self.rows, np.int32).repeat(counts)
        return rows, np.frombuffer(bytearray().join(self._ids), np.int32)


class Edits:
    """For one group of rows. A token ~i stands for draw i of the step before."""

    def __init__(self, rows: int, vocab_size: int, prompts: Prompts) -> None:
        self._prompts = prompts
        self._vocab_size = vocab_size
        self._repeated, self._counted, self._biased, self._forbidden = (_Pairs() for _ in range(4))
        self._penalties = np.zeros((rows, 3))  # Repetition, frequency, presence.
        self._biases: list[float] = []
        self._masks: dict[int, NDArray[np.bool_]] = {}

    def add(
        self,
        row: int,
        sampling: Sampling,
        draw: Draw,
        last: int | None,
        allowed: NDArray[np.bool_] | None,
    ) -> None:
        """`last` replaces the last generated token. Raises IndexError, having added nothing."""
        biases = dict(sampling.logit_bias)
        forbidden = forbidden_ids(sampling, draw, allowed)
        if max((0, *biases, *forbidden)) >= self._vocab_size:
            raise IndexError
        repeats = sampling.repetition_penalty != 1
        counts = draw.generated and (sampling.presence_penalty or sampling.frequency_penalty)
        if repeats or counts:
            generated = pack_ids(draw.generated if last is None else (*draw.generated[:-1], last))
            repetition = min(max(sampling.repetition_penalty, 1 / LIMIT), LIMIT)
            self._penalties[row] = repetition, sampling.frequency_penalty, sampling.presence_penalty
            if repeats:
                self._repeated.add(row, self._prompts.pack(draw.prompt) + generated)
            if counts:
                self._counted.add(row, generated)
        if biases:
            self._biased.add(row, pack_ids(list(biases)))
            self._biases += biases.values()
        if forbidden:
            self._forbidden.add(row, pack_ids(forbidden))
        if allowed is not None:
            self._masks[row] = allowed

    def apply(self, logits: Tensor, link: Link, drawn_before: Tensor) -> None:
        """Where a pair repeats, each of its copies writes the same number."""
        flat = logits.view(-1)

        def locate(pairs: _Pairs, numbers: Sequence[float] | NDArray[np.float64]) -> list[Tensor]:
            host_rows, host_ids = pairs.arrays()
            # A history's tokens were checked as inputs. Still, no index may leave its row.
            np.minimum(host_ids, self._vocab_size - 1, out=host_ids)
            rows, ids, sent = link.send([host_rows, host_ids, np.asarray(numbers, np.float64)])
            fill_in(ids, drawn_before)
            places = rows.long() * self._vocab_size + ids
            return [rows, places, flat.index_select(0, places).double(), sent]

        def assign(places: Tensor, values: Tensor) -> None:
            flat.scatter_(0, places, values.clamp(-LIMIT, LIMIT).float())

        if self._repeated.rows:
            rows, places, seen, penalties = locate(self._repeated, self._penalties)
            penalty = penalties[:, 0].index_select(0, rows)
            assign(places, torch.where(seen > 0, seen / penalty, seen * penalty))
        if self._counted.rows:
            rows, places, seen, penalties = locate(self._counted, self._penalties)
            ordered = places.sort().values
            count = torch.searchsorted(ordered, places, right=True)
            count -= torch.searchsorted(ordered, places)
            _, frequency, presence = penalties.index_select(0, rows).unbind(1)
            assign(places, seen - (count * frequency + presence))
        if self._biased.rows:
            _, places, seen, biases = locate(self._biased, self._biases)
            assign(places, seen + biases)
        if self._forbidden.rows:
            flat.index_fill_(0, locate(self._forbidden, [0])[1], -torch.inf)
        if self._masks:
            masks = np.stack(list(self._masks.values()))
            rows, allowed = link.send([np.array(list(self._masks), np.int64), masks])
            masked = logits.index_select(0, rows).masked_fill_(~allowed, -torch.inf)
            logits.index_copy_(0, rows, masked)

"""Launches a whole step, from tokens to drawn tokens, without waiting for the device.

A token that the step before draws is read where that step left it. The host sees a step's results
after one event, which also follows every write that the step makes to the cache.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from kvrelay.kernels.ops import Indices
from kvrelay.kernels.triton import TritonBackend
from kvrelay.kernels.triton import sampling as kernels
from kvrelay.kernels.triton.link import Arrays
from kvrelay.loading.loader import LoadedModel
from kvrelay.protocol.sampling import MIN_LOGPROB, Token
from kvrelay.runner.batch import Layout, failure
from kvrelay.runner.device.edits import Edits, Prompts
from kvrelay.runner.device.forward import Forward
from kvrelay.runner.device.rules import (
    ALTERNATIVES,
    EDITS_UNTIL,
    POSITION,
    TOP_K,
    TOP_P,
    Rulebook,
    Rules,
)
from kvrelay.runner.grammar import Grammars
from kvrelay.runner.sampler import ALL_FORBIDDEN, NOT_FINITE, SamplingError
from kvrelay.runtime.settings import EngineSettings
from kvrelay.scheduling.step import ChunkResult, Draw

log = logging.getLogger(__name__)

OUT_OF_MEMORY = failure("the GPU ran out of memory")

_MOST_LOGITS = 1 << 26
"""A step with more picks than make this many logits samples them in groups."""
_ERRORS = {kernels.NOT_FINITE.value: NOT_FINITE, kernels.ALL_FORBIDDEN.value: ALL_FORBIDDEN}


@dataclass(frozen=True, slots=True)
class _Flight:
    tokens: Tensor
    """[picks], or one stand-in for all if there are none."""
    last_picks: Indices
    """[chunks]: where in `tokens` each chunk's draw is. Without one, any place there."""
    wait: Callable[[], Arrays]
    """Gives `tokens` and, if any pick has logprobs, the reports."""


class DeviceSteps:
    def __init__(self, settings: EngineSettings, loaded: LoadedModel, grammars: Grammars) -> None:
        assert isinstance(loaded.backend, TritonBackend)
        ops, self._decoder, self._grammars = loaded.backend, loaded.decoder, grammars
        self._link = ops.link
        self._vocab_size = loaded.vocab_size
        self._rulebook = Rulebook(self._vocab_size, settings.max_num_seqs)
        self._prompts = Prompts()
        seqs = min(settings.max_num_seqs, settings.max_num_batched_tokens)
        # A multiple of 4, which keeps every group's slice of the tokens aligned.
        group = 4 * max(1, min(-(-seqs // 4), _MOST_LOGITS // (4 * self._vocab_size)))
        with self._link.current():
            self._logits = ops.empty(group, self._vocab_size)
            self._adjusted = torch.empty_like(self._logits, dtype=torch.float32)
            self._no_tokens = torch.zeros(1, dtype=torch.int32, device=ops.device)
            self._before = self._without_picks(0)
            graph_rows = 0 if settings.enforce_eager else seqs
            self._forward = Forward(
                self._decoder, ops, loaded.cache, loaded.context_len, graph_rows
            )

    def launch(self, layout: Layout, cache: Tensor) -> Callable[[], list[ChunkResult]]:
        with self._link.current():
            try:
                flight, rules = self._launch(layout, cache)
            except torch.OutOfMemoryError:
                if self._decoder.sharded:  # The other ranks would wait for this one's sums.
                    raise
                log.exception("a step ran out of GPU memory, and its requests have failed")
                flight, rules = self._without_picks(len(layout.chunks)), None
        self._before = flight
        self._prompts.end_step()
        return partial(_results, layout, rules, flight.wait)

    def _without_picks(self, chunks: int) -> _Flight:
        tokens = self._no_tokens
        return _Flight(tokens, np.zeros(chunks, np.int32), self._link.receive([tokens]))

    def _launch(self, layout: Layout, cache: Tensor) -> tuple[_Flight, Rules]:
        batch, picks = layout.batch, len(layout.owners)
        batch.tokens[layout.followers] = ~self._before.last_picks[layout.followed]
        if len(batch.tokens):
            drawn = self._before.tokens if len(layout.followers) else None
            states = self._forward.run(layout, cache, drawn)
        rules = self._rulebook.rules(layout)
        if not picks:
            return self._without_picks(len(layout.chunks)), rules

        sent, sources = self._link.send([rules, layout.sources])
        tokens = torch.empty_like(sources)
        outputs = [tokens]
        if (alternatives := int(rules[:, ALTERNATIVES].max())) >= 0:
            outputs.append(sent.new_empty(picks, 2 + 2 * alternatives))
        for first in range(0, picks, len(self._logits)):
            group = slice(first, first + len(self._logits))
            logits = self._logits[: len(rules[group])]
            one_each = picks == len(states)
            self._decoder.head(
                states[group] if one_each else states.index_select(0, sources[group]), logits
            )
            adjusted = self._adjust(logits, layout, first, rules[group], sent[group])
            kernels.choose(logits, adjusted, sent[group], tokens[group])
            if alternatives >= 0:
                kernels.report(logits, sent[group], tokens[group], outputs[1][group])
        last_picks = np.maximum(layout.bounds[1:] - 1, 0)
        return _Flight(tokens, last_picks, self._link.receive(outputs)), rules

    def _adjust(
        self, logits: Tensor, layout: Layout, first_pick: int, rules: Rules, sent: Tensor
    ) -> Tensor:
        """The logits to draw from. The model's own are kept, for logprobs."""
        edited = (rules[:, POSITION] < rules[:, EDITS_UNTIL]).nonzero()[0].tolist()
        top_k, top_p = rules[:, TOP_K].any(), rules[:, TOP_P].min() < 1
        if not (edited or top_k or top_p):
            return logits
        adjusted = self._adjusted[: len(logits)].copy_(logits)
        if edited:
            edits = Edits(len(logits), self._vocab_size, self._prompts)
            for row in edited:
                self._add_edits(edits, row, layout, first_pick + row)
            edits.apply(adjusted, self._link, self._before.tokens)
        if top_k:
            kernels.narrow(adjusted, sent, by_mass=False)
        if top_p:
            kernels.narrow(adjusted, sent, by_mass=True)
        return adjusted

    def _add_edits(self, edits: Edits, row: int, layout: Layout, pick: int) -> None:
        index = int(layout.owners[pick])
        chunk = layout.chunks[index]
        draw, sampling = chunk.draws[pick - int(layout.bounds[index + 1])], chunk.sampling
        last = None if chunk.follows is None else ~int(self._before.last_picks[chunk.follows])
        if last is not None and sampling.grammar:
            # The only wait in a launch. The device has this step's forward pass to go on with.
            token = max(int(self._before.wait()[0][~last]), 0)
            draw, last = Draw(draw.choice, draw.prompt, (*draw.generated[:-1], token)), None
        try:
            allowed = self._grammars.allowed(sampling, draw) if sampling.grammar else None
            edits.add(row, sampling, draw, last, allowed)
        except SamplingError as error:
            layout.errors[index] = str(error)
        except IndexError:
            layout.errors[index] = failure("a token is outside the vocabulary")


def _results(layout: Layout, rules: Rules | None, wait: Callable[[], Arrays]) -> list[ChunkResult]:
    """`rules` is None if the step ran out of memory. What it launched is waited for even so."""
    ids, *reports = wait()
    if rules is None:
        return [ChunkResult(error=OUT_OF_MEMORY)] * len(layout.chunks)
    tokens = list(map(Token, ids.tolist()))
    if reports:
        reported = ((rules[:, ALTERNATIVES] >= 0) & (ids >= 0)).nonzero()[0]
        lines = np.maximum(reports[0][reported], MIN_LOGPROB).tolist()
        counts = rules[reported, ALTERNATIVES].astype(int).tolist()
        for pick, line, count in zip(reported.tolist(), lines, counts, strict=True):
            top = zip(map(int, line[1 : 2 * count : 2]), line[2 : 2 * count + 1 : 2], strict=True)
            tokens[pick] = Token(tokens[pick].id, line[0], tuple(top))

    if layout.decoding:
        results = list(map(ChunkResult, zip(tokens[: len(layout.chunks)])))
    else:
        results = [
            ChunkResult(tuple(tokens[split:end]), tuple(tokens[start:split]))
            for chunk, (start, end) in zip(
                layout.chunks, pairwise(layout.bounds.tolist()), strict=True
            )
            for split in (start + len(chunk.scored),)
        ]
    for index, error in layout.errors.items():
        results[index] = ChunkResult(error=error)
    for pick in (ids < 0).nonzero()[0].tolist():
        results[layout.owners[pick]] = ChunkResult(error=_ERRORS[int(ids[pick])])
    return results

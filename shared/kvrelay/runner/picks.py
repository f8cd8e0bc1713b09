"""Between a step's requests and the sampling op: each pick's rule and edits, and its result."""

import math
from collections.abc import Iterator
from itertools import chain, pairwise

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from kvrelay.kernels.ops import Indices
from kvrelay.kernels.sampling import (
    ALL_FORBIDDEN,
    ALTERNATIVES,
    CHOICE,
    EDITS_UNTIL,
    GIVEN,
    LIMIT,
    MIN_P,
    NOT_FINITE,
    POSITION,
    RULE_WIDTH,
    SEED,
    SHARPNESS,
    TERMS_WIDTH,
    TOP_K,
    TOP_P,
    Edits,
    Penalties,
    Picked,
    Picks,
)
from kvrelay.protocol.messages import NO_TOKEN_LEFT
from kvrelay.protocol.sampling import MIN_LOGPROB, Sampling, Token
from kvrelay.runner.arrays import indices
from kvrelay.runner.batch import Batch, failure
from kvrelay.runner.grammar import GrammarError, Grammars
from kvrelay.runner.histories import Histories
from kvrelay.runner.restrictions import Restrictions
from kvrelay.scheduling.step import Chunk, ChunkResult, Draw

ERRORS = {
    NOT_FINITE: "the model's logits are not finite (NaN or infinity)",
    ALL_FORBIDDEN: NO_TOKEN_LEFT,
}


class PickPlanner:
    """Its caches go by an object's identity, which is far quicker than its hash. Each entry holds
    its object, so that the identity is not reused.
    """

    def __init__(
        self, vocab_size: int, max_seqs: int, grammars: Grammars, histories: Histories | None = None
    ) -> None:
        """With `histories`, streams get `Penalties`, which only a `GraphSampler` applies."""
        self._histories = histories
        self._vocab_size = vocab_size
        self._grammars = grammars
        self._most_rules = 2 * max_seqs
        self._rules: dict[int, bytes] = {}
        self._samplings: list[Sampling] = []
        self._prompts: dict[int, tuple[tuple[int, ...], Indices]] = {}
        """Those that this step has needed as arrays."""
        self._prompts_before = self._prompts.copy()
        self._restrictions: dict[int, Restrictions] = {}
        """Those that this step has needed."""
        self._restrictions_before = self._restrictions.copy()

    def plan(
        self, batch: Batch, before: Picked, last_picks: Indices
    ) -> tuple[Picks, dict[int, str]]:
        """Return the picks, and the errors of those that cannot be drawn.

        `last_picks` says where each chunk of the step `before` has its draw.
        """
        rules = self._rules_of(batch)
        edits, errors, terms = {}, {}, {}
        if self._histories:
            self._histories.begin_step()
        for pick, chunk, draw in _with_edits(batch, rules):
            if chunk.follows is not None and draw.generated:
                last = ~last_picks.item(chunk.follows)
                if chunk.sampling.follows_text:  # That runs on the host, and takes no stand-in.
                    last = max(int(before.wait()[0][~last]), 0)
                draw = Draw(draw.choice, draw.prompt, (*draw.generated[:-1], last), draw.left_out)
            if own_terms := self._terms(chunk.sampling, draw):
                terms[pick] = own_terms
                if not _edits_beside_penalties(chunk.sampling, draw):
                    continue
            try:
                edits[pick] = self._edits(chunk.sampling, draw, penalizes=not own_terms)
            except GrammarError as error:
                errors[pick] = str(error)
            except IndexError:
                errors[pick] = failure("a token is outside the vocabulary")
        self._prompts_before, self._prompts = self._prompts, {}
        self._restrictions_before, self._restrictions = self._restrictions, {}
        alternatives = int(rules[:, ALTERNATIVES].max(initial=-1))
        penalties = None
        if terms and self._histories:
            penalties = Penalties(np.zeros((len(rules), TERMS_WIDTH)), self._histories.changes)
            numbers = np.fromiter(chain.from_iterable(terms.values()), np.float64)
            penalties.terms[list(terms)] = numbers.reshape(-1, TERMS_WIDTH)
        width = 2 + 2 * alternatives
        return Picks(batch.pick_rows, rules, edits, width, _ranked(batch), penalties), errors

    def _rules_of(self, batch: Batch) -> NDArray[np.float64]:
        if len(self._samplings) > self._most_rules:
            self._rules, self._samplings = {}, []
        find = self._rules.get
        packed = [find(id(chunk.sampling)) or self._rule(chunk.sampling) for chunk in batch.chunks]
        rules = np.frombuffer(bytearray().join(packed)).reshape(-1, RULE_WIDTH)
        if not batch.decoding:
            rules = rules.take(batch.pick_chunks, axis=0)
        draws = [*chain.from_iterable(batch.draws)]
        drawing: slice | NDArray[np.bool_] = slice(None)
        if len(draws) < len(rules):  # A score takes nothing from the sampling but `logprobs`.
            drawing = batch.scored < 0
            alternatives = rules[~drawing, ALTERNATIVES]
            rules[~drawing] = 0
            rules[~drawing, TOP_P] = 1
            rules[~drawing, ALTERNATIVES] = alternatives.clip(min=0)
            rules[:, GIVEN] = batch.scored
        rules[drawing, CHOICE] = indices([draw.choice for draw in draws])
        rules[drawing, POSITION] = indices([draw.left_out + len(draw.generated) for draw in draws])
        return rules

    def _rule(self, sampling: Sampling) -> bytes:
        """The columns that all of a request's draws share."""
        rule, vocab_size, logprobs = np.zeros(RULE_WIDTH), self._vocab_size, sampling.logprobs
        rule[TOP_P], rule[GIVEN] = 1, -1
        if not sampling.greedy:
            rule[SHARPNESS] = 1 / min(sampling.temperature, LIMIT)
            rule[TOP_K] = sampling.top_k if sampling.top_k < vocab_size else 0
            rule[TOP_P], rule[MIN_P] = sampling.top_p, min(sampling.min_p, 1)
        rule[ALTERNATIVES] = -1 if logprobs is None else min(logprobs, vocab_size)
        always = sampling.logit_bias or sampling.allowed_token_ids or sampling.reads_history
        rule[EDITS_UNTIL] = math.inf if always else sampling.min_tokens
        rule.view(np.uint64)[SEED] = sampling.seed
        self._samplings.append(sampling)
        packed = self._rules[id(sampling)] = rule.tobytes()
        return packed

    def _terms(self, sampling: Sampling, draw: Draw) -> tuple[float, ...] | None:
        """A line of `Penalties.terms`. A first draw gets none, as it may be this worker's last."""
        if not self._histories or not draw.generated:
            return None
        penalties = _repetition(sampling), sampling.frequency_penalty, sampling.presence_penalty
        place = None if penalties == (1, 0, 0) else self._histories.place(sampling, draw)
        return place and place + penalties

    def _edits(self, sampling: Sampling, draw: Draw, *, penalizes: bool) -> Edits:
        edits = Edits()
        if sampling.grammar:
            edits.allowed = self._grammars.allowed(sampling, draw)
        biases = dict(sampling.logit_bias)
        forbidden: list[int] = []
        if sampling.allowed_token_ids or sampling.bad_words:
            restrictions = self._restrictions_of(sampling)
            forbidden = restrictions.forbidden(draw.generated)
            if (listed := restrictions.allowed) is not None:
                edits.allowed = listed if edits.allowed is None else edits.allowed & listed
        forbidden += _forbidden(sampling, draw, edits.allowed)
        if max((0, *biases, *forbidden)) >= self._vocab_size:
            raise IndexError
        if biases:
            edits.biased, edits.biases = indices(list(biases)), list(biases.values())
        if forbidden:
            edits.forbidden = indices(forbidden)
        if not penalizes:
            return edits
        repeats = sampling.repetition_penalty != 1
        counts = draw.generated and (sampling.presence_penalty or sampling.frequency_penalty)
        generated = indices(draw.generated if repeats or counts else ())
        if repeats:
            edits.repeated = np.concatenate((self._prompt_array(draw.prompt), generated))
            edits.repetition_penalty = _repetition(sampling)
        if counts:
            edits.counted = generated
            edits.frequency_penalty = sampling.frequency_penalty
            edits.presence_penalty = sampling.presence_penalty
        return edits

    def _restrictions_of(self, sampling: Sampling) -> Restrictions:
        key = id(sampling)
        found = self._restrictions.get(key) or self._restrictions_before.get(key)
        found = self._restrictions[key] = found or Restrictions(sampling, self._vocab_size)
        return found

    def _prompt_array(self, prompt: tuple[int, ...]) -> Indices:
        entry = self._prompts_before.get(id(prompt)) or (prompt, indices(prompt))
        self._prompts[id(prompt)] = entry
        return entry[1]


def _with_edits(batch: Batch, rules: NDArray[np.float64]) -> Iterator[tuple[int, Chunk, Draw]]:
    for pick in (rules[:, POSITION] < rules[:, EDITS_UNTIL]).nonzero()[0].tolist():
        index = batch.pick_chunks.item(pick)
        draw = batch.draws[index][pick - batch.pick_bounds.item(index + 1)]
        yield pick, batch.chunks[index], draw


def _repetition(sampling: Sampling) -> float:
    return min(max(sampling.repetition_penalty, 1 / LIMIT), LIMIT)


def _edits_beside_penalties(sampling: Sampling, draw: Draw) -> bool:
    always = sampling.logit_bias or sampling.allowed_token_ids or sampling.follows_text
    return bool(always) or draw.position < sampling.min_tokens


def _ranked(batch: Batch) -> list[int]:
    if batch.decoding:
        return []
    return [
        start + offset
        for chunk, start in zip(batch.chunks, batch.pick_bounds.tolist(), strict=False)
        if chunk.sampling.rank_prompt
        for offset in range(len(chunk.scored))
    ]


def _forbidden(
    sampling: Sampling, draw: Draw, allowed: NDArray[np.bool_] | None
) -> tuple[int, ...]:
    """The stop tokens, until the answer has `min_tokens`."""
    if draw.position >= sampling.min_tokens:
        return ()
    # A grammar that has nothing left to say outranks min_tokens.
    if allowed is not None and allowed.sum() == allowed[list(set(sampling.stop_token_ids))].sum():
        return ()
    return sampling.stop_token_ids


def read_results(
    batch: Batch, picks: Picks, errors: dict[int, str], picked: Picked
) -> list[ChunkResult]:
    """Wait for a step, and give each chunk its tokens or its error. `errors` are by pick."""
    ids, *reports = picked.wait()
    tokens = list(map(Token, ids.tolist()))
    if reports:
        reported = ((picks.rules[:, ALTERNATIVES] >= 0) & (ids >= 0)).nonzero()[0]
        lines = np.maximum(reports[0][reported], MIN_LOGPROB).tolist()
        counts = picks.rules[reported, ALTERNATIVES].astype(int).tolist()
        for pick, line, count in zip(reported.tolist(), lines, counts, strict=True):
            top = zip(map(int, line[1 : 2 * count : 2]), line[2 : 2 * count + 1 : 2], strict=True)
            tokens[pick] = Token(tokens[pick].id, line[0], tuple(top))
        for pick in picks.ranked:
            tokens[pick] = replace(tokens[pick], rank=int(reports[0][pick, -1]))
    errors = errors | {pick: ERRORS[int(ids[pick])] for pick in (ids < 0).nonzero()[0].tolist()}

    if batch.decoding and not errors:
        return list(map(ChunkResult, zip(tokens[: len(batch.chunks)])))
    results = [
        _result(chunk, range(start, end), tokens, errors)
        for chunk, (start, end) in zip(
            batch.chunks, pairwise(batch.pick_bounds.tolist()), strict=True
        )
    ]
    for index, error in batch.errors.items():
        results[index] = ChunkResult(error=error)
    return results


def _result(chunk: Chunk, own: range, tokens: list[Token], errors: dict[int, str]) -> ChunkResult:
    first_draw, end = own.start + len(chunk.scored), own.stop
    for pick, draft in enumerate(chunk.drafts, first_draw):
        # The picks after a wrong guess are void. One that fails is left to the next step, which
        # never comes if the tokens before it end the answer.
        if tokens[pick].id != draft or pick + 1 in errors:
            end = pick + 1
            break
    if failed := [pick for pick in errors if own.start <= pick < end]:
        return ChunkResult(error=errors[min(failed)])
    drawn, scores = tuple(tokens[first_draw:end]), tuple(tokens[own.start : first_draw])
    return ChunkResult(drawn, scores, drafted=len(chunk.drafts))

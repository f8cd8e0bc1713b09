"""Speculation: which streams of a step get drafts, and from where.

A draft is accepted only if it equals the ordinary draw, so nothing here can change an answer. It
decides only the speed, and may go by anything, such as the clock.

A stream's next drafts depend on how its last ones fared. So a step with drafts is planned with no
other in flight, and none is planned behind it. That wait counts among the drafts' costs.
"""

from collections.abc import Iterable, Iterator
from collections.abc import Set as AbstractSet
from dataclasses import dataclass
from itertools import accumulate, islice, repeat, takewhile
from operator import mul
from typing import Literal

from msgspec.structs import replace

from kvrelay.protocol.messages import Work
from kvrelay.scheduling.draft_lengths import Bid, benefit, share_out
from kvrelay.scheduling.draft_rows import DraftRows
from kvrelay.scheduling.guesser import Guesser
from kvrelay.scheduling.lookup import WINDOW_TOKENS
from kvrelay.scheduling.sequence import Sequence
from kvrelay.scheduling.step import Ask, Chunk, ChunkResult, Step
from kvrelay.scheduling.step_costs import Costs, Extras, StepCosts

Speculation = Literal["off", "lookup", "model"]
"""With "model", the runner has a draft model, and the lookup serves where it promises more."""

_MOST_FORCED = 8
"""The rows that a step keeps open for what one grammar may force."""
_WEAK_GUESS = 0.2
"""The least chance at which the draft model is shown a guess of the lookup, to check."""
_STREAMS_PER_REST = 8
"""A search of every stream that finds nothing is followed by a step without one for each so many
streams. So searching takes about the same share of the host's time in any batch."""
_SEARCH_TOKENS = 16 * WINDOW_TOKENS
"""What the streams' lookups may search at one time, since every stream waits for it."""
_WAIT_MEMORY_STEPS, _WAIT_SHARE = 8, 0.25
"""Steps go on waiting while that costs less than this share of what drafts have lately gained."""


@dataclass(slots=True)
class _Wish:
    sequence: Sequence
    guesser: Guesser
    bid: Bid
    asks_model: bool


class Drafting:
    def __init__(
        self, speculation: Speculation, rows: DraftRows, work: Work, costs: StepCosts
    ) -> None:
        self._speculation = speculation
        self._rows = rows
        self._work = work
        self._costs = costs
        self._verdict: bool | None = None
        """That of `must_wait`, until the next step is planned."""
        self._rest_steps = 0
        self._recent_benefit = 0.0
        self._rows_verified = self._model_tokens = 0
        """In the step that is being completed."""

    def must_wait(self, step: Step, sequences: Iterable[Sequence], room: int) -> bool:
        """Whether to plan nothing behind this step, since it or the next is to have drafts."""
        if self._verdict is None:
            self._verdict = self._may_search() and self._promises(
                [*sequences], room - _prompt_rows(step.chunks)
            )
        return self._verdict

    def add_to(self, plan: dict[Sequence, Chunk], room: int, pinned: list[int]) -> None:
        """Give drafts to a step's streams, in what its prompts leave of `room` rows."""
        self._verdict = None
        self._rest_steps -= 1
        self._recent_benefit *= 1 - 1 / _WAIT_MEMORY_STEPS
        if room <= 0 or not self._may_search() or (room := room - _prompt_rows(plan.values())) <= 0:
            return
        streams = [each for each, chunk in plan.items() if _is_stream(each, chunk)]
        costs = self._costs.of(len(plan))
        wishes, time, gained = self._weigh(streams, len(plan), room, costs, ahead=False)
        if gained <= 0:
            return
        self._recent_benefit += gained / _WAIT_MEMORY_STEPS
        room -= sum(wish.bid.rows for wish in wishes)
        for wish in wishes:
            sequence, rows = wish.sequence, wish.bid.rows
            most = min(rows + room, self._rows.most(sequence, len(plan)))
            chunk = self._drafted(wish, plan[sequence], most, len(plan) * costs.row / time)
            if chunk.draft_rows:
                room -= chunk.draft_rows - rows
                plan[sequence] = self._rows.reserve(sequence, chunk, pinned)
                self._verdict = True

    def settle(
        self, sequence: Sequence, chunk: Chunk, result: ChunkResult, pinned: list[int]
    ) -> tuple[Chunk, ChunkResult]:
        """Take the result of a chunk with drafts, as `DraftRows.settle` does, and learn from it."""
        chunk, result = self._rows.settle(sequence, chunk, result, pinned)
        accepted = len(result.drawn) - 1
        assert sequence.guesser
        if chunk.ask:
            sequence.guesser.on_model_drafts(result.drafted, accepted)
            self._model_tokens += max(1, result.drafted)
        if chunk.sampling.grammar:
            foreseen = accepted if chunk.ask else len(chunk.drafts)
            sequence.guesser.on_forced_tokens(max(0, accepted - foreseen))
        self._rows_verified += result.drafted
        self._work.accepted_drafts += accepted
        self._work.rejected_drafts += result.drafted - accepted
        self._work.computed_tokens += result.drafted - accepted
        return chunk, result

    def on_step(self, step: Step, sequences: AbstractSet[Sequence], now_s: float) -> None:
        """Measure a step whose chunks have been settled."""
        if self._speculation != "off" and sequences:
            waited = step.chunks[0].follows is None
            extras = Extras(waited, self._rows_verified, self._model_tokens / len(sequences))
            streams = frozenset() if _prompt_rows(step.chunks) else sequences
            self._work.drafting_s += self._costs.on_step(streams, extras, now_s)
            self._rows_verified = self._model_tokens = 0

    def _may_search(self) -> bool:
        return self._speculation != "off" and self._rest_steps <= 0

    def _promises(self, sequences: list[Sequence], room: int) -> bool:
        """Whether drafts are likely to pay once the step in flight has drawn its tokens."""
        streams = [each for each in sequences if each.prompt_done and each.remaining == 1]
        if room <= 0 or not streams:
            return False
        costs = self._costs.of(len(sequences))
        if _WAIT_SHARE * self._recent_benefit > len(sequences) * costs.wait:
            return True
        return self._weigh(streams, len(sequences), room, costs, ahead=True)[2] > 0

    def _weigh(
        self, streams: list[Sequence], sequences: int, room: int, costs: Costs, *, ahead: bool
    ) -> tuple[list[_Wish], float, float]:
        """Share out `room` rows. Return the wishes, the step's relative time and its benefit.

        With `ahead`, the streams' last tokens are still being drawn, and two steps would wait.
        """
        wishes = [
            self._wish(sequence, guesser, sequences, costs, ahead=ahead)
            for sequence, guesser in self._guessers(streams)
        ]
        bids = [wish.bid for wish in wishes]
        time = 1 + costs.wait * (1 + ahead)
        time += sum(wish.bid.tokens - 1 for wish in wishes) * costs.row
        time = share_out(bids, sequences, room, time)
        gained = benefit(bids, sequences, time)
        if gained <= 0:
            self._rest_steps = ahead + len(streams) // _STREAMS_PER_REST
        return wishes, time, gained

    def _guessers(self, streams: list[Sequence]) -> list[tuple[Sequence, Guesser]]:
        """Reading and searching long texts takes time, so streams may have to take turns at it."""
        found, budget = [], WINDOW_TOKENS
        for sequence in streams:
            if sequence.guesser is None and budget > 0:
                budget -= len(sequence.tokens) + len(sequence.submit.prediction)
                sequence.guesser = Guesser(sequence.submit)
            if sequence.guesser:
                sequence.guesser.catch_up(sequence.tokens)
                found.append((sequence, sequence.guesser))
        budget = _SEARCH_TOKENS
        for _, guesser in sorted(found, key=lambda pair: -pair[1].lookup.unsearched):
            if budget > 0:
                budget -= guesser.lookup.search()
        return found

    def _wish(
        self, sequence: Sequence, guesser: Guesser, sequences: int, costs: Costs, *, ahead: bool
    ) -> _Wish:
        chances: Iterator[float] = islice(guesser.lookup.chances(), ahead, None)
        cost = costs.row
        asks_model = (
            self._speculation == "model"
            and next(guesser.lookup.chances(), 0.0) < guesser.model_chance
        )
        if asks_model:
            chances = accumulate(repeat(guesser.model_chance), mul)
            cost += costs.model_pass / sequences
        most = self._rows.most(sequence, sequences)
        bid = Bid(islice(chances, most), cost, tokens=1 + min(most, guesser.forced_tokens))
        return _Wish(sequence, guesser, bid, asks_model)

    def _drafted(self, wish: _Wish, chunk: Chunk, most: int, price: float) -> Chunk:
        """`price` is the share of its speed that a stream must gain to be worth one more row."""
        sequence, lookup, rows = wish.sequence, wish.guesser.lookup, min(wish.bid.rows, most)
        if wish.asks_model and rows:
            # The model stops by itself where it is unsure, so it may go past the usual length.
            rows = min(2 * rows + 2, most)
            likely = takewhile(lambda chance: chance > _WEAK_GUESS, islice(lookup.chances(), rows))
            drafts, submit = lookup.guesses(len([*likely])), sequence.submit
            stream, least_chance = (submit.room, sequence.choices[0]), price * wish.bid.tokens
            ask = Ask(stream, submit.cache_salt, tuple(sequence.tokens), least_chance)
            return replace(chunk, drafts=drafts, open_rows=rows - len(drafts), ask=ask)
        drafts = lookup.guesses(rows)
        forced = min(_MOST_FORCED, int(1 / price)) if chunk.sampling.grammar else 0
        return replace(chunk, drafts=drafts, open_rows=min(forced, most - len(drafts)))


def _is_stream(sequence: Sequence, chunk: Chunk) -> bool:
    return sequence.prompt_done and chunk.start == len(sequence.tokens) - 1


def _prompt_rows(chunks: Iterable[Chunk]) -> int:
    return sum(rows for chunk in chunks if (rows := len(chunk.tokens)) > 1)

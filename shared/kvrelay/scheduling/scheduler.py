"""Continuous batching over a paged pool: which tokens go into the next step.

Older sequences come first. One that needs a block when none is free preempts the youngest, which
is later recomputed. So the oldest always advances, and a full pool cannot deadlock. A sequence
gets blocks for all its known tokens on admission, so one that only prefills is never preempted.

Two steps can be in flight, so that the device never waits for the host. The second is planned
before the first one's tokens are known. If one of those ends its sequence, the second step's row
is wasted: its result is dropped, and its KV is never published.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice

from kvrelay.protocol.messages import Work
from kvrelay.scheduling.pool import BlockPool
from kvrelay.scheduling.sequence import Sequence
from kvrelay.scheduling.sizing import blocks_for
from kvrelay.scheduling.step import Chunk, ChunkResult, Step


@dataclass(frozen=True, slots=True)
class Limits:
    max_seqs: int
    max_step_tokens: int
    max_prompt_tokens: int
    """The part of a step that prompts may take. It bounds the pause that they cause streams."""


@dataclass(frozen=True, slots=True)
class _Flight:
    step: Step
    index_of: dict[Sequence, int]
    """The sequence of each chunk, in order."""
    pinned: list[int]
    """Blocks that no sequence holds for the step. They are released when it completes."""


class Scheduler:
    def __init__(self, pool: BlockPool, block_size: int, limits: Limits) -> None:
        self.pool = pool
        self.block_size = block_size
        self._limits = limits
        self.max_seqs = min(limits.max_seqs, limits.max_step_tokens)
        self.waiting: deque[Sequence] = deque()
        self.running: dict[Sequence, None] = {}
        """Oldest first."""
        self.preemptions = 0
        self.work = Work()
        self._refused: Sequence | None = None
        self._copies: list[tuple[int, int]] = []
        self._flights: deque[_Flight] = deque()

    @property
    def busy(self) -> bool:
        return bool(self._flights)

    @property
    def owes_blocks(self) -> bool:
        """Whether the next in line was preempted or refused. Then nothing newer may reserve."""
        return bool(self.waiting) and (self.waiting[0].opened or self.waiting[0] is self._refused)

    def queued_tokens(self) -> int:
        return sum(each.remaining for each in (*self.waiting, *self.running) if each.remaining > 1)

    def add(self, sequence: Sequence) -> None:
        place = len(self.waiting)
        if sequence.order.retry:
            newer = (i for i, s in enumerate(self.waiting) if not (s.opened or s.order.retry))
            place = next(newer, place)
        self.waiting.insert(place, sequence)

    def park(self, sequence: Sequence) -> None:
        """Stop running a sequence, which keeps its blocks."""
        del self.running[sequence]

    def remove(self, sequence: Sequence) -> None:
        """Forget a sequence, wherever it is, and let go of its blocks."""
        if sequence in self.running:
            del self.running[sequence]
        elif not sequence.blocks and sequence in self.waiting:
            self.waiting.remove(sequence)
        if users := [flight for flight in self._flights if sequence in flight.index_of]:
            users[-1].pinned.extend(sequence.blocks)
        else:
            self.pool.release(sequence.blocks)
        sequence.blocks = []

    def reserve(self, sequence: Sequence, count: int, reusable_tokens: int, spare: int) -> bool:
        """Give a sequence `count` blocks, cached ones first, if that leaves `spare` free."""
        reusable = reusable_tokens // self.block_size
        hits = self.pool.match(sequence.block_keys(reusable, self.block_size)[:reusable])
        shared = sum(self.pool.references[block] > 0 for block in hits)
        if count - shared + spare > self.pool.free:
            return False
        self.pool.retain(hits)
        sequence.blocks = hits + self.pool.allocate(count - len(hits))
        sequence.published = len(hits)
        sequence.computed = sequence.planned = sequence.cached_tokens = len(hits) * self.block_size
        return True

    def fork(self, parent: Sequence, first_tokens: dict[int, int]) -> list[Sequence]:
        """Run each choice on from a prompt whose KV has arrived, and remove the parent.

        The parent holds `blocks_to_fork` blocks, of which the first unshared one has the
        prompt's tail.
        """
        parent.computed = len(parent.tokens)
        self._publish(parent)
        full = parent.computed // self.block_size
        shared, own = parent.blocks[:full], parent.blocks[full:]
        children = []
        for (choice, token), block in zip(first_tokens.items(), own, strict=False):
            child = Sequence(parent.order, (choice,))
            child.append(token)
            child.blocks = [*shared, block]
            child.keys = parent.keys[:]
            child.computed = child.planned = parent.computed
            child.published, child.opened = full, True
            self.pool.retain(child.blocks)
            if block != own[0] and parent.computed % self.block_size:
                self._copies.append((own[0], block))
                self.pool.retain(self._copies[-1])
            self.running[child] = None
            children.append(child)
        self.remove(parent)
        return children

    def schedule(self) -> tuple[Step | None, list[Sequence]]:
        """Plan a step, if one can be planned now, and say which sequences it admitted."""
        preempted = False
        if not self._flights:
            preempted = self._grow()
        elif len(self._flights) > 1 or not self._grow_ahead():
            return None, []
        plan: dict[Sequence, Chunk] = {}
        prompts, in_flight = [], self._flights[0].index_of if self._flights else {}
        for sequence in self._active():
            unplanned = len(sequence.tokens) - sequence.planned
            if unplanned > 1:
                prompts.append(sequence)
            elif unplanned:
                plan[sequence] = sequence.plan(1)
            elif sequence.goes_on:
                plan[sequence] = sequence.plan_ahead(in_flight[sequence])
        budget = min(self._limits.max_prompt_tokens, self._limits.max_step_tokens - len(plan))
        for sequence in prompts:
            if budget > 0:
                plan[sequence] = sequence.plan(budget)
                budget -= len(plan[sequence].tokens)
        admitted = []
        # Admitting no sooner than a step has room lets a prompt reuse the one before it.
        while budget > 0 and not preempted and (newcomer := self._admit()):
            plan[newcomer] = newcomer.plan(budget)
            budget -= len(plan[newcomer].tokens)
            admitted.append(newcomer)
        if not plan and not self._copies:
            return None, admitted
        step = Step(tuple(plan.values()), tuple(self._copies))
        index_of = dict(zip(plan, range(len(plan)), strict=True))
        self._flights.append(_Flight(step, index_of, [*chain.from_iterable(self._copies)]))
        self._copies = []
        return step, admitted

    def complete(self, results: list[ChunkResult]) -> list[tuple[Sequence, ChunkResult]]:
        """Account for the oldest step. Return the results of the sequences still wanted."""
        flight, wanted = self._flights.popleft(), []
        rows = context = drawn = 0
        for sequence, chunk, result in zip(
            flight.index_of, flight.step.chunks, results, strict=True
        ):
            end = chunk.start + len(chunk.tokens)
            rows += end - chunk.start
            context += end
            if sequence not in self.running:
                continue
            if result.error is None:
                drawn += len(result.drawn)
                sequence.computed = end
                if chunk.scored:
                    sequence.scores[chunk.start :] = result.scores
                if end // self.block_size > sequence.published:
                    self._publish(sequence)
            wanted.append((sequence, result))
        self.pool.release(flight.pinned)
        self.work.steps += 1
        self.work.computed_tokens += rows
        self.work.context_tokens += context
        self.work.generated_tokens += drawn
        return wanted

    def _active(self) -> Iterator[Sequence]:
        return islice(self.running, self.max_seqs)

    def _grow(self) -> bool:
        """Find a block for each sequence that has filled its last. Say if any was preempted."""
        before = self.preemptions
        for sequence in list(self._active()):
            while (
                len(sequence.tokens) > len(sequence.blocks) * self.block_size
                and sequence in self.running
            ):
                if self.pool.free:
                    sequence.blocks += self.pool.allocate(1)
                else:
                    youngest = next(reversed(self.running))
                    self.remove(youngest)
                    self.waiting.appendleft(youngest)
                    self.preemptions += 1
        return self.preemptions > before and bool(self.running)

    def _grow_ahead(self) -> bool:
        """Find blocks for a step behind the one in flight. False if that step should wait.

        It waits if it would need a preemption, or has no stream: prompts batch better if they
        are planned late, and find more in the cache.
        """
        if not any(sequence.goes_on for sequence in self._active()):
            return False
        size = self.block_size
        short = [
            sequence
            for sequence in self._active()
            if (spare := len(sequence.blocks) * size - len(sequence.tokens)) <= 0
            and (spare < 0 or sequence.goes_on)
        ]
        if len(short) > self.pool.free:
            return False
        for sequence in short:
            sequence.blocks += self.pool.allocate(1)
        return True

    def _admit(self) -> Sequence | None:
        if not self.waiting or len(self.running) >= self.max_seqs:
            return None
        sequence = self.waiting[0]
        length = len(sequence.tokens)
        # The last token is always computed, for its logits; for scores, every token is.
        reusable = 0 if sequence.scoring else length - 1
        growing = sum(other.opened for other in self.running)
        if not self.reserve(sequence, blocks_for(length, self.block_size), reusable, growing):
            self._refused = sequence
            return None
        self.running[self.waiting.popleft()] = None
        self.work.prompt_tokens += length
        self.work.cached_tokens += sequence.computed
        return sequence

    def _publish(self, sequence: Sequence) -> None:
        full = sequence.computed // self.block_size
        keys = sequence.block_keys(full, self.block_size)
        for index in range(sequence.published, full):
            self.pool.publish(sequence.blocks[index], keys[index])
        sequence.published = full

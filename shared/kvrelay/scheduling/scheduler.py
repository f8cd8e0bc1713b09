"""Continuous batching over a paged pool: which tokens go into the next step.

Older sequences come first. One that needs a block when none is free preempts the youngest, which
is later recomputed. So the oldest always advances, and a full pool cannot deadlock. A sequence
gets blocks for all its known tokens on admission, so one that only prefills is never preempted.
"""

from collections import deque
from dataclasses import dataclass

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
        self._in_step: dict[Sequence, Chunk] = {}
        # The step in flight reads and writes these, so they are released when it completes.
        self._pinned: list[int] = []

    @property
    def owes_blocks(self) -> bool:
        """Whether the next in line was preempted or refused. Then nothing newer may reserve."""
        return bool(self.waiting) and (self.waiting[0].opened or self.waiting[0] is self._refused)

    def queued_tokens(self) -> int:
        return sum(each.remaining for each in (*self.waiting, *self.running) if each.remaining > 1)

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def park(self, sequence: Sequence) -> None:
        """Stop running a sequence, which keeps its blocks."""
        del self.running[sequence]

    def remove(self, sequence: Sequence) -> None:
        """Forget a sequence, wherever it is, and let go of its blocks."""
        if sequence in self.running:
            del self.running[sequence]
        elif not sequence.blocks and sequence in self.waiting:
            self.waiting.remove(sequence)
        if sequence in self._in_step:
            self._pinned += sequence.blocks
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
        sequence.computed = sequence.cached_tokens = len(hits) * self.block_size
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
            child.tokens.append(token)
            child.blocks = [*shared, block]
            child.keys = parent.keys[:]
            child.computed, child.published, child.opened = parent.computed, full, True
            self.pool.retain(child.blocks)
            if block != own[0] and parent.computed % self.block_size:
                self._copies.append((own[0], block))
                self.pool.retain(self._copies[-1])
            self.running[child] = None
            children.append(child)
        self.remove(parent)
        return children

    def schedule(self) -> tuple[Step | None, list[Sequence]]:
        """Plan a step, and say which sequences it admitted. The last step must be complete."""
        assert not self._in_step and not self._pinned
        preempted = self._grow()
        active = list(self.running)[: self.max_seqs]
        plan = {sequence: 1 for sequence in active if sequence.remaining == 1}
        budget = min(self._limits.max_prompt_tokens, self._limits.max_step_tokens - len(plan))
        for sequence in active:
            if sequence not in plan and budget > 0:
                plan[sequence] = min(sequence.remaining, budget)
                budget -= plan[sequence]
        admitted = []
        # Admitting no sooner than a step has room lets a prompt reuse the one before it.
        while budget > 0 and not preempted and (newcomer := self._admit()):
            plan[newcomer] = min(newcomer.remaining, budget)
            budget -= plan[newcomer]
            admitted.append(newcomer)
        if not plan and not self._copies:
            return None, admitted
        self._in_step = {sequence: sequence.chunk(count) for sequence, count in plan.items()}
        step = Step(tuple(self._in_step.values()), tuple(self._copies))
        self._pinned = [block for pair in self._copies for block in pair]
        self._copies = []
        return step, admitted

    def complete(self, results: list[ChunkResult]) -> list[tuple[Sequence, ChunkResult]]:
        """Account for the step, and return the results of the sequences that are still wanted."""
        wanted = []
        self.work.steps += 1
        for (sequence, chunk), result in zip(self._in_step.items(), results, strict=True):
            self.work.computed_tokens += len(chunk.tokens)
            self.work.context_tokens += chunk.start + len(chunk.tokens)
            self.work.generated_tokens += len(result.drawn)
            if sequence not in self.running:
                continue
            if result.error is None:
                sequence.computed += len(chunk.tokens)
                if chunk.scored:
                    sequence.scores[chunk.start :] = result.scores
                self._publish(sequence)
            wanted.append((sequence, result))
        self.pool.release(self._pinned)
        self._in_step, self._pinned = {}, []
        return wanted

    def _grow(self) -> bool:
        """Find a block for each sequence that has filled its last. Say if any was preempted."""
        before = self.preemptions
        for sequence in list(self.running)[: self.max_seqs]:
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
        if full > sequence.published:
            keys = sequence.block_keys(full, self.block_size)
            for index in range(sequence.published, full):
                self.pool.publish(sequence.blocks[index], keys[index])
            sequence.published = full

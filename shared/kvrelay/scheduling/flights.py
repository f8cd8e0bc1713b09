"""The steps in flight: the blocks that each keeps, and what its end does to its sequences.

A step's blocks are not released before its end, even if their sequence has left. The result of such
a sequence is dropped, and its KV is never published.
"""

from collections import deque
from collections.abc import Container
from dataclasses import dataclass
from itertools import chain

from msgspec.structs import replace

from kvrelay.kv.footprint import Footprint
from kvrelay.kv.pool import BlockPool
from kvrelay.protocol.messages import Work
from kvrelay.scheduling.blocks import BlockManager
from kvrelay.scheduling.drafting import Drafting
from kvrelay.scheduling.sequence import Sequence
from kvrelay.scheduling.step import Chunk, ChunkResult, Save, Step


@dataclass(frozen=True, slots=True)
class Flight:
    step: Step
    index_of: dict[Sequence, int]
    """The index of each sequence's chunk in the step."""
    pinned: list[int]
    """Blocks that the step uses and no sequence holds. They are released when it completes."""


class Flights:
    def __init__(
        self,
        pool: BlockPool,
        footprint: Footprint,
        blocks: BlockManager,
        drafting: Drafting,
        work: Work,
    ) -> None:
        self._pool = pool
        self._footprint = footprint
        self._blocks = blocks
        self._drafting = drafting
        self._work = work
        self._queue: deque[Flight] = deque()

    def __len__(self) -> int:
        return len(self._queue)

    @property
    def oldest(self) -> Flight:
        return self._queue[0]

    def launch(self, plan: dict[Sequence, Chunk], draft_room: int) -> Step | None:
        """Make a step of these chunks, with their states and drafts, and the copies that are due.

        None if there is nothing to do.
        """
        copies, self._blocks.copies = self._blocks.copies, []
        if not plan and not copies:
            return None
        pinned = [*chain.from_iterable(copies)]
        if self._footprint.state_blocks:
            plan = {each: self._with_state(each, chunk, pinned) for each, chunk in plan.items()}
        self._drafting.add_to(plan, 0 if self._queue else draft_room, pinned)
        step = Step(tuple(plan.values()), tuple(copies))
        index_of = dict(zip(plan, range(len(plan)), strict=True))
        self._queue.append(Flight(step, index_of, pinned))
        return step

    def complete(
        self, results: list[ChunkResult], running: Container[Sequence], now_s: float
    ) -> list[tuple[Sequence, ChunkResult]]:
        """Account for the oldest step. Return the results of the sequences still `running`."""
        flight, wanted = self._queue.popleft(), []
        block_size = self._footprint.block_size
        rows = context = drawn = 0
        for sequence, planned, answered in zip(
            flight.index_of, flight.step.chunks, results, strict=True
        ):
            chunk, result = planned, answered
            if (chunk.drafts or chunk.open_rows) and result.drawn and sequence in running:
                chunk, result = self._drafting.settle(sequence, chunk, result, flight.pinned)
            end = chunk.start + len(chunk.tokens)
            rows += end - chunk.start
            context += end
            if sequence not in running:
                continue
            if result.error is None:
                drawn += len(result.drawn)
                sequence.computed = end
                if chunk.scored:
                    sequence.scores[chunk.start :] = result.scores
                if end // block_size > sequence.published:
                    self.publish(sequence)
                if chunk.saves:
                    self._blocks.publish_saves(sequence, chunk)
            wanted.append((sequence, result))
        self._pool.release(flight.pinned)
        self._drafting.on_step(flight.step, flight.index_of.keys(), now_s)
        self._work.steps += 1
        self._work.computed_tokens += rows
        self._work.context_tokens += context
        self._work.generated_tokens += drawn
        return wanted

    def publish(self, sequence: Sequence) -> None:
        """Cache a sequence's full rows, and let go of those that its windows leave behind."""
        if behind := self._blocks.publish(sequence):
            self.let_go(sequence, behind)

    def let_go(self, sequence: Sequence, blocks: list[int]) -> None:
        """Release some of a sequence's blocks, as soon as no step in flight uses them."""
        if users := [flight for flight in self._queue if sequence in flight.index_of]:
            users[-1].pinned.extend(blocks)
        else:
            self._pool.release(blocks)

    def _with_state(self, sequence: Sequence, chunk: Chunk, pinned: list[int]) -> Chunk:
        """Have a chunk read one of its sequence's two states and write the other."""
        end = chunk.start + len(chunk.tokens)
        for_cache = self._blocks.plan_saves(sequence, chunk.start, end)
        pinned += [block for save in for_cache for block in save.blocks]
        source, target = sequence.states[:2]
        sequence.states[:2] = target, source
        return replace(chunk, state=source, saves=(*for_cache, Save(end, target)))

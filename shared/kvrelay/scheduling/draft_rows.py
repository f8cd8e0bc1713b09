"""The blocks that a chunk's drafts take, and what a sequence keeps of them.

A rejected draft leaves its KV past the sequence's end, where the next step overwrites it, and
`computed` never covers it. A recurrent state cannot be wound back, so a step saves one after each
draft, and the sequence goes on from the one after its last accepted token.
"""

from msgspec.structs import replace

from kvrelay.kv.footprint import Footprint
from kvrelay.kv.pool import BlockPool
from kvrelay.protocol.sampling import finish_reason
from kvrelay.scheduling.blocks import BlockManager
from kvrelay.scheduling.sequence import Sequence
from kvrelay.scheduling.step import MAX_DRAFTS, Chunk, ChunkResult, Save

_MAX_DRAFTS_WITH_STATE = 8
"""Each takes a whole state's blocks, for which the prefix cache may have to give up others."""


class DraftRows:
    def __init__(
        self, pool: BlockPool, footprint: Footprint, blocks: BlockManager, *, spares_cache: bool
    ) -> None:
        """With `spares_cache`, drafts take only empty blocks. A host tier needs that, since a
        cached block that they took would be dropped before it was stored.
        """
        self._pool = pool
        self._footprint = footprint
        self._blocks = blocks
        self._spares_cache = spares_cache

    def most(self, sequence: Sequence, streams: int) -> int:
        """How many drafts a stream can take, while blocks stay free for `streams` to grow."""
        footprint, length = self._footprint, len(sequence.tokens)
        spare = max(0, self._pool.free - streams * footprint.groups)
        if self._spares_cache:
            spare = min(spare, self._pool.empty)
        most = MAX_DRAFTS
        if footprint.state_blocks:
            # As if each draft also began a row, and saved a state to the cache.
            most = spare // (2 * footprint.state_blocks + footprint.groups)
            most = min(most, _MAX_DRAFTS_WITH_STATE)
        slots = (len(sequence.blocks) + spare) // footprint.groups * footprint.block_size
        answer_left = sequence.submit.sampling.max_tokens - sequence.position - 1
        return max(0, int(min(most, answer_left, min(slots, sequence.valid_length) - length)))

    def reserve(self, sequence: Sequence, chunk: Chunk, pinned: list[int]) -> Chunk:
        """Give blocks to the chunk's drafts and open rows, which are no more than `most`."""
        footprint, start = self._footprint, len(sequence.tokens)
        end = start + chunk.draft_rows
        while len(sequence.blocks) < footprint.rows(end) * footprint.groups:
            self._blocks.grow(sequence)
        saves: list[Save] = []
        for length in range(start + 1, end + 1) if footprint.state_blocks else ():
            saves += self._blocks.plan_saves(sequence, length - 1, length)
            saves.append(Save(length, tuple(self._pool.allocate(footprint.state_blocks))))
        pinned += [block for save in saves for block in save.blocks]
        return replace(chunk, blocks=tuple(sequence.blocks), saves=(*chunk.saves, *saves))

    def settle(
        self, sequence: Sequence, chunk: Chunk, result: ChunkResult, pinned: list[int]
    ) -> tuple[Chunk, ChunkResult]:
        """Add the accepted drafts to the sequence, and free the rows of the others.

        Return the chunk as if it had held just those tokens, and the result up to the answer's end.
        """
        sampling, drawn = chunk.sampling, result.drawn
        for index, token in enumerate(drawn[:-1]):
            if finish_reason(sampling, token.id, sequence.position):
                drawn = drawn[: index + 1]
                break
            sequence.append(token.id)
        end = sequence.planned = len(sequence.tokens)
        kept = self._footprint.rows(end + 1) * self._footprint.groups
        pinned += sequence.blocks[kept:]
        del sequence.blocks[kept:]
        saves = self._keep_state(sequence, chunk, pinned) if chunk.saves else ()
        tokens = tuple(sequence.tokens[chunk.start :])
        return replace(chunk, tokens=tokens, saves=saves), replace(result, drawn=drawn)

    def _keep_state(self, sequence: Sequence, chunk: Chunk, pinned: list[int]) -> tuple[Save, ...]:
        """Make the state at the sequence's end its own. Return those for the cache, and then it."""
        end = len(sequence.tokens)
        # Where a length has two saves, the first is for the cache.
        own = {save.length: save for save in chunk.saves if save.length > chunk.start}
        for_cache = [s for s in chunk.saves if s.length <= end and s is not own[s.length]]
        if (state := own[end].blocks) != sequence.state:
            taken = set(state)
            pinned[:] = [*(block for block in pinned if block not in taken), *sequence.state]
            sequence.states[0] = state
        return (*for_cache, own[end])

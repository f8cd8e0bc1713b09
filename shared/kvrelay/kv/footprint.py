"""Which blocks a sequence needs, and how many. Frontends and workers must agree on this. Pure.

A model's attention layers form groups, and a block holds one group's KV for `block_size` tokens. A
sequence's table has a row for each run of that many tokens, with an entry for each group:

    tokens       0-15  16-31  32-47  48-63
    full           7     12      3     40
    sliding        -      -     21      9      what no later token reads is let go

Recurrent layers keep a state in place of KV, which fills `state_blocks` blocks whatever the length.
So there is one kind of block, and one set of rules for granting, writing, caching and freeing it.
Most models have one group and no state.
"""

from bisect import bisect_right
from dataclasses import dataclass
from functools import lru_cache

from kvrelay.protocol.messages import RoleName, WorkerInfo

NO_BLOCK = -1
"""A sliding group's entry that has been let go, or that has yet to get a block."""


def blocks_for(tokens: int, block_size: int) -> int:
    return -(-tokens // block_size)


@dataclass(frozen=True, slots=True)
class Footprint:
    block_size: int
    windows: tuple[int | None, ...] = (None,)
    """For each group, how many positions a token reads, its own included. None is all."""
    state_blocks: int = 0
    step_tokens: int = 0
    """The most tokens in a step, which a sliding group must hold beside its window."""

    @classmethod
    def of(cls, worker: WorkerInfo) -> "Footprint":
        return cls(worker.block_size, worker.windows, worker.state_blocks, worker.step_tokens)

    @property
    def groups(self) -> int:
        return len(self.windows)

    def rows(self, tokens: int, forks: int = 0) -> int:
        """Of a table. Choices that fork share a prompt's full rows, and have one of their own."""
        return tokens // self.block_size + forks if forks else blocks_for(tokens, self.block_size)

    def last_boundary(self, tokens: int) -> int:
        """The longest prefix that a cache can supply: whole blocks, and not the last token."""
        return max(0, tokens - 1) // self.block_size * self.block_size

    def first_read(self, position: int) -> list[int]:
        """For each group, the first row that the token at this position reads."""
        size = self.block_size
        return [max(0, position - window + 1) // size if window else 0 for window in self.windows]

    def first_kept(self, tokens: int) -> list[int]:
        """For each group, the first row that a sequence keeps: enough to be a hit for itself."""
        return self.first_read(self.last_boundary(tokens))

    def kept(self, tokens: int, rows: range) -> list[int]:
        """Where in its table a sequence of this length keeps a block, within these rows."""
        groups, firsts = self.groups, list(enumerate(self.first_kept(tokens)))
        return [row * groups + group for row in rows for group, first in firsts if row >= first]

    def count_kept(self, tokens: int, rows: range) -> int:
        return sum(max(0, rows.stop - max(rows.start, first)) for first in self.first_kept(tokens))

    def rows_at_once(self, window: int, choices: int) -> int:
        """How many blocks of its own a sliding group needs to get through any prompt.

        They cover the window and two steps in flight. Both ends may lie within a block, and the
        window is moved only when a block fills.
        """
        return blocks_for(window + 2 * self.step_tokens, self.block_size) + 3 + choices

    def most_held(self, tokens: int, forks: int = 0) -> int:
        """At any moment while these tokens are computed, with what they take from the cache."""
        size, rows, choices = self.block_size, self.rows(tokens, forks), max(1, forks)
        kv = sum(
            min(rows, self.rows_at_once(window, choices) + blocks_for(window, size))
            if window
            else rows
            for window in self.windows
        )
        # A step reads one state and writes another, and a cached one has to be copied.
        return kv + (2 * choices + 1) * self.state_blocks

    def blocks_needed(
        self, role: RoleName, known_tokens: int, max_new_tokens: int, choices: int
    ) -> int:
        """The smallest pool that can finish a room. With preemption, its choices run one by one."""
        if role == "prefill" or max_new_tokens <= 1:
            return self.most_held(known_tokens) + (choices - 1) * sum(map(bool, self.windows))
        longest = self.most_held(known_tokens + max_new_tokens - 1)  # The last is never computed.
        return max(longest, self.most_held(known_tokens, choices))


def fits(worker: WorkerInfo, known_tokens: int, max_new_tokens: int, choices: int) -> bool:
    needed = Footprint.of(worker).blocks_needed(worker.role, known_tokens, max_new_tokens, choices)
    return needed <= worker.num_blocks and known_tokens + max_new_tokens <= worker.context_len


@lru_cache(maxsize=1024)
def longest_sequence(worker: WorkerInfo) -> int:
    """The most tokens that fit in both its context and its pool."""
    lengths = range(1, worker.context_len + 1)
    return bisect_right(lengths, worker.num_blocks, key=Footprint.of(worker).most_held)

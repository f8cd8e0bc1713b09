"""One forward pass, as the scheduler describes it to the model runner.

Everything here is immutable, since the runner reads it on another thread.
"""

from msgspec import Struct
from msgspec.structs import replace

from kvrelay.protocol.sampling import Sampling, Token

MAX_DRAFTS = 31
"""Of one chunk, which then has 32 rows."""


class Draw(Struct, frozen=True, gc=False):
    """A token to sample from a chunk's last row."""

    choice: int
    prompt: tuple[int, ...]
    generated: tuple[int, ...]
    left_out: int = 0
    """How many earlier tokens of the answer are not in `generated`. They are left out unless the
    sampling reads them, since copying them would make a step cost more as its answers grow."""

    @property
    def position(self) -> int:
        return self.left_out + len(self.generated)


class Save(Struct, frozen=True, gc=False):
    """Write into `blocks` the recurrent state after the sequence's first `length` tokens."""

    length: int
    blocks: tuple[int, ...]


class Ask(Struct, frozen=True, gc=False):
    """What the draft model needs in order to continue a stream."""

    stream: tuple[int, int]
    """(room, choice)."""
    cache_salt: str
    tokens: tuple[int, ...]
    """The prompt and the answer so far."""
    least_chance: float
    """A draft is worth its row if it is this likely to be accepted, with all those before it."""


class Chunk(Struct, frozen=True, gc=False, omit_defaults=True):
    """Consecutive tokens of one sequence. The cache already holds its first `start` tokens."""

    tokens: tuple[int, ...]
    start: int
    blocks: tuple[int, ...]
    """The sequence's block table, as kv/footprint.py draws it. It may reach past the chunk."""
    sampling: Sampling
    draws: tuple[Draw, ...] = ()
    """Empty in the middle of a prompt; one for each choice at its end."""
    scored: tuple[int, ...] = ()
    """Report the logprob that row i gives to `scored[i]`. May be shorter than `tokens`."""
    follows: int | None = None
    """If set, the chunk's one token was not known when the step was planned.

    It is what the chunk at this index of the step before draws. `tokens` holds a stand-in, and so
    does the end of the draw's `generated`, if any. If that chunk failed or drew a stop token,
    nobody reads this one's result.
    """
    drafts: tuple[int, ...] = ()
    """Guesses at the tokens that the chunk's one draw, and the draws after it, will give.

    They take the rows after `tokens`, so `blocks` must reach that far. A guess is accepted only if
    it equals the ordinary draw at its position, and so the sequence advances by several tokens with
    the same answer. The KV of the others is left in the blocks, past the sequence's end. No chunk
    may follow one with drafts.
    """
    long_rope: bool = False
    """Whether the sequence has outgrown a LongRoPE model's original context."""
    state: tuple[int, ...] = ()
    """The blocks of the recurrent state at `start`, which one run leaves alone. Unread at 0."""
    saves: tuple[Save, ...] = ()
    """By ascending length. The next chunk starts from the last at the sequence's new end."""
    open_rows: int = 0
    """Rows after `drafts` that have blocks too. The worker may fill them with more drafts."""
    ask: Ask | None = None
    """If set, the draft model fills the `draft_rows`, and `drafts` is only a hint to it."""

    @property
    def draft_rows(self) -> int:
        return len(self.drafts) + self.open_rows

    def with_drafts(self, drafts: tuple[int, ...]) -> "Chunk":
        """Ready to run with these drafts, which must fit into its `draft_rows`."""
        end = self.start + len(self.tokens) + len(drafts)
        saves = tuple(save for save in self.saves if save.length <= end)
        return replace(self, drafts=drafts, saves=saves, open_rows=0, ask=None)


class Step(Struct, frozen=True, gc=False):
    chunks: tuple[Chunk, ...]
    copies: tuple[tuple[int, int], ...] = ()
    """(source, destination) blocks, copied before the chunks run."""


class ChunkResult(Struct, frozen=True, gc=False):
    drawn: tuple[Token, ...] = ()
    """One for each draw. With drafts: those that were accepted, and then one more."""
    scores: tuple[Token, ...] = ()
    error: str | None = None
    """Why this chunk's request cannot go on, such as NaN logits. Shown to the client."""
    retry: bool = False
    """Whether the error is this worker's and not the request's, so that another may do better."""
    drafted: int = 0
    """How many drafts the chunk ran with."""

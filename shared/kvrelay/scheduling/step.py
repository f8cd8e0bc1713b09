"""One forward pass, as the scheduler describes it to the model runner.

Everything here is immutable, since the runner reads it on another thread.
"""

from dataclasses import dataclass

from kvrelay.protocol.sampling import Sampling, Token


@dataclass(frozen=True, slots=True)
class Draw:
    """A token to sample from a chunk's last row, at position `len(generated)`."""

    choice: int
    prompt: tuple[int, ...]
    generated: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Chunk:
    """Consecutive tokens of one sequence. The cache already holds its first `start` tokens."""

    tokens: tuple[int, ...]
    start: int
    blocks: tuple[int, ...]
    """The sequence's block table. It may reach past the chunk."""
    sampling: Sampling
    draws: tuple[Draw, ...] = ()
    """Empty in the middle of a prompt; one for each choice at its end."""
    scored: tuple[int, ...] = ()
    """Report the logprob that row i gives to `scored[i]`. May be shorter than `tokens`."""


@dataclass(frozen=True, slots=True)
class Step:
    chunks: tuple[Chunk, ...]
    copies: tuple[tuple[int, int], ...] = ()
    """(source, destination) blocks, copied before the chunks run."""


@dataclass(frozen=True, slots=True)
class ChunkResult:
    drawn: tuple[Token, ...] = ()
    scores: tuple[Token, ...] = ()
    error: str | None = None
    """Why this chunk's request cannot go on anywhere, such as NaN logits. Shown to the client."""

"""One run of tokens and the blocks that hold its KV."""

import math

from kvrelay.kv.footprint import NO_BLOCK
from kvrelay.kv.pool import block_key, root_key
from kvrelay.protocol.messages import Delta, PromptResult, Share, Submit
from kvrelay.protocol.sampling import Token, finish_reason
from kvrelay.scheduling.guesser import Guesser
from kvrelay.scheduling.shares import Urgency
from kvrelay.scheduling.step import Chunk, Draw

_STAND_IN = (0,)
"""In place of a token that a step in flight has yet to draw."""


class Sequence:
    """A room's prompt, shared by its choices, or one choice as it is generated."""

    def __init__(self, submit: Submit, choices: tuple[int, ...], *, forks: bool = False) -> None:
        self.submit = submit
        self.choices = choices
        self.forks = forks
        """Whether this worker will fork it into its choices, each of which then needs a block."""
        self.share = submit.share or Share(str(submit.room))
        self.tokens = [*submit.prompt, *submit.generated]
        self.position = len(submit.generated)
        """The index in the answer of the next token to be drawn."""
        self._history = submit.generated if submit.sampling.reads_history else None
        """The generated tokens, if sampling reads them, as a tuple that steps can share."""
        self.blocks: list[int] = []
        """Its table, row after row: see kv/footprint.py."""
        self.states: list[tuple[int, ...]] = []
        """The blocks of its recurrent state at `planned`, and those that the next step writes. A
        prompt that will fork has such a pair for each choice."""
        self.save_at: set[int] = set()
        """The lengths at which its recurrent state is worth caching."""
        self.saved_rows = 0
        """Where it last cached its state as a stream."""
        self.computed = 0
        """Tokens whose KV is in the blocks. It covers prefill, chunks, caching and decode."""
        self.planned = 0
        """What `computed` will be once the steps in flight are complete."""
        self.published = 0
        """How many of its leading rows the prefix cache has been told about."""
        self.cached_tokens = 0
        """What the cache had on its arrival, or at its last admission."""
        self.reused_tokens = len(self.tokens)
        """What it never had to compute. Unlike `cached_tokens`, this leaves out its own blocks,
        which it may find cached after a preemption."""
        self.keys: list[bytes] = []
        """The cache keys of its leading blocks, as far as they have been computed."""
        self.long_rope = False
        """Whether its keys are rotated as those of a long sequence, in a LongRoPE model."""
        self.valid_length = math.inf
        """With more tokens than this, its KV has to be computed again."""
        self.prompt_done = False
        """Whether the prompt is computed, and the first tokens are drawn."""
        self.scores: list[Token] = []
        self.guesser: Guesser | None = None
        """Made when drafts are first sought for it."""

    @property
    def remaining(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def urgency(self) -> Urgency:
        if self.prompt_done:
            return Urgency.BEGUN
        return Urgency.RETRY if self.submit.retry or self.submit.generated else Urgency.NEW

    @property
    def backlog(self) -> int:
        """The tokens of its prompt that no step has taken yet, and that are not cached."""
        return len(self.tokens) - (self.planned if self.blocks else self.cached_tokens)

    @property
    def reusable_tokens(self) -> int:
        """How many tokens may come from the cache: not those whose logits are needed."""
        return 0 if self.scoring else len(self.tokens) - 1

    @property
    def can_plan_ahead(self) -> bool:
        """Whether a step in flight draws its next token, and max_tokens allows one more."""
        return (
            self.planned == len(self.tokens)
            and self.prompt_done
            and self.planned < self.valid_length
            and self.position + 1 < self.submit.sampling.max_tokens
        )

    @property
    def scoring(self) -> bool:
        return self.submit.sampling.score_prompt and not self.prompt_done

    @property
    def state(self) -> tuple[int, ...]:
        """The blocks of its recurrent state, if the model has one."""
        return self.states[0] if self.states else ()

    def held(self) -> list[int]:
        """Every block to which it has a reference."""
        table = [block for block in self.blocks if block != NO_BLOCK]
        return table + [block for state in self.states for block in state]

    def choose_rope(self, long_after: int) -> None:
        """For a LongRoPE model, while the sequence has no blocks."""
        long_rope = len(self.tokens) > long_after
        if long_rope != self.long_rope:
            self.long_rope, self.keys = long_rope, []
        self.valid_length = math.inf if long_rope else long_after

    def block_keys(self, count: int, block_size: int) -> list[bytes]:
        """The cache keys of at least the first `count` blocks, which must be full."""
        for index in range(len(self.keys), count):
            parent = self.keys[-1] if self.keys else self._root_key()
            start = index * block_size
            self.keys.append(block_key(parent, self.tokens[start : start + block_size]))
        return self.keys

    def plan(self, most: int) -> Chunk:
        """Take the next tokens for a step."""
        prompt, sampling = self.submit.prompt, self.submit.sampling
        start = self.planned
        end = self.planned = min(start + most, len(self.tokens))
        draws: tuple[Draw, ...] = ()
        if end == len(self.tokens) and sampling.max_tokens > 0:
            generated = self._history or ()
            left_out = self.position - len(generated)
            draws = tuple(Draw(choice, prompt, generated, left_out) for choice in self.choices)
        scored = prompt[start + 1 : end + 1] if self.scoring else ()
        tokens = tuple(self.tokens[start:end])
        blocks = tuple(self.blocks)
        return Chunk(tokens, start, blocks, sampling, draws, scored, long_rope=self.long_rope)

    def plan_ahead(self, follows: int) -> Chunk:
        """Plan a step for the token that chunk `follows` of the step in flight will draw."""
        submit, start = self.submit, self.planned
        self.planned += 1
        if self._history is None:
            draw = Draw(self.choices[0], submit.prompt, (), self.position + 1)
        else:
            draw = Draw(self.choices[0], submit.prompt, self._history + _STAND_IN)
        return Chunk(
            _STAND_IN,
            start,
            tuple(self.blocks),
            submit.sampling,
            (draw,),
            follows=follows,
            long_rope=self.long_rope,
        )

    def append(self, token_id: int) -> None:
        self.tokens.append(token_id)
        self.position += 1
        if self._history is not None:
            self._history += (token_id,)

    def accepted_drafts(self, tokens: tuple[Token, ...]) -> list[Delta]:
        """Report its last tokens, which were drafts. None of them ends the answer."""
        room, (choice,) = self.submit.room, self.choices
        numbered = enumerate(tokens, self.position - len(tokens))
        return [Delta(room, choice, at, token, None, was_draft=True) for at, token in numbered]

    def delta(self, choice: int, token: Token, rejected_drafts: int = 0) -> Delta:
        """Report a token drawn after the last one."""
        finish = finish_reason(self.submit.sampling, token.id, self.position)
        return Delta(self.submit.room, choice, self.position, token, finish, rejected_drafts)

    def finish_prompt(self, drawn: tuple[Token, ...]) -> PromptResult:
        """Report the computed prompt, with the first token of each choice."""
        self.prompt_done = True
        firsts = tuple(map(self.delta, self.choices, drawn))
        return PromptResult(self.submit.room, self.reused_tokens, tuple(self.scores), firsts)

    def _root_key(self) -> bytes:
        """The same tokens have other KV in a long sequence, and so their blocks have other keys."""
        root = root_key(self.submit.cache_salt)
        return block_key(root, ()) if self.long_rope else root

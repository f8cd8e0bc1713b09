"""What the HTTP side hands to the cluster, and how it hears back."""

from dataclasses import dataclass
from typing import Protocol

from kvrelay.frontend.errors import ApiError
from kvrelay.protocol.sampling import Finish, Sampling, Token
from kvrelay.runtime.tenants import DEFAULT_TENANT


@dataclass(frozen=True, slots=True)
class Home:
    """The workers, by id, that last computed the start of a prompt. Only ever a hint."""

    prefill: str | None = None
    decode: str | None = None
    decode_tokens: int = 0
    """How many of the prompt's leading tokens that decode worker has seen."""


@dataclass(frozen=True, slots=True)
class Resume:
    """How far another frontend got with a prompt of one choice. The listener hears what follows."""

    generated: tuple[int, ...]
    fingerprint: str | None
    """That of the workers that computed it."""


@dataclass(frozen=True, slots=True)
class Prompt:
    """One validated prompt. It becomes one sub-request."""

    tokens: tuple[int, ...]
    sampling: Sampling
    n: int = 1
    cache_salt: str = ""
    home: Home | None = None
    resume: Resume | None = None
    tenant: str = DEFAULT_TENANT
    priority: int = 0
    """Like `tenant`, it is the same for all the prompts of a request."""
    prediction: tuple[int, ...] = ()
    """What the client expects the answer to be. Workers take drafts from it."""


class Listener(Protocol):
    """Hears a request's results: each once and in order, whatever was retried. Must not block."""

    def on_prompt(self, prompt_index: int, cached_tokens: int, scores: tuple[Token, ...]) -> None:
        """The prompt is computed. This precedes its tokens, and with max_tokens 0 it is all.

        With `score_prompt`, `scores` covers every prompt token but the first.
        """

    def on_token(self, prompt_index: int, choice: int, token: Token, finish: Finish | None) -> bool:
        """Take a choice's next token. Return True to end the choice here, as on a stop string.

        Raising ApiError fails the whole request with it.
        """

    def on_drafts(self, accepted: int, rejected: int) -> None:
        """Count the drafts that come with the next token. Unlike it, they depend on timing."""

    def on_end(self, error: ApiError | None) -> None:
        """The last call: every choice has ended, or the request has failed or was aborted."""

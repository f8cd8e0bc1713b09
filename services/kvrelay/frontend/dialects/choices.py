"""What OpenAI's completions and chat share in a reply: the envelope around its choices."""

import time
from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import orjson

from kvrelay.frontend.dialects.base import Encoder, new_id
from kvrelay.frontend.dialects.openai import OpenAiBody, StreamOptions, error_body
from kvrelay.frontend.errors import ApiError, invalid, unsupported
from kvrelay.frontend.fields import Json
from kvrelay.frontend.generation import Generation, Update, Usage
from kvrelay.frontend.text.model import ServedModel
from kvrelay.protocol.sampling import MIN_LOGPROB, Token

FINISH_REASONS = {"stop": "stop", "length": "length", "calls": "tool_calls"}


class ChoicesEncoder(Encoder):
    """A stream has one chunk for each update."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    prompt_in_choice: ClassVar[bool]
    """Whether a prompt's ids and logprobs go in each of its choices, or once in the envelope."""

    def __init__(
        self, model: ServedModel, body: OpenAiBody, generation: Generation, logprobs: int | None
    ) -> None:
        """`logprobs` is how many alternatives an answer's token shows. None shows no logprob."""
        options = body.stream_options or StreamOptions()
        if options.include_obfuscation:
            raise unsupported("stream_options.include_obfuscation")
        if body.stream_options is not None and not body.stream:
            raise invalid("stream_options", "it needs stream to be true")
        self.request_id, self.stream = new_id(self.id_prefix), body.stream
        self._final_usage = bool(options.include_usage)
        self._continuous_usage = (
            bool(options.continuous_usage_stats) and options.include_usage is not False
        )
        self._with_logprobs, self._alternatives = logprobs is not None, logprobs
        self._with_ids, self._prompt_alternatives = body.return_token_ids, body.prompt_logprobs
        self._begun: set[int] = set()
        """The choices whose first chunk, with the prompt's ids, has been written."""
        self._generation, self._vocabulary = generation, model.vocabulary
        self._head = {
            "id": self.request_id,
            "object": self.chunk_object if body.stream else self.whole_object,
            "created": int(time.time()),
            "model": model.name,
        }
        self._chunk_start = b""
        """Chunks differ only in their choice, so from the first token on the rest is kept."""
        self._chunk_end = b'],"usage":null}\n\n' if self._final_usage else b"]}\n\n"

    @abstractmethod
    def _whole_choice(self, joined: Update) -> Json:
        """`joined` holds all of one choice's updates."""

    def whole(self, updates: Sequence[Update], usage: Usage) -> bytes:
        by_choice: list[list[Update]] = [[] for _ in usage.generated_tokens]
        for update in updates:
            by_choice[update.choice].append(update)
        # Choice by choice, so that no one call holds the GIL for long.
        choices, n = [], self._generation.n
        about_prompt: Json = {}
        for joined in map(_join, by_choice):
            if joined.choice % n == 0:
                about_prompt = self._about_prompt(joined)
            choice = self._whole_choice(joined) | (about_prompt if self.prompt_in_choice else {})
            if self._with_ids:
                ids = [token.id for token in joined.tokens]  # An echo's come first.
                choice["token_ids"] = ids[len(ids) - joined.generated :]
            choices.append(orjson.Fragment(orjson.dumps(choice)))
        reply = self._envelope() | {"choices": choices, "usage": self._total_usage(usage)}
        return orjson.dumps(reply if self.prompt_in_choice else reply | about_prompt)

    def end(self, error: ApiError | None, usage: Usage) -> bytes:
        last = None
        if error is not None:
            last = error_body(error)
        elif self._final_usage:
            last = self._envelope() | {"choices": [], "usage": self._total_usage(usage)}
        return (b"data: %b\n\n" % orjson.dumps(last) if last else b"") + b"data: [DONE]\n\n"

    def _chunk(self, choice: Json, update: Update, usage: Usage) -> bytes:
        end = self._chunk_end
        if self._continuous_usage:
            i = update.choice // self._generation.n
            so_far = _usage(usage.prompt_tokens[i], usage.cached_tokens[i], update.generated)
            end = b'],"usage":%b}\n\n' % orjson.dumps(so_far)
        if self._with_ids:
            choice["token_ids"] = [token.id for token in update.tokens if update.generated]
            if update.choice not in self._begun:
                self._begun.add(update.choice)
                if self.prompt_in_choice:
                    choice |= self._about_prompt(update)
                elif len(self._begun) == 1:
                    end = b"],%b%b" % (orjson.dumps(self._about_prompt(update))[1:-1], end[1:])
        start = self._chunk_start
        if not start:
            start = b"data: " + orjson.dumps(self._envelope())[:-1] + b',"choices":['
            self._chunk_start = start if update.generated else b""
        return start + orjson.dumps(choice) + end

    def _total_usage(self, usage: Usage) -> Json:
        counts = usage.prompt_tokens, usage.cached_tokens, usage.generated_tokens
        total = _usage(*map(sum, counts))
        if usage.accepted_drafts or usage.rejected_drafts or self._generation.prompts[0].prediction:
            total["completion_tokens_details"] = {
                "accepted_prediction_tokens": usage.accepted_drafts,
                "rejected_prediction_tokens": usage.rejected_drafts,
            }
        return total

    def _envelope(self) -> Json:
        return self._head | {"system_fingerprint": self.fingerprint()}

    def _about_prompt(self, update: Update) -> Json:
        """vLLM's fields about the prompt of this update's choice."""
        fields: Json = {}
        if self._with_ids:
            prompt = self._generation.prompts[update.choice // self._generation.n]
            fields["prompt_token_ids"] = prompt.tokens
        if self._prompt_alternatives is not None:
            scores = (orjson.Fragment(orjson.dumps(self._score(each))) for each in update.scores)
            fields["prompt_logprobs"] = [None, *scores]
        return fields

    def _score(self, token: Token) -> Json:
        """A prompt's token and then the likeliest, by id. Among those, ties go to the lower id."""
        entries = {token.id: (token.logprob, token.rank)}
        for rank, (token_id, logprob) in enumerate(token.top[: self._prompt_alternatives], 1):
            entries[token_id] = logprob, rank
        label = self._vocabulary.label
        return {
            str(i): {"logprob": finite(logprob), "rank": rank, "decoded_token": label(i)}
            for i, (logprob, rank) in entries.items()
        }


def finite(logprob: float | None) -> float | None:
    return None if logprob is None else max(logprob, MIN_LOGPROB)


def _join(updates: list[Update]) -> Update:
    return Update(
        updates[-1].choice,
        [event for update in updates for event in update.events],
        updates[-1].generated,
        [token for update in updates for token in update.tokens],
        [offset for update in updates for offset in update.offsets],
        updates[0].scores,
    )


def _usage(prompt_tokens: int, cached_tokens: int, generated: int) -> Json:
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": generated,
        "total_tokens": prompt_tokens + generated,
        "prompt_tokens_details": {"cached_tokens": cached_tokens},
    }

"""OpenAI's Completions API."""

from typing import Any, ClassVar

from kvrelay.frontend.dialects import choices, openai
from kvrelay.frontend.dialects.base import Dialect, Encoder
from kvrelay.frontend.errors import invalid
from kvrelay.frontend.fields import Json, Refused, TopLogprobs
from kvrelay.frontend.generation import End, Generation, Text, Update, Usage
from kvrelay.frontend.text.conversation import Completion
from kvrelay.frontend.text.model import ServedModel
from kvrelay.frontend.text.prepare import prepare_completion
from kvrelay.protocol.sampling import Token

_DEFAULT_MAX_TOKENS = 16


class CompletionBody(openai.OpenAiBody, kw_only=True):
    refused: ClassVar[Refused] = {**openai.OpenAiBody.refused, "prompt_embeds": (), "suffix": ("",)}

    prompt: str | list[str | int | list[int]]
    logprobs: TopLogprobs | None = None
    echo: bool = False
    add_special_tokens: bool = True


def parse(model: ServedModel, fields: Json) -> tuple[Generation, Encoder]:
    body = CompletionBody.parse(model.with_sampling_defaults(fields))
    model.check_name(body.model)
    options = openai.sampling_options(body, body.logprobs, _DEFAULT_MAX_TOKENS)
    completion = Completion(
        prompts=_split_prompts(body.prompt),
        output=openai.output_format(body),
        echo=body.echo,
        add_special_tokens=body.add_special_tokens,
        params={"prompts": "prompt"},
    )
    generation = prepare_completion(model, completion, options)
    return generation, CompletionEncoder(model, body, generation, body.logprobs)


def _split_prompts(prompt: str | list[Any]) -> list[str | list[int]]:
    if isinstance(prompt, str):
        return [prompt]
    kinds = set(map(type, prompt))
    if kinds <= {int}:
        return [prompt]
    if int in kinds:
        raise invalid("prompt", "token ids cannot share an array with strings or arrays")
    return prompt


class CompletionEncoder(choices.ChoicesEncoder):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"
    prompt_in_choice = True

    def update(self, update: Update, usage: Usage) -> bytes:
        return self._chunk(self._whole_choice(update), update, usage)

    def _whole_choice(self, joined: Update) -> Json:
        texts, finish = [], None
        for event in joined.events:
            if type(event) is Text:
                texts.append(event.text)
            elif type(event) is End:
                finish = choices.FINISH_REASONS[event.reason]
        return {
            "index": joined.choice,
            "text": "".join(texts),
            "logprobs": self._logprobs(joined) if self._with_logprobs else None,
            "finish_reason": finish,
        }

    def _logprobs(self, update: Update) -> Json:
        return {
            "tokens": [self._vocabulary.label(token.id) for token in update.tokens],
            "token_logprobs": [choices.finite(token.logprob) for token in update.tokens],
            "top_logprobs": [self._top(token) for token in update.tokens],
            "text_offset": update.offsets,
        }

    def _top(self, token: Token) -> Json | None:
        """The likeliest tokens and the chosen one. If two share a label, the likelier keeps it."""
        if token.logprob is None:
            return None
        top: Json = {}
        for token_id, logprob in (*token.top[: self._alternatives], (token.id, token.logprob)):
            top.setdefault(self._vocabulary.label(token_id), choices.finite(logprob))
        return top


DIALECT = Dialect(
    "/v1/completions", parse, openai.has_output_format, openai.error_body, (CompletionBody,)
)

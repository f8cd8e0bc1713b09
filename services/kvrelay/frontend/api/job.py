"""Turn a request's fields into a job: all of its prompts, tokenized and checked.

Whatever leaves this file is safe to hand to a worker. It can be made on any thread. With a grammar
it waits for a child process, and so must stay off the event loop.
"""

import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from msgspec import structs
from tokenizers import Encoding

from kvrelay.frontend.api.limits import (
    MAX_BATCH_GRAMMAR_BYTES,
    MAX_CHOICES,
    MAX_ECHO_CHARS,
    MAX_ECHO_ENTRIES,
)
from kvrelay.frontend.api.model import ServedModel
from kvrelay.frontend.api.responses import invalid, unsupported
from kvrelay.frontend.api.schema import (
    ChatBody,
    CompletionBody,
    Conversation,
    GenerationBody,
    StreamOptions,
)
from kvrelay.frontend.api.structure.formats import text_rule
from kvrelay.frontend.api.structure.grammar import grammar_for
from kvrelay.frontend.api.structure.markup import Calls, Markup
from kvrelay.frontend.api.structure.tools import tool_use
from kvrelay.frontend.api.vocabulary import Detokenizer
from kvrelay.frontend.dispatch.prompt import Prompt
from kvrelay.frontend.errors import ApiError
from kvrelay.protocol.sampling import Sampling

_DEFAULT_COMPLETION_TOKENS = 16
# Below these, only the likeliest token can be drawn, and fp32 arithmetic would overflow or vanish.
_MIN_TEMPERATURE = 1e-5
_MIN_TOP_P = 1e-7
_MIN_MIN_P = 1e-30


@dataclass(frozen=True, slots=True)
class Echo:
    text: str
    offsets: tuple[int, ...]
    """Where in `text` each of the prompt's tokens starts."""


@dataclass(frozen=True, slots=True)
class Job:
    prompts: tuple[Prompt, ...]
    echoes: tuple[Echo, ...]
    """One for each prompt, or none."""
    max_tokens_is_default: bool
    n: int
    logprobs: bool
    stops: tuple[str, ...]
    """Sorted, and without the empty string."""
    keep_stop: bool
    skip_special: bool
    stream: bool
    final_usage: bool
    continuous_usage: bool
    markup: Markup | None = None
    """None if the whole text is content."""

    def fitted(self, max_tokens_that_fit: Callable[[int], int | None]) -> "Job":
        """Lower a default max_tokens to what the workers' KV pools can hold."""
        if not self.max_tokens_is_default:
            return self
        prompts = []
        for prompt in self.prompts:
            sampling, fits = prompt.sampling, max_tokens_that_fit(len(prompt.tokens))
            if fits is not None:
                # If not even the least that makes sense fits, the cluster refuses it and says why.
                most = max(fits, sampling.min_tokens, 1)
                sampling = structs.replace(sampling, max_tokens=min(sampling.max_tokens, most))
            prompts.append(replace(prompt, sampling=sampling))
        return replace(self, prompts=tuple(prompts))


def completion_job(model: ServedModel, fields: dict[str, Any]) -> Job:
    body = CompletionBody.parse(_with_defaults(model, fields))
    model.check_name(body.model)
    sampling = _sampling(model, body, body.logprobs, echo=body.echo)
    sources = _split_prompts(body.prompt)
    if len(sources) * body.n > MAX_CHOICES:
        raise invalid("prompt", f"{len(sources)} prompts times n is over {MAX_CHOICES} choices")
    if rule := text_rule(body):
        sampling = structs.replace(sampling, grammar=grammar_for(model, rule, None, None))
        if len(sampling.grammar.encode()) * len(sources) > MAX_BATCH_GRAMMAR_BYTES:
            problem = f"its grammar's bytes times the prompts is over {MAX_BATCH_GRAMMAR_BYTES}"
            raise invalid(rule.param, problem)

    prompts, echoes, echo_entries = [], [], 0
    for index, source in enumerate(sources):
        which = f"prompt {index}" if len(sources) > 1 else "the prompt"
        if not source:
            raise invalid("prompt", f"{which} is empty")
        encoding = None
        if isinstance(source, str):
            encoding = _encode(model, source, body.add_special_tokens, "prompt", which)
        tokens = tuple(source if encoding is None else encoding.ids)
        prompts.append(_prompt(model, body, sampling, tokens, "prompt", which))
        if body.echo:
            echo_entries += len(tokens) * body.n * (1 + (body.logprobs or 0))
            if echo_entries > MAX_ECHO_ENTRIES:
                problem = f"prompt tokens times n times (1 + logprobs) is over {MAX_ECHO_ENTRIES}"
                raise invalid("echo", problem)
            if encoding is None:
                echoes.append(_echo_tokens(model, prompts[-1].tokens))
            else:
                echoes.append(_echo_text(str(source), encoding))
    if sum(len(echo.text) for echo in echoes) * body.n > MAX_ECHO_CHARS:
        raise invalid("echo", f"prompt characters times n is over {MAX_ECHO_CHARS}")
    return _job(body, prompts, echoes)


def chat_job(model: ServedModel, fields: dict[str, Any]) -> Job:
    body = ChatBody.parse(_with_defaults(model, fields))
    model.check_name(body.model)
    if body.top_logprobs and not body.logprobs:
        raise invalid("top_logprobs", "it needs logprobs to be true")
    sampling = _sampling(model, body, body.top_logprobs if body.logprobs else None, echo=False)
    conversation = Conversation.parse(fields)
    text = model.template.render(conversation)
    rule, use = text_rule(body), tool_use(conversation, trained=model.template.knows_tools)
    thought = model.template.thought(conversation, text)
    sampling = structs.replace(sampling, grammar=grammar_for(model, rule, use, thought))
    which = "the conversation"
    encoding = _encode(model, text, conversation.add_special_tokens, "messages", which)
    job = _job(body, [_prompt(model, body, sampling, tuple(encoding.ids), "messages", which)], [])
    calls = None
    if use:
        form = model.template.call_format
        names = frozenset(use.offered[index].name for index in use.allowed)
        after_text = form.tagged and not use.required and rule is None
        calls = Calls(form, names, use.required, use.parallel, after_text)
    return replace(job, markup=Markup(thought, calls)) if thought or calls else job


def check_token_ids(token_ids: Sequence[int], vocab_size: int, param: str) -> None:
    for token_id in (min(token_ids, default=0), max(token_ids, default=0)):
        if not 0 <= token_id < vocab_size:
            raise invalid(param, f"token id {token_id} is outside 0 to {vocab_size - 1}")


def _with_defaults(model: ServedModel, fields: dict[str, Any]) -> dict[str, Any]:
    return fields | {k: v for k, v in model.sampling_defaults.items() if fields.get(k) is None}


def _split_prompts(prompt: str | list[Any]) -> list[str | list[int]]:
    if isinstance(prompt, str):
        return [prompt]
    kinds = set(map(type, prompt))
    if kinds <= {int}:
        return [prompt]
    if int in kinds:
        raise invalid("prompt", "token ids cannot share an array with strings or arrays")
    return prompt


def _encode(model: ServedModel, text: str, add_special: bool, param: str, which: str) -> Encoding:
    encoding = model.vocabulary.encode(text, add_special=add_special, limit=model.context_len)
    if encoding is None:
        raise _too_long(model, param, f"{which} has more")
    return encoding


def _too_long(model: ServedModel, param: str, detail: str) -> ApiError:
    # Clients such as LiteLLM recognise this error by OpenAI's words for it.
    problem = f"This model's maximum context length is {model.context_len} tokens, but {detail}"
    return invalid(param, problem, "context_length_exceeded")


def _asked_tokens(body: CompletionBody | ChatBody) -> tuple[str, int | None]:
    if body.max_completion_tokens is not None:
        return "max_completion_tokens", body.max_completion_tokens
    return "max_tokens", body.max_tokens


def _prompt(
    model: ServedModel,
    body: CompletionBody | ChatBody,
    sampling: Sampling,
    tokens: tuple[Any, ...],
    param: str,
    which: str,
) -> Prompt:
    """Complete `sampling` with what differs between the prompts of a batch."""
    if not tokens:
        raise invalid(param, f"{which} has no tokens")
    check_token_ids(tokens, model.vocab_size, param)
    room = model.context_len - len(tokens)
    length_param, max_tokens = _asked_tokens(body)
    if room < (0 if max_tokens == 0 else 1):
        raise _too_long(model, param, f"{which} has {len(tokens)}, which leaves none for an answer")
    if max_tokens is None:
        usual = max(_DEFAULT_COMPLETION_TOKENS, body.min_tokens)
        max_tokens = room if isinstance(body, ChatBody) else min(room, usual)
    elif max_tokens > room:
        detail = f"{which} has {len(tokens)} and {max_tokens} more were asked for"
        raise _too_long(model, length_param, detail)
    if body.min_tokens > max_tokens:
        raise invalid("min_tokens", f"it is above the {max_tokens} tokens that may be generated")
    seed = secrets.randbits(63) if body.seed is None else body.seed % 2**63
    sampling = structs.replace(sampling, max_tokens=max_tokens, seed=seed)
    return Prompt(tokens, sampling, body.n, body.cache_salt)


def _sampling(
    model: ServedModel, body: GenerationBody, logprobs: int | None, *, echo: bool
) -> Sampling:
    if body.best_of not in (None, 1, body.n):
        raise unsupported("best_of", " unless it equals n")
    check_token_ids(body.stop_token_ids, model.vocab_size, "stop_token_ids")
    stop_ids = {*body.stop_token_ids, *(() if body.ignore_eos else model.eos_token_ids)}
    if body.min_tokens and len(stop_ids) == model.vocab_size:
        raise invalid("stop_token_ids", "with min_tokens, they leave no token to generate")
    sampling = Sampling(
        max_tokens=0,
        temperature=0.0,
        presence_penalty=body.presence_penalty,
        frequency_penalty=body.frequency_penalty,
        repetition_penalty=body.repetition_penalty,
        logit_bias=_logit_bias(body.logit_bias, model.vocab_size),
        stop_token_ids=tuple(sorted(stop_ids)),
        min_tokens=body.min_tokens,
        logprobs=None if logprobs is None else min(logprobs, model.vocab_size),
        score_prompt=echo and logprobs is not None,
    )
    if body.temperature < _MIN_TEMPERATURE or body.top_p < _MIN_TOP_P or body.top_k == 1:
        return sampling
    return structs.replace(
        sampling,
        temperature=body.temperature,
        top_p=body.top_p,
        top_k=body.top_k if 0 < body.top_k < model.vocab_size else 0,
        min_p=body.min_p if body.min_p >= _MIN_MIN_P else 0.0,
    )


def _logit_bias(biases: dict[str, float], vocab_size: int) -> tuple[tuple[int, float], ...]:
    for key in biases:
        if not (key.isascii() and key.isdigit() and len(key) <= 18):
            raise invalid("logit_bias", f"{key!r:.40} is not a token id")
    by_id = {int(key): bias for key, bias in biases.items()}
    check_token_ids(list(by_id), vocab_size, "logit_bias")
    return tuple(sorted(by_id.items()))


def _echo_text(text: str, encoding: Encoding) -> Echo:
    """Echo the client's own characters, which a tokenizer may have normalised or dropped."""
    offsets, reached = [], 0
    for start, end in encoding.offsets:
        # A span may leave out its token's leading space, and a token that was added has none.
        offsets.append(min(start, reached) if end else reached)
        reached = max(reached, end)
    return Echo(text, tuple(offsets))


def _echo_tokens(model: ServedModel, tokens: tuple[int, ...]) -> Echo:
    """An unfinished last character is left out: it opens the answer."""
    decoder = Detokenizer(model.vocabulary, (), skip_special=False)
    pieces, offsets, reached = [], [], 0
    for token_id in tokens:
        pieces.append(decoder.add(token_id))
        offsets.append(reached)
        reached += len(pieces[-1])
    return Echo("".join(pieces), tuple(offsets))


def _job(body: CompletionBody | ChatBody, prompts: list[Prompt], echoes: list[Echo]) -> Job:
    options = body.stream_options or StreamOptions()
    if options.include_obfuscation:
        raise unsupported("stream_options.include_obfuscation")
    if body.stream_options is not None and not body.stream:
        raise invalid("stream_options", "it needs stream to be true")
    stops = {body.stop} if isinstance(body.stop, str) else set(body.stop)
    return Job(
        prompts=tuple(prompts),
        echoes=tuple(echoes),
        max_tokens_is_default=_asked_tokens(body)[1] is None,
        n=body.n,
        logprobs=prompts[0].sampling.logprobs is not None,
        stops=tuple(sorted(stops - {""})),
        keep_stop=body.include_stop_str_in_output,
        skip_special=body.skip_special_tokens,
        stream=body.stream,
        final_usage=bool(options.include_usage),
        continuous_usage=bool(options.continuous_usage_stats),
    )

"""Make a Generation: render and tokenize its prompts, and check them against the model.

Whatever leaves this file is safe to hand to a worker. It can be made on any thread. With a grammar
it waits for a child process, and so must stay off the event loop.
"""

import secrets
from collections.abc import Sequence
from dataclasses import replace

from msgspec import structs

from kvrelay.frontend.dispatch.prompt import Prompt
from kvrelay.frontend.errors import ApiError, invalid
from kvrelay.frontend.generation import Echo, Generation, Markup
from kvrelay.frontend.limits import (
    MAX_BATCH_GRAMMAR_BYTES,
    MAX_BATCH_TOKENS,
    MAX_CHOICES,
    MAX_ECHO_CHARS,
    MAX_ECHO_ENTRIES,
    MAX_TOKENIZE_TOKENS,
)
from kvrelay.frontend.text.conversation import Completion, Conversation, SamplingOptions
from kvrelay.frontend.text.grammar import grammar_for
from kvrelay.frontend.text.model import ServedModel
from kvrelay.frontend.text.quoting import Unmarked
from kvrelay.frontend.text.token_lists import restrict
from kvrelay.frontend.text.vocabulary import Detokenizer
from kvrelay.frontend.text.windows import Tokens
from kvrelay.protocol.sampling import Sampling

_MIN_MIN_P = 1e-30
"""Workers take its logarithm in fp32, where a smaller one may round to 0."""


def prepare_chat(
    model: ServedModel, conversation: Conversation, options: SamplingOptions
) -> Generation:
    sampling = restrict(model, options, _sampling(model, options, echo=False), prompts=1)
    rendered = model.template.render(conversation, model.quoter)
    grammar = grammar_for(model, conversation.output, rendered.tools, rendered.markup)
    sampling = structs.replace(sampling, grammar=grammar)
    if conversation.tools and not rendered.tools:
        sampling = _without_calls(model, sampling)
    param, which = conversation.param("messages"), "the conversation"
    encoding = _encode(model, options, rendered.text, conversation.add_special_tokens, param, which)
    ids = Unmarked(encoding, rendered.text).ids if model.quoter else encoding.ids
    prompt = _prompt(model, options, sampling, tuple(ids), param, which)
    _check_reported(options, len(prompt.tokens))
    if options.prediction:
        prompt = replace(prompt, prediction=_prediction(model, options))
    generation = _generation(model, options, [prompt], [], rendered.markup)
    return structs.replace(generation, new_turn=conversation.ending != "continue_last")


def encode_chat(model: ServedModel, conversation: Conversation) -> Tokens | Unmarked | None:
    """The prompt of `prepare_chat`, even past the context. None past MAX_TOKENIZE_TOKENS."""
    text = model.template.render(conversation, model.quoter).text
    add_special = conversation.add_special_tokens
    encoding = model.vocabulary.encode(text, add_special=add_special, limit=MAX_TOKENIZE_TOKENS)
    return Unmarked(encoding, text) if model.quoter and encoding is not None else encoding


def prepare_completion(
    model: ServedModel, completion: Completion, options: SamplingOptions
) -> Generation:
    sampling = _sampling(model, options, echo=completion.echo)
    count, param = len(completion.prompts), completion.param("prompts")
    if count * options.n > MAX_CHOICES:
        raise invalid(param, f"{count} prompts times n is over {MAX_CHOICES} choices")
    sampling = restrict(model, options, sampling, count)
    if completion.output:
        sampling = structs.replace(sampling, grammar=grammar_for(model, completion.output))
        if len(sampling.grammar.encode()) * count > MAX_BATCH_GRAMMAR_BYTES:
            problem = f"its grammar's bytes times the prompts is over {MAX_BATCH_GRAMMAR_BYTES}"
            raise invalid(completion.output.param, problem)

    prompts, echoes, prompt_tokens, echo_chars = [], [], 0, 0
    for index, source in enumerate(completion.prompts):
        which = f"prompt {index}" if count > 1 else "the prompt"
        if not source:
            raise invalid(param, f"{which} is empty")
        encoding = None
        if isinstance(source, str):
            encoding = _encode(model, options, source, completion.add_special_tokens, param, which)
            tokens = tuple(encoding.ids)
        else:
            tokens = tuple(source)
        prompts.append(_prompt(model, options, sampling, tokens, param, which))
        kept = prompts[-1].tokens
        prompt_tokens += len(kept)
        if prompt_tokens > max(MAX_BATCH_TOKENS, model.context_len):
            raise invalid(param, f"the prompts have more than {MAX_BATCH_TOKENS} tokens together")
        _check_reported(options, prompt_tokens * options.n, echo=completion.echo)
        if completion.echo:
            if encoding is None or len(kept) < len(tokens):
                echoes.append(_echo_tokens(model, kept))
            else:
                echoes.append(_echo_text(str(source), encoding))
            echo_chars += len(echoes[-1].text)
            if echo_chars * options.n > MAX_ECHO_CHARS:
                problem = f"prompt characters times n is over {MAX_ECHO_CHARS}"
                raise invalid(completion.param("echo"), problem)
    return _generation(model, options, prompts, echoes, None)


def check_token_ids(token_ids: Sequence[int], vocab_size: int, param: str) -> None:
    for token_id in (min(token_ids, default=0), max(token_ids, default=0)):
        if not 0 <= token_id < vocab_size:
            raise invalid(param, f"token id {token_id} is outside 0 to {vocab_size - 1}")


def too_long(model: ServedModel, param: str, detail: str) -> ApiError:
    # Clients such as LiteLLM recognise this error by these words.
    problem = f"This model's maximum context length is {model.context_len} tokens. However, "
    return invalid(param, problem + detail, "context_length_exceeded")


def _check_reported(options: SamplingOptions, prompt_tokens: int, *, echo: bool = False) -> None:
    """Bound what a reply says about its prompts, in which it has this many tokens."""
    entries = prompt_tokens * (1 + max(options.logprobs or 0, options.prompt_logprobs or 0))
    for attribute, reported in (
        ("echo", entries if echo else 0),
        ("prompt_logprobs", 0 if options.prompt_logprobs is None else entries),
        ("keep_tokens", prompt_tokens if options.keep_tokens else 0),
    ):
        if reported > MAX_ECHO_ENTRIES:
            problem = f"prompt tokens times n times (1 + logprobs) is over {MAX_ECHO_ENTRIES}"
            raise invalid(options.param(attribute), problem)


def _sampling(model: ServedModel, options: SamplingOptions, *, echo: bool) -> Sampling:
    """What all prompts of a request share. Options that mean the same get the same values."""
    vocab_size, stop_param = model.vocab_size, options.param("stop_token_ids")
    check_token_ids(options.stop_token_ids, vocab_size, stop_param)
    stop_ids = {*options.stop_token_ids, *(() if options.ignore_eos else model.eos_token_ids)}
    if options.min_tokens and len(stop_ids) == vocab_size:
        raise invalid(stop_param, "with min_tokens, they leave no token to generate")
    check_token_ids(list(options.logit_bias), vocab_size, options.param("logit_bias"))
    check_token_ids(options.allowed_token_ids, vocab_size, options.param("allowed_token_ids"))
    # Workers report as many alternatives for a prompt as for its answer. Encoders cut each list.
    tops = [count for count in (options.logprobs, options.prompt_logprobs) if count is not None]
    rank_prompt = options.prompt_logprobs is not None
    sampling = Sampling(
        max_tokens=0,
        temperature=options.temperature,
        top_p=options.top_p,
        top_k=options.top_k if 0 < options.top_k < vocab_size else 0,
        min_p=options.min_p if options.min_p >= _MIN_MIN_P else 0.0,
        presence_penalty=options.presence_penalty,
        frequency_penalty=options.frequency_penalty,
        repetition_penalty=options.repetition_penalty,
        logit_bias=tuple(sorted(options.logit_bias.items())),
        stop_token_ids=tuple(sorted(stop_ids)),
        min_tokens=options.min_tokens,
        logprobs=min(max(tops), vocab_size) if tops else None,
        score_prompt=rank_prompt or (echo and options.logprobs is not None),
        rank_prompt=rank_prompt,
    )
    if sampling.greedy:
        default = Sampling(max_tokens=0)
        filters = {"top_p": default.top_p, "top_k": default.top_k, "min_p": default.min_p}
        return structs.replace(sampling, temperature=0.0, **filters)
    return sampling


def _without_calls(model: ServedModel, sampling: Sampling) -> Sampling:
    """The model sees tools that it may not call, so keep it from the token that starts a call."""
    opener = model.vocabulary.marker_tokens.get(model.template.call_opener)
    if opener is None or opener >= model.vocab_size:
        return sampling
    biases = {opener: -100.0} | dict(sampling.logit_bias)
    return structs.replace(sampling, logit_bias=tuple(sorted(biases.items())))


def _encode(
    model: ServedModel,
    options: SamplingOptions,
    text: str,
    add_special: bool,
    param: str,
    which: str,
) -> Tokens:
    limit = model.context_len
    if options.truncate_prompt_tokens:
        limit = max(limit, MAX_TOKENIZE_TOKENS)
    encoding = model.vocabulary.encode(text, add_special=add_special, limit=limit)
    if encoding is None:
        raise too_long(model, param, f"{which} has more")
    return encoding


def _prediction(model: ServedModel, options: SamplingOptions) -> tuple[int, ...]:
    param, limit = options.param("prediction"), model.context_len
    encoding = model.vocabulary.encode(options.prediction, add_special=False, limit=limit)
    if encoding is None:
        raise invalid(param, f"it is longer than the model's context of {limit} tokens")
    tokens = encoding.ids
    check_token_ids(tokens, model.vocab_size, param)
    return tuple(map(model.token_ids.__getitem__, tokens))


def _prompt(
    model: ServedModel,
    options: SamplingOptions,
    sampling: Sampling,
    tokens: tuple[int, ...],
    param: str,
    which: str,
) -> Prompt:
    """Complete `sampling` with what differs between prompts. Errors call this one `which`."""
    if not tokens:
        raise invalid(param, f"{which} has no tokens")
    if keep := options.truncate_prompt_tokens:
        room = options.max_tokens
        if room is None:
            room = max(options.default_max_tokens or 1, options.min_tokens)
        tokens = tokens[-(keep if keep > 0 else max(1, model.context_len - room)) :]
    left, max_tokens = model.context_len - len(tokens), options.max_tokens
    if left < (0 if max_tokens == 0 else 1):
        raise too_long(model, param, f"{which} has {len(tokens)}, which leaves none for an answer")
    check_token_ids(tokens, model.vocab_size, param)
    tokens = tuple(map(model.token_ids.__getitem__, tokens))
    if max_tokens is None:
        max_tokens = min(left, max(options.default_max_tokens or left, options.min_tokens))
    elif max_tokens > left:
        # Agents read both counts from OpenAI's words, and ask again for less.
        counts = f"{len(tokens)} in the messages, {max_tokens} in the completion"
        detail = f"you requested {len(tokens) + max_tokens} tokens ({counts})."
        raise too_long(model, options.param("max_tokens"), detail)
    if options.min_tokens > max_tokens:
        problem = f"it is above the {max_tokens} tokens that may be generated"
        raise invalid(options.param("min_tokens"), problem)
    seed = secrets.randbits(63) if options.seed is None else options.seed % 2**63
    sampling = structs.replace(sampling, max_tokens=max_tokens, seed=seed)
    return Prompt(tokens, sampling, options.n, options.cache_salt, priority=options.priority)


def _generation(
    model: ServedModel,
    options: SamplingOptions,
    prompts: list[Prompt],
    echoes: list[Echo],
    markup: Markup | None,
) -> Generation:
    return Generation(
        prompts=tuple(prompts),
        echoes=tuple(echoes),
        max_tokens_is_default=options.max_tokens is None,
        stops=tuple(sorted(set(options.stops) - {""})),
        keep_stop=options.keep_stop,
        skip_special=options.skip_special,
        markup=markup,
        keep_tokens=options.keep_tokens,
        special_stop_ids=model.vocabulary.special_ids_in(options.stops),
    )


def _echo_text(text: str, encoding: Tokens) -> Echo:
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
    texts, offsets, reached = [], [], 0
    for token_id in tokens:
        texts.append(decoder.add(token_id))
        offsets.append(reached)
        reached += len(texts[-1])
    return Echo("".join(texts), tuple(offsets))

"""What an answer takes in memory while it waits for its reader.

An entry is a token, or one of its top logprobs.
"""

from itertools import groupby

from kvrelay.frontend.generation import Event, Generation, Reasoning, Text, Update

ENTRY_BYTES = 256
"""As objects and then as JSON."""
MERGED_TOKEN_BYTES = 64
_PROMPT_ENTRY_BYTES = 128
_CHOICE_BYTES = 2048
_PROMPT_TOKEN_BYTES = 24
"""In the prompt, in its blocks' hashes, and in a message to a worker."""


def admitted_bytes(generation: Generation) -> int:
    """What is certain before the first token: the prompts, and what the reply says about them."""
    n, sampling = generation.n, generation.prompts[0].sampling
    tokens = sum(len(prompt.tokens) for prompt in generation.prompts)
    listed = len(sampling.allowed_token_ids) + sum(map(len, sampling.bad_words))
    size = _CHOICE_BYTES * n * len(generation.prompts) + _PROMPT_TOKEN_BYTES * tokens
    size += _PROMPT_TOKEN_BYTES * sum(len(prompt.prediction) for prompt in generation.prompts)
    size += 40 * listed + 120 * len(sampling.logit_bias) + 2 * len(sampling.grammar)
    size += 8 * sum(map(len, generation.stops))
    size += sum(3 * n * len(echo.text) + 40 * len(echo.offsets) for echo in generation.echoes)
    if sampling.score_prompt:
        size += _PROMPT_ENTRY_BYTES * n * tokens * (1 + (sampling.logprobs or 0))
    elif generation.keep_tokens:
        size += _PROMPT_TOKEN_BYTES * n * tokens
    return size


def merged(updates: list[Update]) -> list[Update]:
    """One update for each choice, with its runs of text joined. For updates with only events."""
    by_choice: dict[int, list[Update]] = {}
    for update in updates:
        by_choice.setdefault(update.choice, []).append(update)
    return [Update(choice, _joined(own), own[-1].generated) for choice, own in by_choice.items()]


def _joined(updates: list[Update]) -> list[Event]:
    events: list[Event] = []
    for kind, run in groupby((event for update in updates for event in update.events), type):
        if kind is Text or kind is Reasoning:
            events.append(kind("".join([event.text for event in run])))  # type: ignore[union-attr]
        else:
            events += run
    return events

"""Turn `allowed_token_ids` and `bad_words` into the token ids that workers enforce."""

from collections.abc import Sequence

from msgspec import structs

from kvrelay.frontend.errors import invalid
from kvrelay.frontend.limits import MAX_BAD_WORD_TOKENS, MAX_LISTED_TOKENS
from kvrelay.frontend.text.conversation import SamplingOptions
from kvrelay.frontend.text.model import ServedModel
from kvrelay.protocol.sampling import Sampling


def restrict(
    model: ServedModel, options: SamplingOptions, sampling: Sampling, prompts: int
) -> Sampling:
    """`sampling` with both lists, for a request with this many prompts."""
    if not (options.allowed_token_ids or options.bad_words):
        return sampling
    allowed, words = set(options.allowed_token_ids), _spell(model, options.bad_words)
    param = options.param("allowed_token_ids" if allowed else "bad_words")
    if (len(allowed) + sum(map(len, words))) * prompts > MAX_LISTED_TOKENS:
        raise invalid(param, f"the listed tokens times the prompts is over {MAX_LISTED_TOKENS}")
    ruled_out = {word[0] for word in words if len(word) == 1}
    ruled_out.update(sampling.stop_token_ids if sampling.min_tokens else ())
    if allowed <= ruled_out if allowed else len(ruled_out) >= model.vocab_size:
        raise invalid(param, "bad_words and min_tokens leave no token to generate")
    return structs.replace(sampling, allowed_token_ids=tuple(sorted(allowed)), bad_words=words)


def _spell(model: ServedModel, bad_words: Sequence[str]) -> tuple[tuple[int, ...], ...]:
    """Each word's tokens at the start of a text, and after a space."""
    spellings, left = set(), MAX_BAD_WORD_TOKENS
    for word in {word.lstrip() or word for word in bad_words}:
        for text in (word, f" {word}"):
            encoding = model.vocabulary.encode(text, add_special=False, limit=left)
            if encoding is None:
                raise invalid("bad_words", f"they have more than {MAX_BAD_WORD_TOKENS} tokens")
            left -= len(encoding)
            # A token that only the tokenizer has is never drawn.
            if encoding.ids and max(encoding.ids) < model.vocab_size:
                spellings.add(tuple(encoding.ids))
    return tuple(sorted(spellings))

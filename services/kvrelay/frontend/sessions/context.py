"""What a piece does to a session's context: its Generation, and the tokens that stay.

A piece is an ordinary completion whose prompt is the whole context, as token ids. That is why its
result equals one request's. All of this can run on any thread.
"""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import msgspec
from msgspec import structs

from kvrelay.frontend.dialects import completions, openai
from kvrelay.frontend.dialects.base import Encoder
from kvrelay.frontend.dialects.completions import CompletionBody
from kvrelay.frontend.dispatch.prompt import Home, Prompt
from kvrelay.frontend.errors import invalid, unsupported
from kvrelay.frontend.fields import Body, CacheSalt
from kvrelay.frontend.generation import Generation
from kvrelay.frontend.text.grammar import grammar_for
from kvrelay.frontend.text.model import ServedModel
from kvrelay.frontend.text.prepare import too_long
from kvrelay.frontend.text.vocabulary import ANCHOR
from kvrelay.state.records import SubrequestRecord
from kvrelay.state.sessions import KeepOutput, OpenText, Session


class SessionBody(Body, kw_only=True):
    keep_output: KeepOutput = "all"
    keep_stop_token: bool = True
    retokenize: bool = False
    cache_salt: CacheSalt = ""


_SESSION_FIELDS = frozenset(SessionBody.__struct_fields__)
_PIECE_FIELDS = frozenset(CompletionBody.__struct_fields__)


def vocabulary_digest(token_bytes: Iterable[bytes]) -> str:
    """Stored with every session, so the way it is computed must never change."""
    digest = hashlib.sha256()
    for token_id, data in enumerate(token_bytes):
        if data:
            digest.update(b"%d %d %b" % (token_id, len(data), data))
    return digest.hexdigest()[:16]


def new_session(model: ServedModel, vocabulary: str, fields: dict[str, Any]) -> Session:
    _refuse(fields, _PIECE_FIELDS - _SESSION_FIELDS, "send it with each piece")
    body = SessionBody.parse(fields)
    model.check_name(body.model)
    return Session(
        vocabulary=vocabulary,
        keep_output=body.keep_output,
        keep_stop_token=body.keep_stop_token,
        retokenize=body.retokenize,
        cache_salt=body.cache_salt,
    )


@dataclass(frozen=True, slots=True)
class Piece:
    """A piece as it was sent, checked as far as it can be without its context."""

    fields: dict[str, Any]
    source: str | list[int]
    add_special_tokens: bool
    cache_salt: str
    size_bytes: int

    @classmethod
    def parse(cls, model: ServedModel, fields: dict[str, Any]) -> Self:
        _refuse(fields, _SESSION_FIELDS - _PIECE_FIELDS, "set it when the session is created")
        body = CompletionBody.parse(fields)
        model.check_name(body.model)
        if body.n > 1:
            raise unsupported("n", " above 1 in a session, which has one context to continue")
        if body.truncate_prompt_tokens:
            raise unsupported("truncate_prompt_tokens", " in a session, which keeps its context")
        source: Any = body.prompt
        if isinstance(source, list) and not set(map(type, source)) <= {int}:
            if len(source) > 1:
                raise invalid("prompt", "a piece is one text or one array of ids, and not a batch")
            source = source[0]
        # Compiled now, on the grammar threads, so that `extend` finds the verdict cached and does
        # not block a thread that streams need.
        grammar_for(model, openai.output_format(body))
        size_bytes = len(msgspec.json.encode(fields))
        return cls(fields, source, body.add_special_tokens, body.cache_salt, size_bytes)


def extend(
    model: ServedModel, session: Session, piece: Piece
) -> tuple[Session, Generation, Encoder]:
    """The session with a piece's input added, and the completion that continues it."""
    salt = piece.cache_salt or session.cache_salt
    # Under a new salt, the earlier context would be cached for whoever knows that salt.
    if salt != session.cache_salt and (session.cache_salt or session.token_ids):
        raise invalid("cache_salt", "it differs from the one that the session started with")
    tokens, open_text = session.token_ids, session.open_text
    if isinstance(piece.source, str) and piece.source:
        run = open_text or OpenText(len(tokens), "", piece.add_special_tokens and not tokens)
        run = structs.replace(run, text=run.text + piece.source)
        tokens = tokens[: run.start] + _encode(model, tokens[: run.start], run)
        open_text = run if session.retokenize else None
    elif isinstance(piece.source, list) and piece.source:
        tokens, open_text = (*tokens, *piece.source), None

    fields = piece.fields | {"prompt": list(tokens), "cache_salt": salt}
    generation, encoder = completions.parse(model, fields)
    (prompt,) = generation.prompts
    # Scoring computes every token again, and a long run of that belongs on prefill.
    held = 0 if prompt.sampling.score_prompt else session.decode_tokens
    prompt = replace(prompt, home=Home(session.prefill, session.decode, held))
    extended = structs.replace(session, token_ids=tokens, open_text=open_text, cache_salt=salt)
    return extended, structs.replace(generation, prompts=(prompt,)), encoder


def conclude(
    extended: Session, prompt: Prompt, generated: Sequence[int], served: SubrequestRecord
) -> Session:
    """The session after a piece has been answered by the workers in `served`."""
    stopped = bool(generated) and generated[-1] in prompt.sampling.stop_token_ids
    kept = generated
    if extended.keep_output == "none":
        kept = ()
    elif extended.keep_output == "all_but_last" or (stopped and not extended.keep_stop_token):
        kept = generated[:-1]
    session = structs.replace(
        extended,
        token_ids=(*prompt.tokens, *kept),
        open_text=None if kept else extended.open_text,
        prefill=served.prefill or extended.prefill,
    )
    # An answer that ends on prefill's one token may leave its decode worker without the prompt.
    if served.decode and (served.prefill is None or len(generated) > 1):
        return structs.replace(session, decode=served.decode, decode_tokens=len(session.token_ids))
    return session


def _encode(model: ServedModel, before: Sequence[int], run: OpenText) -> tuple[int, ...]:
    vocabulary, anchor = model.vocabulary, ""
    # SentencePiece puts a space before a text's first word. In mid-context an anchor takes it.
    if vocabulary.strips_first_space and any(vocabulary.plain_bytes[each] for each in before):
        anchor = ANCHOR
    skip = len(vocabulary.encode(anchor, add_special=False, limit=16) or ())
    encoding = vocabulary.encode(
        anchor + run.text, add_special=run.add_special_tokens, limit=model.context_len + skip
    )
    if encoding is None:
        raise too_long(model, "prompt", "the piece has more")
    return tuple(encoding.ids[skip:])


def _refuse(fields: dict[str, Any], misplaced: frozenset[str], advice: str) -> None:
    for name, value in fields.items():
        if name in misplaced and value is not None:
            raise invalid(name, advice, "unsupported_parameter")

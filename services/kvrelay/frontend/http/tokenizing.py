"""/tokenize and /detokenize, in vLLM's shapes."""

from typing import Annotated

from msgspec import Meta

from kvrelay.frontend.dialects.chat import parse_conversation
from kvrelay.frontend.errors import invalid
from kvrelay.frontend.fields import Body, Json
from kvrelay.frontend.limits import MAX_BODY_BYTES, MAX_TOKENIZE_TOKENS
from kvrelay.frontend.text.model import ServedModel
from kvrelay.frontend.text.prepare import check_token_ids, encode_chat
from kvrelay.frontend.text.quoting import Unmarked
from kvrelay.frontend.text.windows import Tokens


class TokenizeBody(Body, kw_only=True):
    prompt: str | None = None
    add_special_tokens: bool = True
    return_token_strs: bool = False


class DetokenizeBody(Body, kw_only=True):
    tokens: Annotated[list[int], Meta(max_length=MAX_TOKENIZE_TOKENS)]
    skip_special_tokens: bool = False


def tokenize(model: ServedModel, fields: Json) -> Json:
    """Give exactly the tokens that a completion or a chat request would."""
    body = TokenizeBody.parse(fields)
    model.check_name(body.model)
    if (body.prompt is None) == (fields.get("messages") is None):
        raise invalid("prompt", "give either it or messages")
    encoding: Tokens | Unmarked | None
    if body.prompt is not None:
        param, add_special = "prompt", body.add_special_tokens
        encoding = model.vocabulary.encode(
            body.prompt, add_special=add_special, limit=MAX_TOKENIZE_TOKENS
        )
    else:
        param, encoding = "messages", encode_chat(model, parse_conversation(fields))
    if encoding is None:
        raise invalid(param, f"it has more than {MAX_TOKENIZE_TOKENS} tokens")
    return {
        "count": len(encoding),
        "max_model_len": model.context_len,
        "tokens": encoding.ids,
        "token_strs": encoding.tokens if body.return_token_strs else None,
    }


def detokenize(model: ServedModel, fields: Json) -> Json:
    body = DetokenizeBody.parse(fields)
    model.check_name(body.model)
    check_token_ids(body.tokens, len(model.vocabulary.token_bytes), "tokens")
    if sum(len(model.vocabulary.token_bytes[each]) for each in body.tokens) > MAX_BODY_BYTES:
        raise invalid("tokens", f"their text is over {MAX_BODY_BYTES} bytes")
    return {"prompt": model.vocabulary.decode(body.tokens, skip_special=body.skip_special_tokens)}

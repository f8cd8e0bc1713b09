"""/tokenize and /detokenize, in vLLM's shapes."""

from typing import Any

from kvrelay.frontend.api.job import check_token_ids
from kvrelay.frontend.api.limits import MAX_TOKENIZE_TOKENS
from kvrelay.frontend.api.model import ServedModel
from kvrelay.frontend.api.responses import invalid
from kvrelay.frontend.api.schema import Conversation, DetokenizeBody, TokenizeBody


def tokenize(model: ServedModel, fields: dict[str, Any]) -> dict[str, object]:
    """Give exactly the tokens that a completion or a chat request would."""
    body = TokenizeBody.parse(fields)
    model.check_name(body.model)
    if (body.prompt is None) == (fields.get("messages") is None):
        raise invalid("prompt", "give either it or messages")
    if body.prompt is not None:
        param, text, add_special = "prompt", body.prompt, body.add_special_tokens
    else:
        conversation = Conversation.parse(fields)
        text = model.template.render(conversation)
        param, add_special = "messages", conversation.add_special_tokens
    encoding = model.vocabulary.encode(text, add_special=add_special, limit=MAX_TOKENIZE_TOKENS)
    if encoding is None:
        raise invalid(param, f"it has more than {MAX_TOKENIZE_TOKENS} tokens")
    return {
        "count": len(encoding),
        "max_model_len": model.context_len,
        "tokens": encoding.ids,
        "token_strs": encoding.tokens if body.return_token_strs else None,
    }


def detokenize(model: ServedModel, fields: dict[str, Any]) -> dict[str, object]:
    body = DetokenizeBody.parse(fields)
    model.check_name(body.model)
    check_token_ids(body.tokens, len(model.vocabulary.pieces), "tokens")
    return {"prompt": model.vocabulary.decode(body.tokens, skip_special=body.skip_special_tokens)}

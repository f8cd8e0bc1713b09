"""Anthropic's Messages API.

history  its system prompt, messages and tools, as a Conversation
request  the other fields, and counting tokens
reply    a message, its events, and errors
"""

from kvrelay.frontend.dialects.base import Dialect
from kvrelay.frontend.dialects.messages.history import HistoryBody
from kvrelay.frontend.dialects.messages.reply import error_body
from kvrelay.frontend.dialects.messages.request import (
    MessagesBody,
    count_tokens,
    needs_grammar,
    parse,
)

__all__ = ["DIALECT", "HistoryBody", "count_tokens"]

DIALECT = Dialect("/v1/messages", parse, needs_grammar, error_body, (MessagesBody,), "request-id")

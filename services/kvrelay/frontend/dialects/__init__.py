"""The APIs that generate. Each parses a body into a Generation, and encodes its events.

base     what a dialect implements
openai   what OpenAI's `completions` and `chat` share in a request
choices  what they share in a reply

Every other file is a dialect, and has a line in DIALECTS.
"""

from kvrelay.frontend.dialects import chat, completions, messages
from kvrelay.frontend.dialects.base import Dialect

DIALECTS = (
    completions.DIALECT,
    chat.DIALECT,
    messages.DIALECT,
)


def dialect_of(path: str) -> Dialect | None:
    """The one whose route is this path, or above it."""
    return next((each for each in DIALECTS if f"{path}/".startswith(f"{each.path}/")), None)

"""The APIs that generate. Each parses a body into a Generation, and encodes its events.

base    what a dialect implements
openai  what OpenAI's `completions` and `chat` share

Every other file is a dialect, and has a line in DIALECTS.
"""

from kvrelay.frontend.dialects import chat, completions

DIALECTS = (
    completions.DIALECT,
    chat.DIALECT,
)

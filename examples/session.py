"""Send a question in pieces, as a speech recogniser would, then ask a second one.

OPENAI_BASE_URL=http://127.0.0.1:8000/v1 python examples/session.py
"""

from collections.abc import Iterator

from kvrelay.client import Client, Piece

# A session takes raw text, so its turns are spelled in the model's chat format. This is ChatML.
USER = "<|im_start|>user\n"
ASSISTANT = "<|im_end|>\n<|im_start|>assistant\n"


def turn(words: list[str]) -> Iterator[str | Piece]:
    yield USER
    for word in words:
        print(word, end="", flush=True)
        yield word
    print()
    yield Piece(ASSISTANT, max_tokens=40, temperature=0)


with Client() as client, client.create_session() as session:
    for words in (["What is", " the capital", " of France?"], ["And of", " Italy?"]):
        # With max_tokens=0 a piece is only read, so the answer starts as soon as the turn ends.
        for chunk in session.feed_stream(turn(words), max_tokens=0):
            print(chunk.text, end="", flush=True)
        print(f"\n[{chunk.usage.cached_tokens} of {chunk.usage.prompt_tokens} tokens were cached]")
        # The answer's own <|im_end|> has stayed in the context, unless the answer was cut short.
        session.send("\n" if chunk.finish_reason == "stop" else "<|im_end|>\n", max_tokens=0)

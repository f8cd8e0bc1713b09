"""Text to tokens, and tokens back to text.

Decoding goes through each token's raw bytes and one incremental UTF-8 decoder. Logprobs need those
bytes anyway, and the library's DecodeStream raises on a stray byte from a byte-fallback model and
cannot flush a broken last character.
"""

import codecs
import io
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import orjson
from tokenizers import Encoding, pre_tokenizers

from kvrelay.frontend.errors import ApiError
from kvrelay.frontend.text.formats import MARKERS
from kvrelay.frontend.text.tokenizer import load_tokenizer
from kvrelay.frontend.text.windows import WINDOW_CHARS, Tokens, encode_in_windows
from kvrelay.runtime.errors import StartupError

_FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")
ANCHOR = "\U0010ffff"
"""No text holds this code point, so no tokenizer has learnt to merge it with a neighbour."""


class Vocabulary:
    def __init__(self, file: Path, model_vocab_size: int) -> None:
        self._tokenizer, eos = load_tokenizer(file)
        self.eos_token_ids = frozenset([eos] if eos is not None and eos < model_vocab_size else [])
        """The tokenizer's own, which a fine-tune's other configs may not name."""
        sample = self._tokenizer.encode("a")
        own = [index for index, sequence in enumerate(sample.sequence_ids) if sequence is not None]
        self._bos: list[int] = sample.ids[: own[0]][:1] if own else []
        self._appended = len(sample) - 1 - own[-1] if own else 0
        """How many special tokens the tokenizer puts after a text. A prompt must not end so."""

        decoder = orjson.loads(self._tokenizer.to_str()).get("decoder")
        to_bytes, self.strips_first_space = _spelling(decoder)
        ids = self._tokenizer.get_vocab(with_added_tokens=False)
        added = self._tokenizer.get_added_tokens_decoder()
        size = max(model_vocab_size, max([*ids.values(), *added], default=0) + 1)
        self.token_bytes = [b""] * size
        """Each id's bytes. A model pads its vocabulary with ids that have none."""
        for name, token_id in ids.items():
            self.token_bytes[token_id] = to_bytes(name)
        for token_id, token in added.items():
            literal = to_bytes is _byte_level
            self.token_bytes[token_id] = (
                token.content.encode() if literal else to_bytes(token.content)
            )
        self.plain_bytes = list(self.token_bytes)
        """As `token_bytes`, but special tokens have none."""
        for token_id, token in added.items():
            if token.special:
                self.plain_bytes[token_id] = b""
        self.added_tokens = {token.content: token_id for token_id, token in added.items()}
        self.marker_tokens = {k: v for k, v in self.added_tokens.items() if k in MARKERS}
        """The chat formats' markers that are single tokens here."""
        self._marked_bytes: dict[frozenset[str], list[bytes]] = {}

    def bytes_with(self, markers: frozenset[str]) -> list[bytes]:
        """As `plain_bytes`, but these markers of reasoning and tool calls keep theirs."""
        if not (kept := markers.intersection(self.marker_tokens)):
            return self.plain_bytes
        if (table := self._marked_bytes.get(kept)) is None:
            table = list(self.plain_bytes)
            for marker in kept:
                table[self.marker_tokens[marker]] = marker.encode()
            self._marked_bytes[kept] = table
        return table

    def special_ids_in(self, texts: Sequence[str]) -> tuple[int, ...]:
        """The special tokens that the texts spell."""
        if not (texts and self.added_tokens):
            return ()
        ids = {i for text in texts for i in self._encode(text, False).ids}
        return tuple(sorted(i for i in ids if self.token_bytes[i] and not self.plain_bytes[i]))

    def encode(self, text: str, *, add_special: bool, limit: int) -> Tokens | None:
        """Return None if there are more than `limit` tokens, at a cost that `limit` bounds."""
        # A text that has been through a chat template spells its BOS itself.
        if self._bos and text.startswith(self.token_bytes[self._bos[0]].decode(errors="replace")):
            add_special = False

        def encode(part: str, first: bool) -> Encoding:
            encoding = self._encode(part, add_special and first)
            if add_special and first and self._appended:
                encoding.truncate(len(encoding) - self._appended)
            return encoding

        if len(text) > WINDOW_CHARS:
            # SentencePiece puts a space before a text's first word. Later, an anchor takes it.
            anchor = ANCHOR if self.strips_first_space else ""
            return encode_in_windows(text, encode, self._tokenizer.id_to_token, anchor, limit)
        tokens: Tokens = encode(text, True)
        return tokens if len(tokens) <= limit else None

    def _encode(self, text: str, add_special: bool) -> Encoding:
        # Unlike encode, encode_batch releases the GIL.
        return self._tokenizer.encode_batch([text], add_special_tokens=add_special)[0]

    def decode(self, token_ids: Sequence[int], *, skip_special: bool) -> str:
        decoder = Detokenizer(self, (), skip_special=skip_special)
        text = io.StringIO()
        for token_id in token_ids:  # Not `map`, whose list of parts would be ten times the text.
            text.write(decoder.add(token_id))
        return text.getvalue() + decoder.flush()

    def label(self, token_id: int) -> str:
        """A token's name in logprobs. Part of a character is spelled as OpenAI spells it."""
        data = self.token_bytes[token_id]
        try:
            return data.decode() or f"token_id:{token_id}"
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


class BareVocabulary(Vocabulary):
    """For a model with no tokenizer. Prompts are token ids, and a token's text is its id."""

    def __init__(self, model_vocab_size: int) -> None:
        self.strips_first_space, self.eos_token_ids = False, frozenset()
        self.token_bytes = self.plain_bytes = [b" %d" % i for i in range(model_vocab_size)]
        self.added_tokens, self.marker_tokens = {}, {}

    def encode(self, text: str, *, add_special: bool, limit: int) -> Tokens | None:
        message = "The model has no tokenizer.json: send prompts to /v1/completions as token ids."
        raise ApiError(400, message, param="prompt")


class Detokenizer:
    """The text that tokens add to a prompt. A character comes out with its last byte."""

    __slots__ = ("_bytes", "_pending", "_strip_space")

    def __init__(
        self,
        vocabulary: Vocabulary,
        prompt: Sequence[int],
        *,
        skip_special: bool,
        markers: frozenset[str] = frozenset(),
    ) -> None:
        self._bytes = vocabulary.bytes_with(markers) if skip_special else vocabulary.token_bytes
        # SentencePiece puts a space before a text's first word, and nowhere else takes one away.
        self._strip_space = vocabulary.strips_first_space and not any(
            self._bytes[token_id] for token_id in prompt
        )
        # A prompt of token ids may end inside a character, at most three bytes into it.
        tail = b"".join(vocabulary.token_bytes[token_id] for token_id in prompt[-3:])
        self._pending = tail[codecs.utf_8_decode(tail, "replace", False)[1] :]

    def copy(self) -> "Detokenizer":
        other = object.__new__(Detokenizer)
        other._bytes, other._pending = self._bytes, self._pending
        other._strip_space = self._strip_space
        return other

    def skips(self, token_id: int) -> bool:
        return not self._bytes[token_id]

    def forget_prompt(self) -> None:
        """Drop the character that the prompt left unfinished, if any."""
        self._pending = b""

    def add(self, token_id: int) -> str:
        data = self._pending + self._bytes[token_id]
        if self._strip_space and data:
            self._strip_space = False
            data = data.removeprefix(b" ")
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._pending = data[used:]
        return text

    def flush(self) -> str:
        """End the text. An unfinished character becomes U+FFFD."""
        return self._pending.decode(errors="replace")


def _spelling(decoder: dict[str, Any] | None) -> tuple[Callable[[str], bytes], bool]:
    """How tokenizer.json's decoder reads a token's name, and whether it drops a first space."""
    steps = decoder.get("decoders", [decoder]) if decoder else []
    kinds = [step["type"] for step in steps]
    if kinds == ["ByteLevel"]:
        return _byte_level, False
    if kinds == ["Metaspace"]:
        return _sentencepiece, steps[0].get("prepend_scheme") != "never"
    if kinds[:3] == ["Replace", "ByteFallback", "Fuse"] and kinds[3:] in ([], ["Strip"]):
        return _sentencepiece, len(steps) > 3 and steps[3]["start"] > 0
    raise StartupError(
        f"the tokenizer's decoder ({', '.join(kinds) or 'none'}) is not supported: "
        "only byte-level and SentencePiece ones are"
    )


def _byte_alphabet() -> dict[str, bytes]:
    """Printable bytes stand for themselves. The rest, in order, are the characters from U+0100."""
    alphabet = set(pre_tokenizers.ByteLevel.alphabet())
    others = [byte for byte in range(256) if chr(byte) not in alphabet]
    printable = {char: bytes([ord(char)]) for char in alphabet if ord(char) < 256}
    return printable | {chr(256 + rank): bytes([byte]) for rank, byte in enumerate(others)}


_BYTE_OF = _byte_alphabet()


def _byte_level(name: str) -> bytes:
    return b"".join([_BYTE_OF.get(char) or char.encode() for char in name])


def _sentencepiece(name: str) -> bytes:
    byte = _FALLBACK_BYTE.fullmatch(name)
    return bytes.fromhex(byte[1]) if byte else name.replace("▁", " ").encode()

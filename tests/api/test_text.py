"""Tokens become the right text, and stop strings cut it in the right place."""

import json
from pathlib import Path
from typing import Any

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer

from harness.checkpoints import EOS_TOKEN_ID
from kvrelay.frontend.dialects import completions
from kvrelay.frontend.text.model import ServedModel
from kvrelay.frontend.text.stops import StopMatcher
from kvrelay.frontend.text.vocabulary import Detokenizer
from tests.api.scripted import chat_generation, completion_generation, reply

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=200)
ALPHABET = "ab é日🙂\n\ufffd"
texts = st.text(ALPHABET, min_size=1, max_size=20)
stop_lists = st.lists(st.text(ALPHABET, min_size=1, max_size=3), max_size=4)


@pytest.fixture(scope="module", params=["byte-level", "sentencepiece"])
def either(request: pytest.FixtureRequest) -> tuple[ServedModel, Tokenizer]:
    """A model, and the library's own reading of its tokenizer."""
    byte_level = request.param == "byte-level"
    model = request.getfixturevalue("model" if byte_level else "sentencepiece_model")
    folder: Path = request.getfixturevalue("api_folder" if byte_level else "sentencepiece_folder")
    reference = Tokenizer.from_file(str(folder / "tokenizer.json"))
    reference.no_truncation()
    reference.no_padding()
    return model, reference


def generate(model: ServedModel, tokens: list[int], **fields: Any) -> list[dict[str, Any]]:
    """The choice of each event of a stream, or the one choice of a whole response."""
    fields = {"prompt": "a", "max_tokens": len(tokens)} | fields
    body = reply(model, *completions.parse(model, fields), tokens)
    if not fields.get("stream"):
        return [json.loads(body)["choices"][0]]
    lines = body.split(b"\n\n")[:-1]
    return [json.loads(line.removeprefix(b"data: "))["choices"][0] for line in lines]


@seeded
@given(text=texts, data=st.data())
def test_an_answer_continues_its_prompt_wherever_the_tokens_are_split(either, text, data):
    model, reference = either
    tokens = reference.encode(text).ids
    cut = data.draw(st.integers(0, len(tokens)))
    head = Detokenizer(model.vocabulary, (), skip_special=True)
    tail = Detokenizer(model.vocabulary, tokens[:cut], skip_special=True)
    joined = "".join([*map(head.add, tokens[:cut]), *map(tail.add, tokens[cut:]), tail.flush()])
    assert joined == reference.decode(tokens) == text


@seeded
@given(data=st.data(), skip=st.booleans())
def test_any_byte_level_ids_decode_as_the_library_decodes_them(model, api_folder, data, skip):
    reference = Tokenizer.from_file(str(api_folder / "tokenizer.json"))
    tokens = data.draw(st.lists(st.integers(0, model.vocab_size - 1), max_size=30))
    expected = reference.decode(tokens, skip_special_tokens=skip)
    assert model.vocabulary.decode(tokens, skip_special=skip) == expected


def test_a_stray_fallback_byte_spoils_only_itself(sentencepiece_model):
    tokens = [3 + byte for byte in "é".encode() + b"\xe2x\xf0\x9f"]
    assert generate(sentencepiece_model, tokens)[0]["text"] == "é\ufffdx\ufffd"


@seeded
@given(text=texts, stops=stop_lists, keep=st.booleans(), eos=st.booleans())
def test_the_joined_stream_is_the_whole_answer_cut_at_the_first_stop(
    either, text, stops, keep, eos
):
    model, reference = either
    prompt = reference.encode("b").ids
    tokens = reference.encode("\n" + text, add_special_tokens=False).ids
    fields = {"prompt": prompt, "stop": stops, "include_stop_str_in_output": keep}
    full = reference.decode(prompt + tokens).removeprefix("b")

    expected, finish, count = full, "stop" if eos else "length", len(tokens) + eos
    decoder, so_far = Detokenizer(model.vocabulary, prompt, skip_special=True), ""
    for position, token_id in enumerate(tokens):
        so_far += decoder.add(token_id)
        if hits := [(so_far.index(stop), stop) for stop in stops if stop in so_far]:
            start, stop = min(hits)
            expected, finish, count = full[:start] + stop * keep, "stop", position + 1
            break

    tokens += [EOS_TOKEN_ID] * eos
    (whole,) = generate(model, tokens, **fields)
    chunks = generate(model, tokens, stream=True, **fields)
    assert "".join(chunk["text"] for chunk in chunks) == whole["text"] == expected
    assert [chunk["finish_reason"] for chunk in chunks] == [None] * (count - 1) + [finish]
    assert whole["finish_reason"] == finish


@seeded
@given(pieces=st.lists(st.text("ab", max_size=3)), stops=st.sets(st.text("abc", min_size=1)))
def test_only_what_could_become_a_stop_string_is_held_back(pieces, stops):
    matcher = StopMatcher(tuple(sorted(stops)), keep_stop=False)
    seen = sent = ""
    for piece in pieces:
        text, stopped = matcher.feed(piece, last=False)
        if stopped:
            return
        seen, sent = seen + piece, sent + text
        open_at = [i for i in range(len(seen)) if any(s.startswith(seen[i:]) for s in stops)]
        assert sent == seen[: min(open_at, default=len(seen))]


def test_stop_strings_wait_for_min_tokens(model):
    tokens = [model.vocabulary.token_bytes.index(char) for char in (b"a", b"x", b"b", b"x", b"c")]
    assert generate(model, tokens, stop="x")[0]["text"] == "a"
    assert generate(model, tokens, stop="x", min_tokens=2)[0]["text"] == "axb"


def test_special_tokens_show_on_request_but_a_stop_token_never_does(model):
    tokens = [1, EOS_TOKEN_ID]
    assert generate(model, tokens)[0]["text"] == ""
    assert generate(model, tokens, skip_special_tokens=False)[0]["text"] == "<|im_start|>"
    (ignored,) = generate(model, tokens, skip_special_tokens=False, ignore_eos=True)
    assert (ignored["text"], ignored["finish_reason"]) == ("<|im_start|><|im_end|>", "length")


@seeded
@given(text=texts, as_ids=st.booleans())
def test_echoed_offsets_point_at_their_tokens(either, text, as_ids):
    model, reference = either
    text = "a" + text
    ids, answer = reference.encode(text).ids, reference.encode("ab").ids[-1:]
    (choice,) = generate(model, answer, prompt=ids if as_ids else text, echo=True, logprobs=0)
    tokens, offsets = choice["logprobs"]["tokens"], choice["logprobs"]["text_offset"]
    echoed = reference.decode(ids, skip_special_tokens=False) if as_ids else text
    assert choice["text"] == echoed + tokens[-1]
    assert len(tokens) == len(ids) + 1
    assert offsets == sorted(offsets)
    # SentencePiece's BOS and first space are not in a text that the client wrote.
    first = 2 if model.vocabulary.strips_first_space and not as_ids else 0
    for token, offset in list(zip(tokens, offsets, strict=True))[first:]:
        assert token.startswith("bytes:") or choice["text"].startswith(token, offset)


def test_bos_comes_once_and_is_never_added_to_ids(sentencepiece_model):
    def tokens(build, **fields):
        return build(sentencepiece_model, fields).prompts[0].tokens

    messages = [{"role": "user", "content": "ab ab ab ab ab"}]
    plain = tokens(completion_generation, prompt="ab ab ab ab ab")
    assert (plain[0], plain.count(1), len(plain)) == (1, 1, 6)
    assert tokens(completion_generation, prompt="<s>ab ab ab ab ab") == plain
    assert tokens(chat_generation, messages=messages) == plain
    assert tokens(chat_generation, messages=messages, add_special_tokens=True) == plain
    assert (
        tokens(completion_generation, prompt="ab ab ab ab ab", add_special_tokens=False)
        == plain[1:]
    )
    assert tokens(completion_generation, prompt=[260]) == (260,)


def test_a_hopeless_text_is_refused_after_reading_little_of_it(model, monkeypatch):
    read, encode = [], model.vocabulary._encode

    def counting(text, add_special):
        read.append(len(text))
        return encode(text, add_special)

    monkeypatch.setattr(model.vocabulary, "_encode", counting)
    assert model.vocabulary.encode("word " * 3_000_000, add_special=True, limit=2048) is None
    assert sum(read) < 50_000


def test_a_long_text_of_long_tokens_still_fits(model):
    encoding = model.vocabulary.encode("<|endoftext|>" * 2048, add_special=True, limit=2048)
    assert encoding.ids == [0] * 2048

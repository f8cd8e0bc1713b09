"""Responses have OpenAI's shapes, whole and streamed."""

from collections.abc import Iterator

import openai
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from harness.checkpoints import EOS_TOKEN_ID
from kvrelay.frontend.text.model import ServedModel
from tests.api.scripted import CACHED_TOKENS, Server, events


def spell(model: ServedModel, text: str) -> list[int]:
    """One token for each byte."""
    return [model.vocabulary.token_bytes.index(bytes([byte])) for byte in text.encode()]


@pytest.fixture
def client(server: Server) -> Iterator[openai.OpenAI]:
    http = openai.DefaultHttpxClient(trust_env=False)
    url = f"http://127.0.0.1:{server.port}/v1"
    with openai.OpenAI(base_url=url, api_key="unused", http_client=http) as opened:
        yield opened


def test_a_batch_is_in_prompt_major_order_and_counts_each_prompt_once(server, model):
    server.cluster.script = lambda prompt, choice: [
        *spell(model, f"{prompt}{choice}"),
        EOS_TOKEN_ID,
    ]
    fields = {"prompt": [[5, 6, 7], [8, 9]], "n": 3}
    response = server.complete(**fields)
    whole = Completion.model_validate(response.json())
    texts = ["00", "01", "02", "10", "11", "12"]
    assert [(c.index, c.text) for c in whole.choices] == list(enumerate(texts))
    assert whole.id == response.headers["x-request-id"] == next(iter(server.cluster.submitted))
    assert (whole.model, whole.id[:5]) == ("org/tiny", "cmpl-")
    usage = {"prompt_tokens": 5, "completion_tokens": 18, "total_tokens": 23}
    usage["prompt_tokens_details"] = {"cached_tokens": 2 * CACHED_TOKENS}
    assert response.json()["usage"] == usage

    response = server.complete(**fields, stream=True, stream_options={"include_usage": True})
    *chunks, last = events(response)
    assert (last["choices"], last["usage"]) == ([], usage)
    assert all(chunk["usage"] is None for chunk in chunks)
    assert {chunk["id"] for chunk in [*chunks, last]} == {response.headers["x-request-id"]}
    for index, text in enumerate(texts):
        own = [c for chunk in chunks for c in chunk["choices"] if c["index"] == index]
        expected = [(text[0], None), (text[1], None), ("", "stop")]
        assert [(c["text"], c["finish_reason"]) for c in own] == expected


def test_each_chat_choice_opens_with_its_role_and_ends_on_its_last_token(server, model):
    server.cluster.script = lambda prompt, choice: spell(model, "hi")
    chunks = events(server.chat(stream=True, n=2, max_tokens=2))
    assert all("usage" not in chunk for chunk in chunks)
    parsed = [ChatCompletionChunk.model_validate(chunk).choices[0] for chunk in chunks]
    for index in range(2):
        own = [(c.delta.role, c.delta.content, c.finish_reason) for c in parsed if c.index == index]
        assert own == [("assistant", "", None), (None, "h", None), (None, "i", "length")]


def test_continuous_usage_counts_up_for_each_choice(server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = events(server.complete(stream=True, stream_options=options, n=2, max_tokens=2))
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks] == [1, 1, 2, 2, 4]


def test_chat_logprobs_hold_raw_bytes_and_no_infinity(server, model):
    server.cluster.script = lambda prompt, choice: [*spell(model, "é"), 327, EOS_TOKEN_ID]
    fields = {"logprobs": True, "top_logprobs": 3}
    raw = server.chat(**fields).json()
    (choice,) = ChatCompletion.model_validate(raw).choices
    assert (choice.message.content, choice.finish_reason) == ("é", "stop")
    assert [(entry.token, bytes(entry.bytes)) for entry in choice.logprobs.content] == [
        ("bytes:\\xc3", b"\xc3"),
        ("bytes:\\xa9", b"\xa9"),
        ("token_id:327", b""),
        ("<|im_end|>", b"<|im_end|>"),
    ]
    assert [top.logprob for top in choice.logprobs.content[0].top_logprobs] == [-0.5, -0.75, -9999]
    _, *chunks = events(server.chat(**fields, stream=True))
    streamed = [e for chunk in chunks for e in chunk["choices"][0]["logprobs"]["content"]]
    assert streamed == raw["choices"][0]["logprobs"]["content"]
    assert server.chat(max_tokens=1).json()["choices"][0]["logprobs"] is None


@pytest.mark.parametrize("logprobs", [0, 2])
@pytest.mark.parametrize("max_tokens", [0, 5])
def test_echo_scores_every_token_of_each_prompt_and_answer(server, model, logprobs, max_tokens):
    server.cluster.script = lambda prompt, choice: [*spell(model, "z"), EOS_TOKEN_ID]
    prompts = ["xyx", "y"]
    fields = {"prompt": [spell(model, text) for text in prompts], "n": 2, "echo": True}
    fields |= {"logprobs": logprobs, "max_tokens": max_tokens}
    whole = server.complete(**fields).json()
    chunks = [chunk["choices"][0] for chunk in events(server.complete(**fields, stream=True))]
    assert whole["usage"]["completion_tokens"] == (8 if max_tokens else 0)
    assert len(whole["choices"]) == 4
    for choice in whole["choices"]:
        text = prompts[choice["index"] // 2] + ("z" if max_tokens else "")
        tokens = [*text, "<|im_end|>"] if max_tokens else list(text)
        scores = choice["logprobs"]
        assert choice["text"] == text
        assert choice["finish_reason"] == ("stop" if max_tokens else "length")
        assert (scores["tokens"], scores["text_offset"]) == (tokens, list(range(len(tokens))))
        assert scores["token_logprobs"][0] is scores["top_logprobs"][0] is None
        rows = zip(tokens, scores["token_logprobs"], scores["top_logprobs"], strict=True)
        for token, logprob, top in list(rows)[1:]:
            assert logprob == top[token] == -model.vocabulary.token_bytes.index(token.encode()) / 4
            assert len(top) == logprobs + 1

        own = [chunk for chunk in chunks if chunk["index"] == choice["index"]]
        assert "".join(chunk["text"] for chunk in own) == text
        assert [c["finish_reason"] for c in own if c["finish_reason"]] == [choice["finish_reason"]]
        assert {key: [x for c in own for x in c["logprobs"][key]] for key in scores} == scores


def test_max_tokens_0_without_echo_gives_empty_choices(server):
    choices = server.complete(max_tokens=0, n=2).json()["choices"]
    assert [(c["text"], c["finish_reason"]) for c in choices] == [("", "length")] * 2


def test_a_long_echo_is_not_mistaken_for_a_slow_reader(server):
    fields = {"prompt": [[5] * 2000] * 10, "echo": True, "logprobs": 2, "max_tokens": 3}
    chunks = events(server.complete(**fields, stream=True))
    assert sum(len(chunk["choices"][0]["logprobs"]["tokens"]) for chunk in chunks) == 20030


def test_the_official_client_reads_models_and_assembles_a_stream(server, client, model):
    server.cluster.script = lambda prompt, choice: [*spell(model, "né🙂"), EOS_TOKEN_ID]
    (card,) = client.models.list()
    assert client.models.retrieve("org/tiny") == card
    with client.chat.completions.stream(
        model=card.id,
        messages=[{"role": "user", "content": "Hello"}],
        logprobs=True,
        n=2,
        stream_options={"include_usage": True},
    ) as stream:
        final = stream.get_final_completion()
    assert [(c.message.role, c.message.content) for c in final.choices] == [
        ("assistant", "né🙂")
    ] * 2
    assert [len(choice.logprobs.content) for choice in final.choices] == [8, 8]
    assert final.usage.completion_tokens == 16
    with pytest.raises(openai.NotFoundError) as caught:
        client.chat.completions.create(model="other", messages=[{"role": "user", "content": "Hi"}])
    assert caught.value.code == "model_not_found"

"""What a client of vLLM sends and reads: its fields, its routes, and its ways with HTTP."""

import gzip
import json
import logging
import zlib
from dataclasses import replace
from importlib.metadata import version

import jsonschema
import pytest

from kvrelay.frontend import limits
from kvrelay.frontend.http import request_ids
from kvrelay.runtime.logs import TextFormatter
from tests.api.scripted import RIVAL_IDS, events, serve

BODY = json.dumps({"prompt": "Héllo", "max_tokens": 2}, ensure_ascii=False)


@pytest.mark.parametrize("echo", [False, True])
def test_a_completions_token_ids(server, echo):
    server.cluster.script = lambda prompt, choice: [70 + prompt, 80 + choice]
    fields = {
        "prompt": [[5, 6], [7]],
        "n": 2,
        "max_tokens": 2,
        "return_token_ids": True,
        "echo": echo,
    }
    expected = [([5, 6], [70, 80]), ([5, 6], [70, 81]), ([7], [71, 80]), ([7], [71, 81])]
    whole = server.complete(**fields).json()["choices"]
    assert [(each["prompt_token_ids"], each["token_ids"]) for each in whole] == expected
    assert [each["logprobs"] for each in whole] == [None] * 4

    chunks = [event["choices"][0] for event in events(server.complete(**fields, stream=True))]
    for index, (prompt, answer) in enumerate(expected):
        first, *rest = own = [chunk for chunk in chunks if chunk["index"] == index]
        assert first["prompt_token_ids"] == prompt
        assert not any("prompt_token_ids" in chunk for chunk in rest)
        assert [token for chunk in own for token in chunk["token_ids"]] == answer


def test_a_chats_token_ids(server):
    fields = {"n": 2, "max_tokens": 2, "return_token_ids": True}
    whole = server.chat(**fields).json()
    prompt = list(server.cluster.last_prompts[0].tokens)
    assert whole["prompt_token_ids"] == prompt
    assert [(each["token_ids"], each["logprobs"]) for each in whole["choices"]] == [
        ([70, 70], None)
    ] * 2

    first, *rest = events(server.chat(**fields, stream=True))
    assert first["prompt_token_ids"] == prompt
    assert not any("prompt_token_ids" in chunk for chunk in rest)
    assert [token for chunk in rest for token in chunk["choices"][0]["token_ids"]] == [70] * 4


def test_prompt_logprobs_have_ranks_and_leave_the_answers_logprobs_as_asked(server, model):
    def entry(token_id, logprob, rank):
        label = model.vocabulary.label(token_id)
        return {str(token_id): {"logprob": logprob, "rank": rank, "decoded_token": label}}

    rivals = entry(RIVAL_IDS[0], -0.5, 1) | entry(RIVAL_IDS[1], -0.75, 2)
    fields = {"prompt": [5, 60, RIVAL_IDS[1]], "max_tokens": 1}
    (choice,) = server.complete(**fields, prompt_logprobs=2, logprobs=0).json()["choices"]
    assert choice["prompt_logprobs"] == [None, entry(60, -15, 64) | rivals, rivals]
    assert [len(top) for top in choice["logprobs"]["top_logprobs"]] == [1]
    (choice,) = server.complete(**fields, prompt_logprobs=0, logprobs=2).json()["choices"]
    assert choice["prompt_logprobs"][1] == entry(60, -15, 64)
    assert [len(top) for top in choice["logprobs"]["top_logprobs"]] == [3]

    chat = server.chat(prompt_logprobs=1, max_tokens=1).json()
    assert len(chat["prompt_logprobs"]) == chat["usage"]["prompt_tokens"]
    assert chat["choices"][0]["logprobs"] is None


def test_truncation_keeps_the_end_of_a_prompt(server):
    def kept(reply):
        assert reply.status_code == 200, reply.text
        return server.cluster.last_prompts[0].tokens

    assert kept(server.complete(prompt=[5, 6, 7], truncate_prompt_tokens=2)) == (6, 7)
    assert kept(server.complete(prompt=[5, 6, 7], truncate_prompt_tokens=9)) == (5, 6, 7)
    long = "\x01" * 5000 + "QXZ"
    assert len(kept(server.complete(prompt=long, truncate_prompt_tokens=-1, max_tokens=8))) == 2040
    echoed = server.complete(prompt=long, truncate_prompt_tokens=2, echo=True, max_tokens=0)
    assert echoed.json()["choices"][0]["text"] == "XZ"
    assert kept(server.chat(max_tokens=1))[-3:] == kept(
        server.chat(truncate_prompt_tokens=3, max_tokens=1)
    )


def test_listed_tokens_and_both_spellings_of_a_bad_word_reach_the_cluster(server, model):
    server.complete(allowed_token_ids=[70, 9, 70], bad_words=["QX", " QX"])
    sampling = server.cluster.last_prompts[0].sampling
    assert sampling.allowed_token_ids == (9, 70)
    spelt = {model.vocabulary.decode(word, skip_special=False) for word in sampling.bad_words}
    assert spelt == {"QX", " QX"}


@pytest.mark.parametrize(
    "fields",
    [
        {"allowed_token_ids": []},
        {"allowed_token_ids": [328]},
        {"allowed_token_ids": [9], "stop_token_ids": [9], "min_tokens": 1},
        {"bad_words": [""]},
        {"bad_words": [f"{number}{'🙂' * 100}" for number in range(30)]},
        {"truncate_prompt_tokens": 0},
        {"prompt_logprobs": 21},
        {"prompt_logprobs": 0, "stream": True},
        {"prompt_logprobs": 20, "prompt": [5] * 2000, "n": 64},
        {"logprob_token_ids": [5]},
        {"detokenize": False},
        {"rid": "mine"},
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(server, fields):
    reply = server.complete(**fields)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, next(iter(fields)))


def test_max_tokens_past_the_context_is_refused_in_openais_words(server):
    message = server.complete(prompt=[5] * 34, max_tokens=32000).json()["error"]["message"]
    assert message.endswith(
        "maximum context length is 2048 tokens. However, you requested 32034 tokens "
        "(34 in the messages, 32000 in the completion)."
    )


@pytest.mark.parametrize(("include", "sent"), [(False, False), (None, True)])
def test_include_usage_false_overrules_continuous_usage(server, include, sent):
    options = {"include_usage": include, "continuous_usage_stats": True}
    chunks = events(server.complete(stream=True, stream_options=options))
    assert {"usage" in chunk for chunk in chunks} == {sent}


@pytest.mark.parametrize(
    ("content", "coding", "status", "words"),
    [
        (gzip.compress(BODY.encode()), "gzip", 200, "choices"),
        (zlib.compress(BODY.encode()), "Deflate", 200, "choices"),
        (gzip.compress(BODY.encode())[:-9], "gzip", 400, "cut short"),
        (BODY.encode(), "gzip", 400, "Content-Encoding"),
        (gzip.compress(b" " * (limits.MAX_BODY_BYTES + 1), 1), "gzip", 413, "over"),
        (b"anything", "br", 415, "'br'"),
        (gzip.compress(BODY.encode()), "identity", 400, "not UTF-8"),
        (BODY.encode("utf-16"), "identity", 400, "not UTF-8"),
        ('{"prompt": "a"}'.encode("utf-16-le"), "identity", 400, "not UTF-8"),
        (BODY.encode("latin-1"), "identity", 400, "not UTF-8"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_an_encoded_body_gets_its_answer_or_the_true_cause(server, content, coding, status, words):
    reply = server.http.post(
        "/v1/completions", content=content, headers={"content-encoding": coding}
    )
    assert reply.status_code == status and words in reply.text


def test_a_callers_id_is_in_the_reply_and_in_one_log_line(server, caplog, monkeypatch):
    def ask(**fields):
        caplog.clear()
        reply = server.http.post("/v1/completions", json=fields, headers={"x-request-id": "mine"})
        return reply, [TextFormatter("frontend").format(record) for record in caplog.records]

    caplog.set_level(logging.INFO, request_ids.log.name)
    monkeypatch.setattr(request_ids, "MAX_REFUSAL_LINES_PER_S", 10**6)
    reply, (line,) = ask(prompt="a", top_p=7)
    assert reply.headers["x-request-id"] == "mine"
    for words in (
        "top_p: Expected",
        "route=POST /v1/completions",
        "status=400",
        "caller_request=mine",
    ):
        assert words in line

    reply, (line,) = ask(prompt="a")
    assert reply.headers["x-client-request-id"] == "mine"
    assert f"request={reply.json()['id']} caller_request=mine" in line

    monkeypatch.setattr(request_ids, "MAX_REFUSAL_LINES_PER_S", 0)
    assert ask(top_p=7)[1] == []
    monkeypatch.setattr(request_ids, "MAX_REFUSAL_LINES_PER_S", 10**6)
    assert "skipped_lines=" in ask(top_p=7)[1][0]


@pytest.mark.parametrize("fields", [{}, {"stream": True}, {"top_p": 7}])
def test_an_id_in_the_body_is_the_callers_too(server, fields):
    reply = server.complete(request_id="job/1\r\né", **fields)
    assert reply.headers["x-client-request-id"] == "job/1%0D%0A%C3%A9"


def test_aliases_open_routes_and_browsers(model, server):
    page = {"origin": "https://app.example"}
    preflight = page | {
        "access-control-request-method": "POST",
        "access-control-request-headers": "x-api-key",
    }
    assert "access-control-allow-origin" not in server.http.get("/health", headers=page).headers

    aliased = replace(model, names=("first", "second"))
    with serve(aliased, api_key="key", allowed_origins="https://App.example:443/") as guarded:
        http = guarded.http
        assert http.get("/version").json() == {"version": version("kvrelay")}
        assert http.options("/v1/messages", headers=preflight).status_code == 200
        stranger = preflight | {"origin": "https://other.example"}
        assert http.options("/v1/messages", headers=stranger).status_code == 400
        refused = http.get("/v1/models", headers=page)
        assert refused.status_code == 401
        assert refused.headers["access-control-allow-origin"] == page["origin"]

        http.headers["x-api-key"] = "key"
        assert [card["id"] for card in http.get("/v1/models").json()["data"]] == ["first", "second"]
        assert guarded.complete(model="second").json()["model"] == "first"


def test_openapi_describes_the_bodies_that_the_routes_accept(server):
    document = server.http.get("/openapi.json").json()
    operations = {
        path: methods[method]
        for path, methods in document["paths"].items()
        for method in methods.keys() & {"post", "put"}
    }
    without_body = {path for path, each in operations.items() if "requestBody" not in each}
    assert without_body == {"/v1/responses/{response_id}/cancel", "/workers/{worker_id}/drain"}

    user = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1}
    changes = [{}, {"top_p": None}, {"top_p": 2}, {"n": 0}, {"store": True}, {"rid": "a"}]
    changes += [{"messages": [{"role": "wizard"}]}, {"max_tokens": None, "stop": ["\0", 1]}]
    verdicts = set()
    for path, valid in {
        "/v1/completions": {"prompt": "a"},
        "/v1/chat/completions": user,
        "/v1/messages": user,
        "/v1/messages/count_tokens": user,
        "/tokenize": user,
        "/detokenize": {"tokens": [5]},
    }.items():
        schema = operations[path]["requestBody"]["content"]["application/json"]["schema"]
        validator = jsonschema.Draft202012Validator(schema | {"components": document["components"]})
        for body in (valid | change for change in changes):
            accepted = server.http.post(path, json=body).is_success
            assert validator.is_valid(body) == accepted, (path, body)
            verdicts.add(accepted)
    assert verdicts == {True, False}

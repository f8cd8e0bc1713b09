"""A session answers as one request over its kept tokens would, and computes nothing twice."""

import json

import pytest

from harness.checkpoints import EOS_TOKEN_ID
from harness.requests import ANY, CONTEXT, NAN_TOKEN, SAMPLED, prompt
from harness.streams import answer_of
from tests.cluster.sessions import Session, error_of, generated_ids

BLOCK = 16
ENDS_WITH_EOS = {"min_tokens": 5, "max_tokens": 9, "ignore_eos": False}
ENDS_WITH_EOS["logit_bias"] = ANY["logit_bias"] | {str(EOS_TOKEN_ID): 100}


def cached(completion):
    return completion["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize(
    ("options", "kept_of_nine", "kept_of_six_with_stop"),
    [
        ({}, 9, 6),
        ({"keep_output": "all", "keep_stop_token": False}, 9, 5),
        ({"keep_output": "all_but_last", "keep_stop_token": True}, 8, 5),
        ({"keep_output": "all_but_last", "keep_stop_token": False}, 8, 5),
        ({"keep_output": "none", "keep_stop_token": True}, 0, 0),
        ({"keep_output": "none", "keep_stop_token": False}, 0, 0),
    ],
)
def test_each_piece_equals_one_request_over_the_kept_tokens(
    pools, tiny_model, options, kept_of_nine, kept_of_six_with_stop
):
    session, context = Session(pools, model="tiny", **options), []
    pieces = [
        (prompt(40), {"max_tokens": 0}, 0),
        (prompt(3), {"max_tokens": 9}, kept_of_nine),
        (prompt(20), ENDS_WITH_EOS, kept_of_six_with_stop),
        ([], {"max_tokens": 9, "temperature": 0}, kept_of_nine),
        (prompt(5), {"max_tokens": 1, "seed": 8}, int(kept_of_nine == 9)),
        (prompt(600), {"max_tokens": 9}, kept_of_nine),
    ]
    for number, (tokens, fields, kept) in enumerate(pieces):
        request, context = SAMPLED | fields, context + tokens
        if number % 2:
            answer = answer_of(session.send(prompt=tokens, **request))
        else:
            with session.stream(prompt=tokens, **request) as stream:
                answer = stream.answer()

        cold = pools.complete(prompt=context, cache_salt=f"{session.id}{number}", **request)
        assert answer == answer_of(cold)
        generated = generated_ids(tiny_model, cold)
        assert fields is not ENDS_WITH_EOS or generated[5:] == [EOS_TOKEN_ID]
        context += generated[:kept]
        assert session.token_ids() == context


def test_a_grammar_binds_its_own_piece_from_the_start_and_no_other(pools):
    schema = {"type": "array", "items": {"enum": ["a", "b"]}, "minItems": 3, "maxItems": 3}
    bound = {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}
    bound |= {"ignore_eos": False, "max_tokens": 400}
    session = Session(pools)

    for number, fields in enumerate([bound, bound, {"max_tokens": 9}]):
        tokens, request = prompt(40), SAMPLED | fields
        context = session.token_ids() + tokens
        completion = session.send(prompt=tokens, **request)

        cold = pools.complete(prompt=context, cache_salt=f"{session.id}{number}", **request)
        assert answer_of(completion) == answer_of(cold)
        # After the first, a piece goes straight to decode, which then draws its first token too.
        assert (pools.record(completion["id"])["subrequests"][0]["prefill"] is None) == (number > 0)
        if fields is bound:
            assert len(json.loads(completion["choices"][0]["text"])) == 3


@pytest.mark.parametrize("keep_stop_token", [True, False])
def test_only_a_stop_token_is_rewound_and_not_a_stop_string(pools, keep_stop_token):
    (letter,) = pools.http.post("/tokenize", json={"prompt": "x"}).json()["tokens"]
    only_x = {"logit_bias": {str(letter): 100}, "max_tokens": 50}
    session, start = Session(pools, keep_stop_token=keep_stop_token), [7] * 5

    by_string = session.send(prompt=start, stop="xxx", **only_x)
    assert session.token_ids() == [*start, letter, letter, letter]
    by_token = session.send(prompt=[7], stop_token_ids=[letter], **only_x)
    assert session.token_ids()[8:] == [7] + [letter] * keep_stop_token

    for completion in (by_string, by_token):
        (choice,) = completion["choices"]
        assert (choice["text"], choice["finish_reason"]) == ("", "stop")


def test_nothing_cached_is_computed_again_and_an_idle_session_pins_no_block(pools):
    session, served = Session(pools), []
    # Each piece adds more than a block, so one that had been computed elsewhere would show.
    for length, max_tokens in [(100, 0), (40, 1), (40, 70), (30, 0), (30, 1), (30, 50), (30, 2)]:
        before = len(session.token_ids())
        completion = session.send(prompt=prompt(length), max_tokens=max_tokens, **ANY)

        # The last generated token has never been computed, and only full blocks are cached.
        assert cached(completion) >= max(before - 1, 0) // BLOCK * BLOCK
        (subrequest,) = pools.record(completion["id"])["subrequests"]
        served.append((subrequest["prefill"], subrequest["decode"]))

    prefill, decode = served[2]
    assert served == [(prefill, None)] * 2 + [(prefill, decode)] + [(None, decode)] * 4
    pools.wait_until_idle()
    assert cached(session.send(prompt=prompt(30), max_tokens=2, **ANY)) >= 400


def test_a_long_piece_goes_to_prefill_and_the_next_comes_home(pools):
    session = Session(pools)
    pieces = [(50, 5), (900, 0), (20, 40), (20, 5)]
    answers = [session.send(prompt=prompt(n), max_tokens=most, **ANY) for n, most in pieces]

    records = [pools.record(answer["id"])["subrequests"][0] for answer in answers]
    served = [(record["prefill"], record["decode"]) for record in records]
    prefill, decode = served[0]
    assert served == [(prefill, decode), (prefill, None), (prefill, decode), (None, decode)]
    assert [cached(answer) for answer in answers] == [0, 48, 944, 1008]


def test_an_answer_that_ends_on_prefill_leaves_the_context_at_home_there(pools):
    session = Session(pools)
    session.send(prompt=prompt(100), logit_bias={str(EOS_TOKEN_ID): 100})

    assert cached(session.send(prompt=prompt(20), max_tokens=5, **ANY)) == 96


def test_echo_covers_the_whole_context(pools):
    session, request = Session(pools), SAMPLED | {"echo": True, "max_tokens": 3}
    session.send(prompt="Once upon", **SAMPLED)
    context = [*session.token_ids(), 9, 10]

    answer = answer_of(session.send(prompt=[[9, 10]], **request))

    assert answer == answer_of(pools.complete(prompt=context, **request))


def test_a_character_may_be_split_between_pieces_of_ids(pools):
    *start, last = pools.http.post("/tokenize", json={"prompt": "a€"}).json()["tokens"]
    session = Session(pools)
    session.send(prompt=start[:-1], max_tokens=0)

    answer = session.send(prompt=start[-1:], max_tokens=1, logit_bias={str(last): 100})

    assert answer["choices"][0]["text"] == "€"


@pytest.mark.parametrize("at_creation", [True, False])
def test_a_session_keeps_its_cache_salt(pools, at_creation):
    salt, tokens = {"cache_salt": "tenant"}, prompt(100)
    session = Session(pools, **(salt if at_creation else {}))
    session.send(prompt=tokens[:50], max_tokens=0, **({} if at_creation else salt))

    piece = session.send(prompt=tokens[50:], max_tokens=0)
    assert cached(piece) == 48
    assert error_of(session.post(prompt=[5], cache_salt="other"), "param") == (400, "cache_salt")
    # Idle prefill workers take turns, so the second of these meets the session's blocks.
    _, unsalted = (pools.complete(prompt=each, max_tokens=0) for each in (prompt(5), tokens))
    workers = {pools.record(each["id"])["subrequests"][0]["prefill"] for each in (piece, unsalted)}
    assert (len(workers), cached(unsalted)) == (1, 0)


def test_a_refused_or_failed_piece_leaves_the_context_as_it_was(pools):
    session = Session(pools)
    assert error_of(session.post(prompt=""), "param") == (400, "prompt")
    session.send(prompt=prompt(30), max_tokens=4, **ANY)
    before = session.token_ids()

    for fields, status, param in [
        ({"n": 2}, 400, "n"),
        ({"prompt": ["a", "b"]}, 400, "prompt"),
        ({"prompt": [5, "b"]}, 400, "prompt"),
        ({"prompt": [10**6]}, 400, "prompt"),
        ({"prompt": None}, 400, "prompt"),
        ({"keep_output": "none"}, 400, "keep_output"),
        ({"cache_salt": "late"}, 400, "cache_salt"),
        ({"top_p": 2}, 400, "top_p"),
        ({"model": "other"}, 404, "model"),
        ({"prompt": [5, NAN_TOKEN]}, 500, None),
    ]:
        assert error_of(session.post(**{"prompt": "a"} | fields), "param") == (status, param)
    for fields in [
        {"prompt": [5] * (CONTEXT - len(before) + 1), "max_tokens": 0},
        {"prompt": "x" * (CONTEXT + 1)},
        {"prompt": [5], "max_tokens": CONTEXT - len(before)},
    ]:
        assert error_of(session.post(**fields)) == (400, "context_length_exceeded")
    half = pools.http.post(f"{session.path}/input", content=rb'{"prompt": "\ud83d"}')
    assert error_of(half, "param") == (400, "prompt")

    assert session.token_ids() == before


def test_creating_and_deleting(pools):
    for fields, status in [({"keep_output": "x"}, 400), ({"seed": 1}, 400), ({"model": "x"}, 404)]:
        assert error_of(pools.http.post("/v1/sessions", json=fields), "param") == (status, *fields)
    session_id = pools.http.post("/v1/sessions").json()["id"]
    path = f"/v1/sessions/{session_id}"

    assert pools.http.get(path).json() == {"id": session_id, "token_ids": []}
    assert pools.http.delete(path).json() == {"id": session_id, "deleted": True}
    for gone in (path, "/v1/sessions/nonsense"):
        for method, route in [("GET", gone), ("DELETE", gone), ("POST", f"{gone}/input")]:
            reply = pools.http.request(method, route, json={"prompt": "a"})
            assert error_of(reply) == (404, "session_not_found")

"""Ordinary input is accepted, and anything else is a 400 that names its field."""

import json
import math
from typing import Any

import msgspec
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from harness.checkpoints import EOS_TOKEN_ID
from kvrelay.frontend import limits
from kvrelay.frontend.dialects.chat import ChatBody, ConversationBody
from kvrelay.frontend.dialects.completions import CompletionBody
from kvrelay.frontend.errors import ApiError
from kvrelay.frontend.generation import Generation
from kvrelay.frontend.http import tokenizing
from kvrelay.frontend.http.json_body import measure, parse
from kvrelay.frontend.http.replies import error_response
from kvrelay.frontend.text.model import ServedModel
from kvrelay.models.config import read_config
from kvrelay.protocol.sampling import Sampling
from kvrelay.runner.grammar import Grammars
from kvrelay.scheduling.step import Draw
from tests.api.scripted import chat_generation, completion_generation

USER = {"role": "user", "content": "Hello"}
SCOPE = {"method": "POST", "path": "/v1/completions", "headers": []}


def completion(model: ServedModel, /, **fields: Any) -> Generation:
    return completion_generation(model, parse(json.dumps({"prompt": "Hello"} | fields).encode()))


def chat(model: ServedModel, /, **fields: Any) -> Generation:
    return chat_generation(model, parse(json.dumps({"messages": [USER]} | fields).encode()))


def nested(depth: int) -> Any:
    return json.loads("[" * depth + "]" * depth)


def assert_refused(build: Any, model: ServedModel, fields: dict[str, Any], param: str) -> None:
    with pytest.raises(ApiError) as caught:
        build(model, **fields)
    assert (caught.value.status, caught.value.param) == (400, param)
    assert param in caught.value.message


BAD_ANYWHERE = {
    "temperature": [-0.1, 2.1, "hot", True, math.nan, math.inf, 10**400],
    "top_p": [-1, 1.5],
    "top_k": [-2, 1.5, 2**80],
    "min_p": [2],
    "n": [0, 129, True, "2"],
    "max_tokens": [-1, 2048, 2**31, 10**30, True],
    "max_completion_tokens": [2048],
    "min_tokens": [2048, -1],
    "seed": [0.5, "1", True],
    "presence_penalty": [2.5],
    "frequency_penalty": [-2.5],
    "repetition_penalty": [0, 1e-40, 1e40],
    "logit_bias": [{"328": 1}, {"-1": 1}, {"x": 1}, {"²": 1}, {"9" * 5000: 1}, {"1": 101}, [1]],
    "stop": [1, ["x", 1], ["x"] * 257, "x" * 1025],
    "stop_token_ids": [[328], [-1], [2**63]],
    "stream": ["yes", 1],
    "stream_options": [{"include_usage": True}],
    "priority": ["high", 1.5, 2**63],
    "cache_salt": [7, "x" * 1025],
    "model": [7],
    "best_of": [3],
    "response_format": ["json_object"],
    "guided_regex": ["", "(", 1],
    "guided_grammar": ["root ::= 'a'"],
    "use_beam_search": [True],
    "anything": [nested(limits.MAX_NESTING + 1)],
}
BAD_IN_COMPLETIONS = {
    "prompt": [
        None,
        "",
        [],
        [""],
        [[]],
        [328],
        [-1],
        [1, "a"],
        [[True]],
        5,
        "\udc00",
        "\x01" * 2048,
    ],
    "logprobs": [True, 21, -1],
    "suffix": ["x"],
}
BAD_IN_CHAT = {
    "messages": [None, [], "Hello", [USER | {"content": "\x01" * 2048}]],
    "max_tokens": [0],
    "logprobs": [1],
    "top_logprobs": [2, 21],
    "tools": [{"type": "function", "function": {"name": "f"}}],
    "functions": [[{"name": "f"}]],
    "tool_choice": ["required"],
    "modalities": [["audio"]],
    "store": [True],
    "reasoning_effort": ["great"],
    "chat_template": ["{{ 1 }}"],
    "chat_template_kwargs": [{"chat_template": "{{ 1 }}"}, []],
}


@pytest.mark.parametrize(
    ("build", "field", "values"),
    [
        pytest.param(build, field, values, id=f"{build.__name__}-{field}")
        for build, own in [(completion, BAD_IN_COMPLETIONS), (chat, BAD_IN_CHAT)]
        for field, values in [*BAD_ANYWHERE.items(), *own.items()]
    ],
)
def test_a_bad_value_is_refused_by_name(model, build, field, values):
    for value in values:
        assert_refused(build, model, {field: value}, field)


@pytest.mark.parametrize(
    ("message", "param"),
    [
        ({"content": "x"}, "messages[1].role"),
        ({"role": "wizard", "content": "x"}, "messages[1].role"),
        ({"role": "user"}, "messages[1].content"),
        ({"role": "user", "content": 5}, "messages[1].content"),
        ({"role": "user", "content": [{"type": "text"}]}, "messages[1].content[0].text"),
        ({"role": "user", "content": [{"type": "image_url"}]}, "messages[1].content[0].type"),
        ({"role": "assistant", "tool_calls": [{"id": "1"}]}, "messages[1].tool_calls[0].function"),
    ],
)
def test_a_bad_message_is_refused_by_its_path(model, message, param):
    assert_refused(chat, model, {"messages": [USER, message]}, param)


def test_sizes_that_multiply_are_limited(model):
    assert len(completion(model, prompt=[[5]] * 1024, n=2).prompts) == 1024
    assert_refused(completion, model, {"prompt": [[5]] * 1025, "n": 2}, "prompt")
    scoring = {"prompt": [5] * 2000, "echo": True, "logprobs": 20}
    assert completion(model, n=32, **scoring).echoes
    assert_refused(completion, model, scoring | {"n": 64}, "echo")


def test_min_tokens_needs_a_token_that_does_not_stop(model):
    fields = {"min_tokens": 1, "stop_token_ids": list(range(model.vocab_size))}
    assert_refused(completion, model, fields, "stop_token_ids")


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"null", b"\xff", b"[" * 100_000])
def test_a_body_that_is_not_a_json_object_is_refused(body):
    with pytest.raises(ApiError) as caught:
        parse(body)
    assert caught.value.status == 400


def test_a_swarm_of_tiny_arrays_is_refused_before_it_is_parsed():
    with pytest.raises(ApiError, match="brackets"):
        measure(b'{"unknown":[%b[]]}' % (b"[]," * limits.MAX_BRACKETS))


def test_null_is_the_default_and_fields_that_ask_for_nothing_are_accepted(model):
    harmless = {
        "response_format": {"type": "text"},
        "tools": [],
        "tool_choice": "none",
        "best_of": 1,
        "stop": "",
        "user": "me",
        "never_heard_of_it": nested(limits.MAX_NESTING),
        "seed": 1,
    }
    for build, body in [(completion, CompletionBody), (chat, ChatBody), (chat, ConversationBody)]:
        nulls = dict.fromkeys({*body.__struct_fields__, *body.refused} - {"prompt", "messages"})
        assert build(model, **nulls | harmless) == build(model, seed=1)


def test_the_four_prompt_forms_agree(model):
    expected = completion(model, prompt="Hello world", seed=1, echo=True)
    ids = list(expected.prompts[0].tokens)
    for prompt in (["Hello world"], ids, [ids]):
        assert completion(model, prompt=prompt, seed=1, echo=True) == expected


def test_sampling_fields_reach_the_cluster(model):
    shared = {"temperature": 0.5, "top_p": 0.9, "top_k": 7, "min_p": 0.1, "min_tokens": 2}
    shared |= {"presence_penalty": 1, "frequency_penalty": -1, "repetition_penalty": 1.2, "seed": 3}
    (prompt,) = chat(
        model,
        **shared,
        max_tokens=99,
        max_completion_tokens=9,
        logit_bias={"327": -100, "5": 1.5},
        stop_token_ids=[9],
        logprobs=True,
        top_logprobs=3,
        n=2,
        cache_salt="tenant",
        priority=-3,
    ).prompts
    assert (prompt.n, prompt.cache_salt, prompt.priority) == (2, "tenant", -3)
    assert prompt.sampling == Sampling(
        **shared,
        max_tokens=9,
        logit_bias=((5, 1.5), (327, -100)),
        stop_token_ids=(EOS_TOKEN_ID, 9),
        logprobs=3,
    )


@pytest.mark.parametrize(
    "fields", [{"temperature": 1e-30}, {"top_p": 0}, {"top_p": 1e-300}, {"top_k": 1}]
)
def test_every_greedy_form_becomes_the_same_one(model, fields):
    greedy = completion(model, seed=1, n=2, temperature=0)
    assert greedy.prompts[0].sampling.temperature == 0
    assert completion(model, seed=1, n=2, min_p=0.5, **fields) == greedy


def test_a_batch_shares_a_given_seed_and_otherwise_gets_fresh_ones(model):
    def seeds(**fields):
        return {p.sampling.seed for p in completion(model, prompt=["a"] * 3, **fields).prompts}

    assert seeds(seed=0) == {0}
    assert seeds(seed=-1) == {2**63 - 1}
    assert len(seeds(seed=10**30)) == 1
    assert len(seeds() | seeds()) == 6


def test_only_a_default_max_tokens_shrinks_to_fit(model):
    def max_tokens(generation, fits=None):
        return generation.fitted(lambda prompt_len: fits).prompts[0].sampling.max_tokens

    assert max_tokens(completion(model)) == 16
    assert max_tokens(completion(model, prompt=[5] * 2045)) == 3
    assert max_tokens(completion(model, prompt=[5] * 2048, max_tokens=0)) == 0
    assert max_tokens(chat(model)) == 2048 - len(chat(model).prompts[0].tokens)
    assert max_tokens(chat(model), fits=100) == 100
    assert max_tokens(chat(model, n=4), fits=100) == 100
    assert max_tokens(chat(model), fits=0) == 1
    assert max_tokens(chat(model, max_tokens=500), fits=100) == 500


scalars = st.one_of(
    st.sampled_from([None, True, False, 0, 1, 2, -1, 0.5, 1e-45, 1e-320, 327, 328, 2**31, 2**64]),
    st.sampled_from(["", "a", "5", "text", "user", "\ud800", "x` - at `$.n`"]),
    st.integers(),
    st.floats(),
    st.text(max_size=5),
)
keys = st.sampled_from(["role", "content", "type", "text", "include_usage", "5", "self", "\udc00"])
values = st.recursive(
    scalars, lambda v: st.lists(v, max_size=3) | st.dictionaries(keys, v, max_size=3), max_leaves=6
)
BODIES = [CompletionBody, ChatBody, ConversationBody, tokenizing.DetokenizeBody]
names = st.sampled_from(sorted({name for body in BODIES for name in body.__struct_fields__}))


@settings(derandomize=True, deadline=None, database=None, max_examples=1200)
@given(fields=st.dictionaries(names, scalars | values, min_size=1, max_size=2))
def test_any_body_is_refused_or_is_safe_for_a_worker(model, fields):
    for build, valid in [
        (completion_generation, {"prompt": "a"}),
        (chat_generation, {"messages": [USER]}),
        (tokenizing.tokenize, {"messages": [USER]}),
        (tokenizing.detokenize, {"tokens": [5]}),
    ]:
        try:
            result = build(model, parse(json.dumps(valid | fields).encode()))
        except ApiError as error:
            assert error_response(error, SCOPE).status_code == (
                404 if error.code == "model_not_found" else 400
            )
            assert any(error.param.startswith(name) for name in [*fields, *valid, "prompt"])
            continue
        for prompt in result.prompts if isinstance(result, Generation) else ():
            sampling = prompt.sampling
            assert (
                msgspec.msgpack.decode(msgspec.msgpack.encode(sampling), type=Sampling) == sampling
            )
            ids = [*prompt.tokens, *sampling.stop_token_ids, *dict(sampling.logit_bias)]
            assert all(type(i) is int and 0 <= i < model.vocab_size for i in ids)
            assert 0 < len(prompt.tokens) <= model.context_len - sampling.max_tokens
            with np.errstate(all="raise"):
                penalty = np.float32(sampling.repetition_penalty)
                worst = np.float32(1e6) * max(penalty, 1 / penalty)
                assert np.isfinite(worst / np.float32(sampling.temperature or 1))
                assert np.isfinite(np.log(np.float32([sampling.top_p, sampling.min_p or 1]))).all()


def shaped(**fields):
    """Objects with these fields, any of which may be missing or hold something else."""
    mostly = {name: st.one_of(*[right] * 4, values) for name, right in fields.items()}
    return st.fixed_dictionaries(mostly) | st.fixed_dictionaries({}, optional=mostly)


def few(items):
    return st.lists(items, min_size=1, max_size=2)


syntax = st.text('af/\\"\n\0()[]{}|*?^$%<>é', max_size=6)
keywords = st.sampled_from(["type", "enum", "required", "$ref", "pattern", "minimum", "x-guidance"])
leaves = st.sampled_from(["object", "array", "string", "#", "#/$defs/f", ["f"]]) | syntax | values
schemas = st.recursive(
    st.dictionaries(keywords, leaves, max_size=2),
    lambda inner: st.one_of(
        shaped(properties=shaped(f=inner), required=leaves),
        shaped(items=inner),
        shaped(anyOf=few(inner)),
        shaped(**{"$defs": shaped(f=inner), "$ref": leaves}),
    ),
    max_leaves=3,
)
functions = shaped(name=st.just("f") | syntax, parameters=schemas, strict=st.booleans())
tools = few(shaped(type=st.just("function"), function=functions))
modes = st.sampled_from(["none", "auto", "required"])
past_calls = few(shaped(id=syntax, function=shaped(name=syntax, arguments=syntax | schemas)))
GRAMMAR_FIELDS = st.one_of(
    shaped(response_format=shaped(type=st.just("json_schema"), json_schema=shaped(schema=schemas))),
    shaped(structured_outputs=shaped(json=schemas) | shaped(regex=syntax)),
    shaped(guided_choice=few(syntax)),
    shaped(json_schema=schemas.map(json.dumps)),
    shaped(regex=syntax, tools=tools),
    shaped(tools=tools, tool_choice=modes | shaped(function=functions)),
    shaped(
        tools=tools,
        tool_choice=shaped(
            type=st.just("allowed_tools"), allowed_tools=shaped(mode=modes, tools=tools)
        ),
    ),
    shaped(messages=few(shaped(role=st.just("assistant"), tool_calls=past_calls))),
)


@pytest.fixture(scope="module")
def grammars(api_folder):
    return Grammars(api_folder, read_config(api_folder).card)


@settings(
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=600,
    suppress_health_check=list(HealthCheck),
)
@given(fields=GRAMMAR_FIELDS)
def test_any_grammar_or_tool_is_refused_or_can_be_started_by_a_worker(model, grammars, fields):
    try:
        (prompt,) = chat(model, **fields).prompts
    except ApiError as error:
        assert error_response(error, SCOPE).status_code == 400
        assert error.param.startswith(("tools", *fields))
        return
    if prompt.sampling.grammar:
        assert grammars.allowed(prompt.sampling, Draw(0, prompt.tokens, ())).any()

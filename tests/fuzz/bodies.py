"""Bodies of every dialect, for a real frontend before a scripted cluster. None gets a 5xx."""

import contextlib
import gzip
import json

from harness.checkpoints import EOS_TOKEN_ID, VOCAB_SIZE, write_tiny_checkpoint
from tests.api.scripted import serve
from tests.fuzz.mutate import damaged, mutated
from tests.grammar.families import FAMILIES
from tests.grammar.models import Model

SCHEMA = {
    "type": "object",
    "properties": {
        "a": {"type": "string", "pattern": "^a+$", "maxLength": 9},
        "b": {"anyOf": [{"$ref": "#/$defs/b"}, {"type": ["null", "boolean"]}]},
        "c": {"type": "array", "items": {"enum": [1, "x"]}},
    },
    "required": ["a"],
    "$defs": {"b": {"type": "integer", "minimum": 0}},
}
_FUNCTION = {"name": "f", "description": "Does it.", "parameters": SCHEMA, "strict": False}
_TEXT = {"type": "text", "text": "Hi"}
_USER = {"role": "user", "content": "Hi"}
_SAMPLING = {
    "temperature": 0.5,
    "top_p": 0.9,
    "top_k": 5,
    "min_p": 0.1,
    "seed": 1,
    "min_tokens": 1,
    "presence_penalty": 1,
    "repetition_penalty": 1.1,
    "logit_bias": {"5": 1},
    "stream": False,
    "stop": ["zz", "<|im_start|>"],
    "stop_token_ids": [9],
    "bad_words": ["b"],
    "priority": 0,
    "allowed_token_ids": [70, 71],
    "cache_salt": "s",
    "skip_special_tokens": True,
}
_ECHO = {"echo": True, "logprobs": 2, "n": 2, "return_token_ids": True, "max_tokens": 4}
_CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": '{"a":"a"}'}}
_CHAT = {
    "messages": [
        {"role": "system", "content": [_TEXT], "name": "n"},
        _USER,
        {"role": "assistant", "content": None, "reasoning": "Hm", "tool_calls": [_CALL]},
        {"role": "tool", "tool_call_id": "c", "content": "1"},
    ],
    "tools": [{"type": "function", "function": _FUNCTION}],
    "tool_choice": "required",
    "chat_template_kwargs": {"enable_thinking": True},
    "reasoning_effort": "low",
}
_USE = {"type": "tool_use", "id": "c", "name": "f", "input": {"a": "a"}}
_MESSAGES = {
    "system": [_TEXT],
    "messages": [
        _USER,
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm"}, _TEXT, _USE]},
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "c", "content": [_TEXT]}],
        },
    ],
    "tools": [{"name": "f", "input_schema": SCHEMA}],
    "tool_choice": {"type": "tool", "name": "f"},
    "thinking": {"type": "enabled"},
    "max_tokens": 90,
    "stop_sequences": ["zz"],
    "stream": True,
}
_CUSTOM = [
    {
        "type": "custom",
        "name": syntax,
        "format": {"type": "grammar", "syntax": syntax, "definition": text},
    }
    for syntax, text in (("regex", "[a-z]+(?i:b)"), ("lark", 'start: "a" B+\nB: /b./'))
]
_RESPONSE = {
    "instructions": "Be brief.",
    "input": [
        {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
        {"type": "reasoning", "id": "r", "summary": [], "encrypted_content": "kvrelay1:SG0="},
        {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c", "output": "1"},
        {"type": "custom_tool_call", "call_id": "d", "name": "lark", "input": "a"},
    ],
    "tools": [{"type": "function", **_FUNCTION}, *_CUSTOM],
    "tool_choice": {"type": "function", "name": "f"},
    "include": ["reasoning.encrypted_content"],
    "reasoning": {"effort": "low"},
    "metadata": {"k": "v"},
    "stream": True,
}
_FORMAT = {"type": "json_schema", "schema": SCHEMA}
_USAGE = {"stream": True, "stream_options": {"include_usage": True}}
SAMPLES = [
    ("/v1/completions", {"prompt": "Hi", "truncate_prompt_tokens": 1, **_SAMPLING, **_ECHO}),
    ("/v1/completions", {"prompt": [[70, 71], "a"], "guided_json": SCHEMA, **_ECHO, **_USAGE}),
    (
        "/v1/completions",
        {"prompt": [70], "prompt_logprobs": 1, "structured_outputs": {"regex": "a+"}},
    ),
    ("/v1/completions", {"prompt": ["a"], "guided_choice": ["a", "b"], "max_tokens": 0}),
    ("/v1/chat/completions", _CHAT),
    (
        "/v1/chat/completions",
        _CHAT | _SAMPLING | _USAGE | {"tool_choice": "auto", "logprobs": True},
    ),
    (
        "/v1/chat/completions",
        {"messages": [_USER], "response_format": {"type": "json_schema", "json_schema": _FORMAT}},
    ),
    (
        "/v1/chat/completions",
        {
            "messages": [_USER, {"role": "assistant", "content": "<think>"}],
            "continue_final_message": True,
        },
    ),
    ("/v1/messages", _MESSAGES),
    ("/v1/messages", {"messages": [_USER], "max_tokens": 5, "output_config": {"format": _FORMAT}}),
    ("/v1/messages/count_tokens", _MESSAGES),
    ("/v1/responses", _RESPONSE),
    ("/v1/responses", {"input": "Hi", "text": {"format": _FORMAT}, "top_logprobs": 1, **_SAMPLING}),
    (
        "/v1/responses",
        {"input": "Hi", "previous_response_id": "RESPONSE", "background": True, "stream": True},
    ),
    ("/v1/sessions", {"keep_output": "all", "retokenize": True, "cache_salt": "s"}),
    ("/v1/sessions/SESSION/input", {"prompt": "Hi", "max_tokens": 2, **_SAMPLING}),
    ("/v1/sessions/SESSION/input", {"prompt": [70, 71], "echo": True, "regex": "a+", **_USAGE}),
    ("/tokenize", {"prompt": "Hi", "return_token_strs": True, "add_special_tokens": False}),
    ("/tokenize", _CHAT),
    ("/detokenize", {"tokens": [70, 1, 200], "skip_special_tokens": True}),
]


def family_models(folder, names):
    base = write_tiny_checkpoint(folder / "base", vocab_size=VOCAB_SIZE + 8)
    parts = {name: (FAMILIES[name].template, [], FAMILIES[name].tokens) for name in names}
    return {name: Model(base, folder / name, name, parts[name]) for name in names}


@contextlib.contextmanager
def target(folder, *, quick):
    with contextlib.ExitStack() as stack:
        servers = []
        for name, model in family_models(folder, ["qwen3_5"] if quick else FAMILIES).items():
            server = stack.enter_context(serve(model.served))
            answer = [*model.spell("Hm " + FAMILIES[name].write([("f", {"a": "a"})])), EOS_TOKEN_ID]
            server.cluster.script = lambda *_, answer=answer: answer
            stored = server.http.post("/v1/responses", json={"input": "Hi"}).json()["id"]
            servers.append((server.http, stored))
            for path, body in SAMPLES if quick else ():
                reply = _post(*servers[-1], path, json.dumps(body).encode(), {})
                assert reply.status_code == 200, (path, reply.text)
        yield lambda rng: _check(rng, *rng.choice(servers))


def _post(http, stored, path, content, headers):
    session = "SESSION" in path and http.post("/v1/sessions").json()["id"]
    content = content.replace(b"RESPONSE", stored.encode())
    reply = http.post(path.replace("SESSION", session or ""), content=content, headers=headers)
    if path == "/v1/sessions" and reply.status_code == 200:
        session = reply.json()["id"]
    if session:
        http.delete(f"/v1/sessions/{session}")
    return reply


def _check(rng, http, stored):
    path, body = rng.choice(SAMPLES)
    content = damaged(json.dumps(mutated(body, rng, [rng.choice(SAMPLES)[1]])).encode(), rng)
    sent, headers = content, {}
    if not rng.randrange(20):
        sent, headers = damaged(gzip.compress(content, mtime=0), rng), {"content-encoding": "gzip"}
    reply = _post(http, stored, path, sent, headers)
    failed = reply.status_code >= 500 or '"server_error"' in reply.text
    assert not failed, f"{reply.status_code} for {path} {content[:3000]}"

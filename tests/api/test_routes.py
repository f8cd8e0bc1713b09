"""Probes, keys, tokenizing, and errors that belong to no field."""

import pytest

from kvrelay.frontend import limits
from tests.api.scripted import serve

ERROR_KEYS = {"message", "type", "param", "code"}


def test_probes(server):
    server.cluster.unready = "no decode worker"
    assert server.http.get("/health").status_code == 200
    ready = server.http.get("/ready")
    assert (ready.status_code, ready.json()["error"]["message"]) == (503, "no decode worker")
    server.cluster.unready = None
    assert server.http.get("/ready").status_code == 200
    assert server.http.get("/metrics").text == "kvrelay_up 1\n"
    assert server.http.get("/workers").json() == {"workers": [{"id": "p0", "role": "prefill"}]}


@pytest.mark.parametrize(
    ("method", "path", "status"),
    [
        ("GET", "/nowhere", 404),
        ("GET", "/v1/models/org/other", 404),
        ("GET", "/v1/completions", 405),
        ("POST", "/v1/chat/completions", 400),
    ],
)
def test_every_error_has_openais_shape_and_a_request_id(server, method, path, status):
    response = server.http.request(method, path)
    assert (response.status_code, set(response.json()["error"])) == (status, ERROR_KEYS)
    assert response.headers["x-request-id"]


@pytest.mark.parametrize("chunked", [False, True])
def test_a_body_over_the_limit_is_a_413(server, chunked):
    content = b'{"prompt": "a"}'.ljust(limits.MAX_BODY_BYTES)
    for extra, status in [(b"", 200), (b" ", 413)]:
        sent = iter([content, extra]) if chunked else content + extra
        assert server.http.post("/v1/completions", content=sent).status_code == status


def test_json_is_read_whatever_its_content_type(server):
    headers = {"content-type": "application/x-www-form-urlencoded"}
    response = server.http.post("/v1/completions", content=b'{"prompt": "a"}', headers=headers)
    assert response.status_code == 200


def test_one_bad_prompt_keeps_its_whole_batch_from_the_cluster(server):
    response = server.complete(prompt=["fine", "word " * 100_000], stream=True)
    assert response.status_code == 400
    assert response.json()["error"]["code"] == "context_length_exceeded"
    assert not server.cluster.submitted


def test_tokenize_gives_the_tokens_that_generation_uses(server):
    def post(path, **fields):
        return server.http.post(path, json=fields).json()

    server.chat(max_tokens=1)
    answer = post("/tokenize", messages=[{"role": "user", "content": "Hello"}])
    assert answer["tokens"] == list(server.cluster.last_prompts[0].tokens)
    assert (answer["count"], answer["max_model_len"]) == (len(answer["tokens"]), 2048)

    beyond_the_context = "<|im_start|>naïve 🙂" * 2000
    tokens = post("/tokenize", prompt=beyond_the_context)["tokens"]
    assert post("/detokenize", tokens=tokens) == {"prompt": beyond_the_context}
    assert post("/detokenize", tokens=[328])["error"]["param"] == "tokens"
    assert post("/tokenize")["error"]["param"] == "prompt"


@pytest.mark.parametrize(
    ("keys", "client_route", "admin_route"),
    [
        # The statuses with no key, a wrong one, the second API key and the admin key.
        ({"api_key": "one,twö", "admin_key": "root"}, [401, 401, 200, 200], [401, 401, 403, 200]),
        ({"api_key": "one,twö"}, [401, 401, 200, 401], [401, 401, 403, 401]),
        ({"admin_key": "root"}, [200, 200, 200, 200], [401, 401, 401, 200]),
    ],
)
def test_keys(model, keys, client_route, admin_route):
    offers = [{}] + [{"authorization": f"bearer {key}".encode()} for key in ("on", "twö", "root")]
    with serve(model, **keys) as server:

        def statuses(method, path, **fields):
            request = server.http.request
            return [request(method, path, headers=h, json=fields).status_code for h in offers]

        assert statuses("POST", "/v1/completions", prompt="a") == client_route
        assert len(server.cluster.submitted) == client_route.count(200)
        request_id = next(iter(server.cluster.submitted))
        assert statuses("GET", f"/v1/requests/{request_id}") == client_route
        assert statuses("DELETE", f"/v1/requests/{request_id}") == client_route
        assert statuses("POST", "/tokenize", prompt="a") == client_route
        assert statuses("POST", "/detokenize", tokens=[5]) == client_route
        assert statuses("GET", "/v1/models") == client_route
        assert statuses("GET", "/workers") == admin_route
        for probe in ("/health", "/ready", "/metrics"):
            assert statuses("GET", probe) == [200] * 4

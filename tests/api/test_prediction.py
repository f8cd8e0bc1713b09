"""OpenAI's `prediction` field, as far as the frontend takes it."""

import pytest

MESSAGES = [{"role": "user", "content": "Hello"}]
PARTS = [{"type": "text", "text": "Hello "}, {"type": "text", "text": "world"}]


def chat(server, prediction):
    return server.http.post(
        "/v1/chat/completions",
        json={"messages": MESSAGES, "max_tokens": 1, "prediction": prediction},
    )


@pytest.mark.parametrize("content", ["Hello world", PARTS])
def test_a_prediction_reaches_the_cluster_as_tokens(server, model, content):
    usage = chat(server, {"type": "content", "content": content}).json()["usage"]
    (prompt,) = server.cluster.last_prompts
    assert model.vocabulary.decode(prompt.prediction, skip_special=False) == "Hello world"
    details = {"accepted_prediction_tokens": 0, "rejected_prediction_tokens": 0}
    assert usage["completion_tokens_details"] == details


@pytest.mark.parametrize(
    "prediction",
    [
        "Hello",
        {"type": "file", "content": "Hello"},
        {"type": "content"},
        {"type": "content", "content": [{"type": "image_url"}]},
        {"type": "content", "content": "7" * 10**5},
    ],
    ids=["bare", "type", "no content", "image", "too long"],
)
def test_a_bad_prediction_is_named(server, prediction):
    reply = chat(server, prediction)
    assert reply.status_code == 400
    assert reply.json()["error"]["param"].startswith("prediction")

"""The Responses API of a scripted server, with every reply held to the SDK's types."""

import json

import openai
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

_EVENT = TypeAdapter(ResponseStreamEvent)
ENDINGS = ("response.completed", "response.incomplete", "response.failed")
WEATHER = {
    "type": "function",
    "name": "weather",
    "description": "By city.",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}},
}


class Api:
    def __init__(self, server, model):
        self.server, self.cluster, self.http = server, server.cluster, server.http
        self.model = model
        url = f"http://127.0.0.1:{server.port}/v1"
        self.sdk = openai.OpenAI(base_url=url, api_key="-", max_retries=0).responses

    def say(self, text):
        tokens = self.model.spell(text)
        self.cluster.script = lambda prompt_index, choice: tokens

    @property
    def prompt(self):
        return self.model.tokenizer.decode(self.cluster.last_prompts[0].tokens, False)

    def post(self, **fields):
        return self.http.post("/v1/responses", json={"input": "Hello"} | fields)

    def whole(self, **fields):
        reply = self.post(**fields)
        assert reply.status_code == 200, reply.text
        Response.model_validate_json(reply.text, strict=True)
        return reply.json()

    def streamed(self, **fields):
        return checked_stream(read_events(self.post(stream=True, **fields)))

    def both(self, **fields):
        """The response, which is the same whole, streamed and in the background."""
        whole = self.whole(**fields)
        for more in ({}, {"background": True}):
            last = self.streamed(**fields | more)[-1]["response"]
            assert _comparable(last) == _comparable(whole)
        return whole


def read_events(reply):
    assert reply.status_code == 200, reply.text
    assert reply.headers["content-type"].startswith("text/event-stream")
    return parse_events(reply.text)


def parse_events(text):
    *blocks, rest = text.split("\n\n")
    assert rest == ""
    events = []
    for block in blocks:
        name, data = block.split("\n")
        _EVENT.validate_json(data.removeprefix("data: "), strict=True)
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return events


def checked_stream(events):
    """Items open and close in turn, keep their ids, and are what their deltas add up to."""
    kinds = [event["type"] for event in events]
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert kinds[0] == "response.created"
    assert [kind for kind in kinds if kind in ENDINGS] == kinds[-1:]
    added, deltas, joined, done = None, None, None, []
    for event in events:
        kind = event["type"]
        if kind == "response.output_item.added":
            assert added is None and event["output_index"] == len(done)
            added, deltas = event["item"], []
        elif kind == "response.output_item.done":
            item = event["item"]
            assert all(item.get(key) == added.get(key) for key in ("id", "call_id", "name"))
            assert text_of(item) == joined
            added = None
            done.append(item)
        elif "item_id" in event:
            assert (event["item_id"], event["output_index"]) == (added["id"], len(done))
            if kind.endswith(".delta"):
                deltas.append(event["delta"])
            elif "content_part" not in kind:
                joined, deltas = "".join(deltas), None
                assert joined == event.get("text", event.get("arguments", event.get("input")))
    output = events[-1]["response"]["output"]
    assert output[: len(done)] == done and len(output) == len(done) + (added is not None)
    assert added is None or kinds[-1] == "response.failed"
    return events


def text_of(item):
    if "content" in item:
        return "".join(part["text"] for part in item["content"])
    return item.get("arguments", item.get("input"))


def outline(response):
    return [(item.get("name", item["type"]), text_of(item)) for item in response["output"]]


def _comparable(response):
    unlike = ("id", "call_id", "created_at", "completed_at", "background")
    output = [{k: v for k, v in item.items() if k not in unlike} for item in response["output"]]
    return {k: v for k, v in response.items() if k not in unlike} | {"output": output}

"""Stored and background responses, in a frontend without Redis."""

import asyncio
import json
from pathlib import Path
from types import SimpleNamespace

import openai
import pytest
from openai.types.responses import ResponseItemList

from kvrelay.frontend.dialects.responses import body
from kvrelay.frontend.errors import ApiError
from kvrelay.frontend.memory import Claim, MemoryBudget
from kvrelay.frontend.stored import log
from kvrelay.frontend.stored.background import Background
from kvrelay.frontend.stored.shelf import Stored, head_of, name_of
from kvrelay.frontend.stored.transcript import Transcript
from kvrelay.state.response_tables import LocalResponses
from tests.api.scripted import ScriptedCluster, forever, serve, wait_until
from tests.responses.api import WEATHER, Api, checked_stream, outline, parse_events, read_events

RECORDED = Path(__file__).parent / "recorded"
ROUTES = [("GET", ""), ("GET", "?stream=true"), ("GET", "/input_items"), ("POST", "/cancel")]
ROUTES += [("DELETE", "")]


def statuses(api, response_id, **options):
    path = f"/v1/responses/{response_id}"
    return {api.http.request(verb, path + end, **options).status_code for verb, end in ROUTES}


def test_references_and_a_previous_response_give_the_prompt_of_the_items_themselves(api):
    api.say("<think>Hm</think>Wait." + api.model.call("weather", '{"city": "Oslo"}'))
    first = api.whole(instructions="Old rule.", tools=[WEATHER])
    result = {"type": "function_call_output", "call_id": first["output"][2]["call_id"]}
    result["output"] = "Cold"
    asked = api.sdk.input_items.list(first["id"]).data[0]
    references = [{"type": "item_reference", "id": item["id"]} for item in first["output"]]
    prompts = set()
    for fields in (
        {"input": [{"role": "user", "content": "Hello"}, *first["output"], result]},
        {"input": [{"id": asked.id}, *references, result]},
        {"input": [result], "previous_response_id": first["id"]},
    ):
        second = api.whole(tools=[WEATHER], **fields)
        prompts.add(api.prompt)

    (prompt,) = prompts
    assert "Oslo" in prompt and "Old rule." not in prompt
    api.sdk.delete(first["id"])
    assert statuses(api, first["id"]) == {404}
    api.whole(previous_response_id=second["id"], tools=[WEATHER])
    assert api.prompt.startswith(prompt)


def test_references_cannot_multiply_an_item_beyond_a_body(api, monkeypatch):
    api.say("Hi")
    reference = {"id": api.whole()["output"][0]["id"]}
    monkeypatch.setattr("kvrelay.frontend.stored.shelf.limits.MAX_BODY_BYTES", 2000)

    assert api.post(input=[reference] * 2).status_code == 200
    assert "what it refers to is over 2000" in api.post(input=[reference] * 20).text


def test_input_items_are_listed_in_pages_with_every_field(api):
    items = [
        {"role": "user", "content": "Hello"},
        {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Hm"}]},
        {"role": "assistant", "content": "Wait.", "id": "mine"},
        {"type": "function_call", "call_id": "a", "name": "f", "arguments": {"x": 1}},
        {"type": "custom_tool_call", "call_id": "b", "name": "g", "input": "raw"},
        {"type": "function_call_output", "call_id": "a", "output": [{"type": "text", "text": "1"}]},
        {"type": "custom_tool_call_output", "call_id": "b", "output": "2"},
    ]
    response_id = api.whole(input=items, max_output_tokens=1)["id"]
    path = f"/v1/responses/{response_id}/input_items"
    newest_first = ResponseItemList.model_validate_json(api.http.get(path).text, strict=True).data

    paged = list(api.sdk.input_items.list(response_id, limit=2, order="asc"))
    assert [item.id for item in paged] == [item.id for item in reversed(newest_first)]
    assert [item.type for item in paged] == [item.get("type", "message") for item in items]
    for query in ({"limit": 0}, {"after": "nothing"}, {"order": "up"}):
        assert api.http.get(path, params=query).json()["error"]["param"] in query


def test_store_false_stores_nothing(api):
    response = api.whole(store=False, max_output_tokens=1)

    assert response["store"] is False and statuses(api, response["id"]) == {404}


def test_a_response_is_private_to_its_key(model):
    with serve(model.served, api_key=["ann", "bob"]) as server:
        api = Api(server, model)
        server.http.headers["authorization"] = "Bearer ann"
        response = api.streamed(background=True, max_output_tokens=1)[-1]["response"]
        reference = {"id": response["output"][0]["id"]}
        uses = [{"previous_response_id": response["id"]}, {"input": [reference]}]

        server.http.headers["authorization"] = "Bearer bob"
        assert statuses(api, response["id"]) == {404}
        assert [api.post(**use).status_code for use in uses] == [400, 400]
        server.http.headers["authorization"] = "Bearer ann"
        assert [api.post(max_output_tokens=1, **use).status_code for use in uses] == [200, 200]
        assert statuses(api, response["id"]) == {200}


def test_storing_can_be_turned_off(model):
    with serve(model.served, response_store_mb=0) as server:
        api = Api(server, model)
        response = api.whole(store=True, max_output_tokens=1)

        assert response["store"] is False and statuses(api, response["id"]) == {404}
        for fields in ({"background": True}, {"previous_response_id": response["id"]}):
            assert "--response-store-mb 0" in api.post(**fields).json()["error"]["message"]


def test_what_does_not_fit_is_answered_but_not_stored(model):
    with serve(model.served, response_store_mb=1) as server:
        api = Api(server, model)
        small = api.whole(max_output_tokens=1)
        large = {"metadata": {"a": "a" * 2**20}, "max_output_tokens": 1}

        assert api.whole(**large)["store"] is False
        assert api.post(background=True, **large).json()["error"]["code"] == "response_store_full"
        assert api.sdk.retrieve(small["id"]).status == "incomplete"
        wait_until(lambda: len(api.cluster.released) == 3)


def test_a_background_response_goes_on_without_its_client_and_resumes_anywhere(api):
    left, loops = asyncio.Event(), []

    async def pause():
        loops.append(asyncio.get_running_loop())
        await left.wait()

    api.say("Hello there")
    api.cluster.after_step = pause
    with api.sdk.create(input="Hi", background=True, stream=True) as stream:
        response_id = next(stream).response.id
        seen = next(event for event in stream if event.type == "response.output_text.delta")
    assert api.sdk.retrieve(response_id).status == "in_progress"
    assert "has not ended" in api.post(previous_response_id=response_id).text
    loops[0].call_soon_threadsafe(left.set)

    with api.sdk.stream(response_id=response_id, starting_after=seen.sequence_number) as stream:
        rest = "".join(each.delta for each in stream if each.type == "response.output_text.delta")
        assert seen.delta + rest == stream.get_final_response().output_text == "Hello there"
    path = f"/v1/responses/{response_id}?stream=true"
    events = checked_stream(read_events(api.http.get(path)))
    for number in range(len(events) + 1):
        tail = read_events(api.http.get(f"{path}&starting_after={number}"))
        assert tail == events[number + 1 :]
    assert api.http.get(f"/v1/responses/{response_id}").json() == events[-1]["response"]


@pytest.mark.parametrize("how", ["cancel", "abort", "delete"])
def test_a_running_background_response_can_be_ended(api, how):
    api.cluster.after_step = forever
    response_id = api.whole(background=True)["id"]
    with api.http.stream("GET", f"/v1/responses/{response_id}?stream=true") as reply:
        if how == "cancel":
            assert [api.sdk.cancel(response_id).status for _ in "12"] == ["cancelled"] * 2
        else:
            api.http.delete(f"/v1/{'requests' if how == 'abort' else 'responses'}/{response_id}")
        reply.read()

    last = checked_stream(read_events(reply))[-1]["response"]
    assert last["status"] == ("failed" if how == "delete" else "cancelled")


def test_a_refusal_of_a_background_response_is_a_status(api):
    async def refuse():
        raise ApiError(429, "Busy.", code="overloaded")

    api.cluster.before_placing = refuse
    with pytest.raises(openai.RateLimitError):
        api.sdk.create(input="Hi", background=True, stream=True)
    assert statuses(api, *api.cluster.submitted) == {404}


def test_only_a_background_response_is_streamed_again_or_cancelled(api):
    path = f"/v1/responses/{api.whole(max_output_tokens=1)['id']}"

    assert api.http.get(f"{path}?stream=true").json()["error"]["param"] == "stream"
    assert api.http.post(f"{path}/cancel").status_code == 400


def test_a_response_in_the_first_format_gives_the_events_that_it_gave(model):
    """Both files were recorded once. A change that fails this needs a new FORMAT_VERSION."""
    data = (RECORDED / "response-v1.jsonl").read_bytes()
    head, at = log.read_head(data)
    transcript = Transcript(head, model.served.vocabulary, starting_after=-1)
    for entries in log.read_entries(data[at:]):
        for entry in entries:
            transcript.add(entry)

    events = checked_stream(parse_events(transcript.take_events().decode()))
    assert events == parse_events((RECORDED / "events-v1.txt").read_text() + "\n")
    stored = Stored.read(data)
    assert json.loads(stored.json()) == events[-1]["response"]
    assert [kind for kind, _ in outline(stored.state)] == ["reasoning", "message", "weather"]
    assert [item.content for item in stored.input()] == ["Hello"]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [(b'"version":1', b'"version":2', "in format 2"), (b'"id":', b'"it":', "damaged")],
)
def test_a_later_or_damaged_response_is_refused_with_the_cause(old, new, cause):
    with pytest.raises(ApiError, match=cause):
        Stored.read((RECORDED / "response-v1.jsonl").read_bytes().replace(old, new))


def test_a_takeover_keeps_its_tenant_and_draws_on_the_memory_budget(model):
    vocabulary, table = model.served.vocabulary, LocalResponses(60, 2**20)
    asked = body.parse(model.served, {"input": "Hi", "priority": 2}, body.Earlier(None, {}))
    generation, name = asked.generation.of_tenant("search"), name_of("owner", asked.id)

    def frontend():
        cluster, memory = ScriptedCluster(), MemoryBudget(2**20)
        cluster.after_step, cluster.stats = forever, SimpleNamespace(takeovers=0)
        return Background(table, cluster, vocabulary, "digest", 8, memory), cluster, memory

    async def until(condition):
        async with asyncio.timeout(30):
            while not condition():
                await asyncio.sleep(0.002)

    async def run():
        (first, _, memory), (second, cluster, later_memory) = frontend(), frontend()
        claim = Claim(memory, "search")
        await first.start(claim, name, head_of(asked), generation, asked.style, "")
        free_bytes = memory.free_bytes
        await first.hand_back()
        second.take_over(enabled=True)
        await until(lambda: cluster.submitted)
        assert (cluster.last_prompts[0].tenant, cluster.last_prompts[0].priority) == ("search", 2)
        assert later_memory.free_bytes == free_bytes < 2**20
        await second.hand_back()
        await until(lambda: memory.free_bytes == later_memory.free_bytes == 2**20)

    asyncio.run(run())

"""/metrics on a live cluster."""

import asyncio
import re

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from harness.http import get
from harness.requests import ANY, ENDLESS, prompt
from harness.streams import Stream
from harness.waiting import wait_until
from kvrelay.operator.controller import Controller
from kvrelay.operator.probes import probe_app
from kvrelay.operator.settings import ScalingSettings
from kvrelay.state.pools import RedisScalingStore
from kvrelay.state.store import Store
from tests.observability import scenes
from tests.observability.files import ALERTS, PANEL_QUERIES, ROOT


def scrape(live):
    """Every family of every service, with the label that Prometheus would add."""
    urls = {
        "frontend": live.url,
        "prefill": live.prefill.probe_url,
        "decode": live.decode.probe_url,
    }
    families = []
    for component, url in urls.items():
        text = get(f"{url}/metrics", timeout=60).raise_for_status().text
        for family in text_string_to_metric_families(text):
            for sample in family.samples:
                sample.labels["component"] = component
            families.append(family)
    return families


class OneOfEach:
    """In place of Kubernetes."""

    name = "test"

    async def sizes(self):
        return {"prefill": 1, "decode": 1}

    def trouble(self, role):
        return None


@pytest.fixture(scope="module")
def operator_families(_live):
    """Those of the operator's controller, once it has planned for the live workers."""

    async def plan_and_scrape():
        store, sizes = await Store.connect(_live.redis_url), await OneOfEach().sizes()
        policy = ScalingSettings(interval_s=0.1, startup_s=0).policy(sizes, sizes)
        controller = Controller(
            "operator", "dry-run", policy, OneOfEach(), RedisScalingStore(store), None
        )
        running = asyncio.create_task(controller.run())
        async with asyncio.timeout(90):
            while not any(each.needed is not None for each in controller.decisions.values()):
                await asyncio.to_thread(_live.complete, **ANY, prompt=prompt(100), max_tokens=20)
        async with httpx.AsyncClient(transport=httpx.ASGITransport(probe_app(controller))) as http:
            reply = await http.get("http://operator/metrics")
        running.cancel()
        await asyncio.wait([running])
        await store.close()
        return reply.text

    return list(text_string_to_metric_families(asyncio.run(plan_and_scrape())))


class Rise:
    """How much samples have risen since this was made."""

    def __init__(self, live):
        self._live, self._before = live, scrape(live)

    def look(self):
        self._after = scrape(self._live)
        return self

    def __call__(self, name, **labels):
        before, after = (
            matching(f, f"kvrelay_{name}", labels) for f in (self._before, self._after)
        )
        assert after, f"no sample of {name} has {labels}"
        return sum(after) - sum(before)


def matching(families, name, labels):
    samples = (sample for family in families for sample in family.samples)
    return [s.value for s in samples if s.name == name and labels.items() <= s.labels.items()]


def test_every_series_that_the_dashboard_and_the_alerts_select_exists(live, operator_families):
    selectors = {
        selector
        for query in [*PANEL_QUERIES, *(rule["expr"] for rule in ALERTS)]
        for selector in re.findall(r"\b((?:kvrelay|process)_\w+)(\{[^}]*\})?", query)
    }
    assert len(selectors) > 30

    def missing():
        families = scrape(live) + operator_families
        for name, matchers in sorted(selectors):
            labels = dict(re.findall(r'(\w+)="([^"]*)"', matchers))
            if "device" in labels:  # No GPU is needed to see that the label is there.
                labels["device"] = "cpu"
            if not matching(families, name, labels):
                yield name + matchers

    live.complete(**ANY, prompt=prompt(4000), max_tokens=3)
    # A link's bandwidth follows its first write by a probe.
    wait_until(
        lambda: any(link["bytes_per_s"] for link in live.workers("prefill")[0]["links"]), "a rate"
    )
    assert list(missing()) == []


def test_the_docs_list_exactly_the_metrics_that_there_are(live, operator_families):
    families = scrape(live) + operator_families
    served = {family.name + ("_total" if family.type == "counter" else "") for family in families}
    tables = re.findall(r"^\| (`kvrelay_[^|]*)", (ROOT / "docs/observability.md").read_text(), re.M)
    listed = set(re.findall(r"kvrelay_\w+", " ".join(tables)))
    assert listed == {name for name in served if name.startswith("kvrelay_")}


def test_a_batch_is_one_request_and_its_prompts_are_counted_apart(live):
    rise = Rise(live)
    live.complete(**ANY, prompt=[prompt(20), prompt(30), prompt(40)], n=2, max_tokens=5)
    rise.look()

    assert rise("requests_total") == rise("requests_total", state="done") == 1
    assert rise("request_first_token_seconds_count") == rise("request_seconds_count") == 1
    assert rise("subrequests_total") == rise("subrequests_total", state="done") == 3
    assert rise("subrequest_first_token_seconds_count") == 3
    assert rise("prompt_tokens_total") == 90
    assert rise("generated_tokens_total") == 3 * 2 * 5
    assert rise("token_gap_seconds_count") == 3 * 2 * 4
    assert rise("state_seconds_count", state="queued") == 3 + rise("retries_total")
    assert rise("rooms") == 0
    assert rise("http_responses_total", route="/v1/completions", status="200") == 1
    assert 0 < rise("request_first_token_seconds_sum") < rise("request_seconds_sum")


def test_a_repeated_prompt_shows_as_cache_hits_and_as_kv_that_did_not_move(live):
    request = ANY | {"prompt": prompt(16 * 6 + 1), "max_tokens": 3}
    cold = Rise(live)
    live.complete(**request)
    live.wait_until_idle()
    cold.look()
    warm = Rise(live)
    live.complete(**request)
    live.wait_until_idle()
    warm.look()

    block_bytes = cold("kv_transfer_bytes_total", component="prefill") / 7
    assert cold("kv_transfer_bytes_total", component="decode") == 7 * block_bytes > 0
    assert cold("cached_tokens_total") == cold("kv_reused_bytes_total") == 0
    assert warm("cached_tokens_total") == warm("cache_hit_tokens_total") == 16 * 6
    assert warm("kv_reused_bytes_total") == 6 * block_bytes
    assert warm("kv_transfer_bytes_total", component="decode") == block_bytes
    assert warm("kv_write_seconds_count") == 1
    for stage in ("queue", "compute", "send", "expect", "admit", "receive", "generate"):
        assert warm("stage_seconds_count", stage=stage) == 1, stage


def test_failures_aborts_and_unknown_paths_are_counted(live):
    rise = Rise(live)
    scenes.fail(live)
    with Stream(live, **ENDLESS, prompt=prompt(10)) as stream:
        stream.read(1)
    assert live.http.get('/no"where').status_code == 404

    wait_until(lambda: rise.look()("requests_total", state="aborted") == 1, "the abort")
    assert rise("requests_total", state="failed") == rise("subrequests_total", state="failed") == 1
    assert rise("errors_total") == rise("errors_total", code="generation_failed") == 1
    assert rise("rooms_closed_total", component="prefill", outcome="error") == 1
    assert rise("request_seconds_count") == rise("rooms") == 0
    assert rise("http_responses_total", route="other", status="404") == 1


@pytest.mark.exhaustive
def test_a_decode_pool_with_no_seat_left_is_named_as_the_bottleneck(live):
    prompts = [prompt(20) for _ in range(4 * scenes.DECODE_SEATS)]
    with Stream(live, **ENDLESS, prompt=prompts) as stream:

        def named():
            stream.read(1000)  # Or else a fast machine would cut it off as a slow reader.
            return live.metric('kvrelay_bottleneck{part="decode"}')

        wait_until(named, "the verdict")
        assert live.http.get("/page/data").json()["pools"]["decode"]["queue"] > 1
        assert live.metric('kvrelay_bottleneck{part="prefill"}') == 0
        assert live.metric('kvrelay_rooms{state="transferring"}') > 0

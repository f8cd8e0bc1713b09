"""What replies, the commands, the metrics and the page say as workers come and go."""

import subprocess

import pytest
from playwright.sync_api import expect

from harness.checkpoints import write_tiny_checkpoint
from harness.cluster import KVRELAY, Cluster, frozen
from harness.requests import ANY, CONTEXT
from harness.streams import Stream
from tests.observability.browser import chromium

expect.set_options(timeout=90_000)


@pytest.fixture
def site(tmp_path, tiny_model, empty_database):
    """One decode worker under `up`, and no prefill pool."""
    with Cluster(tmp_path, model=tiny_model, redis_url=empty_database()) as site:
        site.front = site.up(prefill=0, threads=1)
        yield site


def kvrelay(site, *words):
    command = [*KVRELAY, *words, "--url", site.front.url]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


@pytest.mark.exhaustive
def test_a_worker_with_another_model_shows_everywhere_until_it_is_drained(site, tmp_path):
    front, body = site.front, ANY | {"prompt": "Hello", "max_tokens": 3}
    other = write_tiny_checkpoint(tmp_path / "other", seed=1, max_position_embeddings=CONTEXT)
    with chromium() as browser:
        page = browser.new_page()
        page.goto(front.url)
        expect(page.locator("#verdict")).to_contain_text("The decode pool keeps up.")
        expect(page.locator("#prefill tbody")).to_contain_text("None is wanted")
        assert page.locator("#live .bad, #mixed:visible").count() == 0

        stray = site.start("decode", model=other)
        front.wait_for_pools(prefill=0, decode=2)
        workers = {worker["id"]: worker for worker in front.workers()}
        assert (workers[stray.id]["model"], workers[stray.id]["revision"]) == (str(other), None)
        seen = set()
        for _ in range(4):
            with Stream(front, **body) as stream:
                (fingerprint,) = {
                    event["system_fingerprint"] for event in stream.read().events[:-1]
                }
            served_by = front.record(stream.id)["subrequests"][0]["decode"]
            assert fingerprint == workers[served_by]["fingerprint"]
            seen.add(fingerprint)
        assert front.complete(**body)["system_fingerprint"] in seen
        assert len(seen) == 2
        assert f"{other} ({workers[stray.id]['fingerprint']})" in kvrelay(site, "status").stdout
        assert front.metric(f'kvrelay_model_workers{{fingerprint="{fingerprint}"') == 1
        expect(page.locator("#mixed")).to_contain_text(f"is on {stray.id}")

        assert "No worker named 'nobody'" in kvrelay(site, "drain", "nobody").stderr
        assert kvrelay(site, "drain", stray.id, "--wait").stdout.endswith("has left.\n")
        assert stray.process.wait(60) == 0
        expect(page.locator("#mixed")).to_be_hidden()
        assert "lost" not in page.text_content("#verdict")

        front.http.put("/pools", json={"decode": 2}).raise_for_status()
        expect(page.locator("#decode")).to_contain_text("1 worker starting")
        front.wait_for_pools(prefill=0, decode=2)
        with frozen([front.workers()[0]["pid"]]):
            expect(page.locator("#decode")).to_contain_text("silent for")
            expect(page.locator("#decode .summary .warn")).to_have_text("1 of 2 ready")
            expect(page.locator("#verdict.strained")).to_contain_text("A worker was lost.")

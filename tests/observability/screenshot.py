"""Takes docs/images/page.png: the default model under load, with a decode worker killed on the way.

.venv/bin/python -m tests.observability.screenshot [PATH]
"""

import os
import random
import signal
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from playwright.sync_api import expect

from harness.cluster import Cluster
from harness.waiting import wait_until
from tests.observability.browser import chromium
from tests.observability.files import ROOT

CLIENTS = 5
LOAD_S = 50
WORDS = [
    "river",
    "mountain",
    "engine",
    "library",
    "winter",
    "harbour",
    "garden",
    "signal",
    "window",
    "market",
    "story",
]


def keep_asking(endpoint, seed, stop):
    generator = random.Random(seed)
    while not stop.wait(generator.expovariate(1)):
        prompts = [
            " ".join(generator.choices(WORDS, k=generator.randint(20, 250)))
            for _ in range(generator.choice([1, 1, 1, 2]))
        ]
        endpoint.complete(prompt=prompts, max_tokens=generator.randint(15, 70), ignore_eos=True)


def main(path):
    stop = threading.Event()
    with (
        tempfile.TemporaryDirectory() as folder,
        Cluster(folder) as cluster,
        chromium() as browser,
        ThreadPoolExecutor(CLIENTS) as pool,
    ):
        endpoint = cluster.up(prefill=1, decode=2)
        try:
            clients = [pool.submit(keep_asking, endpoint, seed, stop) for seed in range(CLIENTS)]
            time.sleep(LOAD_S)
            page = browser.new_page(
                viewport={"width": 1400, "height": 900}, device_scale_factor=1.5
            )
            page.goto(endpoint.url)
            page.fill("#prompt", "Why is the sky blue?")
            page.fill("#max-tokens", "80")
            page.fill("#temperature", "0")
            page.click("#send")
            expect(page.locator("#timing")).to_contain_text("tokens", timeout=120_000)

            def streaming():
                return next((w for w in endpoint.workers("decode") if w["running"] > 1), None)

            os.kill(wait_until(streaming, "a busy decode worker")["pid"], signal.SIGKILL)
            resumed = page.locator("#timeline .bar .retry").first.locator("../../..")
            expect(resumed).to_contain_text("done", timeout=120_000)
            page.screenshot(path=path, full_page=True)
        finally:
            stop.set()
        for client in clients:
            client.result()


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else ROOT / "docs/images/page.png")

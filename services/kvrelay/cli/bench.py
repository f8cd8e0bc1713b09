"""`kvrelay bench`: from its options to the servers that it measures."""

import signal

from kvrelay.bench.interrupts import Interrupts
from kvrelay.bench.outputs import Outputs
from kvrelay.bench.results import Results
from kvrelay.bench.session import Target, run_session
from kvrelay.bench.settings import BenchSettings
from kvrelay.cli.remote import base_url
from kvrelay.runtime.errors import StartupError


def run_bench(settings: BenchSettings, default_url: str) -> int:
    given = settings.url or ([] if settings.load else [default_url])
    parsed = [base_url(text.rstrip("/").removesuffix("/completions")) for text in given]
    if any(url.userinfo for url in parsed):
        raise StartupError("--url holds a user name or password; give the key as --api-key")
    urls = [str(url).rstrip("/") for url in parsed]
    labels = settings.label or [url.partition("://")[2] for url in urls]
    if len(labels) != len(urls):
        raise StartupError(f"give one --label for each --url, not {len(labels)} for {len(urls)}")
    if len(set(labels)) < len(labels):
        raise StartupError("two servers have the same name; give each a --label of its own")
    targets = [Target(label, url, settings) for label, url in zip(labels, urls, strict=True)]
    outputs = Outputs(settings.output, settings.plot)
    results = Results.of_files(settings.load)
    interrupts = Interrupts((signal.SIGINT, signal.SIGTERM))
    return run_session(targets, results, outputs, interrupts, as_json=settings.format == "json")

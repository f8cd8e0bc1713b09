"""Run a well-behaved client beside each abusive one, on a loopback cluster.

python -m benchmarks.neighbours [--only NAME ...] [--seconds 6] [--model M] [--one-tenant]

Its time to first token and its longest pause are set against those beside an ordinary client that
asks as much of the workers. The frontend is killed if its memory passes the cap, as a container is.
"""

import argparse
import http.client
import json
import re
import statistics
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

from harness.abusers import ABUSERS, running
from harness.checkpoints import write_tiny_checkpoint
from harness.cluster import Cluster, Endpoint
from harness.ports import free_port

CAP_MIB = 1024
HEALTH_S = 0.25
SLOWDOWN = 2
GOOD_KEY, OTHER_KEY = "good", "other"
_PROBE_S = 0.02
_TIMEOUT_S = 30


@dataclass
class Figures:
    failures: list[str] = field(default_factory=list)
    ttfts_s: list[float] = field(default_factory=list)
    pause_s: float = 0
    health_s: float = 0
    peak_mib: int = 0
    retries: int = 0
    statuses: Counter[str] = field(default_factory=Counter)
    """Those that the neighbour got."""

    @property
    def ttft_s(self) -> float:
        """The mean, which one long wait among many short ones still moves."""
        return statistics.fmean(self.ttfts_s or [float("inf")])


def chat(port: int, figures: Figures) -> None:
    message = {"role": "user", "content": f"{time.time_ns()}: tell me a story. " * 3}
    body = {"messages": [message], "max_tokens": 32, "ignore_eos": True, "stream": True}
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=_TIMEOUT_S)) as connection:
        sent_s, headers = time.monotonic(), {"authorization": f"Bearer {GOOD_KEY}"}
        connection.request("POST", "/v1/chat/completions", json.dumps(body), headers)
        events = [(time.monotonic(), line) for line in connection.getresponse() if line.strip()]
    if len(events) < 3 or b'"finish_reason":"length"' not in events[-2][1]:
        raise ValueError(b"".join(line for _, line in events[-2:]).decode())
    times_s = [at_s for at_s, line in events if b'"delta":{"' in line and b'"role"' not in line]
    figures.ttfts_s.append(times_s[0] - sent_s)
    figures.pause_s = max([figures.pause_s, *(b - a for a, b in pairwise(times_s))])


def behave(port: int, until_s: float, figures: Figures) -> None:
    while time.monotonic() < until_s:
        try:
            chat(port, figures)
        except (OSError, ValueError, http.client.HTTPException) as error:
            figures.failures.append(repr(error))
        time.sleep(_PROBE_S)


def beside(name: str, front: Endpoint, key: str, seconds: float) -> Figures:
    figures, port, process = Figures(), front.service.port, Path(f"/proc/{front.service.pid}")
    (process / "clear_refs").write_text("5")  # Resets the peak.
    retries = front.metric("kvrelay_retries_total")
    with running(name, port, key) as figures.statuses, ThreadPoolExecutor(1) as thread:
        good = thread.submit(behave, port, time.monotonic() + seconds, figures)
        while not good.done():
            sent_s = time.monotonic()
            front.http.get("/health").raise_for_status()
            figures.health_s = max(figures.health_s, time.monotonic() - sent_s)
            (peak_kib,) = re.findall(r"VmHWM:\s*(\d+)", (process / "status").read_text())
            figures.peak_mib = int(peak_kib) >> 10
            if figures.peak_mib >= CAP_MIB:
                front.service.kill()
                sys.exit(f"{name}: the frontend passed its cap of {CAP_MIB} MiB, and was killed")
            time.sleep(_PROBE_S)
        good.result()
    front.wait_until_idle()
    figures.retries = int(front.metric("kvrelay_retries_total") - retries)
    return figures


def report(name: str, seen: Figures, usual: Figures) -> bool:
    checks = {
        "failures": not seen.failures,
        "TTFT": seen.ttft_s <= SLOWDOWN * usual.ttft_s,
        "pause": seen.pause_s <= SLOWDOWN * usual.pause_s,
        "/health": seen.health_s < HEALTH_S,
    }
    misses = [what for what, ok in checks.items() if not ok]
    got = ", ".join(f"{count} x {status}" for status, count in sorted(seen.statuses.items()))
    cells = [
        f"{len(seen.failures)} of {len(seen.failures) + len(seen.ttfts_s)}",
        f"{1000 * seen.ttft_s:.0f} / {1000 * usual.ttft_s:.0f}",
        f"{1000 * seen.pause_s:.0f} / {1000 * usual.pause_s:.0f}",
        *(seen.peak_mib, f"{1000 * seen.health_s:.0f}", seen.retries),
        *(got or "still running", ", ".join(misses)),
    ]
    print(f"| {name} | {' | '.join(map(str, cells))} |", flush=True)
    for failure in seen.failures[:1]:
        print(f"{name}: {failure}", file=sys.stderr)
    return not misses


def measure(cluster: Cluster, names: list[str], key: str, seconds: float) -> bool:
    workers = [
        cluster.start(role, kv_blocks=16384, control_port=free_port())
        for role in ("prefill", "decode")
    ]
    front = cluster.frontend(
        "admin",
        program=[sys.executable, "-m", "harness.faulty_frontend"],
        api_key=f"{GOOD_KEY},{OTHER_KEY}",
        admin_key="admin",
        worker_address=",".join(worker.control_address for worker in workers),
    )
    cluster.services.remove(front.service)  # The cluster would take the planted bug for a crash.
    try:
        front.wait_for_pools(prefill=1, decode=1)
        chat(front.service.port, Figures())
        print("Times are in ms: beside the abusive client / beside the ordinary one.\n")
        print("| Beside | Failed | Mean TTFT | Longest pause | Peak MiB | /health ", end="")
        print(f"| Retries | It got | Misses |\n{'|---' * 9}|")
        usual: dict[str, Figures] = {}
        met = []
        for name in names:
            if (ordinary := ABUSERS[name].ordinary) not in usual:
                usual[ordinary] = beside(ordinary, front, key, seconds)
            met.append(report(name, beside(name, front, key, seconds), usual[ordinary]))
    finally:
        front.service.kill()
    log = front.service.log
    assert log.count("Traceback") == len(re.findall(r"^PlantedError", log, re.MULTILINE)), log[
        -4000:
    ]
    return all(met)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "--only",
        nargs="+",
        choices=ABUSERS,
        default=list(ABUSERS),
        metavar="NAME",
        help="%(choices)s",
    )
    add("--seconds", type=float, default=6, help="beside each client (%(default)s)")
    add("--model", help="a name or a folder (a tiny random model)")
    add("--one-tenant", action="store_true", help="give both clients the same key")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        model = options.model or write_tiny_checkpoint(Path(folder, "model"))
        with Cluster(folder, model=model) as cluster:
            key = GOOD_KEY if options.one_tenant else OTHER_KEY
            met = measure(cluster, options.only, key, options.seconds)
    sys.exit(not met)


if __name__ == "__main__":
    main()

"""Answer the same requests with and without faults, on real processes, and compare.

The seed fixes the requests and the faults. Where a fault finds each request depends on timing.
"""

import argparse
import contextlib
import itertools
import operator
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections import deque
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from harness import abusers
from harness.checkpoints import write_tiny_checkpoint
from harness.cluster import Cluster
from kvrelay.loading.checkpoint import locate
from kvrelay.models.config import read_config
from kvrelay.models.groups import kv_layout
from tests.chaos.clients import Call, Clients
from tests.chaos.faults import Site, plan
from tests.chaos.managed_redis import ManagedRedis
from tests.chaos.verdict import Run, judge
from tests.chaos.workload import make_requests
from tests.support.families import VARIANTS
from tests.support.namespaces import Network

KV_BLOCKS = 1024
"""So few that every block is reused many times, which is when a late write or copy would show."""
HOST_BLOCKS = 4 * KV_BLOCKS
ECHO_EVERY, ECHO_AFTER = 5, 250
"""Every fifth request comes again this many later, when it has moved to a host tier."""
_NAMES = {
    "redis": "restart Redis",
    "full": "fill Redis",
    "failover": "fail Redis over",
    "slow": "slow the link",
}


def parse_options():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    add = parser.add_argument
    add("--requests", type=int, default=1000, help="distinct requests (%(default)s)")
    add("--faults", type=int, default=100, help="5 or more (%(default)s)")
    add("--clients", type=int, default=12, help="requests in flight (%(default)s)")
    add("--seed", type=int, default=0, help="of the requests and the faults (%(default)s)")
    add("--abuse-s", type=float, default=3, help="beside each abusive client (%(default)s)")
    model = parser.add_mutually_exclusive_group().add_argument
    model("--model", help="a name or a folder (a tiny random model)")
    model("--family", choices=VARIANTS, default="llama", metavar="NAME", help="of the tiny model")
    options = parser.parse_args()
    if options.faults < 5 or options.requests < 6 or options.clients < 1:
        parser.error("a run needs at least 5 faults, 6 requests and 1 client")
    return options


def block_bytes(model):
    spec = read_config(locate(str(model), None, weights=False)).spec
    return kv_layout(spec, torch.float16, block_size=16).block_bytes


def rounds(requests, enough):
    """Every request once, and again until the faults are over. Each round starts with no cache."""
    earlier = deque(((each, "reference") for each in requests), maxlen=ECHO_AFTER)
    for number in itertools.count():
        for request in requests:
            if number and enough.is_set():
                return
            earlier.append((request, f"round {number}"))
            yield Call(*earlier[-1])
            if request.number % ECHO_EVERY == 0:
                yield Call(*earlier[0])


def abuse(site, ports, requests, options):
    """The calls that were made beside each abusive client. It has no other key than theirs."""
    calls = {}
    for name in (each for each in abusers.ABUSERS if options.abuse_s and each != "parser-fault"):
        with abusers.running(name, site.front.service.port) as statuses:
            until_s = time.monotonic() + options.abuse_s
            due = itertools.takewhile(lambda _, end_s=until_s: time.monotonic() < end_s, requests)
            with Clients(*ports, (Call(each, name) for each in due), options.clients) as clients:
                pass
        calls[name] = clients.ended
        print(
            f"abuse by {name}: it got {dict(statuses)}, and others {len(calls[name])} answers",
            flush=True,
        )
    return calls


def answer_without_drafts(cluster, options):
    """On a server of its own, with one worker."""
    requests = make_requests(options.requests, options.seed)
    print(f"answering {len(requests)} requests with --speculation off", flush=True)
    server = cluster.up(speculation="off", prefill=0, decode_prompt_tokens=256, redis_url=None)
    port, calls = server.service.port, (Call(each, "undrafted") for each in requests)
    with Clients(port, lambda: port, calls, options.clients) as clients:
        pass
    server.service.send(signal.SIGINT)
    server.service.process.wait()
    return clients.ended


def run(site, options):
    requests, port = make_requests(options.requests, options.seed), site.front.service.port
    print(f"answering {len(requests)} requests undisturbed", flush=True)
    ports = port, lambda: site.second_front.service.port
    with Clients(*ports, (Call(each, "reference") for each in requests), options.clients) as calm:
        pass
    reference_retries, returned_before = site.retries(), site.returned_tokens()
    calm_drafts = site.drafts()

    outcomes, memory_bytes, enough = [], [], threading.Event()
    with Clients(*ports, rounds(requests, enough), options.clients) as clients:
        try:
            faults = plan(options.faults, options.seed, slow_links=site.host is not None)
            for number, fault in enumerate(faults, 1):
                outcomes.append(site.suffer(fault, clients))
                memory_bytes.append(site.memory_bytes())
                what = _NAMES.get(fault.kind, f"{fault.kind} {fault.role}")
                seen = f"{outcomes[-1].retries} retries, {len(clients.ended)} answers so far"
                print(f"fault {number}/{options.faults}: {what}: {seen}", flush=True)
        finally:
            enough.set()

    returned = site.returned_tokens() - returned_before
    site.wait_until_whole()
    drafts = tuple(map(operator.sub, site.drafts(), calm_drafts))
    # After the faults, whose pauses and memory are judged against a calm cluster's.
    abused = abuse(site, ports, itertools.cycle(requests), options)
    with contextlib.suppress(AssertionError):  # The verdict counts what is left.
        site.front.wait_until_idle()
    workers = site.front.workers()
    return Run(
        calm.ended,
        reference_retries,
        clients.ended,
        outcomes,
        workers,
        memory_bytes,
        returned,
        abused,
        drafts=drafts,
    )


@contextlib.contextmanager
def own_network():
    """Run in a network namespace, whose loopback can be slowed without touching the machine's."""
    with contextlib.ExitStack() as stack:
        try:
            host = stack.enter_context(stack.enter_context(Network()).host().entered())
        except pytest.skip.Exception as reason:
            print(f"no link will be slowed: {reason}", flush=True)
            host = None
        yield host


def main():
    options, started_s = parse_options(), time.monotonic()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    folder = Path(tempfile.mkdtemp(prefix="kvrelay-chaos-"))
    print(f"seed {options.seed}; logs are in {folder}, and stay there after a miss", flush=True)
    family, config = VARIANTS[options.family]
    model = options.model or write_tiny_checkpoint(folder / "model", family, **config)
    model = locate(str(model), None, weights=True)  # The namespace reaches no hub.
    with (
        own_network() as host,
        ManagedRedis(folder) as redis,
        # Between processes of one host UCX copies at once, which hides late writes. TCP does not.
        Cluster(folder, env={"UCX_TLS": "tcp"}, model=model, redis_url=redis.url) as cluster,
    ):
        undrafted = answer_without_drafts(cluster, options)
        site = Site(cluster, redis, host, model, KV_BLOCKS, block_bytes(model), HOST_BLOCKS)
        checks = judge(replace(run(site, options), undrafted=undrafted))
        print(f"\nafter {time.monotonic() - started_s:.0f} s:")
        for ok, seen in checks:
            print(f"{'ok' if ok else 'MISS':6}{seen}")
    if not all(ok for ok, _ in checks):
        sys.exit(1)
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()

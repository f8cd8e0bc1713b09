"""Upgrade a running cluster from an older release to this one, a process at a time.

Seeded streams and sessions run all the while. Each must give the tokens and logprobs that the old
cluster gave undisturbed. Old and new workers must hand KV blocks to each other in both directions,
and the sessions that the old release made must go on under the new one.
"""

import argparse
import shutil
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness.checkpoints import write_tiny_checkpoint
from harness.cluster import Cluster
from harness.redis_server import LocalRedis
from harness.waiting import wait_until
from tests.upgrade.rollout import APART, Rollout
from tests.upgrade.traffic import Traffic, make_scripts

CLIENTS = 8
HANDOFFS = 3
"""How many each mixed pair of workers must complete."""
MIXED_PAIRS = (("old", "new"), ("new", "old"))


def parse_options():
    parser = argparse.ArgumentParser(prog="python -m tests.upgrade", description=__doc__)
    add = parser.add_argument
    add("--old", required=True, metavar="PYTHON", help="a Python that has the older release")
    add("--seed", type=int, default=0, help="of the requests (%(default)s)")
    options = parser.parse_args()
    options.old = str(Path(options.old).absolute())  # Resolving the link would leave its venv.
    if (old_package := package_of(options.old)) is None:
        parser.error(f"{options.old} is not a Python that has kvrelay installed")
    if old_package == package_of(sys.executable):
        parser.error(f"{options.old} has this very release, so nothing would be upgraded")
    return options


def package_of(python):
    """The file from which a Python runs the `kvrelay` command, or None."""
    command = [python, "-P", "-c", "import kvrelay.cli; print(kvrelay.cli.__file__)"]
    try:
        return subprocess.check_output(command, env=APART, stderr=subprocess.DEVNULL)
    except (OSError, subprocess.CalledProcessError):
        return None


def count_handoffs(rollout, traffic):
    """Wait for both mixed pairs. Return the handoffs by (prefill's release, decode's release)."""
    handoffs, unread = Counter(), rollout.balancer.decoded_request_ids
    unread.clear()

    def enough():
        if unread:
            # Through any frontend, so each release also reads the other's records.
            with rollout.balancer.frontend() as frontend:
                reply = frontend.http.get(f"/v1/requests/{unread.popleft()}")
            for each in reply.json()["subrequests"] if reply.is_success else ():
                if each["state"] == "done" and each["prefill"] and each["decode"]:
                    handoffs[
                        rollout.releases[each["prefill"]], rollout.releases[each["decode"]]
                    ] += 1
        return all(handoffs[pair] >= HANDOFFS for pair in MIXED_PAIRS)

    traffic.wait_for_answers(CLIENTS)
    try:
        wait_until(enough, "old and new workers to pair")
    except TimeoutError as error:
        print(error, flush=True)
    return handoffs


def run(rollout, seed):
    """Return (whether it is as it should be, what was seen) for each check."""
    balancer, (streams, sessions) = rollout.balancer, make_scripts(seed)
    scripts = [*streams, *sessions]
    print(
        f"the old release answers {len(streams)} streams and {len(sessions)} sessions", flush=True
    )
    with ThreadPoolExecutor(CLIENTS) as pool:
        answers = pool.map(lambda script: script.run(balancer, "reference"), scripts)
        reference = dict(zip(scripts, answers, strict=True))
    begun = [session.begin(balancer) for session in sessions]

    with Traffic(balancer, reference, CLIENTS, seed) as traffic:

        def replace_one_of_each(*commands):
            for command in commands:
                rollout.replace(command)
                traffic.wait_for_answers(2 * CLIENTS)
                print(f"replaced a {command}: {traffic.answers} answers so far", flush=True)

        replace_one_of_each("frontend", "prefill", "decode")
        handoffs = count_handoffs(rollout, traffic)
        replace_one_of_each("decode", "prefill", "frontend")
    continued = sum(
        session.finish(balancer, *started) == reference[session]
        for session, started in zip(sessions, begun, strict=True)
    )

    for problem in [*traffic.failures, *traffic.differences][:10]:
        print(problem)
    return [
        (not traffic.failures, f"{len(traffic.failures)} of {traffic.answers} answers failed"),
        (not traffic.differences, f"{len(traffic.differences)} differed from the old release's"),
        *(
            (handoffs[p, d] >= HANDOFFS, f"{handoffs[p, d]} handoffs, {p} prefill to {d} decode")
            for p, d in MIXED_PAIRS
        ),
        (continued == len(sessions), f"{continued} of {len(sessions)} old sessions went on alike"),
        (not any(rollout.exit_codes), f"the old processes exited with {rollout.exit_codes}"),
    ]


def main():
    options = parse_options()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    folder = Path(tempfile.mkdtemp(prefix="kvrelay-upgrade-"))
    print(f"seed {options.seed}; logs are in {folder}, and stay there after a miss", flush=True)
    model = write_tiny_checkpoint(folder / "model")
    with LocalRedis() as redis, Cluster(folder, model=model, redis_url=redis.url) as cluster:
        rollout = Rollout(cluster, options.old)
        checks = run(rollout, options.seed)
        print(f"\n{rollout.rooms_moved} rooms moved off a draining worker")
        for ok, seen in checks:
            print(f"{'ok' if ok else 'MISS':6}{seen}")
    if not all(ok for ok, _ in checks):
        sys.exit(1)
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()

"""Run many seeds of the simulator: python -m tests.simulation --seeds N [--start K]."""

import argparse
import logging
import sys
import time
import traceback
from collections import Counter

from tests.simulation.churn import simulate_churn
from tests.simulation.crowd import simulate_crowd
from tests.simulation.takeover import simulate_takeovers
from tests.simulation.turns import simulate_turns
from tests.simulation.world import simulate

PROGRESS_EVERY = 1000


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description=__doc__)
    parser.add_argument("--seeds", type=int, default=1000, help="how many seeds to run")
    parser.add_argument("--start", type=int, default=0, help="the first seed")
    parser.add_argument("--verbose", action="store_true", help="show the frontends' logs")
    parser.add_argument("--takeovers", action="store_true", help="with background responses")
    parser.add_argument("--crowd", action="store_true", help="with greedy clients, and no faults")
    parser.add_argument("--turns", action="store_true", help="with conversations")
    parser.add_argument("--churn", action="store_true", help="with much use of the host tier")
    options = parser.parse_args()
    modes = {"takeovers": simulate_takeovers, "crowd": simulate_crowd, "turns": simulate_turns}
    modes["churn"] = simulate_churn
    mode = next((name for name in modes if getattr(options, name)), None)
    run = modes.get(mode, simulate)
    logging.basicConfig(level=logging.INFO if options.verbose else logging.CRITICAL)

    tally, failed = Counter(), []
    for done, seed in enumerate(range(options.start, options.start + options.seeds), 1):
        try:
            tally += run(seed)
        except Exception as error:
            if not failed:
                traceback.print_exc()
            failed.append(seed)
            print(f"seed {seed} FAILED: {error!r}", flush=True)
        if done % PROGRESS_EVERY == 0:
            print(f"{done:,} of {options.seeds:,} seeds, {len(failed)} failed", flush=True)

    for name, count in sorted(tally.items()):
        print(f"{count:>14,}  {name}")
    print(f"{options.seeds:,} seeds, {len(failed)} failed, {time.process_time():.1f} s of CPU")
    if failed:
        command = f"{parser.prog} --{mode}" if mode else parser.prog
        print(f"replay: {command} --seeds 1 --start {failed[0]} --verbose")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())

"""Feed damaged input to every parser, and report each 500, hang or crash with its seed."""

import argparse
import sys
import tempfile
from pathlib import Path

from tests.fuzz.run import TARGETS, findings


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("--only", choices=TARGETS, nargs="+", default=TARGETS)
    parser.add_argument("--seeds", type=int, default=20_000, help="for each target (%(default)s)")
    parser.add_argument("--start", type=int, default=0, help="the first seed (%(default)s)")
    options, failed = parser.parse_args(), False
    for name in options.only:
        seeds, count = range(options.start, options.start + options.seeds), 0
        with tempfile.TemporaryDirectory() as folder:
            for seed, report in findings(name, Path(folder), seeds):
                print(f"--only {name} --seeds 1 --start {seed}\n{report}", flush=True)
                count, failed = count + 1, True
        print(f"{name}: {count} of {len(seeds)} cases failed", flush=True)
    sys.exit(failed)


if __name__ == "__main__":
    main()

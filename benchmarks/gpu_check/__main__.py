"""Check the GPU path, and time it beside the GPU's measured limits. It needs no network."""

import argparse
import gc
import importlib
import os
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path

PARTS = {
    "kernels": "harness.gpu.kernels",
    "sampling": "harness.gpu.sampling",
    "engine": "benchmarks.gpu_check.engine",
    "handoff": "benchmarks.gpu_check.handoff",
    "speed": "benchmarks.gpu_check.speed",
    "models": "benchmarks.gpu_check.models",
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, help="the parts to run")
    parser.add_argument(
        "--rehearse",
        action="store_true",
        help="run tiny shapes on the CPU, under Triton's interpreter: the figures mean nothing",
    )
    arguments = parser.parse_args()
    # Triton reads this as it is imported.
    os.environ["TRITON_INTERPRET"] = "1" if arguments.rehearse else "0"
    warnings.filterwarnings("ignore", category=RuntimeWarning, module="triton.runtime.interpreter")
    import torch
    import triton

    from harness.gpu.rig import Rig, Skipped

    if not arguments.rehearse and not torch.cuda.is_available():
        cause = "no GPU is visible" if torch.version.cuda else "this build of torch lacks CUDA"
        parser.exit(2, f"gpu-check needs a GPU, but {cause}. --rehearse tries it on the CPU.\n")
    name = "A rehearsal on the CPU" if arguments.rehearse else torch.cuda.get_device_name(0)
    print(f"{name}; torch {torch.__version__}, Triton {triton.__version__}", flush=True)

    counts, started_s = {"ok": 0, "FAILED": 0, "skipped": 0}, time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        rig = Rig(arguments.rehearse, Path(folder))
        for part in arguments.only:
            for label, check in importlib.import_module(PARTS[part]).checks(rig):
                try:
                    outcome, detail = "ok", check()
                except Skipped as reason:
                    outcome, detail = "skipped", str(reason)
                except Exception as error:
                    traceback.print_exc()
                    outcome, detail = "FAILED", repr(error).partition("\n")[0][:200]
                counts[outcome] += 1
                print(f"{outcome:8}{part}: {label}{f': {detail}' if detail else ''}", flush=True)
                gc.collect()
                torch.cuda.empty_cache()
    summary = ", ".join(f"{count} {outcome.lower()}" for outcome, count in counts.items())
    print(f"{summary}, in {time.monotonic() - started_s:.0f} s")
    return 1 if counts["FAILED"] else 0


if __name__ == "__main__":
    sys.exit(main())

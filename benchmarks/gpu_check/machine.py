"""What the figures were measured on. Nothing here names the machine or its user."""

import importlib.metadata
import os
import platform
import re
import subprocess
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch

from harness.gpu.rig import Checks, Rig, Skipped

_PACKAGES = ("torch", "triton", "nixl")
_VARIABLES = ("UCX_", "NCCL_", "PYTORCH_")


def checks(rig: Rig) -> Checks:
    yield "device", partial(describe_device, rig)
    yield "software", describe_software


def describe_device(rig: Rig) -> str:
    cores = f"{len(os.sched_getaffinity(0))} {platform.machine()} cores"
    if rig.rehearsal:
        return f"a rehearsal on {cores}"
    if not torch.cuda.is_available():
        cause = "no GPU is visible" if torch.version.cuda else "this build of torch lacks CUDA"
        raise Skipped(f"gpu-check needs a GPU, but {cause}. --rehearse tries it on the CPU")
    card, (free_bytes, total_bytes) = (
        torch.cuda.get_device_properties(0),
        torch.cuda.mem_get_info(0),
    )
    return (
        f"{torch.cuda.device_count()} x {card.name}, sm_{card.major}{card.minor}, with "
        f"{free_bytes / 1e9:.1f} of {total_bytes / 1e9:.1f} GB free; CUDA {torch.version.cuda}, "
        f"driver {_driver_version()}; {cores}"
    )


def describe_software() -> str:
    found = [f"kvrelay {_commit()}", f"Python {platform.python_version()}"]
    for package in _PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):
            found.append(f"{package} {importlib.metadata.version(package)}")
    found += [
        f"{name}={value}" for name, value in os.environ.items() if name.startswith(_VARIABLES)
    ]
    return ", ".join(found)


def _driver_version() -> str:
    with suppress(OSError):
        if version := re.search(r"\d+\.\d+[.\d]*", Path("/proc/driver/nvidia/version").read_text()):
            return version[0]
    return "unknown"


def _commit() -> str:
    command = ["git", "-C", str(Path(__file__).parent), "describe", "--always", "--dirty"]
    with suppress(OSError, subprocess.CalledProcessError):
        return subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL).strip()
    return "of an unknown commit"

"""The outside programs that these tests run. `scripts/provide-tools.sh` fetches them."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def unavailable(reason):
    """Skip on a user's machine. In CI a skip would hide that nothing was checked."""
    if os.environ.get("CI_REQUIRE_TOOLS") == "1":
        pytest.fail(f"{reason} (and CI_REQUIRE_TOOLS=1 forbids a skip)", pytrace=False)
    pytest.skip(reason)


def tool(name):
    path = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    return shutil.which(name, path=path) or unavailable(
        f"{name} is missing: run scripts/provide-tools.sh .venv"
    )


def attempt(name, *words, env=None, cwd=ROOT, input=None):
    """Run a tool with none of the user's variables, which could configure it or name a cluster."""
    return subprocess.run(
        [tool(name), *map(str, words)],
        env={"PATH": os.environ["PATH"], "KUBECONFIG": os.devnull} | (env or {}),
        cwd=cwd,
        input=input,
        capture_output=True,
        text=True,
        timeout=120,
    )


def run(name, *words, **options):
    """The output of a tool that must succeed."""
    result = attempt(name, *words, **options)
    assert result.returncode == 0, f"{name} failed:\n{result.stdout}{result.stderr}"
    return result.stdout

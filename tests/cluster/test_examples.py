"""Every example runs against `kvrelay up`."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = sorted((Path(__file__).parents[2] / "examples").glob("*.py"))
PRINTS = {
    "chat": r"Paris.*\n\(\d+ tokens in, \d+ out\)",
    "scoring": r"^The sky is blue\.",
    "structured_output": r"^City\(name='.*', continent='\w+'\)\n(posi|nega)tive\n",
    "tool_calls": r"^get_weather\(\{'city': 'Paris'\}\)\n.*\w",
}


@pytest.mark.parametrize("file", EXAMPLES, ids=lambda file: file.stem)
def test_an_example(smol, file):
    env = os.environ | {"OPENAI_BASE_URL": f"{smol.url}/v1"}
    run = subprocess.run([sys.executable, file], env=env, capture_output=True, text=True)

    assert run.returncode == 0, run.stderr
    assert re.search(PRINTS.get(file.stem, r"\w"), run.stdout, re.DOTALL), run.stdout

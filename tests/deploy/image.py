"""What the Dockerfile says about its images."""

import json
import shlex

from tests.deploy.tools import ROOT


def _stages():
    stages = {}
    for line in (ROOT / "Dockerfile").read_text().replace("\\\n", " ").splitlines():
        keyword, _, rest = line.partition(" ")
        if keyword == "FROM":
            base, _, name = rest.split()
            stages[name] = steps = list(stages.get(base, []))
        elif stages and keyword.isupper():
            steps.append((keyword, rest))
    return stages


STAGES = _stages()
"""Each stage's instructions, after those that it inherits."""


def instructions(target, keyword):
    return [rest for found, rest in STAGES[target] if found == keyword]


def environment(target):
    words = shlex.split(" ".join(instructions(target, "ENV")))
    return dict(word.split("=", 1) for word in words)


def user(target):
    return int(instructions(target, "USER")[-1].partition(":")[0])


def entrypoint(target):
    """What the image's init process runs."""
    words = json.loads(instructions(target, "ENTRYPOINT")[-1])
    return words[words.index("--") + 1 :]

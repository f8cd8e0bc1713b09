"""Run real clients of the Responses API through a tool loop, against scripted workers.

python -m benchmarks.clients.responses_check FOLDER [--only NAME]

FOLDER has a virtual environment `py` and a `node_modules`, as docs/clients.md says. The frontend
is real from HTTP to tokens. Only the tokens are scripted, since a small model seldom calls a tool.
"""

import argparse
import asyncio
import json
import os
import re
import sys
import tempfile
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

import uvloop
from tokenizers import Tokenizer

from harness.checkpoints import EOS_TOKEN_ID, write_tiny_checkpoint
from kvrelay.frontend.dispatch.prompt import Listener, Prompt
from kvrelay.frontend.http.app import create_app
from kvrelay.frontend.text.model import ServedModel
from kvrelay.protocol.sampling import Token, finish_reason
from kvrelay.runtime.http import HttpServer, listen
from kvrelay.runtime.settings import FrontendSettings

HERE = Path(__file__).parent
TEMPLATE = """\
{% for tool in tools or [] %}[tool {{ tool | tojson }}]{% endfor %}
{% for m in messages %}[{{ m.role }}]\
{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}\
{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}\
{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"""
CODEX_MODEL = "gpt-5.5"
"""Codex offers its custom tool, apply_patch, only to a model that it knows by name."""
CODEX_CONFIG = """\
model = "{model}"
model_provider = "kvrelay"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
features.apps = false
features.plugins = false
features.remote_plugin = false
features.daemon_auto_start = false
features.daemon_updates = false
features.api_key_model_discovery = false
features.api_key_cyber_access_programs = false
features.model_catalog_lookup = false

[model_providers.kvrelay]
name = "kvrelay"
base_url = "{url}"
"""
PATCH = "*** Begin Patch\n*** Add File: note.txt\n+result-Oslo\n*** End Patch\n"
WEATHER_CALLS = [("get_weather", {"city": "Oslo"}), ("get_weather", {"city": "Lima"})]
CODEX_CALLS = [
    ("apply_patch", {"input": PATCH}),
    ("exec_command", {"cmd": "cat note.txt; printf 'result-%s' Lima"}),
]
ANSWER = "I saw result-Oslo and result-Lima."


class ScriptedWorkers:
    """Stands in for the cluster. It makes one call a turn, and then says what the results held."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.calls = WEATHER_CALLS
        self.turns: list[tuple[int, str]] = []

    async def submit(
        self, request_id: str, prompts: Sequence[Prompt], listener: Listener, traceparent: str = ""
    ) -> None:
        prompt = self._tokenizer.decode(prompts[0].tokens, skip_special_tokens=False)
        results = [part.partition("[assistant]")[0] for part in prompt.split("[tool]")[1:]]
        self.turns.append((len(results), prompt))
        if len(results) < len(self.calls):
            name, arguments = self.calls[len(results)]
            text = f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"
        else:
            text = f"I saw {' and '.join(re.findall('result-[A-Za-z]+', ' '.join(results)))}."
        tokens = [*self._tokenizer.encode(f"<think>Let me see.</think>{text}").ids, EOS_TOKEN_ID]
        listener.on_prompt(0, 0, ())
        for position, token in enumerate(tokens):
            finish = finish_reason(prompts[0].sampling, token, position)
            if listener.on_token(0, 0, Token(token), finish) or finish:
                break
        listener.on_end(None)

    def release(self, request_id: str) -> None:
        pass

    def fingerprint(self, request_id: str) -> str:
        return "scripted"

    def max_tokens_that_fit(self, prompt_len: int) -> None:
        return None


async def check(name: str, clients: Path, work: Path, url: str, workers: ScriptedWorkers) -> bool:
    python, codex = clients / "py/bin/python", clients / "node_modules/.bin/codex"
    command, loops = {
        "agents": ([python, HERE / "agents_loop.py"], 2),
        "pydantic-ai": ([python, HERE / "pydantic_ai_loop.py"], 2),
        "vercel": (
            ["node", "--input-type=module", "-e", (HERE / "vercel_loop.mjs").read_text()],
            2,
        ),
        "codex": ([codex, "exec", "--skip-git-repo-check", "-s", "workspace-write", "Note it."], 1),
    }[name]
    workers.calls, workers.turns = CODEX_CALLS if name == "codex" else WEATHER_CALLS, []
    environment = {"PATH": os.environ["PATH"], "HOME": str(work), "CODEX_HOME": str(work / "codex")}
    process = await asyncio.create_subprocess_exec(
        *command,
        cwd=clients if name == "vercel" else work / "project",
        env=environment | {"OPENAI_BASE_URL": url, "OPENAI_API_KEY": "-"},
        stdin=asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.PIPE,
    )
    out, errors = (each.decode() for each in await process.communicate())
    steps = [(a, b) for (_, a), (results, b) in pairwise(workers.turns) if results]
    extending = sum(later.startswith(earlier) for earlier, later in steps)
    answers = out.count(ANSWER)
    passed = answers == loops and extending == len(steps) == loops * len(workers.calls)
    seen = f"{answers} of {loops} answers; {extending} of {len(steps)} prompts extend the last"
    print(f"{'ok' if passed else 'FAILED':8}{name}: {seen}")
    if not passed:
        print(out, errors[-3000:], sep="\n")
    return passed


async def check_all(names: Sequence[str], clients: Path, work: Path) -> bool:
    folder = write_tiny_checkpoint(work / "model", max_position_embeddings=2**18)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    settings = FrontendSettings(model=str(folder), served_model_name=["tiny", CODEX_MODEL])
    workers = ScriptedWorkers(Tokenizer.from_file(str(folder / "tokenizer.json")))
    app = create_app(settings, ServedModel.load(settings), workers)
    server = HttpServer(app, listen("127.0.0.1", 0))
    url = f"http://127.0.0.1:{server.port}/v1"
    for name in ("codex", "project"):
        (work / name).mkdir()
    (work / "codex/config.toml").write_text(CODEX_CONFIG.format(model=CODEX_MODEL, url=url))
    serving = asyncio.create_task(server.run())
    passed = [await check(name, clients, work, url, workers) for name in names]
    server.finish()
    await serving
    return all(passed)


def main() -> None:
    names = ["agents", "pydantic-ai", "vercel", "codex"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the clients are installed")
    parser.add_argument("--only", choices=names, action="append")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        passed = uvloop.run(check_all(options.only or names, options.folder.resolve(), Path(work)))
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()

"""Runs a chat request from its fields to its response, with a script or dice for a model."""

import json
import random
import shutil

import numpy as np
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from tokenizers import Tokenizer

from harness.checkpoints import EOS_TOKEN_ID
from kvrelay.frontend.dialects import chat
from kvrelay.frontend.http.json_body import parse
from kvrelay.frontend.text.model import ServedModel
from kvrelay.models.config import read_config
from kvrelay.runner.grammar import Grammars
from kvrelay.runtime.settings import FrontendSettings
from kvrelay.scheduling.step import Draw
from tests.api.scripted import reply

HERMES_TEMPLATE = """\
{% for tool in tools or [] %}[tool {{ tool | tojson }}]{% endfor %}
{% for m in messages %}[{{ m.role }}]{{ m.content }}{% for call in m.tool_calls %}\
<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}{% endfor %}
{% if add_generation_prompt %}[assistant]\
{% if enable_thinking is false %}<think></think>{% elif enable_thinking %}<think>{% endif %}\
{% endif %}"""
LLAMA_TEMPLATE = """\
{% for tool in tools or [] %}[tool {{ tool | tojson }}]{% endfor %}
{% for m in messages %}[{{ m.role }}]{% if "tool_calls" in m %}\
{% if m.tool_calls | length != 1 %}{{ raise_exception("one call at a time") }}{% endif %}\
{% set f = m.tool_calls[0].function %}\
{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}\
{% else %}{{ m.content }}{% endif %}{% endfor %}[assistant]"""
_PAIRS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
FLAVOURS = {
    "plain": (None, [], []),
    "qwen": (HERMES_TEMPLATE, _PAIRS, []),
    "special": (HERMES_TEMPLATE, [], _PAIRS),
    "textual": (HERMES_TEMPLATE, [], []),
    "llama": (LLAMA_TEMPLATE, [], ["<|python_tag|>"]),
}
"""The template, the added tokens and the special tokens. The plain template ignores tools."""

USER = {"role": "user", "content": "Hello"}


def tool(name, parameters=None, **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


class Model:
    def __init__(self, base, folder, flavour, parts=None, **settings):
        """`parts` are as in FLAVOURS, for a flavour that is not there."""
        template, added, special = parts or FLAVOURS[flavour]
        shutil.copytree(base, folder)
        self.flavour, self.folder = flavour, folder
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.tokenizer.add_tokens(added)
        self.tokenizer.add_special_tokens(special)
        self.tokenizer.save(str(folder / "tokenizer.json"))
        if template:
            (folder / "chat_template.jinja").write_text(template)
        self.served = ServedModel.load(FrontendSettings(model=str(folder), **settings))
        self.grammars = Grammars(folder, read_config(folder).card)

    def generation(self, **fields):
        return self._parse(fields)[0]

    def _parse(self, fields):
        if self.flavour == "plain":  # So that every flavour passes the same tests.
            fields = {"parallel_tool_calls": True} | fields
        return chat.parse(self.served, parse(json.dumps({"messages": [USER]} | fields).encode()))

    def prompt(self, **fields):
        return self.tokenizer.decode(self.generation(**fields).prompts[0].tokens, False)

    def spell(self, text):
        return [*self.tokenizer.encode(text).ids, EOS_TOKEN_ID]

    def call(self, name, arguments):
        if self.flavour == "llama":
            return f'{{"name": "{name}", "parameters": {arguments}}}'
        return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'

    def allows(self, text, **fields):
        """Whether the request's grammar accepts this whole answer."""
        return self.fits(text, self.generation(**fields).prompts[0].sampling)

    def fits(self, text, sampling):
        tokens = self.spell(text)
        return all(
            self.grammars.allowed(sampling, Draw(0, (), tuple(tokens[:position])))[token]
            for position, token in enumerate(tokens)
        )

    def improvise(self, seed, **fields):
        """A random answer that the grammar allows. Tokens that close things are favoured."""
        sampling, generator = self.generation(**fields).prompts[0].sampling, random.Random(seed)
        pieces = self.served.vocabulary.token_bytes
        weights = np.array([30 if p[-1:] in b'">]},' else 1 for p in pieces])
        tokens = ()
        while EOS_TOKEN_ID not in tokens[-1:]:
            assert len(tokens) < sampling.max_tokens
            ids = np.flatnonzero(self.grammars.allowed(sampling, Draw(0, (), tokens)))
            tokens += (int(generator.choices(ids, weights[ids])[0]),)
        return tokens

    def respond(self, tokens, **fields):
        """The choice that these tokens become. The SDK must join a stream into the same one."""
        fields = {"max_tokens": len(tokens)} | fields
        whole = ChatCompletion.model_validate_json(self._encode(tokens, fields)).choices[0]
        state, self.deltas = ChatCompletionStreamState(), []
        for line in self._encode(tokens, fields | {"stream": True}).split(b"\n\n")[:-1]:
            chunk = ChatCompletionChunk.model_validate_json(line.removeprefix(b"data: "))
            self.deltas.append(chunk.choices[0].delta.to_dict())
            if self.deltas[-1] or chunk.choices[0].finish_reason:
                state.handle_chunk(chunk)
        assert _summary(state.current_completion_snapshot.choices[0]) == _summary(whole)
        return _summary(whole)

    def _encode(self, tokens, fields):
        return reply(self.served, *self._parse(fields), tokens)


def _summary(choice):
    message = choice.message
    return {
        "reasoning": getattr(message, "reasoning_content", None),
        "content": message.content,
        "calls": [(c.function.name, c.function.arguments) for c in message.tool_calls or ()],
        "finish": choice.finish_reason,
    }


def answer(content=None, *calls, reasoning=None, finish=None):
    finish = finish or ("tool_calls" if calls else "stop")
    return {"reasoning": reasoning, "content": content, "calls": list(calls), "finish": finish}

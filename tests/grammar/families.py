"""A small template for each chat format, with the habits of that family's real ones."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

_json = partial(json.dumps, ensure_ascii=False)


@dataclass(frozen=True)
class Family:
    formats: list[str]
    tokens: list[str]
    template: str
    write: Callable[[list[tuple[str, dict]]], str]
    """How the model writes these calls."""
    parallel: bool = True


def _objects(calls, key="arguments"):
    return [_json({"name": name, key: arguments}) for name, arguments in calls]


def _list(calls):
    return f"[{', '.join(_objects(calls))}]"


def _hermes(calls):
    return "\n".join(f"<tool_call>\n{each}\n</tool_call>" for each in _objects(calls))


def _xml(calls):
    def call(name, arguments):
        texts = {k: v if isinstance(v, str) else _json(v) for k, v in arguments.items()}
        inner = "".join(f"<parameter={k}>\n{text}\n</parameter>\n" for k, text in texts.items())
        return f"<tool_call>\n<function={name}>\n{inner}</function>\n</tool_call>"

    return "\n".join(call(*each) for each in calls)


def _python(calls):
    def call(name, arguments):
        return f"{name}({', '.join(f'{k}={_json(v)}' for k, v in arguments.items())})"

    return f"[{', '.join(call(*each) for each in calls)}]"


def _harmony(calls):
    ((name, arguments),) = calls
    header = f"<|channel|>commentary to=functions.{name} <|constrain|>json"
    return f"{header}<|message|>{_json(arguments)}"


_TOOLS = "{% if tools %}(tools {{ tools | tojson }}){% endif %}"
_TEXT_ONLY = "{% for m in messages %}({{ m.role }}){{ m.content }}{% endfor %}(assistant)"
_MISTRAL = """\
{% set system = messages[0].content if messages[0].role == "system" else "" %}\
{% set rest = messages[1:] if system else messages %}\
{% for m in rest | rejectattr("role", "eq", "tool") | rejectattr("tool_calls") %}\
{% if m.role != loop.cycle("user", "assistant") %}{{ raise_exception("take turns") }}{% endif %}\
{% endfor %}TOOLS\
{% for m in rest %}{% if m.role == "user" %}\
(ask){% if system and loop.last %}{{ system + "\n\n" }}{% endif %}{{ m.content }}(/ask)\
{% elif m.tool_calls %}{% for c in m.tool_calls if c.id | length != 9 %}\
{{ raise_exception("bad id") }}{% endfor %}CALLS.\
{% elif m.role == "tool" %}(result {{ m.tool_call_id }}){{ m.content }}\
{% else %}{{ m.content or raise_exception("empty") }}.{% endif %}{% endfor %}""".replace(
    "TOOLS", _TOOLS
)
_QWEN = """TOOLS{{ "" if messages | selectattr("role", "eq", "user") | list else 1 / 0 }}\
{% for m in messages %}\
{% if m.role == "system" and not loop.first %}{{ raise_exception("late system") }}{% endif %}\
({{ m.role }})\
{% if m.reasoning_content %}<think>{{ m.reasoning_content | trim }}</think>{% endif %}\
{{ m.content.split("</think>")[-1] }}{% for c in m.tool_calls %}<tool_call>CALL</tool_call>\
{% endfor %}{% endfor %}{% if add_generation_prompt %}(assistant)\
{% if enable_thinking is false %}<think></think>{% elif enable_thinking %}<think>{% endif %}\
{% endif %}""".replace("TOOLS", _TOOLS)
_QWEN_TOKENS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]

FAMILIES = {
    "qwen3": Family(
        ["think", "hermes"],
        _QWEN_TOKENS,
        _QWEN.replace("CALL", "{{ c.function | tojson }}"),
        _hermes,
    ),
    "qwen3_5": Family(
        ["think", "qwen_xml"],
        _QWEN_TOKENS,
        _QWEN.replace(
            "CALL",
            "<function={{ c.function.name }}>{% for k, v in c.function.arguments | items %}"
            "<parameter={{ k }}>{{ v }}</parameter>{% endfor %}</function>",
        ),
        _xml,
    ),
    "nemo": Family(
        ["mistral_list"],
        ["[TOOL_CALLS]"],
        _MISTRAL.replace(
            "CALLS",
            "[TOOL_CALLS][{% for c in m.tool_calls %}"
            "{{ dict(c.function, id=c.id) | tojson }}{% endfor %}]",
        ),
        lambda calls: "[TOOL_CALLS]" + _list(calls),
    ),
    "magistral": Family(
        ["mistral_think", "mistral_args"],
        ["[TOOL_CALLS]", "[CALL_ID]", "[ARGS]", "[THINK]", "[/THINK]"],
        "Reason in [THINK] and [/THINK]. "
        + _MISTRAL.replace(
            "CALLS",
            "{% for c in m.tool_calls %}[TOOL_CALLS]{{ c.function.name }}[CALL_ID]{{ c.id }}"
            "[ARGS]{{ c.function.arguments | tojson }}{% endfor %}",
        ),
        lambda calls: "".join(f"[TOOL_CALLS]{name}[ARGS]{_json(a)}" for name, a in calls),
    ),
    "llama3": Family(
        ["llama_json"],
        ["<|python_tag|>"],
        _TOOLS + "{% for m in messages %}({{ m.role }}){% if m.tool_calls %}"
        '{% set f = m.tool_calls[0].function %}{"name": "{{ f.name }}", "parameters": '
        "{{ f.arguments | tojson }}}{% else %}{{ m.content }}{% endif %}{% endfor %}(assistant)",
        lambda calls: "; ".join(_objects(calls, "parameters")),
    ),
    "pythonic": Family(
        ["python_calls"],
        ["<|python_tag|>"],
        _TOOLS + "{% for m in messages %}({{ m.role }}){{ m.content }}{% for c in m.tool_calls %}"
        "[{{ c.function.name }}({% for k, v in c.function.arguments | items %}{{ k }}={{ v }}"
        "{% endfor %})]{% endfor %}{% endfor %}(assistant)",
        _python,
    ),
    "granite3": Family(
        ["granite_think", "granite"],
        ["<|tool_call|>"],
        "<|start_of_role|>Call with <|tool_call|>."
        + "{% if thinking %}Use <think></think>, then <response></response>.{% endif %}"
        + _TOOLS
        + _TEXT_ONLY,
        lambda calls: "<|tool_call|>" + _list(calls),
    ),
    "phi4": Family(
        ["phi4"],
        ["<|tool_call|>", "<|/tool_call|>"],
        "{% if messages[0].tools %}{{ messages[0].tools + '<|/tool|>' }}{% endif %}" + _TEXT_ONLY,
        lambda calls: f"<|tool_call|>{_list(calls)}<|/tool_call|>",
    ),
    "smollm3": Family(
        ["smollm3"],
        _QWEN_TOKENS,
        "{% if xml_tools %}{{ xml_tools | tojson }}{% endif %}" + _TEXT_ONLY,
        _hermes,
    ),
    "gemma3": Family(
        ["prompted_hermes"],
        [],
        '{% for m in messages %}{% if m.role != loop.cycle("user", "assistant") %}'
        '{{ raise_exception("take turns") }}{% endif %}{% endfor %}' + _TEXT_ONLY,
        _hermes,
    ),
    "r1": Family(
        ["think", "prompted_hermes"],
        ["<think>", "</think>"],
        '{{ (messages | selectattr("role", "eq", "system") | list or [{}])[-1].content }}'
        '{% for m in messages if m.role in ("user", "assistant") %}({{ m.role }})'
        '{{ m.content.split("</think>")[-1] }}{% endfor %}(assistant)',
        _hermes,
    ),
    "gpt_oss": Family(
        ["harmony"],
        ["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>"],
        'Effort {{ reasoning_effort or "medium" }}.'
        + _TOOLS
        + '{% for m in messages if m.role != "system" or m is sameas messages[0] %}'
        "{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}"
        '{% if m.content and m.thinking %}{{ raise_exception("not both") }}{% endif %}'
        '{% if not messages[loop.index:] | selectattr("role", "eq", "assistant")'
        ' | rejectattr("tool_calls") | list and (m.content or m.thinking) %}'
        "<|start|>assistant<|channel|>analysis<|message|>{{ m.content or m.thinking }}<|end|>"
        "{% endif %}<|start|>assistant to={{ f.name }}<|message|>{{ f.arguments | tojson }}<|call|>"
        "{% else %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<|start|>assistant{% endif %}",
        _harmony,
        parallel=False,
    ),
}

"""A command line that was written for vLLM."""

import shlex

import pytest
from typer.testing import CliRunner

from kvrelay.cli import up
from kvrelay.cli.main import app
from kvrelay.cli.options import environment
from kvrelay.runtime.errors import StartupError
from kvrelay.runtime.settings import FrontendSettings


@pytest.fixture
def run(monkeypatch):
    """Gives the settings and the idle flags with which a cluster would start."""
    started = []
    monkeypatch.setattr(up, "run_cluster", lambda *given: started.append(given))
    monkeypatch.delenv("KVRELAY_MODEL", raising=False)

    def run(line):
        result = CliRunner().invoke(app, shlex.split(line), catch_exceptions=False)
        if result.exit_code:
            raise StartupError(result.output)
        return started.pop()

    return run


def test_a_pasted_line_equals_the_same_in_our_own_words(run):
    pasted, idle = run(
        "serve org/model -tp 2 --max-model-len 32k --dtype half --served-model-name a b "
        "--enable-prefix-caching --enable-auto-tool-choice --tool-call-parser hermes "
        "--gpu_memory_utilization=0.8 --allowed-origins '[\"*\"]' --generation-config auto "
        "-q fp8 --kv-cache-dtype fp8_e4m3 "
        "--load-format auto -pp 1 -O3 --no-enable-chunked-prefill --api-key -k --enforce-eager"
    )
    own, none = run(
        "up --model org/model --tensor-parallel-size 2 --max-model-len 32000 --dtype float16 "
        "--served-model-name a --served-model-name b --gpu-memory-utilization 0.8 "
        "--quantization fp8 --kv-cache-dtype fp8 "
        "--allowed-origins * --generation-config --api-key=-k --enforce-eager"
    )
    assert (pasted, none) == (own, [])
    assert (own.model_names, own.api_key, own.generation_config) == (("a", "b"), ["-k"], True)
    assert idle == [
        *("--enable-prefix-caching", "--enable-auto-tool-choice", "--tool-call-parser"),
        *("--pipeline-parallel-size", "--compilation-config", "--no-enable-chunked-prefill"),
    ]


def test_kv_offloading_is_the_host_tier(run):
    settings, idle = run("serve org/model --kv-offloading-size 8 --kv-offloading-backend native")
    assert (settings.host_cache_gb, idle) == (8, ["--kv-offloading-backend"])


@pytest.mark.parametrize(("method", "model"), [("draft_model", "org/small"), ("eagle3", None)])
def test_only_a_whole_model_is_taken_from_a_speculative_config(run, method, model):
    settings, idle = run(f"""serve -sc '{{"method": "{method}", "model": "org/small"}}' org/big""")
    assert (settings.model, settings.draft_model, bool(idle)) == ("org/big", model, not model)


@pytest.mark.parametrize("names", [("a,b",), ("a, b", "c")])
def test_a_comma_is_part_of_a_name_all_the_way_to_the_frontend(run, monkeypatch, names):
    settings, _ = run("up " + shlex.join(f"--served-model-name={name}" for name in names))
    variable = "KVRELAY_SERVED_MODEL_NAME"
    value = environment(settings, FrontendSettings)[variable]
    monkeypatch.setenv(variable, value)
    assert value == "\n".join(names)
    assert settings.model_names == FrontendSettings().model_names == names


def test_a_later_model_flag_overrides_an_earlier_one(run):
    assert run("up --model a --model b")[0].model == "b"


@pytest.mark.parametrize(
    ("given", "tokens"),
    [("32K", 32768), ("25.6k", 25600), ("1M", 2**20), ("auto", None), ("-1", None)],
)
def test_lengths(run, given, tokens):
    settings, _ = run(f"up --max-model-len {given} org/model")
    assert (settings.max_model_len, settings.model) == (tokens, "org/model")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("serve m --rope-scaling {}", "--rope-scaling is not supported"),
        ("serve m --hf-overrides.rope_theta 1", "--hf-overrides is not supported"),
        ("serve m --enable-lora", "--enable-lora is not supported"),
        ("serve m -pp 2", "--pipeline-parallel-size is not supported"),
        ("serve m --generation-config=folder", "--generation-config"),
        ("serve m --never-heard-of-it 1", "never-heard-of-it"),
        ("serve m --max-model-len 32x", "--max-model-len"),
        ("serve m --allowed-origins example.com", "--allowed-origins"),
        ("serve m --model n", "one model"),
        ("serve --api-key key m", "name the model before it"),
    ],
)
def test_what_would_change_an_answer_or_is_unclear_is_refused_by_name(run, line, words):
    with pytest.raises(StartupError, match=words):
        run(line)

"""Starting and stopping, and the one line that says why not."""

import contextlib
import itertools
import shlex
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from harness.cluster import KVRELAY, Cluster, Endpoint, Service, has_ended
from harness.ports import free_port
from harness.requests import SAMPLED, prompt
from harness.streams import Stream, answer_of
from harness.waiting import wait_until
from kvrelay.cli.settings import LocalSettings
from kvrelay.runtime.errors import StartupError
from kvrelay.runtime.http import listen
from tests.support.tiers import exhaustive

HOST = "127.0.0.1"


def cause(tmp_path, command, **options):
    """Run a command that must fail, and return its one line of explanation."""
    service = Service(command, tmp_path / "log", **{"port": free_port()} | options)
    try:
        assert service.process.wait(120) == 1
    finally:
        service.kill()
    assert "Traceback" not in service.log
    (line,) = [line for line in service.log.splitlines() if line.startswith("kvrelay: ")]
    return line


def two_free_ports():
    """The first of two in a row, below the range from which the kernel hands ports out."""
    for port in range(21000, 22000, 2):
        with contextlib.suppress(StartupError), listen(HOST, port), listen(HOST, port + 1):
            return port
    raise AssertionError("no free ports")


def all_ended(processes):
    return all(map(has_ended, processes))


@pytest.mark.parametrize(
    ("command", "options", "words"),
    [
        ("up", {"model": "/no/such/model"}, "/no/such/model does not exist"),
        ("up", {"model": "no/model", "env": {"HF_HUB_OFFLINE": "1"}}, "no/model"),
        ("up", {"max_model_len": 10**6}, "--max-model-len"),
        exhaustive("up", {"kv_blocks": 10**9}, "memory"),
        ("up", {"host_cache_gb": 10**5}, "for each worker, and so 200000 GB in all"),
        ("up", {"prefill": "two"}, "--prefill"),
        ("up", {"env": {"KVRELAY_BLOCK_SIZE": "0"}}, "KVRELAY_BLOCK_SIZE"),
        ("up", {"redis_url": "no-scheme"}, "--redis-url must look like"),
        ("up", {"device": "cuda", "env": {"CUDA_VISIBLE_DEVICES": ""}}, "no GPU is visible"),
        ("up", {"decode": 3, "max_decode": 2}, "3 is above --max-decode, which is 2"),
        ("up", {"prefill": 0, "disaggregate": "always"}, "needs a prefill worker"),
        exhaustive("up", {"min_prefill": 0, "autoscale": True}, "--min-prefill 0"),
        ("frontend", {}, "--redis-url or --worker-address"),
        ("decode", {"host": "0.0.0.0"}, "--cluster-secret"),
    ],
)
def test_a_bad_start_names_its_cause(tmp_path, tiny_model, command, options, words):
    assert words in cause(tmp_path, command, **{"model": tiny_model} | options)


@pytest.mark.parametrize("command", [exhaustive("up"), "frontend", "prefill"])
def test_an_unreachable_redis_is_named_without_its_password(tmp_path, tiny_model, command):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        line = cause(tmp_path, command, model=tiny_model, redis_url=f"redis://:hunter2@{address}")

    assert f"Redis at {address}" in line and "hunter2" not in line


def test_a_busy_port_is_named(tmp_path, tiny_model):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        line = cause(tmp_path, "up", model=tiny_model, port=port)

    assert line == f"kvrelay: cannot listen on 127.0.0.1:{port}: Address already in use"


def test_help_describes_every_option():
    environment = {"COLUMNS": "300", "LANG": "C.UTF-8"}
    text = subprocess.check_output([*KVRELAY, "up", "--help"], env=environment, text=True)

    for name, field in LocalSettings.model_fields.items():
        assert "--" + name.replace("_", "-") in text
        assert field.description


def test_the_printed_curl_line_works(smol):
    words = shlex.split(smol.service.wait_for_log(r"curl .*")[0])

    assert words[1] == f"{smol.url}/v1/completions"
    reply = smol.http.post(words[1], content=words[words.index("-d") + 1])
    assert reply.json()["usage"]["completion_tokens"] > 0


def test_up_restarts_its_children_and_sigterm_ends_them_after_the_streams(tmp_path, tiny_model):
    request = SAMPLED | {"prompt": prompt(50), "max_tokens": 1500}
    port = two_free_ports()
    with Cluster(tmp_path, model=tiny_model) as cluster:
        up = cluster.up(frontends=2, port=port)
        expected = answer_of(Endpoint(port + 1).complete(**request))
        supervisor = psutil.Process(up.service.pid)
        first_children = supervisor.children()
        assert len(first_children) == 5

        for child in first_children:
            child.kill()
        wait_until(lambda: all_ended(first_children), "the children to die")
        up.wait_for_pools(prefill=1, decode=1)
        children = supervisor.children()
        with Stream(up, **request) as stream:
            up.service.send(signal.SIGTERM)
            assert stream.answer() == expected

        assert up.service.process.wait(60) == 0
        assert len(children) == 5 and all_ended(children)


@pytest.mark.exhaustive
def test_up_under_nohup_outlives_a_logout_and_a_death_before_its_last_worker_is_up(
    tmp_path, tiny_model
):
    with Cluster(tmp_path, model=tiny_model) as cluster:
        service = cluster.start("up", program=["nohup", *KVRELAY], port=free_port(), decode=2)
        endpoint = Endpoint(service.port)

        def decodes():
            children = psutil.Process(service.pid).children()
            found = [child for child in children if child.cmdline()[-1:] == ["decode"]]
            return len(found) == 2 and found

        serving, slow = wait_until(decodes, "both decode workers to start")
        slow.suspend()
        endpoint.wait_for_pools(prefill=1, decode=1)
        service.send(signal.SIGHUP)
        serving.kill()
        service.wait_for_log("restarting decode")
        slow.resume()

        service.wait_for_log("kvrelay is ready")
        endpoint.wait_for_pools(prefill=1, decode=2)


@pytest.mark.parametrize("number", [exhaustive(signal.SIGINT), signal.SIGKILL])
def test_with_no_redis_up_runs_embedded_and_leaves_nothing_behind(tmp_path, tiny_model, number):
    # The same interpreter, seen through a folder that has no redis-server in it.
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/python").symlink_to(sys.executable)
    for name in ("lib", "pyvenv.cfg"):
        (tmp_path / name).symlink_to(Path(sys.prefix, name))
    program = [tmp_path / "bin/python", *KVRELAY[1:]]

    with Cluster(tmp_path, model=tiny_model, env={"PATH": "", "TMPDIR": str(tmp_path)}) as cluster:
        up = cluster.up(program=program)
        answer = up.complete(prompt=prompt(50), **SAMPLED)
        assert "running embedded" in up.service.log
        assert up.record(answer["id"])["state"] == "done"
        children = psutil.Process(up.service.pid).children()
        assert len(children) == 3
        if number == signal.SIGINT:
            subprocess.run([*KVRELAY, "scale", "--url", up.url, "--decode", "2"], check=True)
            up.wait_for_pools(prefill=1, decode=2)
            children = psutil.Process(up.service.pid).children()

        up.service.send(number)
        wait_until(lambda: all_ended(children), "the children to end")


@pytest.mark.parametrize("command", ["up", exhaustive("frontend")])
def test_signals_that_keep_coming_do_not_cut_the_exit_short(tmp_path, tiny_model, command):
    folder = tmp_path / "temporary"
    folder.mkdir()
    numbers = itertools.cycle([signal.SIGINT, signal.SIGTERM])

    with Cluster(tmp_path, model=tiny_model, env={"TMPDIR": str(folder)}) as cluster:
        if command == "up":
            service = cluster.up(prefill=0).service
        else:
            service = cluster.frontend(worker_address=f"tcp://{HOST}:{free_port()}").service

        def ended():
            service.send(next(numbers))
            return service.process.poll() is not None

        wait_until(ended, f"kvrelay {command} to end")

    assert service.process.returncode == 0
    assert not list(folder.glob("kvrelay-*"))

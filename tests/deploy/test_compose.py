"""The compose files, and the monitoring that they and the chart share."""

import json
import shutil
from pathlib import Path

import pytest
import yaml

from tests.deploy import compose, image, options
from tests.deploy.chart import CHART
from tests.deploy.tools import run

OURS = ("frontend", "prefill", "decode")
GPU = ("-f", "docker-compose.yml", "-f", "docker-compose.gpu.yml")


@pytest.fixture
def project(tmp_path):
    return compose.project(tmp_path / "project")


def settings(services, name):
    return options.parse(name, services[name]["environment"])


def published(services):
    return {
        (name, port["host_ip"], int(port["published"]))
        for name, service in services.items()
        for port in service.get("ports", [])
    }


def test_with_no_input_only_the_frontend_is_published_and_only_on_loopback(project):
    services = compose.services(project)
    assert services.keys() == {"redis", *OURS}
    assert published(services) == {("frontend", "127.0.0.1", 8000)}
    assert all(service["healthcheck"]["test"] for service in services.values())
    for name in OURS:
        assert settings(services, name).allow_insecure
        (volume,) = services[name]["volumes"]
        assert volume["source"] == "cache"
        home = image.environment(services[name]["build"]["target"])["HF_HOME"]
        assert Path(home).is_relative_to(volume["target"])


def test_options_come_from_the_shell_and_from_a_dot_env_file(project):
    lines = [
        "KVRELAY_PORT=9000",
        "KVRELAY_BLOCK_SIZE=32",
        "KVRELAY_API_KEY=key",
        "KVRELAY_THREADS=7",
    ]
    (project / ".env").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    services = compose.services(project, KVRELAY_MODEL="some/model", KVRELAY_HOST="0.0.0.0")
    assert published(services) == {("frontend", "0.0.0.0", 9000)}
    assert settings(services, "frontend").api_key == ["key"]
    decode = settings(services, "decode")
    assert (decode.block_size, decode.threads) == (32, 7)
    for name in OURS:
        assert (settings(services, name).model, settings(services, name).port) == (
            "some/model",
            8000,
        )


@pytest.mark.parametrize(
    ("env", "drain_s", "grace"),
    [({}, 120, "2m15s"), ({"KVRELAY_DRAIN_TIMEOUT_S": "600"}, 600, "10m15s")],
)
def test_the_grace_period_follows_the_drain(project, env, drain_s, grace):
    services = compose.services(project, **env)
    for name in OURS:
        assert settings(services, name).drain_timeout_s == drain_s
        assert services[name]["stop_grace_period"] == grace


def test_the_gpu_override_gives_each_pool_its_own_gpus(project):
    services = compose.services(project, *GPU)
    assert [services[name]["build"]["target"] for name in OURS] == ["cpu", "cuda", "cuda"]
    assert [settings(services, name).device for name in OURS[1:]] == ["cuda:0", "cuda:1"]
    (device,) = services["decode"]["deploy"]["resources"]["reservations"]["devices"]
    assert device["capabilities"] == ["gpu"]


@pytest.mark.parametrize(
    ("env", "sizes", "decode_device"),
    [
        ({"KVRELAY_PREFILL_TENSOR_PARALLEL_SIZE": "2"}, (2, 1), "cuda:2"),
        ({"KVRELAY_TENSOR_PARALLEL_SIZE": "4"}, (4, 4), "cuda:4"),
        ({"KVRELAY_DECODE_TENSOR_PARALLEL_SIZE": "2", "DECODE_GPU": "0"}, (1, 2), "cuda:0"),
    ],
)
def test_decodes_gpus_follow_prefills_unless_they_are_named(project, env, sizes, decode_device):
    services = compose.services(project, *GPU, **env)
    prefill, decode = settings(services, "prefill"), settings(services, "decode")
    assert (prefill.tensor_parallel_size, decode.tensor_parallel_size) == sizes
    assert decode.device == decode_device


def mounted_files(service):
    return {v["target"]: Path(v["source"]) for v in service["volumes"] if v["type"] == "bind"}


def test_prometheus_accepts_its_files_and_scrapes_every_service(project, tmp_path):
    services = compose.services(project, "--profile", "monitoring")
    assert {address for _, address, _ in published(services)} == {"127.0.0.1"}
    for target, source in mounted_files(services["prometheus"]).items():
        shutil.copy(source, tmp_path / Path(target).relative_to("/etc/prometheus"))
    assert "1 rule files found" in run("promtool", "check", "config", tmp_path / "prometheus.yml")
    (job,) = yaml.safe_load((tmp_path / "prometheus.yml").read_text())["scrape_configs"]
    targets = {(name, each["port"]) for each in job["dns_sd_configs"] for name in each["names"]}
    assert targets == {(name, settings(services, name).port) for name in OURS}


def test_grafana_finds_the_dashboard_and_prometheus(project):
    services = compose.services(project, "--profile", "monitoring")
    files = mounted_files(services["grafana"])

    def provisioned(kind):
        return yaml.safe_load(files[f"/etc/grafana/provisioning/{kind}/kvrelay.yml"].read_text())

    folder = provisioned("dashboards")["providers"][0]["options"]["path"]
    assert json.loads(files[f"{folder}/kvrelay.json"].read_text())["panels"]
    port = services["prometheus"]["ports"][0]["target"]
    assert provisioned("datasources")["datasources"][0]["url"] == f"http://prometheus:{port}"


def test_promtool_accepts_the_alert_rules():
    run("promtool", "check", "rules", CHART / "files/alerts.yaml")

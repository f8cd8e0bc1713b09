"""The compose file's and the chart's commands and environments, run without a container engine."""

import dataclasses

import pytest

from harness.cluster import Endpoint
from tests.deploy import chart, compose
from tests.deploy.answers import check_cluster
from tests.deploy.containers import Loopback, Namespaces
from tests.support.tiers import exhaustive

PATIENT = {"KVRELAY_HEARTBEAT_TIMEOUT_S": "10"}
"""Every prompt is to be handed over, so a busy machine must not make a worker seem lost."""


@pytest.mark.parametrize(
    ("engine_type", "prefill", "decode"), [(Loopback, 1, 1), exhaustive(Namespaces, 2, 3)]
)
def test_the_compose_services_form_a_cluster(tmp_path, model, engine_type, prefill, decode):
    services = compose.services(compose.project(tmp_path / "project"), KVRELAY_MODEL=model)

    def check_health(running):
        kind, *command = services[running.container.name]["healthcheck"]["test"]
        assert kind == "CMD"
        return running.exec(command)

    with engine_type(tmp_path, PATIENT) as engine:

        def start(name):
            return engine.start(compose.container(name, services[name]))

        redis = start("redis")
        redis.wait_for(lambda: "Ready to accept" in redis.log, "the start")
        frontend = start("frontend")
        workers = [start("prefill") for _ in range(prefill)]
        frontend.wait_for_probe("/health")
        unhealthy = check_health(frontend)
        assert unhealthy.returncode == 1
        assert "worker is ready" in unhealthy.stderr

        workers += [start("decode") for _ in range(decode)]
        for running in workers:
            running.wait_for_probe("/ready")
        check_cluster(Endpoint(frontend.port, host=frontend.address), prefill, decode)
        for running in (frontend, *workers):
            assert check_health(running).returncode == 0


@pytest.mark.parametrize("engine_type", [exhaustive(Loopback), Namespaces])
def test_the_charts_pods_form_a_cluster_that_passes_helm_test(tmp_path, model, engine_type):
    objects = chart.render("-f", chart.EXAMPLES["cpu"], model={"name": model, "servedName": "tiny"})
    with engine_type(tmp_path, PATIENT) as engine:
        engine.start(objects.container("redis"))
        (waiting,) = objects.init_containers("frontend")
        engine.start(waiting).wait_for_success()
        pods = {
            name: engine.start(objects.container(name))
            for name in ("frontend", "prefill", "decode")
        }
        for name, running in pods.items():
            for kind in ("startupProbe", "readinessProbe", "livenessProbe"):
                probe = objects.main(name)[kind]["httpGet"]
                assert probe["port"] == objects.main(name)["ports"][0]["name"]
                running.wait_for_probe(probe["path"])

        frontend = pods["frontend"]
        check_cluster(Endpoint(frontend.port, objects.secrets["admin-key"], frontend.address), 1, 1)

        test = objects.container("test")
        passing = engine.start(test)
        passing.wait_for_success()
        assert "tiny answered" in passing.log
        failing = engine.start(dataclasses.replace(test, env=test.env | {"API_KEYS": "wrong"}))
        assert failing.process.wait(60) == 1
        assert "401" in failing.log

        if engine_type is Loopback:
            for running in pods.values():
                running.process.terminate()
            for running in pods.values():
                running.wait_for_success()

"""The compose cluster in real containers, on a machine that has a Docker engine."""

import secrets
import subprocess

import pytest
from testcontainers.compose import DockerCompose

from harness.cluster import Endpoint
from harness.ports import free_port
from harness.redis_server import docker_answers
from tests.deploy.answers import check_cluster
from tests.deploy.tools import ROOT


@pytest.mark.timeout(2400)
def test_the_compose_cluster_answers_and_scales(monkeypatch):
    if not docker_answers():
        pytest.skip("no Docker engine answers")
    port, key = free_port(), secrets.token_hex(8)
    variables = {
        # The end of the test deletes this project's volumes, so it must not be the user's own.
        "COMPOSE_PROJECT_NAME": f"kvrelay-test-{secrets.token_hex(4)}",
        "KVRELAY_HOST": "127.0.0.1",
        "KVRELAY_PORT": port,
        "KVRELAY_ADMIN_KEY": key,
        "KVRELAY_CLUSTER_SECRET": secrets.token_hex(16),
        "KVRELAY_THREADS": 1,
        "KVRELAY_KV_BLOCKS": 256,
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))

    with DockerCompose(ROOT, "docker-compose.yml", build=True, wait=False) as cluster:

        def compose(*words):
            subprocess.run([*cluster.docker_compose_command(), *words], cwd=ROOT, check=True)

        try:
            endpoint = Endpoint(port, key)
            for prefill, decode in ((1, 1), (2, 3)):
                sizes = ("--scale", f"prefill={prefill}", "--scale", f"decode={decode}")
                compose("up", "--wait", "--wait-timeout", "600", "--no-recreate", *sizes)
                check_cluster(endpoint, prefill, decode)
            assert cluster.exec_in_container(["id", "-u"], "frontend")[0].strip() == "10001"

            compose("stop")
            stopped = cluster.get_containers(include_all=True)
            assert [container.ExitCode for container in stopped] == [0] * 7
        finally:
            compose("logs", "--tail", "100")
            compose("down", "--volumes", "--rmi", "local")

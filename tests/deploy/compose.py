"""The compose files, as Compose itself reads them."""

import json

from tests.deploy import image
from tests.deploy.containers import Container
from tests.deploy.tools import ROOT, run

_REDIS_USER, _REDIS_PORT = 999, 6379


def project(folder):
    """A checkout that has no .env file or override of the user's."""
    folder.mkdir()
    for name in ("docker-compose.yml", "docker-compose.gpu.yml"):
        (folder / name).write_text((ROOT / name).read_text())
    for name in ("deploy", "charts"):
        (folder / name).symlink_to(ROOT / name)
    return folder


def services(folder, *options, **env):
    output = run("docker-compose", *options, "config", "--format", "json", cwd=folder, env=env)
    return json.loads(output)["services"]


def container(name, service):
    env = {key: value for key, value in service["environment"].items() if value is not None}
    volumes = {volume["target"]: volume["source"] for volume in service["volumes"]}
    volumes |= {mount.partition(":")[0]: None for mount in service.get("tmpfs", [])}
    if "build" not in service:
        return Container(name, service["command"], env, _REDIS_USER, volumes, _REDIS_PORT, name)
    target = service["build"]["target"]
    command = image.entrypoint(target) + service["command"]
    env = image.environment(target) | env
    return Container(
        name, command, env, image.user(target), volumes, int(env["KVRELAY_PORT"]), name
    )

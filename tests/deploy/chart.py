"""The Helm chart's objects, and the containers that a kubelet would make of them."""

import base64
import json
import re

import yaml

from tests.deploy import image
from tests.deploy.containers import OWN_ADDRESS, Container
from tests.deploy.tools import ROOT, run

CHART = ROOT / "charts/kvrelay"
EXAMPLES = {path.stem: path for path in sorted((CHART / "examples").glob("*.yaml"))}
_FIELDS = {"status.podIP": OWN_ADDRESS, "spec.nodeName": "node-1"}


class _Loader(yaml.SafeLoader):
    """Refuses a key that is given twice, of which the usual loader keeps the last."""

    def construct_mapping(self, node, deep=False):
        keys = [key.value for key, _ in node.value]
        assert len(keys) == len(set(keys)), f"a key is repeated among {keys}"
        return super().construct_mapping(node, deep)


def render(*options, release="kvrelay", **values):
    output = run("helm", "template", release, CHART, *options, "-f", "-", input=json.dumps(values))
    return Objects([found for found in yaml.load_all(output, _Loader) if found])


def matches(selector, labels):
    assert all(each["operator"] == "In" for each in selector.get("matchExpressions", []))
    return selector.get("matchLabels", {}).items() <= labels.items() and all(
        labels.get(each["key"]) in each["values"] for each in selector.get("matchExpressions", [])
    )


class Objects(list):
    def of(self, kind):
        """By component."""
        return {
            each["metadata"]["labels"]["app.kubernetes.io/component"]: each
            for each in self
            if each["kind"] == kind
        }

    @property
    def pods(self):
        owners = self.of("Deployment") | self.of("StatefulSet")
        return {name: owner["spec"]["template"] for name, owner in owners.items()} | self.of("Pod")

    @property
    def secrets(self):
        data = self.of("Secret")["secrets"]["data"]
        return {key: base64.b64decode(value).decode() for key, value in data.items()}

    def main(self, component):
        (spec,) = self.pods[component]["spec"]["containers"]
        return spec

    def env(self, component):
        return self._env(self.main(component))

    def container(self, component):
        return self._container(component, self.main(component))

    def init_containers(self, component):
        specs = self.pods[component]["spec"].get("initContainers", [])
        return [self._container(component, spec) for spec in specs]

    def _container(self, component, spec):
        pod, env = self.pods[component], self._env(spec)
        command = spec.get("command", image.entrypoint("cpu")) + spec.get("args", [])
        ports = {port["name"]: port["containerPort"] for port in spec.get("ports", [])}
        service = None
        for each in self.of("Service").values():
            (offered,) = each["spec"]["ports"]
            selector = {"matchLabels": each["spec"]["selector"]}
            if ports and matches(selector, pod["metadata"]["labels"]):
                assert ports[offered["targetPort"]] == offered["port"], "no proxy maps ports here"
                service = each["metadata"]["name"]
        return Container(
            name=spec["name"],
            command=[_expand(word, env) for word in command],
            env=(image.environment("cpu") if spec["image"].startswith("kvrelay:") else {}) | env,
            user=pod["spec"]["securityContext"]["runAsUser"],
            volumes=dict.fromkeys(mount["mountPath"] for mount in spec.get("volumeMounts", [])),
            port=next(iter(ports.values()), None),
            service=service,
        )

    def _env(self, spec):
        env = {}
        for variable in spec["env"]:
            name, source = variable["name"], variable.get("valueFrom", {})
            assert name not in env, f"{name} is set twice"
            if "fieldRef" in source:
                env[name] = _FIELDS[source["fieldRef"]["fieldPath"]]
            elif reference := source.get("secretKeyRef"):
                assert reference["name"] == self.of("Secret")["secrets"]["metadata"]["name"]
                if reference["key"] in self.secrets or not reference.get("optional"):
                    env[name] = self.secrets[reference["key"]]
            else:
                env[name] = _expand(variable["value"], env)
        return env


def _expand(text, env):
    """$(NAME) sees only the variables that come before it."""
    return re.sub(r"\$\((\w+)\)", lambda match: env[match[1]], text)

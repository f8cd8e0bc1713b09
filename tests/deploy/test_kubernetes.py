"""The chart and the operator against a real API server."""

import asyncio
import dataclasses
import json
import secrets
import subprocess

import pytest
from kubernetes.config import incluster_config

from harness.cluster import KVRELAY
from harness.waiting import wait_until
from kvrelay.operator import kubernetes
from tests.deploy.chart import CHART, EXAMPLES, Objects, render
from tests.deploy.containers import Loopback
from tests.deploy.control_plane import ControlPlane
from tests.deploy.tools import ROOT, attempt, run

POOLS = ("prefill", "decode")


class Release:
    """The chart under the name kvrelay, in a namespace of its own."""

    def __init__(self, plane):
        self.plane, self.namespace = plane, f"test-{secrets.token_hex(3)}"
        self.kubectl("create", "namespace", self.namespace)

    def kubectl(self, *words, **options):
        return run("kubectl", "-n", self.namespace, *words, env=self.plane.env, **options)

    def helm(self, verb, *words, call=run):
        chart = [] if verb == "rollback" else [CHART]
        return call(
            "helm", "-n", self.namespace, verb, "kvrelay", *chart, *words, env=self.plane.env
        )

    def get(self, kinds):
        return Objects(json.loads(self.kubectl("get", kinds, "-o", "json"))["items"])

    def objects(self):
        found = self.get("deployments,statefulsets,services,secrets")
        return Objects(each for each in found if not each.get("type", "").startswith("helm.sh/"))

    def sizes(self):
        deployments = self.get("deployments").of("Deployment")
        return [deployments[pool]["spec"]["replicas"] for pool in POOLS]

    def wait_for_pods(self, **counts):
        def reached():
            found = [component(pod) for pod in self.get("pods")]
            return all(found.count(name) == count for name, count in counts.items())

        wait_until(reached, f"the pods {counts}")


def component(pod):
    return pod["metadata"]["labels"]["app.kubernetes.io/component"]


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    with ControlPlane(tmp_path_factory.mktemp("control-plane")) as plane:
        yield plane


@pytest.fixture
def release(plane):
    return Release(plane)


def test_the_operator_scales_each_pool_and_an_upgrade_keeps_the_sizes(release, model, tmp_path):
    release.kubectl(
        "label", "namespace", release.namespace, "pod-security.kubernetes.io/enforce=restricted"
    )
    release.helm("install", "--set", f"model.name={model}")
    release.wait_for_pods(frontend=2, prefill=1, decode=1, operator=1, redis=1)

    objects = release.objects()
    account = objects.pods["operator"]["spec"]["serviceAccountName"]
    kubeconfig = release.plane.kubeconfig(
        account, release.kubectl("create", "token", account).strip()
    )
    with Loopback(tmp_path) as engine:
        engine.start(objects.container("redis"))
        engine.start(objects.init_containers("operator")[0]).wait_for_success()
        frontend = engine.start(objects.container("frontend"))
        pod = objects.container("operator")
        operator = engine.start(dataclasses.replace(pod, env=pod.env | {"KUBECONFIG": kubeconfig}))
        for name, running in (("frontend", frontend), ("operator", operator)):
            running.wait_for_probe(objects.main(name)["readinessProbe"]["httpGet"]["path"])

        def scale(*words):
            env = {"KVRELAY_ADMIN_KEY": objects.secrets["admin-key"]}
            subprocess.run([*KVRELAY, "scale", "--url", frontend.url, *words], env=env, check=True)

        scale("--prefill", "2", "--decode", "4")
        release.wait_for_pods(prefill=2, decode=4)
        release.kubectl("scale", "deployment/kvrelay-prefill", "--replicas", "3")
        scale("--decode", "2")
        release.wait_for_pods(prefill=3, decode=2)

        release.helm("upgrade", "--reuse-values", "--set", "drainSeconds=60")
        assert release.objects().env("decode")["KVRELAY_DRAIN_TIMEOUT_S"] == "60"
        assert release.sizes() == [3, 2]
        release.helm("rollback", "1")
        assert release.sizes() == [3, 2]

    for words in (
        ("scale", "deployment/kvrelay-frontend", "--replicas", "3"),
        ("set", "image", "deployment/kvrelay-decode", "decode=other"),
        ("get", "secret", "kvrelay-secrets"),
    ):
        env = release.plane.env | {"KUBECONFIG": kubeconfig}
        assert "orbidden" in attempt("kubectl", "-n", release.namespace, *words, env=env).stderr


def test_in_a_pod_the_operator_takes_the_mounted_token_and_namespace(
    release, tmp_path, monkeypatch
):
    release.helm("install")
    (tmp_path / "token").write_text(release.kubectl("create", "token", "kvrelay-operator").strip())
    (tmp_path / "namespace").write_text(release.namespace)
    monkeypatch.setattr(incluster_config, "SERVICE_TOKEN_FILENAME", str(tmp_path / "token"))
    monkeypatch.setattr(incluster_config, "SERVICE_CERT_FILENAME", str(release.plane.certificate))
    monkeypatch.setattr(kubernetes, "_OWN_NAMESPACE", tmp_path / "namespace")
    monkeypatch.delenv("KUBECONFIG", raising=False)
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(release.plane.port))

    driver = kubernetes.KubernetesDriver({pool: f"kvrelay-{pool}" for pool in POOLS}, None)
    asyncio.run(driver.resize({"decode": 3}))
    assert asyncio.run(driver.sizes()) == {"prefill": 1, "decode": 3}


@pytest.mark.exhaustive
def test_a_size_in_the_values_counts_only_when_it_changes(release):
    release.helm("install", "--set", "prefill.replicas=2,decode.replicas=3")
    assert release.sizes() == [2, 3]
    release.kubectl("scale", "deployment/kvrelay-decode", "--replicas", "5")
    release.helm("upgrade", "--set", "prefill.replicas=4,decode.replicas=3")
    assert release.sizes() == [4, 5]
    release.helm("upgrade", "--force-conflicts", "--set", "prefill.replicas=4,decode.replicas=2")
    assert release.sizes() == [4, 2]
    for _ in range(2):
        release.helm("upgrade", "--reset-values")
        assert release.sizes() == [4, 2]


def test_an_upgrade_keeps_the_secrets_and_restarts_only_the_readers_of_a_new_one(release):
    release.helm("install", "--set", "secrets.hubToken=token")
    before = release.objects()
    release.helm("upgrade", "--reset-values")
    after = release.objects()
    assert (after.secrets, after.pods) == (before.secrets, before.pods)

    release.helm("upgrade", "--set", "secrets.apiKey=new")
    after = release.objects()
    assert after.secrets == before.secrets | {"api-key": "new"}
    assert [name for name, pod in after.pods.items() if pod != before.pods[name]] == ["frontend"]


@pytest.mark.exhaustive
def test_a_rollout_needs_no_spare_gpu(release):
    release.kubectl("create", "quota", "gpus", "--hard", "requests.nvidia.com/gpu=2")
    wait_until(lambda: release.get("quota")[0]["status"].get("used"), "the quota to be in force")
    release.helm("install")
    release.wait_for_pods(prefill=1, decode=1)
    release.helm("upgrade", "--set", "image.tag=next")

    def worker_images():
        pods = [pod for pod in release.get("pods") if component(pod) in POOLS]
        return [pod["spec"]["containers"][0]["image"] for pod in pods]

    wait_until(lambda: worker_images() == ["kvrelay:next"] * 2, "both workers to be replaced")


def test_the_api_server_accepts_the_examples_and_every_option(release):
    for values in (*EXAMPLES.values(), ROOT / "tests/deploy/everything.yaml"):
        # People name a release for its model, and 8b does not start with a letter.
        objects = render("-n", release.namespace, "-f", values, release=values.stem)
        # A pod is refused until the controller has made its namespace's default account.
        wait_until(lambda: release.get("serviceaccounts"), "the default service account")
        known = [each for each in objects if "monitoring.coreos.com" not in each["apiVersion"]]
        listing = json.dumps({"apiVersion": "v1", "kind": "List", "items": known})
        release.kubectl("create", "--dry-run=server", "--validate=strict", "-f", "-", input=listing)

"""What the chart renders."""

import functools
import json

import kubernetes_validate
import pytest
import yaml

from tests.deploy import options
from tests.deploy.chart import CHART, EXAMPLES, matches, render
from tests.deploy.tools import ROOT, attempt, run

VALUES = EXAMPLES | {
    "default": CHART / "values.yaml",
    "everything": ROOT / "tests/deploy/everything.yaml",
}
POOLS = ("prefill", "decode")
GPU = "nvidia.com/gpu"


@functools.cache
def rendered(name):
    return render("-f", VALUES[name])


def settings(objects, component):
    return options.parse(component, objects.env(component))


@pytest.mark.parametrize("name", VALUES)
def test_helm_lints_it(name):
    run("helm", "lint", "--strict", CHART, "-f", VALUES[name])


@pytest.mark.parametrize("name", ["default", "everything"])
def test_every_object_fits_kubernetes_strict_schema(name):
    for each in rendered(name):
        if not each["apiVersion"].startswith("monitoring.coreos.com/"):
            kubernetes_validate.validate(each, "1.34", strict=True)


@pytest.mark.parametrize("name", VALUES)
def test_every_service_accepts_its_variables_and_has_time_to_drain(name):
    objects = rendered(name)
    for component in options.SETTINGS:
        given, pod = settings(objects, component), objects.pods[component]["spec"]
        assert given.cluster_secret
        assert given.log_format == "json"
        assert pod["enableServiceLinks"] is False
        ports = {port["name"]: port["containerPort"] for port in objects.main(component)["ports"]}
        assert ports["http"] == given.port
        assert ports.get("control") == getattr(given, "control_port", None)
        if component != "operator":
            assert pod["terminationGracePeriodSeconds"] >= given.drain_timeout_s + 10


def test_the_schema_lists_every_option_that_the_chart_does_not_set_itself():
    schema = json.loads((CHART / "values.schema.json").read_text())
    sections = schema["properties"] | dict.fromkeys(POOLS, schema["definitions"]["pool"])
    anywhere = set()
    for component, known in options.SETTINGS.items():
        listed = set(sections[component]["properties"]["settings"]["propertyNames"]["enum"])
        assert listed <= known.model_fields.keys()
        unlisted = known.model_fields.keys() - listed - {"allow_insecure", "worker_address"}
        set_by_chart = {
            name.removeprefix("KVRELAY_").lower()
            for each in (component, "frontend")
            for name in rendered("everything").env(each)
        }
        assert unlisted <= set_by_chart, f"add the new options of {component} to values.schema.json"
        anywhere |= listed
    assert set(sections["settings"]["propertyNames"]["enum"]) == anywhere


@pytest.mark.parametrize(
    ("name", "gpus"),
    [("default", [1, 1]), ("cpu", [None, None]), ("70b", [4, 4]), ("everything", [2, 4])],
)
def test_a_worker_requests_a_gpu_for_each_rank(name, gpus):
    objects = rendered(name)
    operator = settings(objects, "operator")
    for pool, count in zip(POOLS, gpus, strict=True):
        assert objects.main(pool)["resources"].get("limits", {}).get(GPU) == count
        worker = settings(objects, pool)
        assert worker.device == ("cuda" if count else "cpu")
        assert worker.tensor_parallel_size == getattr(operator, f"{pool}_gpus") == (count or 1)
    assert GPU not in json.dumps(objects.pods["frontend"])


def test_values_reach_the_services_as_they_were_written():
    objects = rendered("everything")
    frontend, prefill, decode = (settings(objects, name) for name in ("frontend", *POOLS))
    assert (frontend.max_pending, frontend.api_key) == (2_000_000, ["first", "second"])
    assert (frontend.tenants["third"].weight, frontend.tenants["fourth"].name) == (3, "b")
    assert (prefill.refuse_tcp, decode.refuse_tcp) == (False, True)
    assert (prefill.gpu_memory_utilization, prefill.revision) == (0.85, "1234567")
    assert (decode.node, decode.drain_timeout_s) == ("node-1", 600)
    assert decode.redis_url == "rediss://:p%40ss@redis.example.com:6380/2"
    assert objects.env("decode").items() >= {
        ("HF_TOKEN", "hf_token"),
        ("UCX_IB_GID_INDEX", "3"),
        ("NCCL_DEBUG", "INFO"),
        ("OTEL_EXPORTER_OTLP_ENDPOINT", "http://collector:4318"),
    }
    assert [objects.of("Deployment")[pool]["spec"]["replicas"] for pool in POOLS] == [0, 3]
    assert objects.main("frontend")["image"] == "example.com/kvrelay:1.0-cpu"
    assert objects.main("decode")["image"] == "example.com/kvrelay:1.0"
    assert all(
        pod["spec"]["imagePullSecrets"] == [{"name": "pull"}] for pod in objects.pods.values()
    )
    assert not objects.of("StatefulSet")


def test_an_extra_variable_replaces_an_earlier_one_of_its_name():
    def variables(**values):
        return [{"name": name, "value": value} for name, value in values.items()]

    objects = render(
        ucx={"UCX_TLS": "tcp"},
        extraEnv=variables(HF_TOKEN="mine", NCCL_DEBUG="WARN"),
        decode={"extraEnv": variables(NCCL_DEBUG="INFO", RAIL="rc", UCX_TLS="$(RAIL),tcp")},
    )
    names = ("HF_TOKEN", "NCCL_DEBUG", "UCX_TLS")
    assert [objects.env("prefill")[name] for name in names] == ["mine", "WARN", "tcp"]
    assert [objects.env("decode")[name] for name in names] == ["mine", "INFO", "rc,tcp"]


def test_each_pool_has_its_own_placement():
    prefill, decode = (rendered("everything").pods[pool] for pool in POOLS)
    assert prefill["spec"]["nodeSelector"] == {"pool": "compute"}
    assert "nodeSelector" not in decode["spec"]
    assert [each["key"] for each in prefill["spec"]["tolerations"]] == ["spot", GPU]
    (near,) = prefill["spec"]["affinity"]["podAffinity"][
        "preferredDuringSchedulingIgnoredDuringExecution"
    ]
    assert matches(near["podAffinityTerm"]["labelSelector"], decode["metadata"]["labels"])
    assert decode["spec"]["affinity"].keys() == {"nodeAffinity"}


def test_rdma_and_nvlink_get_what_they_need():
    for pool in POOLS:
        rdma, nvlink = rendered("70b"), rendered("everything")
        assert rdma.main(pool)["resources"]["limits"]["rdma/ib"] == 1
        context = rdma.main(pool)["securityContext"]
        assert (context["capabilities"]["add"], context["runAsUser"]) == (["IPC_LOCK"], 0)
        assert "privileged" not in context
        memory = {"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": "16Gi"}}
        assert memory in rdma.pods[pool]["spec"]["volumes"]

        assert nvlink.pods[pool]["spec"].items() >= {("hostPID", True), ("hostIPC", True)}
        assert nvlink.main(pool)["securityContext"]["privileged"]
        assert nvlink.env(pool)["OWN_GPUS_FIRST"]


def test_the_host_tier_is_added_to_a_workers_memory():
    resources = {"requests": {"memory": "1500M"}, "limits": {"memory": 2 * 10**9}}
    objects = render(prefill={"hostCacheGb": 64}, decode={"hostCacheGb": 1, "resources": resources})

    assert [settings(objects, pool).host_cache_gb for pool in POOLS] == [64, 1]
    prefill, decode = (objects.main(pool)["resources"] for pool in POOLS)
    assert (prefill["requests"]["memory"], prefill["limits"].get("memory")) == ("69228Mi", None)
    assert (decode["requests"]["memory"], decode["limits"]["memory"]) == ("2385Mi", "2862Mi")


def admitted(objects, source, target, port):
    """Whether the network policies let a pod with the labels `source` reach `target`."""
    specs = [policy["spec"] for policy in objects.of("NetworkPolicy").values()]
    labels = objects.pods[target]["metadata"]["labels"]
    applying = [spec for spec in specs if matches(spec["podSelector"], labels)]
    return not applying or any(
        any(matches(peer.get("podSelector", {}), source) for peer in rule.get("from") or [{}])
        and port in [each["port"] for each in rule.get("ports") or [{"port": port}]]
        for spec in applying
        for rule in spec["ingress"]
    )


@pytest.mark.parametrize(
    ("name", "target", "port", "sources"),
    [
        ("default", "redis", 6379, {"frontend", "operator", *POOLS}),
        ("default", "prefill", 5555, {"frontend", "operator", *POOLS}),
        ("default", "decode", 5555, {"frontend", "operator", *POOLS}),
        ("default", "decode", 41234, {*POOLS}),
        ("default", "decode", 8000, "everyone"),
        ("default", "frontend", 8000, "everyone"),
        ("everything", "decode", 8000, {*POOLS}),
        ("everything", "operator", 8000, set()),
        ("everything", "frontend", 8000, {"gateway", "test"}),
    ],
)
def test_the_network_policies_admit_only_who_needs_a_port(name, target, port, sources):
    objects = rendered(name)
    pods = {component: pod["metadata"]["labels"] for component, pod in objects.pods.items()}
    pods["gateway"] = {"role": "gateway"}
    pods["another release"] = pods["prefill"] | {"app.kubernetes.io/instance": "other"}
    found = {source for source, labels in pods.items() if admitted(objects, labels, target, port)}
    assert found == (pods.keys() if sources == "everyone" else sources)


def selected(objects, selector):
    return {
        name for name, pod in objects.pods.items() if matches(selector, pod["metadata"]["labels"])
    }


def test_each_serving_component_has_a_disruption_budget():
    objects = rendered("default")
    budgets = objects.of("PodDisruptionBudget")
    for component in ("frontend", *POOLS):
        assert selected(objects, budgets[component]["spec"]["selector"]) == {component}


def test_monitoring_covers_every_service_and_carries_the_files_unchanged():
    objects = rendered("everything")
    service, monitor = objects.of("Service")["metrics"], objects.of("ServiceMonitor")["metrics"]
    assert monitor["metadata"]["labels"]["release"] == "prometheus"
    assert matches(monitor["spec"]["selector"], service["metadata"]["labels"])
    assert (
        selected(objects, {"matchLabels": service["spec"]["selector"]}) == options.SETTINGS.keys()
    )
    (endpoint,) = monitor["spec"]["endpoints"]
    assert endpoint["port"] == service["spec"]["ports"][0]["name"]
    assert "component" in [each["targetLabel"] for each in endpoint["relabelings"]]
    rules = yaml.safe_load((CHART / "files/alerts.yaml").read_text())
    assert objects.of("PrometheusRule")["alerts"]["spec"] == rules
    dashboard = objects.of("ConfigMap")["dashboard"]["data"]["kvrelay.json"]
    assert json.loads(dashboard) == json.loads((CHART / "files/dashboard.json").read_text())


def test_secrets_are_random_and_appear_only_in_the_secret():
    objects = rendered("default")
    values = [*objects.secrets.values(), *render().secrets.values()]
    assert len(set(values)) == len(values) == 8
    for objects in (rendered("default"), rendered("everything")):
        others = json.dumps([each for each in objects if each["kind"] != "Secret"])
        assert not [value for value in objects.secrets.values() if value in others]


def test_with_a_secret_of_ones_own_the_chart_renders_the_same_every_time():
    first, second = (render(secrets={"existingSecret": "mine"}) for _ in range(2))
    assert first == second
    assert not first.of("Secret")
    references = [
        each["valueFrom"] for each in first.main("frontend")["env"] if "valueFrom" in each
    ]
    assert {each["secretKeyRef"]["name"] for each in references} == {"mine"}


def test_what_is_turned_off_is_left_out():
    objects = render(
        operator={"enabled": False},
        networkPolicy={"enabled": False},
        podDisruptionBudget={"enabled": False},
        secrets={"requireKeys": False},
        redis={"persistence": {"enabled": False}},
        modelCache={"type": "claim", "existingClaim": "weights"},
    )
    assert {each["kind"] for each in objects} == {
        "Deployment",
        "StatefulSet",
        "Service",
        "Secret",
        "Pod",
    }
    assert not settings(objects, "frontend").api_key
    assert {"name": "data", "emptyDir": {}} in objects.pods["redis"]["spec"]["volumes"]
    cache = {"name": "cache", "persistentVolumeClaim": {"claimName": "weights"}}
    assert cache in objects.pods["decode"]["spec"]["volumes"]


def test_long_release_names_give_short_names_that_still_differ():
    names = [
        render(release="a" * 52 + end).of("StatefulSet")["redis"]["metadata"]["name"]
        for end in "xy"
    ]
    assert names[0] != names[1]
    assert len(names[0]) <= 52


@pytest.mark.parametrize(
    ("assignment", "cause"),
    [
        ("prefil.replicas=2", "prefil"),
        ("decode.replicas=-1", "replicas"),
        ("decode.tensorParallelSize=0", "tensorParallelSize"),
        ("decode.settings.kv_block=8", "kv_block"),
        ("frontend.settings.kv_blocks=8", "kv_blocks"),
        ("settings.api_key=visible", "api_key"),
        ("device=gpu", "device"),
        ("secrets.clusterSecret=short", "clusterSecret"),
        ("secrets.existingSecret=mine,secrets.apiKey=key", "belong in that Secret"),
        ("secrets.requireKeys=false,secrets.apiKey=key", "requireKeys=true"),
        ("redis.bundled=false", "needs redis.externalUrl"),
        ("redis.externalUrl=redis://elsewhere", "redis.bundled=false"),
        ("modelCache.existingClaim=weights", "modelCache.type=claim"),
        ("device=cpu,nvlink.enabled=true", "needs device=cuda"),
        ("operator.enabled=false,operator.autoscale=true", "needs operator.enabled"),
        (r"decode.resources.limits.nvidia\.com/gpu=2", "decode.tensorParallelSize"),
    ],
)
def test_a_mistake_in_the_values_is_refused_by_name(assignment, cause):
    result = attempt("helm", "template", CHART, "--set", assignment)
    assert result.returncode == 1
    assert cause in result.stderr


def test_extra_arguments_init_containers_and_an_account_reach_the_pods_that_they_are_for():
    objects = rendered("everything")
    pods = {name: objects.pods[name]["spec"] for name in options.SETTINGS}
    first = {name: [c["name"] for c in pod.get("initContainers", [])] for name, pod in pods.items()}
    account = objects.of("ServiceAccount")["serving"]["metadata"]

    words = ["frontend", "--pool-wait-s", "2000000", "--generation-config"]
    assert (objects.main("frontend")["args"], objects.main("decode")["args"]) == (words, ["decode"])
    assert first == {
        "frontend": ["fetch"],
        "prefill": ["fetch", "check"],
        "decode": ["fetch"],
        "operator": [],
    }
    assert account["annotations"] == {"example.com/role": "reader"}
    users = {name for name, pod in pods.items() if pod["serviceAccountName"] == account["name"]}
    assert users == {"frontend", *POOLS}
    assert "serviceAccountName" not in rendered("default").pods["decode"]["spec"]


def test_the_ingress_leads_to_the_frontends_and_by_default_only_to_the_api():
    objects = rendered("everything")
    named, any_host = objects.of("Ingress")["frontend"]["spec"]["rules"]
    (path,) = named["http"]["paths"]
    assert (named["host"], path["path"], "host" in any_host) == ("llm.example.com", "/v1", False)
    service = objects.of("Service")["frontend"]
    port = {"name": service["spec"]["ports"][0]["name"]}
    assert path["backend"]["service"] == {"name": service["metadata"]["name"], "port": port}
    assert not rendered("default").of("Ingress")

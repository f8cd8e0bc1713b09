"""The operator's process, with a real Redis and frontend, and a stand-in for the scale API."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from harness.http import get
from harness.ports import free_port
from harness.waiting import wait_until
from tests.cluster.test_scaling import kvrelay


class ScaleApi(BaseHTTPRequestHandler):
    def do_PATCH(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.patches.append((self.path.partition("?")[0], body))
        self.do_GET(body["spec"]["replicas"])

    def do_GET(self, size=None):
        name, replicas = self.path.split("/")[-2], self.server.replicas
        status, reply = 404, {"message": f'deployments.apps "{name}" not found'}
        if name in replicas:
            if size:
                replicas[name] = size
            # Kubernetes leaves a zero out.
            status, reply = 200, {"spec": {"replicas": replicas[name]} if replicas[name] else {}}
        self.send_response(status)
        self.send_header("content-type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def api():
    with ThreadingHTTPServer(("127.0.0.1", 0), ScaleApi) as server:
        server.replicas, server.patches = {"p": 1, "d": 1}, []
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def start_operator(cluster, api, tmp_path):
    address = f"http://127.0.0.1:{api.server_port}"
    kubeconfig = {
        "current-context": "c",
        "contexts": [{"name": "c", "context": {"cluster": "c", "namespace": "llm"}}],
        "clusters": [{"name": "c", "cluster": {"server": address}}],
    }
    (tmp_path / "kubeconfig").write_text(json.dumps(kubeconfig))
    usual = {"model": None, "prefill_deployment": "p", "decode_deployment": "d"}
    env = {"KUBECONFIG": str(tmp_path / "kubeconfig")}
    return lambda **options: cluster.start("operator", env=env, port=free_port(), **usual | options)


def test_scale_goes_through_the_operator_which_undoes_nothing(cluster, api, start_operator):
    def desired():
        return [pool["desired"] for pool in frontend.http.get("/pools").json()["pools"].values()]

    frontend = cluster.frontend()
    alone = kvrelay("scale", frontend, decode=3)
    assert alone.returncode == 1 and "Nothing is there to resize" in alone.stderr

    operator = start_operator(gpu_budget=8, decode_gpus=2)
    operator.wait_for_log("ready with probes")
    assert "decode: 3 desired" in kvrelay("scale", frontend, decode=3).stdout
    over = frontend.http.put("/pools", json={"prefill": 3})
    assert over.status_code == 409 and "9 GPUs" in over.json()["error"]["message"]

    api.replicas["d"] = 0  # As `kubectl scale` would.
    wait_until(lambda: desired() == [1, 0], "the operator to see the new size")
    metrics = get(f"http://127.0.0.1:{operator.port}/metrics").text
    assert 'kvrelay_operator_resizes_total{pool="decode"} 1.0' in metrics

    del api.replicas["p"]
    broken = frontend.http.put("/pools", json={"prefill": 2})
    assert broken.status_code == 409 and "llm/p" in broken.json()["error"]["message"]
    ready = f"http://127.0.0.1:{operator.port}/ready"
    wait_until(lambda: get(ready).status_code == 503, "it to be unready")

    operator.process.terminate()
    assert operator.process.wait(60) == 0
    assert desired() == [None, None]
    path = "/apis/apps/v1/namespaces/llm/deployments/d/scale"
    assert api.patches == [(path, {"spec": {"replicas": 3}})]


def test_a_missing_deployment_is_named(start_operator):
    operator = start_operator(decode_deployment="typo")

    assert operator.process.wait(90) == 1
    assert operator.log.splitlines() == [
        'kvrelay: cannot read the size of Deployment llm/typo: deployments.apps "typo" not found'
    ]

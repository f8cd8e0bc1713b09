"""A real etcd, API server and controllers on loopback. With no node, pods stay Pending."""

import contextlib
import json
import secrets
import subprocess

from harness.ports import free_port
from harness.waiting import wait_until
from tests.deploy.tools import attempt, run, tool

_CONTROLLERS = "deployment,replicaset,statefulset,serviceaccount,resourcequota"


class ControlPlane(contextlib.AbstractContextManager):
    def __init__(self, folder):
        self._folder, self._processes = folder, {}
        self.port = free_port()
        self.certificate = folder / "certificates/apiserver.crt"
        self._admin_token = secrets.token_hex(16)
        self.env = {"KUBECONFIG": self.kubeconfig("admin", self._admin_token), "HOME": str(folder)}

    def __enter__(self):
        try:
            self._start_all()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *error):
        for process in reversed(self._processes.values()):
            process.kill()
            process.wait()

    def kubeconfig(self, user, token):
        server = {
            "server": f"https://127.0.0.1:{self.port}",
            "certificate-authority": str(self.certificate),
        }
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "local", "cluster": server}],
            "users": [{"name": user, "user": {"token": token}}],
            "contexts": [{"name": "local", "context": {"cluster": "local", "user": user}}],
            "current-context": "local",
        }
        path = self._folder / f"{user}.kubeconfig"
        path.touch(0o600)
        path.write_text(json.dumps(config))
        return str(path)

    def _start_all(self):
        clients, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        run("openssl", "genrsa", "-out", self._folder / "accounts.key", "2048")
        (self._folder / "tokens.csv").write_text(f"{self._admin_token},admin,1,system:masters\n")
        self._start(
            "etcd",
            data_dir="etcd",
            listen_client_urls=clients,
            advertise_client_urls=clients,
            listen_peer_urls=peers,
            initial_advertise_peer_urls=peers,
            initial_cluster=f"default={peers}",
        )
        self._start(
            "kube-apiserver",
            etcd_servers=clients,
            bind_address="127.0.0.1",
            advertise_address="127.0.0.1",
            secure_port=self.port,
            endpoint_reconciler_type="none",
            cert_dir="certificates",
            token_auth_file="tokens.csv",
            authorization_mode="RBAC",
            allow_privileged="true",
            service_account_key_file="accounts.key",
            service_account_signing_key_file="accounts.key",
            service_account_issuer=f"https://127.0.0.1:{self.port}",
            service_cluster_ip_range="10.96.0.0/24",
        )
        wait_until(self._ready, "the API server")
        self._start(
            "kube-controller-manager",
            kubeconfig=self.env["KUBECONFIG"],
            secure_port=0,
            leader_elect="false",
            controllers=_CONTROLLERS,
        )

    def _start(self, name, **options):
        flags = [f"--{option.replace('_', '-')}={value}" for option, value in options.items()]
        with (self._folder / f"{name}.log").open("w") as log:
            self._processes[name] = subprocess.Popen(
                [tool(name), *flags], env={}, cwd=self._folder, stdout=log, stderr=log
            )

    def _ready(self):
        for name, process in self._processes.items():
            assert process.poll() is None, (self._folder / f"{name}.log").read_text()[-4000:]
        return attempt("kubectl", "get", "--raw", "/readyz", env=self.env).returncode == 0

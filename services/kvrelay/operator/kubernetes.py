"""Sizes two Deployments through their scale subresource, with no right but get and patch on it."""

import asyncio
import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kubernetes import client, config
from urllib3.exceptions import HTTPError

from kvrelay.operator.driver import DriverError
from kvrelay.operator.policy import Sizes
from kvrelay.protocol.messages import RoleName
from kvrelay.runtime.errors import StartupError

_TIMEOUT_S = 4
_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


class KubernetesDriver:
    name = "kubernetes"

    def __init__(self, deployments: dict[RoleName, str], namespace: str | None) -> None:
        self._deployments = deployments
        configuration = client.Configuration()
        try:
            default_namespace = _configure(configuration)
        except Exception as error:  # The client lets YAML, file and certificate errors through.
            # Only the kind of a parser's error, whose text may quote a token.
            known = isinstance(error, config.ConfigException | OSError)
            raise StartupError(
                "the operator runs in a pod, or needs a valid file at KUBECONFIG: "
                f"{error if known else type(error).__name__}"
            ) from error
        # The controller tries again on its next tick.
        configuration.retries = 0
        self._namespace = namespace or default_namespace
        self._host = configuration.host
        self._api = client.AppsV1Api(client.ApiClient(configuration))

    async def sizes(self) -> Sizes:
        return {role: await asyncio.to_thread(self._read, role) for role in self._deployments}

    async def resize(self, changes: Sizes) -> None:
        for role, size in changes.items():
            await asyncio.to_thread(self._write, role, size)

    def trouble(self, role: RoleName) -> None:
        """Pods are beyond the operator's rights."""

    def _read(self, role: RoleName) -> int:
        with self._errors("read", role):
            scale = self._api.read_namespaced_deployment_scale(
                self._deployments[role], self._namespace, _request_timeout=_TIMEOUT_S
            )
        return (scale.spec.replicas if scale.spec else 0) or 0

    def _write(self, role: RoleName, size: int) -> None:
        with self._errors("set", role):
            self._api.patch_namespaced_deployment_scale(
                self._deployments[role],
                self._namespace,
                {"spec": {"replicas": size}},
                field_manager="kvrelay-operator",
                _request_timeout=_TIMEOUT_S,
            )

    @contextlib.contextmanager
    def _errors(self, verb: str, role: RoleName) -> Iterator[None]:
        what = f"cannot {verb} the size of Deployment {self._namespace}/{self._deployments[role]}"
        try:
            yield
        except client.ApiException as error:
            cause = error.reason
            with contextlib.suppress(ValueError, TypeError, KeyError):
                cause = json.loads(error.body or "")["message"]
            raise DriverError(f"{what}: {' '.join(str(cause).split())}") from error
        except (HTTPError, OSError) as error:
            raise DriverError(f"{what}: Kubernetes at {self._host} does not answer") from error


def _configure(configuration: client.Configuration) -> str:
    """Load the credentials that kubectl would use, and return their namespace."""
    loader: Any = config  # Its functions have no annotations.
    file = os.environ.get("KUBECONFIG")
    if not file and os.environ.get("KUBERNETES_SERVICE_HOST"):
        loader.load_incluster_config(configuration)
        return _OWN_NAMESPACE.read_text().strip()
    loader.load_kube_config(file or None, client_configuration=configuration)
    _, context = loader.list_kube_config_contexts(file or None)
    return str(context["context"].get("namespace", "default"))

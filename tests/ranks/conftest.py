"""Workers of several sizes, shared within a file. Each test's frontend knows only some of them."""

import functools

import pytest

from harness.checkpoints import write_tiny_checkpoint
from harness.cluster import Cluster
from harness.ports import free_port


class Workers:
    def __init__(self, cluster):
        self.cluster = cluster
        self.shared = functools.cache(self.start)
        self.shared_frontend = functools.cache(self.frontend)

    def start(self, role, size, **options):
        options = {"control_port": free_port(), "kv_blocks": 1000} | options
        worker = self.cluster.start(role, tensor_parallel_size=size, **options)
        worker.control_port = options["control_port"]
        return worker

    def frontend(self, *workers, **options):
        addresses = ",".join(f"tcp://127.0.0.1:{worker.control_port}" for worker in workers)
        # Else a short prompt would be computed by decode's ranks, and nothing handed over.
        front = self.cluster.frontend(worker_address=addresses, disaggregate="always", **options)
        for worker in workers:
            worker.wait_for_log("ready at")
        roles = [worker.command for worker in workers]
        front.wait_for_pools(prefill=roles.count("prefill"), decode=roles.count("decode"))
        return front

    def pair(self, prefill_size, decode_size):
        prefill, decode = self.shared("prefill", prefill_size), self.shared("decode", decode_size)
        return self.shared_frontend(prefill, decode)


@pytest.fixture(scope="package")
def model(tmp_path_factory):
    """Four heads, two KV heads, and a bias in every projection."""
    options = {"attention_bias": True, "mlp_bias": True, "max_position_embeddings": 8192}
    return write_tiny_checkpoint(tmp_path_factory.mktemp("biased"), **options)


@pytest.fixture(scope="module")
def workers(tmp_path_factory, model):
    # So many processes start at once here that a healthy one can be silent for seconds.
    with Cluster(tmp_path_factory.mktemp("ranks"), model=model, heartbeat_timeout_s=4) as cluster:
        yield Workers(cluster)

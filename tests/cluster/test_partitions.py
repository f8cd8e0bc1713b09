"""Hosts are cut off. Each worker has a network namespace of its own."""

import sys
import time

import pytest

from harness.cluster import Cluster
from harness.redis_server import LocalRedis
from harness.requests import SAMPLED, prompt
from harness.streams import Stream, answer_of
from harness.waiting import wait_until
from kvrelay.worker.peers import LINK_PATIENCE
from kvrelay.worker.service import EXIT_FOR_RESTART
from tests.support.namespaces import Network

SENT, STUCK = "kvrelay_kv_transfer_bytes_total", 'kvrelay_kv_blocks{state="quarantined"}'
BLOCKS, UNDER_HALF_TOKENS, OVER_HALF_TOKENS = 2600, 20000, 22000
PATIENCE_S = 4
IMPATIENT = [
    *(sys.executable, "-c"),
    "from kvrelay.cli.main import main; from kvrelay.worker import core; "
    f"assert core.QUARANTINE_PATIENCE_S; core.QUARANTINE_PATIENCE_S = {PATIENCE_S}; main()",
]
"""The kvrelay command, with the one timer shortened that these tests have to outlast."""


class Site:
    """Two prefill hosts and a decode host. The frontend and Redis are on a fourth, `home`."""

    def __init__(self, network, home, cluster):
        self.home, self.cluster = home, cluster
        self._roles = {network.host(): role for role in ("prefill", "prefill", "decode")}
        *self.prefill_hosts, self.decode_host = self._roles
        self.workers = {}
        for host in self._roles:
            self.start(host)
        self.front = cluster.frontend(host=home.address, pool_wait_s=200, disaggregate="always")

    def start(self, host):
        with host.entered():
            self.workers[host] = self.cluster.start(
                self._roles[host], host=host.address, kv_blocks=BLOCKS, program=IMPATIENT
            )

    def mend(self):
        for host, worker in self.workers.items():
            host.heal()
            if worker.process.poll() is not None:
                self.start(host)

    def metric(self, host, name):
        with host.entered():
            return self.workers[host].metric(name)

    def retries(self):
        return self.front.metric("kvrelay_retries_total")

    def quarantined(self):
        return self.metric(self.decode_host, STUCK)

    def cut_the_writer(self, sent):
        def writing():
            return [host for host in sent if self.metric(host, SENT) > sent[host]]

        victim, *_ = wait_until(writing, "the first write")
        victim.cut()
        return victim

    def sent(self):
        return {host: self.metric(host, SENT) for host in self.prefill_hosts}

    def cut_in_mid_transfer(self):
        """Return the host that was cut off, once its request has been answered without it."""
        request, sent = (
            SAMPLED | {"prompt": prompt(UNDER_HALF_TOKENS), "max_tokens": 20},
            self.sent(),
        )
        with Stream(self.front, **request) as stream:
            victim = self.cut_the_writer(sent)
            assert wait_until(self.quarantined, "a quarantine") > UNDER_HALF_TOKENS // 16
            answer = stream.answer()
        assert answer == answer_of(self.front.complete(**request, cache_salt="undisturbed"))
        assert self.metric(victim, STUCK), "no write is pending"
        return victim

    def fill_decode_s_cache(self):
        """Return a check that no block which was free has been overwritten since."""
        request = SAMPLED | {"prompt": [prompt(1000) for _ in range(40)], "max_tokens": 3}
        before = answer_of(self.front.complete(**request))["choices"]

        def intact():
            # The newest first, or else each prompt would push the next one out of the cache.
            again = self.front.complete(**request | {"prompt": request["prompt"][::-1]})
            return answer_of(again)["choices"] == before[::-1]

        return intact


@pytest.fixture(scope="module")
def _site(tmp_path_factory, tiny_model):
    with (
        Network() as network,
        network.host().entered() as home,
        LocalRedis("--protected-mode", "no", host=home.address) as redis,
        Cluster(
            tmp_path_factory.mktemp("site"),
            env={"UCX_TLS": "tcp"},
            model=tiny_model,
            redis_url=redis.url,
            cluster_secret="a secret for one test",
        ) as cluster,
    ):
        yield Site(network, home, cluster)


@pytest.fixture
def site(_site):
    _site.mend()
    _site.front.wait_for_pools(prefill=2, decode=1)
    _site.front.wait_until_idle()
    return _site


def test_listening_beyond_loopback_needs_a_secret_or_an_opt_out(_site):
    exposed = {"host": _site.home.address, "cluster_secret": None}

    for service in [_site.cluster.start(name, **exposed) for name in ("frontend", "decode")]:
        assert service.process.wait(60) == 1
        assert "--cluster-secret" in service.log

    outsider = _site.cluster.frontend(**exposed, allow_insecure=True)
    assert outsider.http.get("/health").status_code == 200
    outsider.service.kill()


@pytest.mark.exhaustive
def test_a_link_too_slow_for_probes_to_get_through_a_burst_costs_no_retry(site):
    request = SAMPLED | {"prompt": [prompt(2000) for _ in range(8)], "max_tokens": 3}
    before = site.metric(site.decode_host, SENT)
    expected = answer_of(site.front.complete(**request, cache_salt="fast"))
    site.front.wait_until_idle()
    bits, retries = 8 * (site.metric(site.decode_host, SENT) - before), site.retries()

    with site.decode_host.slow(round(bits / (1.5 * LINK_PATIENCE + 3))):
        assert answer_of(site.front.complete(**request)) == expected

    assert site.retries() == retries


def test_a_stream_resumes_when_its_decode_host_comes_back(site):
    request = SAMPLED | {"prompt": prompt(100), "max_tokens": 1500}

    with Stream(site.front, **request) as stream:
        stream.read(20)
        site.decode_host.cut()
        wait_until(lambda: not site.front.workers("decode"), "the frontend to miss it")
        site.decode_host.heal()
        answer = stream.answer()

    assert site.front.record(stream.id)["subrequests"][0]["attempt"] > 1
    assert answer == answer_of(site.front.complete(**request))


def test_a_partition_restarts_no_worker_and_its_late_write_lands_harmlessly(site):
    victim = site.cut_in_mid_transfer()
    sent_before_healing = site.metric(victim, SENT)
    # What must not happen has a timer of its own, so the partition has to outlast that.
    until_s = time.monotonic() + PATIENCE_S + 3
    intact = site.fill_decode_s_cache()
    time.sleep(max(0, until_s - time.monotonic()))
    assert site.quarantined() > UNDER_HALF_TOKENS // 16

    victim.heal()
    wait_until(lambda: site.metric(victim, SENT) > sent_before_healing, "the late write to land")
    wait_until(lambda: site.quarantined() == 0, "the quarantine to end")

    assert intact()
    site.front.wait_until_idle()
    assert [worker.process.poll() for worker in site.workers.values()] == [None] * 3


@pytest.mark.exhaustive
def test_a_partition_that_outlasts_tcp_frees_the_blocks_and_restarts_prefill(site):
    # Decode's kernel gives the connection up within seconds. The writer's goes on resending.
    with site.decode_host.impatient():
        victim = site.cut_in_mid_transfer()
        wait_until(lambda: site.quarantined() == 0, "the connection to break")
    intact = site.fill_decode_s_cache()
    request = SAMPLED | {"prompt": prompt(100), "max_tokens": 20}
    expected = answer_of(site.front.complete(**request))
    for host in set(site.prefill_hosts) - {victim}:
        site.workers[host].kill()

    victim.heal()
    site.front.wait_for_pools(prefill=1, decode=1)
    # The only pair can never connect again. The request has to wait for a new prefill worker.
    with Stream(site.front, **request) as stream:
        assert site.workers[victim].process.wait(60) == EXIT_FOR_RESTART
        site.mend()
        assert stream.answer() == expected

    assert intact()
    site.front.wait_until_idle()


@pytest.mark.exhaustive
def test_a_worker_with_most_of_its_pool_in_quarantine_exits_to_be_restarted(site):
    sent, decode = site.sent(), site.workers[site.decode_host]

    with Stream(site.front, prompt=prompt(OVER_HALF_TOKENS), max_tokens=5, **SAMPLED) as stream:
        site.cut_the_writer(sent)
        decode.wait_for_log("too many blocks are quarantined")
        site.start(site.decode_host)
        assert stream.answer()["usage"] == (OVER_HALF_TOKENS, 5)

    assert decode.process.wait(60) == EXIT_FOR_RESTART

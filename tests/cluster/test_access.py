"""Keys, the cluster secret, Redis behind a password and TLS, and junk on the control channel."""

import pickle
import subprocess

import pytest
import zmq
from zmq.utils.monitor import recv_monitor_message

from harness.cluster import Cluster, Endpoint
from harness.redis_server import LocalRedis
from harness.requests import ANY, NAN_TOKEN
from harness.waiting import wait_until
from kvrelay.protocol.codec import encode
from kvrelay.protocol.messages import Offer, Peer, Ping
from kvrelay.transport.curve import Curve

SECRET, PASSWORD = "the cluster's own secret", "p4ss/w0rd"
PING = encode(Peer("visitor"), "", Ping(0.0))


@pytest.fixture(scope="module")
def site(tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("guarded")
    certificate, key = folder / "redis.crt", folder / "redis.key"
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    openssl = ["openssl", *request.split(), "-out", certificate, "-keyout", key]
    subprocess.run(openssl, check=True, capture_output=True)
    redis = LocalRedis()
    tls = ["--port", "0", "--tls-port", str(redis.port), "--tls-auth-clients", "no"]
    files = ["--tls-cert-file", certificate, "--tls-key-file", key]
    url = f"rediss://:p4ss%2Fw0rd@127.0.0.1:{redis.port}/0?ssl_ca_certs={certificate}"
    options = {"redis_url": url, "cluster_secret": SECRET, "log_level": "debug"}
    with (
        LocalRedis(*tls, *files, "--requirepass", PASSWORD, port=redis.port),
        Cluster(folder, model=tiny_model, **options) as site,
    ):
        site.redis_url = url
        site.prefill, site.decode = site.start("prefill"), site.start("decode")
        site.front = site.frontend(
            "admin-secret", api_key="old-key, new-key", admin_key="admin-secret"
        )
        site.front.wait_for_pools(prefill=1, decode=1)
        yield site


@pytest.fixture
def dealer():
    with zmq.Context() as context, context.socket(zmq.DEALER) as dealer:
        dealer.linger = 0
        yield dealer


@pytest.mark.parametrize(
    ("key", "completions", "workers"),
    [(None, 401, 401), ("wrong", 401, 401), ("old-key", 200, 403), ("new-key", 200, 403)],
)
def test_keys_guard_all_but_the_probes(site, key, completions, workers):
    http = Endpoint(site.front.service.port, key).http

    assert http.post("/v1/completions", json={"prompt": "a", **ANY}).status_code == completions
    assert http.get("/workers").status_code == workers
    assert {http.get(path).status_code for path in ("/health", "/ready", "/metrics")} == {200}


def is_admitted(dealer, address):
    verdicts = (
        zmq.EVENT_HANDSHAKE_SUCCEEDED
        | zmq.EVENT_HANDSHAKE_FAILED_AUTH
        | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
        | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
    )
    with dealer.get_monitor_socket(verdicts) as monitor:
        dealer.connect(address)
        assert monitor.poll(60_000)
        return recv_monitor_message(monitor)["event"] == zmq.EVENT_HANDSHAKE_SUCCEEDED


@pytest.mark.parametrize("knows", ["nothing", "another secret", "the public key", "the secret"])
def test_only_a_peer_with_the_secret_can_connect(site, dealer, knows):
    if knows != "nothing":
        Curve("some other secret" if knows == "another secret" else SECRET).as_client(dealer)
    if knows == "the public key":
        dealer.curve_publickey, dealer.curve_secretkey = zmq.curve_keypair()

    assert is_admitted(dealer, site.decode.control_address) == (knows == "the secret")


@pytest.mark.exhaustive
def test_up_makes_a_secret_of_its_own(smol, dealer):
    assert not is_admitted(dealer, smol.service.control_address)


@pytest.mark.parametrize(
    ("right", "wrong", "cause"),
    [("p4ss%2F", "p4ss", "password"), ("?ssl_ca_certs=", "?client_name=", "certificate")],
    ids=["password", "certificate"],
)
def test_a_redis_that_cannot_be_used_is_named_without_its_password(site, right, wrong, cause):
    service = site.start("decode", redis_url=site.redis_url.replace(right, wrong))

    assert service.process.wait(60) == 1
    (line,) = service.log.splitlines()
    assert "cannot use Redis at 127.0.0.1" in line and cause in line
    assert "p4ss" not in line


def test_malformed_and_foreign_messages_are_counted_and_dropped(site, dealer):
    Curve(SECRET).as_client(dealer)
    dealer.connect(site.prefill.control_address)
    junk = [b"", b"\xc1\xff" * 50, pickle.dumps({"room": 1}), PING[:-3], b"\x91" * 100_000]

    for data in junk:
        dealer.send(data)
    dealer.send(encode(Peer("visitor"), "an earlier worker at this address", Ping(0.0)))
    dealer.send(encode(Peer("visitor"), "", Offer(1)))
    dealer.send(PING)

    assert dealer.poll(60_000), "the worker no longer answers"
    for cause, count in {"malformed": len(junk), "foreign": 1, "unexpected": 1}.items():
        assert site.prefill.metric(f'kvrelay_messages_dropped_total{{cause="{cause}"}}') == count
    site.front.complete(prompt="a", **ANY)


def test_logs_hold_no_prompts_or_secrets(site):
    site.front.complete(prompt="a private thought", **ANY)
    site.front.http.post("/v1/completions", json={"prompt": [NAN_TOKEN]})
    site.front.http.post("/v1/completions", json={"prompt": "a private thought", "n": -1})

    wait_until(lambda: "failed" in site.front.service.log, "the failure to be logged")
    logs = "".join(service.log for service in site.services)
    for private in ("private thought", SECRET, "p4ss", "old-key", "admin-secret"):
        assert private not in logs

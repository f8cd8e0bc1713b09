"""`kvrelay bench` against a real cluster."""

import json
import subprocess

from harness.cluster import KVRELAY, flags


def test_bench_measures_a_cluster_and_sees_its_prefix_cache(smol):
    sizes = {"requests": 4, "prompt_tokens": 8, "output_tokens": 6, "clients": 2}
    options = flags(workload="chat,prefix", prefix_groups=2, prefix_tokens=32, **sizes)
    command = [*KVRELAY, "bench", "--url", f"{smol.url}/v1", "--format", "json", *options]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    (server,) = json.loads(done.stdout)["servers"]
    chat, prefix = server["runs"]
    assert server["model"] == smol.model
    assert (chat["requests"], chat["errors"], chat["summary"]["cached_share"]) == (4, {}, 0)
    assert chat["figures"]["chat_tok_s"] > 0
    assert prefix["figures"]["prefix_cached_share"] == 2 * 32 / (4 * 40)

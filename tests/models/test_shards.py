"""Ranks divide a model's tensors among them, or refuse to."""

import pytest
import torch

from harness.checkpoints import write_tiny_checkpoint
from kvrelay.loading.weights import CheckpointWeights, DummyWeights
from kvrelay.models.config import read_config
from kvrelay.models.table import Shard
from tests.models.test_dummy import config_only
from tests.models.test_loading import refusal


@pytest.mark.parametrize(
    ("changes", "size", "named"),
    [
        ({}, 3, "num_attention_heads, 32: the sizes that fit are 1, 2, 4, 8, 16, 32"),
        ({"num_attention_heads": 24, "head_dim": 8}, 3, "num_key_value_heads, 8"),
        ({"intermediate_size": 14338}, 4, "intermediate_size, 14338: the sizes that fit are 1, 2"),
    ],
)
def test_a_size_that_does_not_divide_the_model_is_refused_by_name(tmp_path, changes, size, named):
    assert refusal(config_only(tmp_path, **changes), tensor_parallel_size=size).count(named) == 1


def test_each_rank_needs_a_gpu_of_its_own(tiny_llama, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    cause = refusal(tiny_llama, device="cuda:3", tensor_parallel_size=2)
    assert "needs GPUs 3 to 4, but CUDA sees 4" in cause


@pytest.mark.parametrize("dummy", [False, True])
def test_the_ranks_shares_and_digests_add_up_to_the_whole(tiny_llama, dummy):
    model = read_config(tiny_llama)

    def load(shard):
        if dummy:
            weights = DummyWeights(model, torch.bfloat16, torch.device("cpu"), shard)
        else:
            weights = CheckpointWeights(tiny_llama, model, None, shard)
        tensors = {each.name: weights.read(each) for each in weights.table}
        assert all(tensors[each.name].shape == each.shape(shard) for each in weights.table)
        return tensors, weights.digest()

    whole, digest = load(Shard())
    shares, digests = zip(*(load(Shard(rank, 4)) for rank in range(4)), strict=True)

    assert sum(digests) == digest
    for module, axis, owners in (
        ("self_attn.q_proj", 0, shares),
        ("self_attn.k_proj", 0, shares[::2]),
        ("self_attn.v_proj", 0, shares[1::2]),
        ("self_attn.o_proj", 1, shares),
        ("mlp.up_proj", 0, shares),
        ("mlp.down_proj", 1, shares),
    ):
        name = f"model.layers.1.{module}.weight"
        assert torch.equal(torch.cat([share[name] for share in owners], axis), whole[name])


def test_each_section_of_a_fused_tensor_is_divided_by_itself(tmp_path):
    config = read_config(write_tiny_checkpoint(tmp_path, "phi3"))
    qkv = next(each for each in config.table if each.slot == "0.qkv")
    q, k, v = CheckpointWeights(tmp_path, config, None).read(qkv).split((64, 32, 32))
    # Four query heads and two KV heads of 16, so ranks 2 and 3 share the second KV head.
    share = CheckpointWeights(tmp_path, config, None, Shard(2, 4)).read(qkv)
    assert torch.equal(share, torch.cat((q[32:48], k[16:], v[16:])))

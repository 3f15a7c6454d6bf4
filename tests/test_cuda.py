"""These need GPUs. With one, two ranks share it over gloo, since NCCL wants a device a rank."""

import os

import pytest
import tiny_models
import torch
import torch.nn.functional as F
from helpers import assert_same_weights, assert_sharded, on_ranks, shard, with_twin

import spectp

os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("options", [{}, {"mode": "row"}, {"sequence_parallel": True}], ids=str)
@on_ranks(1, 2)
def test_a_model_matches_one_process(options):
    model, _ = with_twin(tiny_models.build("LlamaForCausalLM").cuda(), **options)
    assert_sharded(model)
    assert (
        spectp.verify(model, {key: t.cuda() for key, t in tiny_models.text_batch().items()}) < 1e-3
    )


@on_ranks(2)
def test_shards_draw_apart_and_replicas_together():
    everyone = spectp.ProcessGroup().everyone
    masks = everyone.stack(
        spectp.local_tensor(F.dropout(shard(torch.ones(2, 500, device="cuda"), 0)))
    )
    replicated = everyone.stack(torch.rand(500, device="cuda"))
    assert not torch.equal(*masks)
    assert torch.equal(*replicated)


@on_ranks(2)
def test_zero_3_with_a_checkpoint(tmp_path):
    plain = tiny_models.build("GPT2LMHeadModel").cuda()
    model = spectp.zero.ShardedModel(tiny_models.build("GPT2LMHeadModel").cuda())
    for net in (model, plain):
        optimizer = torch.optim.AdamW(net.parameters(), eps=1e-4, fused=True)
        net(**{key: t.cuda() for key, t in tiny_models.text_batch().items()}).loss.backward()
        optimizer.step()
    assert_sharded(model)
    spectp.checkpoint.save(tmp_path, model)
    restored = tiny_models.build("GPT2LMHeadModel", seed=1).cuda()
    spectp.checkpoint.load(tmp_path, restored)
    assert_same_weights(restored, plain, floor=1e-5)

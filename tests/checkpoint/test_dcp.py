"""torch.distributed.checkpoint on split models, and folders that go to and from FSDP2."""

import pytest
import tiny_models
import torch
import torch.distributed.checkpoint as dcp
from helpers import assert_close, each, on_ranks, shard, stored_share
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import spectp

LAYOUTS = {"tensor": (4, 0), "zero1": (1, 1), "zero2": (2, 2), "both": (2, 3)}


def new_run(layout, seed):
    model = tiny_models.build("GPT2LMHeadModel").eval()  # its projections are fused
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(seed)
    if layout == "fsdp":
        fully_shard(model)
    elif layout:
        tp, stage = LAYOUTS[layout]
        spectp.init_module(model, pg=spectp.ProcessGroup(tp), zero_stage=stage)
        assert stored_share(model) < 1 / tp + 0.2
    return model, torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3)


def step(model, optimizer):
    model(**tiny_models.text_batch()).loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def state_of(run):
    return dict(zip(("model_state_dict", "optim_state_dict"), get_state_dict(*run), strict=True))


@each(
    "layouts",
    [("both", "fsdp"), ("fsdp", "tensor"), ("zero1", "both"), ("tensor", "zero2")],
    swept=[("zero1", "both"), ("tensor", "zero2")],
    ids="-".join,
)
@on_ranks(4)
def test_a_run_resumes_on_another_layout_and_nothing_is_gathered(layouts, tmp_path):
    first, second, plain = new_run(layouts[0], 0), new_run(layouts[1], 1), new_run(None, 0)
    for run in (first, plain):
        step(*run)
    saved, loaded = state_of(first), state_of(second)
    with spectp.record_collectives() as records:
        dcp.save(saved, checkpoint_id=tmp_path)
        dcp.load(loaded, checkpoint_id=tmp_path)
        set_state_dict(*second, **loaded)
    assert not records
    for run in (second, plain):
        step(*run)
    for ours, theirs in zip(second[0].parameters(), plain[0].parameters(), strict=True):
        assert_close(ours.full_tensor() if isinstance(ours, DTensor) else ours, theirs, 1e-3)


@on_ranks(4)
def test_a_load_in_place_reaches_the_kept_half_precision_weights(tmp_path):
    models = [new_run(None, seed)[0] for seed in (0, 0.1)]
    for model in models:
        spectp.init_module(model, zero_stage=1, compute_dtype=torch.bfloat16)
        model(**tiny_models.text_batch())
    dcp.save(models[0].state_dict(), checkpoint_id=tmp_path)
    dcp.load(models[1].state_dict(), checkpoint_id=tmp_path)
    assert torch.equal(*(model(**tiny_models.text_batch()).loss for model in models))


@on_ranks(4)
def test_empty_shards_and_views_across_shards(tmp_path):
    values = torch.arange(6.0).view(2, 3)
    dcp.save({"few": shard(values, 0), "row": values[1]}, checkpoint_id=tmp_path)
    few, other = shard(torch.zeros(2, 3), 1), shard(torch.zeros(2, 3), 0)
    dcp.load({"few": few, "row": values[0].clone()}, checkpoint_id=tmp_path)
    assert_close(few, values)
    for action in (dcp.save, dcp.load):
        with pytest.raises(dcp.CheckpointException, match="no rank holds a part"):
            action({"row": other[1]}, checkpoint_id=tmp_path)

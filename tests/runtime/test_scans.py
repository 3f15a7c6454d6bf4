"""Layers that mix positions without attention trade the context ranks' cut for channels."""

from contextlib import nullcontext

import pytest
import tiny_models
import torch
import torch.nn.functional as F
from helpers import (
    assert_close,
    assert_same_gradients,
    cut,
    each,
    kept_bytes,
    on_ranks,
    with_twin,
    world,
)

import spectp


def context():
    return spectp.ProcessGroup(cp_degree=world())


def stacked(x):
    state, states = torch.zeros(x.shape[0], x.shape[2]), []
    for step in range(x.shape[1]):
        states.append(state := state * x[:, step].sigmoid() + x[:, step])
    return torch.stack(states, 1)


def filled(x):
    state, result = 0, torch.zeros_like(x)
    for step, row in enumerate(x.unbind(1)):
        result[:, step] = state = (state + row).tanh()
    return result


def convolved(x):
    weight = torch.arange(18.0).sin().view(6, 1, 3)
    return F.conv1d(x.mT, weight, padding=2, groups=6)[..., : x.shape[1]].mT


SCANS = {
    "cumulative": lambda x: x.cumsum(1).sin().flip(1).cummax(1).values,
    "stacked": stacked,
    "filled": filled,
    "convolved": convolved,
}


@pytest.mark.parametrize("name", SCANS)
@on_ranks(2, 3)
def test_a_scan_gathers_nothing_and_sends_no_more_when_longer(name):
    counts = []
    for length in (7, 17):
        x, grad = torch.randn(1, length, 6), torch.randn(1, length, 6)
        split = cut(x, 1, context()).detach().requires_grad_()
        with spectp.record_collectives() as records:
            (found := SCANS[name](split * 1)).backward(cut(grad, 1, context()))
        (expected := SCANS[name](x.requires_grad_())).backward(grad)
        assert_close(found, expected)
        assert_close(split.grad, x.grad)
        assert spectp.local_tensor(found).numel() < 0.7 * found.numel()
        assert all(one.nbytes <= 2 * x[:, 0].nbytes for one in records if one.kind == "all_gather")
        counts.append(len(records))
    assert counts[0] == counts[1] <= 10


WRITES = {
    "all": lambda x: x.mul_(2),
    "through data": lambda x: x.data.add_(1),
    "through a detached view": lambda x: x.detach().mT.add_(1),
    "one position": lambda x: x[:, 4].add_(x[:, 1]),
    "one rank's positions": lambda x: x[:, :2].add_(3),
    "by index": lambda x: x.index_fill_(1, torch.tensor([1]), 7),
    "by assignment": lambda x: x.__setitem__((slice(None), 1), x[:, 3] * 2),
    "by a mask": lambda x: x.__setitem__(x > 0, -1),
    "with out": lambda x: torch.sin(x * 1, out=x),
    "in a list": lambda x: torch._foreach_add_([x], 1),
    "to the shard": lambda x: spectp.local_tensor(x).add_(1),
    "through NumPy": lambda x: spectp.local_tensor(x).numpy().__iadd__(1),
    "none, but one rank looks": lambda x: context().rank() or spectp.local_tensor(x).sum(),
    "new data": lambda x: setattr(x, "data", x * 3),
}


@pytest.mark.parametrize("mode", [nullcontext, torch.inference_mode])
@pytest.mark.parametrize("write", WRITES)
@on_ranks(3)
def test_views_of_one_position_see_every_write(write, mode):
    def run(x):
        before = (early := x[:, 1]) * 1
        WRITES[write](x)
        return before, early * 1, x[:, 1] * 1, x

    with mode():
        x = torch.randn(2, 5, 4)
        for ours, theirs in zip(run(cut(x.clone(), 1, context()) * 1), run(x), strict=True):
            assert_close(ours, theirs)


LINEAR = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
}
STATE_SPACE = {"hidden_size": 24, "num_heads": 6, "head_dim": 8, "n_groups": 1, "chunk_size": 16}
FAMILIES = {
    "gated delta rule": ("Qwen3NextForCausalLM", LINEAR, 131),
    "chunked scan": ("Mamba2ForCausalLM", STATE_SPACE | {"state_size": 4}, 53),
    "loop": ("MambaForCausalLM", {"state_size": 4}, 19),
}


@each("family", FAMILIES, swept=["gated delta rule"])
@on_ranks(3)
def test_models_keep_their_share_of_the_activations(family):
    name, options, length = FAMILIES[family]
    built = tiny_models.build(name, num_hidden_layers=2, use_cache=False, **options)
    (model, plain), batch = with_twin(built, pg=context()), tiny_models.text_batch(1, length)
    losses = [net(**batch).loss for net in (model, plain)]
    sum(losses).backward()
    assert_close(*losses)
    assert_same_gradients(model, plain, tolerance=1e-3, floor=1e-6)
    ours, theirs = (kept_bytes(net, lambda net=net: net(**batch)) for net in (model, plain))
    assert ours / theirs <= 1 / world() + 0.2


@pytest.mark.sweep
@pytest.mark.parametrize("family", FAMILIES)
@on_ranks(2)
def test_generating(family):
    name, options, _ = FAMILIES[family]
    model, plain = with_twin(tiny_models.build(name, num_hidden_layers=2, **options), pg=context())
    ids = tiny_models.text_batch(2, 21)["input_ids"]
    assert torch.equal(*(net.eval().generate(ids, max_new_tokens=4) for net in (model, plain)))

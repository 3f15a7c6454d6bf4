"""The fused head and loss, against torch's and TRL's own on whole tensors."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_close, each, kept_bytes, on_ranks, shard, staged, with_twin
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import spectp
from spectp.hf.trl_head import SplitHead

needs_torch_s = pytest.mark.skipif(not hasattr(F, "linear_cross_entropy"), reason="an older torch")
small_chunks = mock.patch.multiple("spectp.ops.fused_head", _CHUNK_ELEMENTS=1, _LEAST_ROWS=2)


def leaves(pg, tokens, classes, dtype=torch.float32):
    """An input, a weight and a bias: split as a model's would be, and whole."""
    plain = [torch.randn(shape).to(dtype) for shape in ((tokens, 5), (classes, 5), classes)]
    by_token = spectp.ShardSpec([0], [pg.cp_world_size()], axes=["cp"])
    by_class = spectp.ShardSpec([0], [pg.tp_world_size()])
    pairs = zip(plain, (by_token, by_class, by_class), strict=True)
    return [shard(one.requires_grad_(), spec, pg) for one, spec in pairs], plain


def check_loss(context, tokens, classes, reduction, smoothing, has_bias, has_weights, ignored):
    torch.manual_seed(0)
    pg, results = spectp.ProcessGroup(cp_degree=context), []
    target = torch.randint(classes, (tokens,)).masked_fill(torch.rand(tokens) < 0.3, ignored)
    target[0] = classes - 1
    options = {"reduction": reduction, "label_smoothing": smoothing, "ignore_index": ignored}
    options["weight"] = torch.rand(classes) + 0.1 if has_weights else None
    for x, weight, bias in leaves(pg, tokens, classes):
        with small_chunks, spectp.record_collectives() as records:
            bias = bias if has_bias else None
            loss = F.linear_cross_entropy(x, weight, target, linear_bias=bias, **options)
        wanted = [x, weight, bias][: 2 + has_bias]
        for _ in range(2):
            grads = torch.autograd.grad(loss.sin().sum(), wanted, retain_graph=True)
            results.append([loss, *grads])
        assert spectp.local_tensor(grads[1]).shape == spectp.local_tensor(weight).shape
        assert not any(one.kind == "all_to_all" for one in records)
    for ours, theirs in zip(results[0] + results[1], results[2] + results[3], strict=True):
        assert_close(ours, theirs, floor=1e-4)


@needs_torch_s
@given(
    st.sampled_from([(2, 1), (3, 1), (3, 3), (4, 2)]),
    st.tuples(
        st.integers(1, 9),
        st.integers(2, 9),
        st.sampled_from(["mean", "sum", "none"]),
        st.sampled_from([0.0, 0.2]),
        st.booleans(),
        st.booleans(),
        st.sampled_from([-100, 0]),
    ),
)
def test_every_argument_on_any_layout(ranks, layout, case):
    ranks(layout[0], check_loss, layout[1], *case)


@needs_torch_s
@on_ranks(2)
def test_unusual_and_bad_arguments_do_what_torch_does():
    (x, weight, _), (plain_x, plain_weight, _) = leaves(spectp.ProcessGroup(), 4, 7)
    shares, nothing = torch.rand(4, 7).softmax(1), torch.full((4,), -100)
    expected = F.linear_cross_entropy(plain_x, plain_weight, shares)
    assert_close(F.linear_cross_entropy(x, weight, shares), expected)
    assert F.linear_cross_entropy(x, weight, nothing).isnan()
    with pytest.raises(IndexError, match="Target 7 is out of bounds"):
        F.linear_cross_entropy(x, weight, torch.tensor([0, 7, 1, 2]))
    options, target = nn.LinearCrossEntropyOptions(), torch.arange(4)
    expected = F.linear_cross_entropy(plain_x, plain_weight, target, options=options)
    assert_close(F.linear_cross_entropy(x, weight, target, options=options), expected)


@needs_torch_s
@pytest.mark.parametrize("how", ["bfloat16", "autocast"])
@on_ranks(2)
def test_half_precision_accumulates_in_float32(how):
    dtype = torch.float32 if how == "autocast" else torch.bfloat16
    (x, weight, _), plain = leaves(spectp.ProcessGroup(), 600, 7, dtype)
    exact, target = (
        [one.detach().double().requires_grad_() for one in plain],
        torch.zeros(600).long(),
    )
    with small_chunks, torch.autocast("cpu", enabled=how == "autocast"):
        loss = F.linear_cross_entropy(x, weight, target)
    loss.backward()
    F.cross_entropy(F.linear(*exact[:2]), target).backward()
    assert loss.dtype == weight.grad.dtype == dtype
    assert_close(weight.grad.double(), exact[1].grad, tolerance=0.01)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.mix = nn.Embedding(301, 4), nn.Linear(4, 4)
        self.head = nn.LinearCrossEntropyLoss(4, 301, options=nn.LinearCrossEntropyOptions())
        self.head.linear.weight = self.words.weight

    def forward(self, ids):
        hidden = F.layer_norm(self.mix(self.words(ids)), [4])
        return self.head(hidden.flatten(0, 1), ids.flatten())


@needs_torch_s
@each("stage", [1, 3], swept=[3])
@on_ranks(4)
def test_a_model_on_tensor_and_context_ranks_with_zero_keeps_no_logits(stage):
    ids, pg = torch.randint(301, (2, 33)), spectp.ProcessGroup(cp_degree=2)
    inner, plain = with_twin(Tied(), pg=pg, example_inputs=ids)
    model, optimizer = staged(inner, stage, torch.optim.SGD, lr=0.5)
    losses = []
    for net, stepper in ((model, optimizer), (plain, torch.optim.SGD(plain.parameters(), 0.5))):
        for _ in range(2):
            (loss := net(ids)).backward()
            stepper.step(), stepper.zero_grad()
        losses.append(loss)
    assert_close(*losses)
    assert_close(inner.words.weight, plain.words.weight)
    assert len(spectp.local_tensor(inner.words.weight)) <= 151
    assert kept_bytes(inner, lambda: model(ids)) < 0.1 * ids.numel() * 301 * 4


@pytest.mark.parametrize("cap, classes", [(None, None), (2.0, 6)])
@on_ranks(4)
def test_trl_s_statistics(cap, classes):
    from trl.trainer.utils import _ChunkedLogProbFunction as Stock

    outputs = "log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1"
    rest = torch.randint(6, (9,)), 0.7, 4, cap, 1.3, outputs, None, None, classes
    results = []
    for tensors in leaves(spectp.ProcessGroup(cp_degree=2), 9, 11):
        with small_chunks, spectp.record_fallbacks() as fallbacks:
            found = SplitHead(Stock).apply(*tensors, *rest)
            grads = torch.autograd.grad((found[0].sin() + found[1].square()).sum(), tensors)
        results.append([*(one.float() for one in found[:5]), *grads])
        assert not fallbacks
    for ours, theirs in zip(*results, strict=True):
        assert_close(ours, theirs, floor=1e-6)

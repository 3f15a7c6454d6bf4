"""Kernels that spectp cannot see into: they get their own heads or rows, or whole tensors."""

import copy
import ctypes

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    assert_close,
    assert_same_gradients,
    assert_sharded,
    is_split,
    on_ranks,
    shard,
    with_twin,
    world,
)
from torch import Tensor, nn

import spectp

aten, heads_seen = torch.ops.aten, []


def attend(q, k, v):
    heads_seen.append((type(q), q.shape[2]))
    return F.scaled_dot_product_attention(*(t.transpose(1, 2) for t in (q, k, v)), enable_gqa=True)


# Stand-ins with the names and arguments of flash-attn's ops, in a namespace like the hub's.
@torch.library.custom_op("_flash_1a2b::_flash_attn_forward", mutates_args=())
def flash(q: Tensor, k: Tensor, v: Tensor, dropout_p: float) -> tuple[Tensor, Tensor, Tensor]:
    return attend(q, k, v).transpose(1, 2).contiguous(), q.sum(3).mT.contiguous(), torch.zeros(2)


@torch.library.custom_op("_flash_1a2b::_flash_attn_backward", mutates_args=("dq", "dk", "dv"))
def flash_backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, softmax_lse: Tensor,
    dq: Tensor, dk: Tensor, dv: Tensor, rng_state: Tensor,
) -> Tensor:  # fmt: skip
    assert torch.equal(softmax_lse, q.sum(3).mT)
    k, v = (t.repeat_interleave(q.shape[2] // k.shape[2], 2) for t in (k, v))
    scale = q.shape[3] ** -0.5
    shares = (torch.einsum("bqhd,bkhd->bhqk", q, k) * scale).softmax(-1)
    of_shares = torch.einsum("bqhd,bkhd->bhqk", dout, v)
    of_scores = shares * (of_shares - (shares * of_shares).sum(-1, keepdim=True)) * scale
    dq.copy_(torch.einsum("bhqk,bkhd->bqhd", of_scores, k))
    for grad, weights, rows in ((dk, of_scores, q), (dv, shares, dout)):
        full = torch.einsum("bhqk,bqhd->bkhd", weights, rows)
        grad.copy_(full.unflatten(2, (grad.shape[2], -1)).sum(3))
    return softmax_lse.clone()


class Flash(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v):
        out, *kept = flash(q, k, v, 0.0)
        ctx.save_for_backward(q, k, v, *kept)
        return out

    @staticmethod
    def backward(ctx, grad):
        *inputs, log_sums, state = ctx.saved_tensors
        grads = [torch.empty_like(tensor) for tensor in inputs]
        flash_backward(grad, *inputs, log_sums, *grads, state)
        return tuple(grads)


class RawCopy(torch.autograd.Function):
    """Takes addresses, as a Triton launch does."""

    @staticmethod
    def forward(ctx, x):
        x = x.contiguous()
        out = torch.empty_like(x)
        ctypes.memmove(out.data_ptr(), x.data_ptr(), x.nbytes)
        return out

    @staticmethod
    def backward(ctx, grad):
        return RawCopy.forward(ctx, grad)


class Layer(nn.Module):
    def __init__(self, kernel):
        super().__init__()
        self.q, self.k, self.v = nn.Linear(24, 24), nn.Linear(24, 12), nn.Linear(24, 12)
        self.out, self.kernel = nn.Linear(24, 24), kernel

    def forward(self, x):
        q, k, v = (part(x).unflatten(-1, (-1, 4)) for part in (self.q, self.k, self.v))
        return self.out(self.kernel(q, k, v).flatten(2))


def compare(kernel, **options):
    x = torch.randn(2, 5, 24)
    model, plain = with_twin(Layer(kernel), example_inputs=x, **options)
    (expected := plain(x)).square().sum().backward()
    heads_seen.clear()
    with spectp.record_fallbacks() as fallbacks:
        (found := model(x)).square().sum().backward()
    assert_close(found, expected)
    assert_same_gradients(model, plain, floor=1e-5)
    assert_sharded(model)
    return fallbacks


@on_ranks(2, 3)
def test_flash_attention_runs_on_own_heads():
    assert not compare(Flash.apply)
    assert [(kind, heads < 6) for kind, heads in heads_seen] == [(Tensor, True)]


@on_ranks(3)
def test_flash_attention_trades_a_cut_sequence_for_heads():
    x, pg = torch.randn(2, 5, 24), spectp.ProcessGroup(cp_degree=3)
    model, plain = with_twin(Layer(Flash.apply), example_inputs=x, pg=pg)
    heads_seen.clear()
    for net in (model, plain):
        net(x).square().sum().backward()
    assert_same_gradients(model, plain, floor=1e-5)
    assert heads_seen == [(Tensor, 2), (Tensor, 6)]


@on_ranks(2)
def test_torch_s_fused_attention_runs_on_own_heads():
    def fused(q, k, v):
        q, k, v = (t.repeat_interleave(6 // t.shape[2], 2).transpose(1, 2) for t in (q, k, v))
        mask = torch.arange(6 * 25.0).view(1, 6, 5, 5).sin()
        found = aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, attn_mask=mask)
        return found[0].transpose(1, 2)

    assert not compare(fused)


@pytest.mark.parametrize("kernel", ["flash", "efficient", "cudnn"])
@on_ranks(2)
def test_cuda_s_attention_ops_keep_the_heads_split(kernel):
    op = getattr(aten, f"_scaled_dot_product_{kernel}_attention")
    q = shard(torch.empty(2, 4, 5, 8, device="meta"), 1)
    with spectp.record_collectives() as records:
        out, log_sums, *_ = op(q, q, q, *([] if kernel == "flash" else [None, True]))
    assert out.dist_spec == log_sums.dist_spec == q.dist_spec
    assert not records


@pytest.mark.parametrize("dim", [0, 2])
@on_ranks(2)
def test_the_fused_rms_norm_stays_split(dim):
    from spectp.tensor.dispatch import registered_recipe

    def by_its_rule(op, *args):  # on the CPU, torch never lets these ops get that far
        shards = [spectp.local_tensor(a) if isinstance(a, Tensor) else a for a in args]
        return registered_recipe(op.default, args, {}).run(args, {}, shards, {})

    x, weight, grad = (torch.randn(s, requires_grad=True) for s in ((3, 2, 7), 7, (3, 2, 7)))
    expected = F.rms_norm(x, [7], weight)
    gradients = torch.autograd.grad(expected, (x, weight), grad)
    with torch.no_grad(), spectp.record_fallbacks() as fallbacks:
        x, grad = shard(x.detach(), dim), shard(grad.detach(), dim)
        out, rstd = by_its_rule(aten._fused_rms_norm, x, [7], weight, None)
        found = by_its_rule(aten._fused_rms_norm_backward, grad, x, [7], rstd, weight, [True] * 2)
    for ours, theirs in zip((out, *found), (expected, *gradients), strict=True):
        assert_close(ours, theirs)
    assert is_split(out) and is_split(found[0]) and not fallbacks


@pytest.mark.parametrize("options", [{}, {"mode": "row"}, {"sequence_parallel": True}], ids=str)
@on_ranks(2)
def test_a_raw_kernel_gets_whole_tensors(options):
    compare(lambda q, k, v: RawCopy.apply(q) * torch.cat([k, v], 2), **options)


@on_ranks(2)
def test_a_raw_kernel_with_a_rule_gets_its_rows():
    def raw(x):
        assert x.shape[0] == 4 // world()
        return RawCopy.apply(x)

    x = torch.randn(4, 3)
    found = spectp.register_op(raw, "rows _ -> rows _")(shard(copy.copy(x), 0))
    assert_close(found, x)
    assert is_split(found)
    with pytest.raises(spectp.ShardError, match=r"raw kernel.*register_op"):
        RawCopy.apply(shard(x, 0))

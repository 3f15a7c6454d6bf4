"""Stand-ins with the names and arguments of causal-conv1d's and Mamba's ops get own channels."""

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_close, assert_same_gradients, on_ranks, with_twin
from torch import Tensor, nn

import spectp

channels_seen = []


def convolve(x, weight, bias):
    padded = F.pad(x, (weight.shape[1] - 1, 0))
    return (padded.unfold(2, weight.shape[1], 1) * weight[:, None]).sum(-1) + bias[:, None]


@torch.library.custom_op("_conv_1a2b::causal_conv1d_fwd", mutates_args=("out",))
def conv_forward(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor, silu: bool) -> None:
    assert x.stride(1) == out.stride(1) == 1 and x.shape[1] % 8 == 0  # as the kernel demands
    channels_seen.append(x.shape[1])
    out.copy_(convolve(x, weight, bias))


@torch.library.custom_op("_conv_1a2b::causal_conv1d_bwd", mutates_args=("dx", "dweight", "dbias"))
def conv_backward(
    x: Tensor, weight: Tensor, bias: Tensor, dout: Tensor,
    dx: Tensor, dweight: Tensor, dbias: Tensor,
) -> None:  # fmt: skip
    channels_seen.append(x.shape[1])
    width = weight.shape[1]
    dx.copy_(convolve(dout.flip(2), weight, torch.zeros_like(bias)).flip(2))
    dweight.add_((F.pad(x, (width - 1, 0)).unfold(2, width, 1) * dout[..., None]).sum((0, 2)))
    dbias.add_(dout.sum((0, 2)))


def scan(u, delta, A, B, C):
    """A closed form that needs no loop, for one state a channel."""
    decay = (delta * A).cumsum(2).exp()
    return (u * B[:, 0] / decay).cumsum(2), decay


@torch.library.custom_op("_mamba_1a2b::selective_scan_fwd", mutates_args=())
def scan_forward(
    u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, D_: Tensor | None
) -> list[Tensor]:
    channels_seen.append(u.shape[1])
    sums, decay = scan(u, delta, A, B, C)
    return [sums * decay * C[:, 0], sums[..., -1:, None].clone()]


@scan_forward.register_fake
def _(u, *rest):
    return [torch.empty_like(u), u.new_empty(*u.shape[:2], 1, 1)]


@torch.library.custom_op("_mamba_1a2b::selective_scan_bwd", mutates_args=())
def scan_backward(
    u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, dout: Tensor, x_: Tensor
) -> list[Tensor]:
    channels_seen.append(u.shape[1])
    sums, decay = scan(u, delta, A, B, C)
    torch.testing.assert_close(x_, sums[..., -1:, None])
    back = lambda grad: grad.flip(2).cumsum(2).flip(2)  # noqa: E731
    of_terms = back(dout * decay * C[:, 0]) / decay
    of_logs = back(dout * sums * decay * C[:, 0] - of_terms * u * B[:, 0])
    shared = ((of_terms * u), (dout * sums * decay))
    of_shared = [one.sum(1)[:, None, None] for one in shared]
    return [of_terms * B[:, 0], of_logs * A, (of_logs * delta).sum((0, 2))[:, None], *of_shared]


class Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, bias):
        ctx.save_for_backward(x, weight, bias)
        conv_forward(x, weight, bias, out := torch.empty_like(x), False)
        return out

    @staticmethod
    def backward(ctx, grad):
        grads = [torch.zeros_like(tensor) for tensor in ctx.saved_tensors]
        conv_backward(*ctx.saved_tensors, grad, *grads)
        return tuple(grads)


class Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx, *inputs):
        out, state = scan_forward(*inputs, None)
        ctx.save_for_backward(*inputs, state)
        return out

    @staticmethod
    def backward(ctx, grad):
        return tuple(scan_backward(*ctx.saved_tensors[:-1], grad, ctx.saved_tensors[-1]))


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.step, self.shared = nn.Linear(6, 40), nn.Linear(6, 40), nn.Linear(40, 2)
        self.conv, self.down = nn.Conv1d(40, 40, 3, groups=40), nn.Linear(40, 6)
        self.rate = nn.Parameter(-torch.rand(40, 1) / 4)

    def forward(self, x):
        u = Convolution.apply(self.up(x).mT, self.conv.weight[:, 0], self.conv.bias)
        B, C = (one[:, None] for one in self.shared(u.mT).mT.chunk(2, 1))
        return self.down(Scan.apply(u, self.step(x).mT.sigmoid(), self.rate, B, C).mT)


@pytest.mark.parametrize("count, context, most", [(3, 3, 16), (4, 2, 24)])
def test_scan_kernels_get_their_own_channels(ranks, count, context, most):
    ranks(count, check_mixer, context, most)


def check_mixer(context, most):
    torch.manual_seed(0)
    x, pg = torch.randn(2, 7, 6), spectp.ProcessGroup(cp_degree=context)
    model, plain = with_twin(Mixer(), example_inputs=x, pg=pg)
    (expected := plain(x)).square().sum().backward()
    channels_seen.clear()
    with spectp.record_fallbacks() as fallbacks:
        (found := model(x)).square().sum().backward()
    assert_close(found, expected)
    assert_same_gradients(model, plain)
    assert len(channels_seen) == 4 and max(channels_seen) <= most
    # Only the convolution's whole gradients are gathered.
    assert all(one.nbytes < 2 * model.conv.weight.nbytes for one in fallbacks)


@on_ranks(2)
def test_too_few_channels_are_gathered():
    pg, (x, out) = spectp.ProcessGroup(cp_degree=2), torch.randn(2, 1, 5, 8).mT
    spec, weights = spectp.ShardSpec([2], [2], axes=["cp"]), (torch.randn(8, 3), torch.randn(8))
    split = spectp.SpecTensor(x, spectp.TensorSpec(pg, spec))
    with spectp.record_fallbacks() as fallbacks:
        conv_forward(split, *weights, out, False)
    assert_close(out, convolve(x, *weights))
    assert fallbacks

"""Half precision is multiplied in float32 where torch has no kernel for it."""

import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_close, assert_same_gradients, assert_sharded, on_ranks, with_twin
from torch import nn

import spectp
from spectp.tensor.backends import cpu_kernels, cpu_widening
from spectp.tensor.keys import RECIPES


def layers(dtype=torch.float32):
    return nn.Sequential(nn.Linear(128, 1030), nn.Tanh(), nn.Linear(1030, 128)).to(dtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("rows", [(3,), (2, 9)])
def test_each_entry_is_rounded_once(dtype, rows):
    """Small integers add up exactly in float32, whatever the order."""
    x, weight, bias = (torch.randint(-9, 10, s) for s in ((*rows, 700), (900, 700), (900,)))
    wanted = F.linear(x.double(), weight.double(), bias.double()).to(dtype)
    for laid_out in (weight, weight.t().contiguous().t()):
        found = cpu_widening.linear(x.to(dtype), laid_out.to(dtype), bias.to(dtype))
        assert found.is_contiguous() and torch.equal(found, wanted)


@pytest.mark.parametrize("way", ["eager", "autocast", "compiled", "ZeRO-3"])
@on_ranks(2)
def test_training_takes_it_forward_and_backward(way):
    dtype = torch.float32 if way == "autocast" else torch.bfloat16
    plain, x = layers(dtype), torch.randn(4, 160, 128, dtype=dtype, requires_grad=True)
    if way == "ZeRO-3":
        model = spectp.zero.ShardedModel(copy.deepcopy(plain))
    else:
        model, plain = with_twin(plain, example_inputs=x)
    net = torch.compile(model, backend="aot_eager", fullgraph=True) if way == "compiled" else model
    with mock.patch.object(cpu_widening, "F", wraps=F) as spy:
        with torch.autocast("cpu", enabled=way == "autocast"):
            outputs = net(x), plain(x)
        for output in outputs:
            output.float().square().sum().backward()
    inputs = {call.args[0] for call in spy.linear.call_args_list}
    # Under ZeRO-3 a weight's gradient is a product of plain tensors, which is torch's own affair.
    assert [one.dtype for one in inputs] == [torch.float32] * (4 if way == "ZeRO-3" else 6)
    assert_sharded(model), assert_close(*outputs, 2e-2)
    assert_same_gradients(model, plain, tolerance=2e-2)


@on_ranks(2)
def test_a_format_is_widened_only_if_every_rank_lacks_it():
    def has(dtype):
        return dtype == torch.float16 and torch.distributed.get_rank() == 1

    with (
        mock.patch.object(cpu_kernels, "_choice", None),
        mock.patch("spectp._torch.onednn_has", has),
    ):
        spectp.init_module(layers(torch.bfloat16))
        choice = cpu_kernels.settings()[0]
    RECIPES.clear()
    assert choice.widens(torch.bfloat16) and not choice.widens(torch.float16)

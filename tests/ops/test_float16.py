"""In float16, a rank's part of a sum may overflow where the total does not."""

import copy

import pytest
import torch
from helpers import assert_close, assert_sharded, on_ranks
from torch import nn

import spectp

# Each half sums to about 80,000, and all of it to 96.
HALVES = torch.tensor([20000.0] * 4 + [-20000.0] * 3 + [-19904.0])


def ones(layer, dtype):
    nn.init.ones_(layer.weight)
    return layer.to(dtype)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=["cast", "autocast"])
@pytest.mark.parametrize("case", ["row", "sequence", "convolution", "backward"])
@on_ranks(2)
def test_parts_that_overflow_give_the_total(case, dtype):
    layer, x = nn.Linear(8, 8, bias=False), HALVES.expand(2, 4, 8)
    if case == "convolution":
        layer, x = nn.Conv1d(8, 8, 1, bias=False), x.transpose(1, 2)
    layer, x = ones(layer, dtype), x.to(dtype).requires_grad_()
    mode = "col" if case == "backward" else "row"
    spectp.init_module(layer, mode=mode, sequence_parallel=case == "sequence")
    assert_sharded(layer)
    with torch.autocast("cpu", torch.float16, enabled=dtype == torch.float32):
        result = layer(x)
        with torch.no_grad():
            assert_close(layer(x), result.detach())
    assert result.dtype == torch.float16
    assert_close(result, torch.full_like(x, 96, dtype=torch.float16))
    if case == "sequence":
        assert spectp.local_tensor(result).shape == (2, 2, 8)
    if case == "backward":
        result.backward(x.detach().half())
        assert_close(x.grad, torch.full_like(x, 96))


@on_ranks(4)
def test_a_grid_sums_in_float32():
    plain = ones(nn.Linear(8, 8, bias=False), torch.float16)
    layer, x = copy.deepcopy(plain), HALVES.half().repeat(2, 1).requires_grad_()
    spectp.init_module(layer, pg=spectp.ProcessGroup(depth=1), mode="2.5d", example_inputs=x)
    assert_sharded(layer)
    (result := layer(x)).backward(x.detach())
    assert_close(result, plain(x))
    assert_close(x.grad, plain(x))

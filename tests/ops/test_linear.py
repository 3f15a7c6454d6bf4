"""The direct path for split linear layers, and the kernels that it may pick."""

import copy
import itertools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_close, assert_same_gradients, assert_sharded, kinds, on_ranks, with_twin
from torch import nn
from transformers.pytorch_utils import Conv1D

import spectp
from spectp.tensor.backends import cpu_kernels as kernels
from spectp.tensor.backends.cpu_trials import Choice
from spectp.tensor.keys import RECIPES
from spectp.testing import assert_shard_equal

LAYERS = {"linear": nn.Linear, "addmm": lambda inputs, outputs: Conv1D(outputs, inputs)}


def wide_pair(kind):
    plain = nn.Sequential(LAYERS[kind](128, 1030), nn.Tanh(), LAYERS[kind](1030, 128))
    for layer in plain[::2]:
        nn.init.normal_(layer.bias)
    return with_twin(plain, example_inputs=torch.ones(2, 128))


@pytest.mark.parametrize("other_kernels", [False, True])
@pytest.mark.parametrize("kind", LAYERS)
@on_ranks(2, 3)
def test_every_kernel_gives_one_process_s_numbers(kind, other_kernels):
    RECIPES.clear()
    with mock.patch.object(kernels, "_choice", Choice(other_kernels, other_kernels)):
        model, plain = wide_pair(kind)
        assert_sharded(model)
        for shape in ((1, 128), (1, 1, 128), (2, 5, 128)):
            x = torch.randn(shape, requires_grad=True)
            with spectp.record_collectives() as records:
                found = model(x)
                found.square().sum().backward()
            assert kinds(records) == ["all_reduce"] * 2
            found_grad, x.grad = x.grad, None
            (wanted := plain(x)).square().sum().backward()
            assert_close(found, wanted)
            assert_close(found_grad, x.grad)
            assert_same_gradients(model, plain)
            with torch.no_grad():
                assert torch.equal(model(x), found)


@on_ranks(2)
def test_a_kernel_is_taken_only_if_it_wins_on_every_rank():
    leads = [[2.0, 3.0], [1.5, 0.9]][torch.distributed.get_rank()]
    with mock.patch.multiple(kernels, _choice=None, leads=lambda *_: leads):
        wide_pair("linear")
        assert kernels.settings()[0] == Choice(onednn_for_matrices=True, bags_for_rows=False)
    RECIPES.clear()


@pytest.mark.parametrize("split", [spectp.init_module, spectp.zero.ShardedModel])
@on_ranks(2)
def test_kernels_are_timed_on_the_model_s_own_memory(split):
    model = nn.Sequential(nn.Linear(768, 3200), nn.Tanh(), nn.Linear(3200, 768))
    spy = mock.patch("spectp._torch.dot_with_rows", wraps=spectp._torch.dot_with_rows)
    with mock.patch.object(kernels, "_choice", None), spy as timed:
        split(model)
    RECIPES.clear()
    read = {call.args[1].untyped_storage() for call in timed.call_args_list}
    own = {spectp.local_tensor(layer.weight).untyped_storage() for layer in model[::2]}
    assert own < read and sum(storage.nbytes() for storage in read - own) < 3e6


@on_ranks(2)
def test_zero_3_takes_the_chosen_kernels_too():
    plain, x = nn.Linear(128, 1030), torch.randn(5, 128, requires_grad=True)
    spy = mock.patch("spectp._torch.onednn_linear", wraps=spectp._torch.onednn_linear)
    with mock.patch.multiple(kernels, _choice=None, leads=lambda *_: [2.0, 2.0]), spy as onednn:
        model = spectp.zero.ShardedModel(copy.deepcopy(plain))
        outputs = model(x), plain(x)
        grads = [torch.autograd.grad(output.square().sum(), x)[0] for output in outputs]
    assert onednn.call_count == 2
    assert_sharded(model), assert_close(*outputs), assert_close(*grads)
    RECIPES.clear()


@on_ranks(2)
def test_a_write_to_what_backward_needs_is_noticed():
    model, _ = wide_pair("linear")
    for written in ("input", "weight"):
        hidden = model[0](torch.ones(2, 128))
        result = model[2](hidden)
        with torch.no_grad():
            (hidden if written == "input" else model[2].weight).add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace"):
            result.sum().backward()


@on_ranks(2)
def test_bad_operands_raise_torch_s_errors():
    model, _ = wide_pair("linear")
    for x in (torch.ones(2, 127), torch.ones(2, 128, dtype=torch.float64)):
        with pytest.raises(RuntimeError, match=r"shapes cannot be multiplied|same dtype"):
            model(x)


@pytest.mark.parametrize("other_kernels", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@on_ranks(2)
def test_large_products_with_each_choice_of_kernels(dtype, other_kernels):
    """The rest of the suite runs without torch's default kernels. 520 rows fill a large block."""
    RECIPES.clear()
    weight, bias = torch.randn(16390, 8).to(dtype), torch.randn(16390).to(dtype)
    products = (F.linear, lambda x, w, b: torch.addmm(b, x, w.t()), lambda x, w, b: x @ w.t() + b)
    with mock.patch.object(kernels, "_choice", Choice(*[other_kernels] * 4)):
        layer = nn.Linear(8, 16390, dtype=dtype)
        layer.load_state_dict({"weight": weight, "bias": bias})
        spectp.init_module(layer, mode="col")
        for rows, product in itertools.product((1, 5, 520), products):
            x = torch.randn(rows, 8).to(dtype)
            found = product(x, layer.weight, layer.bias).detach()
            wanted = product(x.float(), weight.float(), bias.float())
            tolerance = 1e-5 if dtype == torch.float32 else 0.1
            by_columns = spectp.ShardSpec([1], [2])
            assert_shard_equal(found.float(), wanted, by_columns, atol=tolerance, rtol=tolerance)
    RECIPES.clear()

"""Tensors that share memory still do so, and every write to one arrives."""

import numpy
import pytest
import torch
from helpers import (
    assert_close,
    assert_same_gradients,
    assert_same_weights,
    each,
    is_split,
    on_ranks,
    shard,
)
from torch import nn

import spectp
from spectp.tensor.aliasing import memory_ties

X = torch.linspace(-1, 1, 32).view(4, 8).sin()


def autoencoder():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8), nn.Linear(8, 8))
    model[2].weight = nn.Parameter(model[0].weight.t())
    return model


@pytest.mark.parametrize(
    "options",
    [
        {"example_inputs": X},
        {"mode": "row"},
        {"zero_stage": 1},
        {"zero_stage": 3},
        {"zero_stage": 2, "compute_dtype": torch.bfloat16},
    ],
    ids=lambda options: "-".join(options),
)
@on_ranks(2)
def test_weights_that_are_tied_by_memory_stay_tied(options):
    model, plain = autoencoder(), autoencoder()
    spectp.init_module(model, **options)
    for net in (model, plain):
        optimizer = torch.optim.SGD(net.parameters(), 0.2, momentum=0.5)
        for _ in range(3):
            (net(X) - X).square().mean().backward()
            optimizer.step(), optimizer.zero_grad()
    assert_same_weights(model, plain, tolerance=0.02 if "compute_dtype" in options else 1e-4)
    assert torch.equal(*(spectp.full_tensor(w) for w in (model[0].weight.t(), model[2].weight)))
    assert is_split(model[3].weight) or options == {"zero_stage": 1}


def test_a_tie_that_cannot_be_kept_is_refused():
    with pytest.raises(spectp.ShardError, match="shares memory with"):
        spectp.make_plan(autoencoder(), 2, mode="col", plan={"0": "col"})
    with spectp.ShardInitContext(lazy=True):
        lazy = autoencoder()
    with pytest.raises(spectp.ShardError, match="without lazy=True"):
        spectp.make_plan(lazy, 2, mode="col")


def test_parts_of_one_buffer_are_tied_only_where_they_overlap():
    fused = torch.zeros(4, 9)
    views = dict(zip("qkv", fused.chunk(3, dim=1), strict=True))
    assert memory_ties(views) == {}
    assert memory_ties(views | {"part": fused[3, 7:]}) == {"v": "part", "part": "v"}


class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(6, 8))

    def forward(self, x):
        x += self.table
        return x


class InPlace(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.positions, self.mix = nn.Embedding(10, 8), Positions(), nn.Linear(8, 8)

    def forward(self, ids):
        hidden = self.embed(ids)
        return hidden + self.mix(self.positions(hidden).relu_())


@each("backend", [None, "aot_eager", "inductor"], swept=["inductor"])
@on_ranks(2)
def test_a_write_to_an_argument_reaches_the_caller_on_context_ranks(backend):
    model, plain, ids = InPlace(), InPlace(), torch.arange(6)[None]
    spectp.init_module(model, pg=spectp.ProcessGroup(cp_degree=2))
    with torch.inference_mode():
        assert_close(model(ids), plain(ids))
    if backend:
        model.compile(fullgraph=True, backend=backend)
    result, expected = model(ids), plain(ids)
    assert is_split(result)
    assert_close(result, expected)
    result.square().sum().backward(), expected.square().sum().backward()
    assert_same_gradients(model, plain)


@on_ranks(2)
def test_a_write_reaches_memory_that_torch_does_not_own(tmp_path):
    whole = torch.arange(24.0).view(1, 2, 3, 4)
    path = tmp_path / f"cache{torch.distributed.get_rank()}"
    borrowed = numpy.zeros(whole.shape, "float32")
    mapped = numpy.memmap(path, "float32", "w+", shape=tuple(whole.shape))
    with torch.no_grad():
        for array in (borrowed, mapped):
            cache = torch.from_numpy(array)
            cache[:, :, torch.arange(3)] = shard(whole, 1)
            assert numpy.array_equal(array, whole.numpy())
        own = torch.zeros(whole.shape)
        own[:, :, torch.arange(3)] = shard(whole, 1)
    assert is_split(own)


@on_ranks(2)
def test_a_graph_that_writes_to_aliased_inputs_is_refused():
    def step(first, second):
        first.add_(1)
        return second * 2

    cache = shard(torch.zeros(4, 4), 1)
    with pytest.raises(Exception, match="shares memory with another input"):
        torch.compile(step, backend="aot_eager")(cache, cache[:2])
    assert_close(cache, torch.zeros(4, 4))
    assert_close(torch.compile(step, backend="aot_eager")(cache[2:], cache[:2]), torch.zeros(2, 4))
    assert_close(cache.sum(1), torch.tensor([0.0, 0, 4, 4]))

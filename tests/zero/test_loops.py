"""Unusual training loops on data ranks. The oracle is one process that takes both halves."""

import copy
from contextlib import nullcontext

import pytest
import torch
from helpers import (
    assert_close,
    assert_same_gradients,
    assert_same_weights,
    is_split,
    mlp,
    on_ranks,
    rank,
    staged,
    world,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

import spectp
from spectp import zero

all_stages = pytest.mark.parametrize("stage", [0, 1, 2, 3])


def step(model, optimizer, inputs, parts):
    optimizer.zero_grad()
    for part in parts:
        (model(*inputs(part)).sin().sum() / len(parts)).backward()
    optimizer.step()


def rows(part):
    return (torch.randn(3, 6, generator=torch.Generator().manual_seed(part)),)


class Tables(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(40, 4, sparse=True)
        self.bags = nn.EmbeddingBag(40, 4, sparse=True)

    def forward(self, ids, has_bags):
        return self.words(ids).sum(1) + (self.bags(ids) if has_bags else 0)


@all_stages
@pytest.mark.parametrize("kind", ["SparseAdam", "SGD"])
@on_ranks(2, 4)
def test_sparse_gradients(stage, kind):
    pg, plain, kind = spectp.ProcessGroup(world() // 2), Tables(), getattr(torch.optim, kind)
    model = copy.deepcopy(plain)
    spectp.init_module(model, pg=pg, plan={"words": "row"})
    model, optimizer = staged(model, stage, kind, pg, lr=0.1)
    reference = kind(plain.parameters(), lr=0.1)
    for turn in range(3):

        def inputs(part, turn=turn):
            return torch.tensor([[turn, 20 + part, 39, 39][part:]]), part

        step(model, optimizer, inputs, [pg.dp_local_rank()] * 2)
        step(plain, reference, inputs, [0, 1])
    assert all(parameter.grad.is_sparse for parameter in model.parameters())
    assert_same_weights(model, plain)


def add_layer(model):
    model.append(nn.Linear(6, 6))


def replace_weight(model):
    model[0].weight = nn.Parameter(torch.randn(13, 6))


def copy_layers(model):
    model.extend(copy.deepcopy(list(model)))


def thaw(model):
    model[0].requires_grad_()


def resize(model):
    model[2].weight.data, model[2].bias.data = torch.randn(9, 13), torch.randn(9)


@all_stages
@on_ranks(2)
def test_parameters_that_come_late(stage):
    for change in (add_layer, replace_weight, copy_layers, thaw, resize):
        torch.manual_seed(0)
        plain = mlp()
        plain[0].requires_grad_(False)
        inner = copy.deepcopy(plain)
        model, optimizer = staged(inner, stage, torch.optim.SGD, lr=0.1)
        reference = torch.optim.SGD(plain.parameters(), lr=0.1)
        for net, root, stepper, parts in (
            (model, inner, optimizer, [rank()]),
            (plain, plain, reference, [0, 1]),
        ):
            step(net, stepper, rows, parts)
            stepper.zero_grad()
            torch.manual_seed(0 if change is resize else parts[0])
            change(root)
            old = {id(p) for p in stepper.param_groups[0]["params"]}
            if new := [p for p in root.parameters() if id(p) not in old]:
                stepper.add_param_group({"params": new})
            for _ in range(2):
                step(net, stepper, rows, parts)
        assert_same_weights(model, plain)
        assert all(is_split(p) == (stage == 3) for p in model.parameters()), change
        assert (
            all(is_split(p.grad) == (stage >= 2) for p in model.parameters() if p.requires_grad)
            or stage == 1
        )


class SelfWriting(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.layer = nn.Embedding(9, 6, max_norm=1.0), nn.Linear(6, 6)
        self.shift = nn.Parameter(torch.zeros(6))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, ids):
        x = self.table(ids)
        if not self.calls:  # takes its start from the data, which is the first rank's
            self.shift.data.copy_(x.detach().mean(0))
        self.calls += 1
        self.layer.weight.data = self.layer.weight.data.tril()
        with torch.no_grad():
            self.layer.bias.clamp_(-0.1, 0.1)
        return self.layer(x + self.shift)


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
@on_ranks(2)
def test_stage_3_keeps_what_a_module_writes_to_its_parameters(dtype):
    plain = SelfWriting()
    model = zero.ShardedModel(copy.deepcopy(plain), compute_dtype=dtype)
    ids = torch.tensor([[0, 1, 8], [8, 2, 7]])
    step(model, torch.optim.SGD(model.parameters(), lr=0.01), lambda part: [ids[part]], [rank()])
    step(plain, torch.optim.SGD(plain.parameters(), lr=0.01), lambda part: [ids[part]], [0, 1])
    assert_same_weights(model, plain, tolerance=2e-2 if dtype else 1e-5)
    assert torch.equal(spectp.full_tensor(model.table.weight)[3:7], plain.table.weight[3:7])
    assert {p.dtype for p in model.parameters()} == {torch.float32}


class WithState(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Conv1d(3, 4, 1), nn.Linear(5, 2)
        self.norms = nn.Sequential(
            nn.BatchNorm1d(4), nn.InstanceNorm1d(4, affine=True, track_running_stats=True)
        )
        self.register_buffer("positions", torch.arange(5.0))
        self.after = nn.LayerNorm(5)

    def forward(self, x):
        return self.last(self.after(self.norms(self.first(x)) + self.positions))


@on_ranks(2)
def test_a_compute_dtype_beside_float32_state():
    plain, x = WithState(), torch.randn(8, 3, 5)
    model = zero.ShardedModel(copy.deepcopy(plain), compute_dtype=torch.bfloat16)
    for is_training in (True, False):
        ours, theirs = (net.train(is_training)(x) for net in (model, plain))
        assert ours.dtype == torch.bfloat16
        assert_close(ours.float(), theirs, 3e-2)
        ours.float().sum().backward(), theirs.sum().backward()
    assert_close(model.last.weight.grad, plain.last.weight.grad, 3e-2)
    for ours, theirs in zip(model.buffers(), plain.buffers(), strict=True):
        assert ours.dtype == theirs.dtype
        assert_close(ours, theirs, 2e-2, floor=1e-3)


class Looped(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first, self.block = nn.Linear(width, width), mlp(width, width)

    def forward(self, x, times):
        x = self.first(x)
        for _ in range(times):
            x = self.block(x)
        return x


@pytest.mark.parametrize("transport", ["auto", "torch"])
@pytest.mark.parametrize("stage", [0, 2, 3])
@on_ranks(2)
def test_ranks_that_call_a_module_unequally_often(stage, transport):
    pg = spectp.ProcessGroup(1, transport=transport)
    for width, counts in ((6, (1, 3)), (512, (1, 3)), (512, (2, 0)), (6, (0, 1))):
        plain, x = Looped(width), torch.randn(2, 2, width)
        model, optimizer = staged(copy.deepcopy(plain), stage, torch.optim.SGD, pg, lr=0.01)
        inputs = list(zip(x, counts, strict=True)).__getitem__
        for _ in range(2):  # the second time, ranks gather ahead
            step(plain, torch.optim.SGD(plain.parameters(), lr=0.01), inputs, [0, 1])
            step(model, optimizer, inputs, [rank()])
        assert_same_weights(model, plain, tolerance=1e-3)


@on_ranks(2, 4)
def test_stage_3_when_ranks_make_unequal_numbers_of_passes():
    pg, plain, x = spectp.ProcessGroup(world() // 2), Looped(512), torch.randn(2, 2, 512)
    model, part = copy.deepcopy(plain), pg.dp_local_rank()
    spectp.init_module(model, pg=pg, example_inputs=(x[0], 1))
    model = zero.ShardedModel(model)

    def loss(net, part):
        passes = (checkpoint(net, x[part], 2 - part, use_reentrant=False) for _ in range(1 + part))
        return sum(output.sin().sum() for output in passes)

    for paused in (model.no_sync, nullcontext):
        with paused():
            loss(model, part).backward()
        (sum(loss(plain, part) for part in range(2)) / 2).backward()
    assert_same_gradients(model, plain)


@on_ranks(2)
def test_copies_of_copies_each_gather_their_own_weights():
    torch.manual_seed(0)
    plain, x = mlp(), torch.randn(3, 6)
    model, _ = staged(copy.deepcopy(plain), 3)
    first, second = copy.deepcopy(model), copy.deepcopy(model)
    models = model, first, second, copy.deepcopy(first)
    twins = [copy.deepcopy(plain) for _ in models]
    with torch.no_grad():
        for scale, (one, twin) in enumerate(zip(models, twins, strict=True), 1):
            for parameter in (*one.parameters(), *twin.parameters()):
                parameter.mul_(scale)
        for _ in range(2):
            for one, twin in zip(models, twins, strict=True):
                assert all(map(is_split, one.parameters()))
                assert_close(one(x), twin(x))

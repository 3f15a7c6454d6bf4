"""spectp leaves a script's generators, and a model's helper objects, as one process would."""

import collections
import itertools
import random
import types

import numpy
import pytest
import torch
from helpers import assert_close, assert_sharded, is_split, mlp, on_ranks, rank
from torch import nn

import spectp


class Slotted:
    __slots__ = ("calls",)


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.mlp, self.generator, self.steps = mlp(), torch.Generator(), itertools.count()
        self.helpers = [
            types.SimpleNamespace(
                numpy=numpy.random.default_rng(0),
                total=torch.zeros(()),
                counts=numpy.zeros(1),
                recent=collections.deque(),
                slotted=Slotted(),
            )
        ]

    def forward(self, x):
        helper = self.helpers[0]
        helper.slotted.calls = getattr(helper.slotted, "calls", 0) + 1
        helper.total += 1
        helper.counts += 1
        helper.recent.append(next(self.steps))
        shift = helper.slotted.calls + float(helper.counts[0]) + len(helper.recent) + helper.total
        shift = shift + helper.recent[-1] + helper.numpy.random()
        return self.mlp(x + torch.randn(x.shape, generator=self.generator)) + shift


@on_ranks(2)
def test_the_planners_trial_leaves_no_trace():
    model, x = Stateful(), torch.ones(2, 6)
    spectp.init_module(model, example_inputs=x)
    assert_sharded(model)
    assert_close(model(x), Stateful()(x))


class Drawing(nn.Linear):
    def forward(self, x):
        return super().forward(x) + random.uniform(0, 1)


def seed(number):
    random.seed(number), numpy.random.seed(number)


def draws():
    return random.random(), numpy.random.rand()


@pytest.mark.parametrize("is_compiled", [False, True])
@on_ranks(2)
def test_a_pass_leaves_each_rank_its_own_streams(is_compiled):
    model = nn.Sequential(nn.Linear(4, 4))
    spectp.init_module(model, mode="col")
    if is_compiled:
        model = torch.compile(model, backend="eager", fullgraph=True)
        model(torch.ones(4))
    seed(rank())
    expected = draws()
    seed(rank())
    assert is_split(model(torch.ones(4))) and draws() == expected


@on_ranks(2)
def test_a_model_draws_from_the_first_ranks_stream():
    model, x = nn.Sequential(Drawing(4, 4)), torch.ones(4)
    seed(0)
    expected = model(x).detach()
    spectp.init_module(model, mode="col")
    seed(rank())
    assert_close(model(x), expected)
    assert rank() == 0 or random.random() == random.Random(rank()).random()


def test_a_compiled_draw_from_streams_that_differ_is_refused():
    def run():
        model = nn.Sequential(Drawing(4, 4))
        spectp.init_module(model, mode="col")
        seed(rank())
        torch.compile(model, backend="eager", fullgraph=True)(torch.ones(4))

    with pytest.raises(spectp.RankError, match="seeded apart"):
        spectp.spawn(run, 2, timeout=100)


@on_ranks(2)
def test_deterministic_mode_takes_no_kernel_that_a_trial_chose():
    layer, x = nn.Linear(512, 512), torch.randn(8, 512)
    spectp.init_module(layer, mode="col")

    def ops():
        with torch.no_grad(), torch.profiler.profile() as profile:
            layer(x), layer(x[:1])
        return {event.name for event in profile.events()}

    assert "aten::addmm" not in ops()
    torch.use_deterministic_algorithms(True)
    try:
        assert not any("mkldnn" in name or "bag" in name for name in ops())
    finally:
        torch.use_deterministic_algorithms(False)


@on_ranks(2)
def test_an_integer_parameter_is_split_where_the_plan_says():
    def build():
        model = nn.Module()
        model.table = nn.Parameter(torch.arange(24).view(6, 4), requires_grad=False)
        return model

    plan = spectp.make_plan(build(), 2, mode="col", plan={"table": spectp.ShardSpec([0], [2])})
    spectp.init_module(model := build(), plan=spectp.Plan.from_json(plan.to_json()))
    assert spectp.local_tensor(model.table).shape == (3, 4)
    assert torch.equal(spectp.full_tensor(model.table[torch.tensor([5, 0])]), build().table[[5, 0]])

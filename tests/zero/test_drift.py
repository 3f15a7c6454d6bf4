"""No step on an unreduced gradient, and no copies that drift: right, or an error on every rank."""

import copy
import inspect

import pytest
import torch
from helpers import (
    assert_close,
    assert_same_weights,
    is_split,
    mlp,
    on_ranks,
    rank,
    stored_share,
    world,
)
from torch import nn
from torch.nn.utils import parametrizations, parametrize

import spectp
from spectp import ProcessGroup, RankError, init_module, zero

STAGES = (0, 1, 2, 3)


def rows():
    return torch.randn(world(), 3, 6, generator=torch.Generator().manual_seed(7))


def setups():
    copies = [{"dp_replicate_degree": 2}] * (world() == 4) or [{"tp_degree": 1}]
    return [{"pg": ProcessGroup(**one), "zero_stage": stage} for one in copies for stage in STAGES]


def assert_like_one_process(loop, build=mlp):
    """`loop(model, x)` gets this rank's rows, or as the oracle all of them."""
    for options in setups():
        torch.manual_seed(0)
        plain = build()
        init_module(model := copy.deepcopy(plain), **options)
        ours, theirs = loop(model, rows()[rank()]), loop(plain, rows().flatten(0, 1))
        assert_same_weights(ours or model, theirs or plain, floor=1e-6)
        assert (stored_share(model) < 0.6) == (options["zero_stage"] == 3)


def loss(model, x):
    return (model(x) - x).square().mean()


def steps(model, x, optimizer=None, between=lambda: None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.2, momentum=0.5)
    for _ in range(3):
        optimizer.zero_grad()
        loss(model, x).backward()
        between()
        optimizer.step()


def from_post_accumulate_hooks(model, x):
    for parameter in model.parameters():
        optimizer = torch.optim.Adam([parameter], 0.1, eps=0.1)

        def hook(parameter, optimizer=optimizer):
            parameter.grad.clamp_(-0.02, 0.02)
            optimizer.step(), optimizer.zero_grad()

        parameter.register_post_accumulate_grad_hook(hook)
    for _ in range(3):
        loss(model, x).backward()


def from_another_tensor_s_hook(model, x):
    last, first = (torch.optim.SGD(model[i].parameters(), 0.2) for i in (2, 0))

    def hook(_):
        last.step(), last.zero_grad()

    model[0].weight.register_hook(hook)
    for _ in range(3):
        loss(model, x).backward(), first.step(), first.zero_grad()


def by_hand(put, after_backward=False):
    def loop(model, x):
        optimizer = torch.optim.SGD(model.parameters(), 0.2)
        for _ in range(3):
            optimizer.zero_grad()
            if after_backward:
                loss(model, 2 * x).backward()
            grads = torch.autograd.grad(loss(model, x), list(model.parameters()))
            for parameter, grad in zip(model.parameters(), grads, strict=True):
                put(parameter, grad)
            optimizer.step()

    return loop


def into_zeros(parameter, grad):
    parameter.grad = torch.zeros_like(parameter)
    parameter.grad.copy_(grad)


def inside_no_sync(model, x):
    with zero.no_sync(model):
        steps(model, x)


def with_edited_state(model, x):
    model[0].weight.scale = 0.1

    class Scaled(torch.optim.SGD):
        def step(self):
            for parameter in (p for group in self.param_groups for p in group["params"]):
                parameter.grad.mul_(getattr(parameter, "scale", 1))
                parameter.calls = getattr(parameter, "calls", 0) + 1
            super().step()

    steps(model, x, optimizer := Scaled(model[0].parameters(), 0.2, momentum=0.9))
    optimizer.state.clear()
    optimizer.param_groups = [*optimizer.param_groups, optimizer.defaults | {"params": []}]
    optimizer.param_groups[1]["params"] += model[2].parameters()
    model.zero_grad(), steps(model, x, optimizer)
    optimizer.state[model[0].weight]["momentum_buffer"] = torch.ones(13, 6)
    steps(model, x, optimizer)
    assert model[0].bias.calls == 9


def with_a_line_search(model, x):
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=2, line_search_fn="strong_wolfe")

    def closure():
        optimizer.zero_grad()
        (found := loss(model, x)).backward()
        return found

    optimizer.step(closure)


def on_a_deep_copy(model, x):
    steps(clone := copy.deepcopy(model), x)
    return clone


def with_a_head(model, x):
    torch.manual_seed(rank() if hasattr(model[0].weight, "pg") else 0)
    outer = nn.Sequential(nn.Linear(6, 6), model.requires_grad_(False), nn.Linear(6, 6))
    steps(outer, x, between=lambda: nn.utils.clip_grad_norm_(outer.parameters(), 0.1))
    return outer


def with_a_bare_prompt(model, x):
    prompt = nn.Parameter(torch.ones(6))
    steps(lambda x: model(x + prompt), x, torch.optim.SGD([prompt], 0.5))
    return nn.ParameterList([prompt])


def with_a_bare_head(model, x):
    torch.manual_seed(1)
    head = nn.Linear(6, 6)
    optimizer = torch.optim.SGD([*model.parameters(), *head.parameters()], 0.2)
    steps(lambda x: head(model(x)), x, optimizer)
    return nn.ParameterList(optimizer.param_groups[0]["params"])


def with_parametrizations(model, x):
    parametrize.register_parametrization(model[0], "weight", nn.Tanh())
    parametrizations.weight_norm(model[2])
    steps(model, x)
    parametrize.remove_parametrizations(model[0], "weight")
    steps(model, x)


def with_equal_writes(model, x):
    steps(model, x, between=lambda: model[0].weight.data.clamp_(-0.2, 0.2))


LOOPS = {
    "assigned": by_hand(lambda p, grad: setattr(p, "grad", grad)),
    "copied into zeros": by_hand(into_zeros),
    "added in place": by_hand(lambda p, grad: p.grad.add_(grad), after_backward=True),
    "added through .data": by_hand(lambda p, grad: p.grad.data.add_(grad), after_backward=True),
    "added and assigned": by_hand(lambda p, g: setattr(p, "grad", p.grad + g), after_backward=True),
} | {
    loop.__name__: loop
    for loop in (
        *(
            from_post_accumulate_hooks,
            from_another_tensor_s_hook,
            inside_no_sync,
            with_edited_state,
        ),
        *(with_a_line_search, on_a_deep_copy, with_a_head, with_a_bare_prompt, with_a_bare_head),
        *(with_parametrizations, with_equal_writes),
    )
}


@pytest.mark.parametrize("name", LOOPS)
@on_ranks(2, 4)
def test_a_loop_gives_the_weights_of_one_process(name):
    assert_like_one_process(LOOPS[name])


class Branches(nn.ModuleList):
    def __init__(self):
        super().__init__(nn.Linear(6, 6) for _ in range(2))

    def forward(self, x):
        if len(x) == 3:
            return self[rank() % 2](x)
        return torch.cat([self[part % 2](own) for part, own in enumerate(x.split(3))])


@on_ranks(2)
def test_hooks_step_weights_that_only_another_rank_has_used():
    assert_like_one_process(from_post_accumulate_hooks, Branches)


@on_ranks(2, 4)
def test_an_optimizer_that_draws_noise_keeps_the_copies_equal():
    class Noisy(torch.optim.SGD):
        @torch.no_grad()
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                parameter.add_(torch.randn_like(parameter))

    for options in setups():
        init_module(model := mlp(), **options)
        torch.manual_seed(rank())
        steps(model, rows()[rank()], Noisy(model.parameters()))
        spectp.check_module(model, replicas=True)


WRITES = {
    "in place": lambda weight, x: weight.detach()[rank()].copy_(x[0]),
    "through .data": lambda weight, x: weight.data[rank()].copy_(x[0]),
    "by assignment": lambda w, x: setattr(
        w, "data", w.data.index_copy(0, torch.tensor(rank()), x[:1])
    ),
}


@pytest.mark.parametrize("how", WRITES)
@on_ranks(2, 4)
def test_writes_that_differ_are_merged_at_stage_3_and_refused_below(how):
    def write(layer, args):
        WRITES[how](layer.weight, args[0])

    for options in setups():
        init_module(model := mlp(), **options)
        model[0].register_forward_pre_hook(write)
        if options["zero_stage"] == 3:
            loss(model, rows()[rank()]).backward()
            assert torch.equal(spectp.full_tensor(model[0].weight)[: world()], rows()[:, 0])
            continue
        with pytest.raises(RankError, match=r"different values to the parameter '0\.weight'"):
            loss(model, rows()[rank()]).backward()


@on_ranks(2)
def test_what_cannot_be_made_right_is_refused():
    init_module(model := mlp(), zero_stage=3)
    x, fix = rows()[rank()], "Call init_module on a module that holds it"
    with pytest.raises(RankError, match=fix):
        model(x + nn.Parameter(torch.full((6,), float(rank()))))
    for value, clips in ((rank(), False), (1, True)):
        gain = nn.Parameter(torch.full((6,), float(value)))
        optimizer = torch.optim.SGD(everything := [*model.parameters(), gain], 0.1)
        (model(x) * gain).sum().backward()
        if clips:
            nn.utils.clip_grad_norm_(everything, 0.1)
        with pytest.raises(RankError, match=fix):
            optimizer.step()
    (grad,) = torch.autograd.grad(loss(model, x), model[0].weight)
    with pytest.raises(RankError, match="differs between the data ranks"), torch.no_grad():
        model[0].weight.sub_(grad)
    with pytest.raises(RankError, match="step different parameters"):
        torch.optim.SGD(model[2 * rank()].parameters(), 0.1).step()


@on_ranks(2)
def test_stage_1_alone_starts_from_the_first_rank_s_weights():
    plain = mlp()
    torch.manual_seed(rank())
    model = mlp()
    for net in (model, plain):
        net[0].requires_grad_(False)
    optimizer = zero.ShardedOptimizer(model.parameters(), torch.optim.SGD, lr=0.2, momentum=0.5)
    steps(model, rows()[rank()], optimizer), steps(plain, rows().flatten(0, 1))
    assert_same_weights(model, plain)
    assert is_split(optimizer.state[model[2].weight]["momentum_buffer"])


@on_ranks(2, 4)
def test_float16_gradients_accumulate_without_overflow():
    for options in setups():
        init_module(model := nn.Linear(4, 4, bias=False).half(), **options)
        for value in (40000.0, 8000.0, 8000.0):
            model(torch.full((1, 4), value).half()).sum().backward()
        assert model.weight.grad.dtype == torch.float16
        assert_close(model.weight.grad, torch.full((4, 4), 56000.0).half(), 1e-3)


@on_ranks(2)
def test_a_buffer_that_is_sharded_is_not_overwritten_by_the_first_rank_s_shard():
    plain, pg = mlp(), ProcessGroup(1)
    model = copy.deepcopy(plain)
    spec = spectp.TensorSpec(pg, spectp.ShardSpec([0], [2], axes=["dp"]))
    model.register_buffer("mean", spectp.SpecTensor(torch.arange(4.0), spec))
    model = zero.ShardedDataParallel(model, zero.ShardedOptimizer(model.parameters(), pg=pg))
    model(torch.ones(1, 6))
    assert spectp.full_tensor(model.mean).tolist() == [0, 1, 2, 3]


@on_ranks(2)
def test_a_wrapper_shows_the_signature_of_its_model():
    for model in (wrapped := zero.ShardedModel(nn.Bilinear(2, 2, 2)), copy.deepcopy(wrapped)):
        assert list(inspect.signature(model.forward).parameters) == ["input1", "input2"]
        assert model.forward.__self__ is model

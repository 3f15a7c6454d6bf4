"""A training script keeps its numbers and its habits."""

import copy
import inspect

import pytest
import tiny_models
import torch
from helpers import (
    assert_close,
    assert_same_gradients,
    assert_same_weights,
    assert_sharded,
    is_split,
    mlp,
    mlp_pair,
    on_ranks,
    rank,
    with_twin,
)
from torch import nn
from torch.autograd.functional import jacobian
from torch.utils.checkpoint import checkpoint

import spectp
from spectp.testing import assert_shard_equal

pytestmark = pytest.mark.core
OPTIMIZERS = [
    (name, form)
    for name, kind in vars(torch.optim).items()
    if inspect.isclass(kind) and name not in ("Optimizer", "SparseAdam")
    for form in ("single", "foreach", "fused")
    if form == "single" or form in inspect.signature(kind).parameters
]


def train(model, optimizer, steps=3, dtype=torch.float32):
    torch.manual_seed(5)
    for _ in range(steps):
        x = torch.randn(4, 6).to(dtype)

        def closure(x=x):
            optimizer.zero_grad()
            loss = model(x).square().mean()
            loss.backward()
            return loss

        optimizer.step(closure)


@pytest.mark.parametrize(("name", "form"), OPTIMIZERS)
@on_ranks(3)
def test_every_optimizer_takes_the_same_steps(name, form):
    options = {"SGD": {"momentum": 0.9}, "LBFGS": {"max_iter": 3}}.get(name, {}) | (
        {} if form == "single" else {form: True}
    )
    plain = mlp()
    model = copy.deepcopy(plain)
    optimizers = [
        getattr(torch.optim, name)(
            [p for p in net.parameters() if name != "Muon" or p.ndim == 2], lr=0.05, **options
        )
        for net in (model, plain)
    ]
    spectp.init_module(model, example_inputs=torch.ones(2, 6))  # after the optimizer was built
    train(model, optimizers[0])
    train(plain, optimizers[1])
    assert_same_weights(model, plain, tolerance=2e-3 if name == "Muon" else 1e-4)
    state = optimizers[0].state[model[0].weight].values()
    assert all(is_split(t) for t in state if isinstance(t, torch.Tensor) and t.shape == (13, 6))


@on_ranks(2)
def test_sparse_embeddings_keep_sparse_gradients():
    model, plain = with_twin(nn.Embedding(9, 4, sparse=True), mode="row")
    for net in (model, plain):
        optimizer = torch.optim.SparseAdam(net.parameters(), lr=0.1)
        for ids in ([1, 8, 1], [2, 8]):
            optimizer.zero_grad()
            net(torch.tensor(ids)).square().sum().backward()
            optimizer.step()
    assert_same_weights(model, plain)


@pytest.mark.parametrize("norm", [2.0, 1.0, float("inf")])
@on_ranks(3)
def test_stock_clipping_costs_one_collective(norm):
    model, plain = mlp_pair()
    for net in (model, plain):
        for _ in range(2):
            net(torch.ones(4, 6)).sum().backward()
    with spectp.record_collectives() as records:
        found = nn.utils.clip_grad_norm_(model.parameters(), 0.1, norm)
    assert len(records) == 1
    assert_close(found, nn.utils.clip_grad_norm_(plain.parameters(), 0.1, norm))
    assert_same_gradients(model, plain)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
@on_ranks(2)
def test_casts_keep_ties_specs_and_gradients(dtype):
    model, plain = mlp_pair()
    weight = model[0].weight
    for net in (model, plain):
        net(torch.ones(2, 6)).sum().backward()
        train(net.to(dtype), torch.optim.SGD(net.parameters(), lr=0.1), dtype=dtype)
    assert model[0].weight is weight
    assert spectp.local_tensor(weight).dtype == dtype
    assert_same_weights(model, plain, tolerance=2e-2)
    assert_sharded(model)


@pytest.mark.parametrize("fused", [False, True])
@on_ranks(2)
def test_an_overflow_on_one_shard_skips_the_step_everywhere(fused):
    model, plain = mlp_pair()
    for net in (model, plain):
        scaler = torch.amp.GradScaler("cpu", init_scale=64.0)
        optimizer = torch.optim.AdamW(net.parameters(), fused=fused)
        for step in range(3):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = net(torch.ones(4, 6)).float().square().mean()
            scaler.scale(loss).backward()
            if step == 1:
                net[0].weight.grad[12, 0] = torch.inf
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 32
    assert_same_weights(model, plain, tolerance=1e-3)


@on_ranks(3)
def test_initialisers_give_one_process_s_values():
    model, plain = mlp_pair()
    for initialise in (
        nn.init.xavier_uniform_,
        nn.init.trunc_normal_,
        nn.init.orthogonal_,
        nn.init.eye_,
    ):
        for net in (model, plain):
            torch.manual_seed(1)
            initialise(net[2].weight)
        assert_shard_equal(
            model[2].weight, plain[2].weight, spectp.ShardSpec([1], [3]), rtol=0, atol=0
        )


@on_ranks(2)
def test_hooks_copies_and_frozen_parameters():
    model, plain = mlp_pair()
    model, seen = copy.deepcopy(model), {}
    assert_sharded(model)
    for net in (model, plain):
        log = seen[net] = []
        net[0].bias.requires_grad_(False)
        net[0].register_forward_hook(
            lambda _, __, out, log=log: log.append(out.detach()) or out * 2
        )
        net[2].register_full_backward_hook(lambda _, into, out, log=log: log.extend([*into, *out]))
        net[0].weight.register_hook(lambda grad: grad / grad.norm())
        net(torch.ones(3, 6)).square().sum().backward()
    for ours, theirs in zip(seen[model], seen[plain], strict=True):
        assert_close(ours, theirs)
    assert_same_gradients(model, plain)
    model.zero_grad(set_to_none=False)
    assert not model[0].weight.grad.any()


@on_ranks(2)
def test_state_dicts():
    (model, _), (other, plain) = mlp_pair(), mlp_pair()
    with spectp.record_collectives() as records:
        model.load_state_dict(other.state_dict())
        assert_same_weights(model, plain)
        model.load_state_dict((plain := mlp()).state_dict())
    assert not records
    assert_same_weights(model, plain)
    assert_sharded(model)
    torch.testing.assert_close(spectp.full_state_dict(model), plain.state_dict())


@pytest.mark.parametrize("name", ["BertForMaskedLM", "LlamaForCausalLM"])
@on_ranks(2)
def test_resize_token_embeddings(name):
    model, plain = with_twin(tiny_models.build(name, num_hidden_layers=1))
    for net in (model, plain):
        torch.manual_seed(1)
        net.resize_token_embeddings(140)
        net(**tiny_models.text_batch()).loss.backward()
    assert is_split(model.get_input_embeddings().weight)
    assert_same_weights(model, plain)
    assert_same_gradients(model, plain)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3 / x.shape[-1]

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return 3 * x**2 * grad / x.shape[-1]


def penalised(net, x):
    (slope,) = torch.autograd.grad(net(x).square().sum(), x, create_graph=True)
    return slope


def offloaded(net, x):
    def pack(tensor):
        return torch.empty(tensor.shape).copy_(tensor)  # as save_on_cpu does to pin memory

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        return net(x)


HABITS = {
    "offloading": offloaded,
    "in place": lambda net, x: net[2](net[0](x.expand(2, 3, 6)).relu_()).add_(x),
    "jacobian": lambda net, x: net(x) * jacobian(net, x, vectorize=True).sum((0, 1)),
    "checkpoint": lambda net, x: checkpoint(
        lambda x: net[2](torch.dropout(net[0](x), 0.3, True)), x, use_reentrant=False
    ),
    "reentrant": lambda net, x: net[2](checkpoint(net[:2], x, use_reentrant=True)),
    "function": lambda net, x: net[2](Cube.apply(net[0](x))),
    "double backward": penalised,
    "compile": lambda net, x: torch.compile(net, backend="aot_eager")(x),
}


@pytest.mark.parametrize("name", HABITS)
@on_ranks(2)
def test_autograd_habits(name):
    results = []
    for net in (pair := mlp_pair()):
        torch.manual_seed(1)
        x = torch.randn(3, 6, requires_grad=True)
        (result := HABITS[name](net, x)).square().sum().backward()
        results.append((result, x.grad))
    for ours, theirs in zip(*results, strict=True):
        assert_close(ours, theirs)
    assert_same_gradients(*pair)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("when", ["before", "after"])
@on_ranks(2)
def test_lora(when, tied):
    import peft

    def adapted(net):
        torch.manual_seed(1)
        config = peft.LoraConfig(
            r=4, target_modules=["q_proj", "v_proj", "down_proj"], lora_dropout=0.1
        )
        return peft.get_peft_model(net, config)

    plain = tiny_models.build("LlamaForCausalLM", num_hidden_layers=2, tie_word_embeddings=tied)
    model, plain = with_twin(adapted(plain)) if when == "before" else map(adapted, with_twin(plain))
    for net in (model, plain):
        optimizer = torch.optim.SGD(net.parameters(), lr=1.0)
        torch.manual_seed(2)
        for _ in range(3):
            with spectp.record_fallbacks() as fallbacks:
                net(**tiny_models.text_batch()).loss.backward()
            assert not fallbacks
            optimizer.step()
    with pytest.raises(spectp.RankError, match="different inputs"):
        model(**tiny_models.text_batch(seed=rank()))
    model, plain = model.merge_and_unload(), plain.merge_and_unload()
    assert_same_weights(model, plain)
    assert_sharded(model, 0.05)
    assert model.config.tie_word_embeddings == tied


@on_ranks(2)
def test_the_tensor_group_shares_one_random_state():
    model, plain = with_twin(nn.Sequential(mlp(), nn.Dropout(0.5)), example_inputs=torch.ones(2, 6))
    torch.manual_seed(rank())
    result = model(torch.ones(4, 6))
    torch.manual_seed(0)
    assert_close(result, plain(torch.ones(4, 6)))

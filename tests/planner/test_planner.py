"""mode="auto": it must find the plan an expert would write, for code it has never seen."""

import copy
import json
import warnings

import einops
import pytest
import tiny_models
import torch
import torch.nn.functional as F
from helpers import (
    assert_close,
    assert_same_gradients,
    assert_sharded,
    is_split,
    mlp,
    mlp_pair,
    on_ranks,
    rank,
    with_twin,
)
from torch import nn

import spectp
from spectp import Plan, ShardError

WIDTH, HEADS, HEAD = 24, 6, 4


def attend(q, k, v):
    return (q @ k.mT / 2).softmax(-1) @ v


class Fused(nn.Module):
    def __init__(self, order):
        super().__init__()
        self.order, self.a, self.b = order, nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        q, k, v = einops.rearrange(self.a(x), f"b s ({self.order}) -> t b h s d", t=3, h=HEADS)
        return self.b(einops.rearrange(attend(q, k, v), "b h s d -> b s (h d)"))


class Grouped(nn.Module):
    """Each two query heads are followed by their key and value; batch and heads are folded."""

    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.slopes = nn.Parameter(torch.randn(HEADS))

    def forward(self, x):
        groups = self.a(x).unflatten(-1, (3, 4, HEAD))
        q, k, v = groups[..., :2, :], groups[..., [2], :], groups[..., 3:, :]
        q, k, v = (t.expand_as(q).flatten(2, 3).transpose(1, 2).flatten(0, 1) for t in (q, k, v))
        bias = self.slopes.repeat(len(x))[:, None, None] * torch.arange(x.shape[1])
        out = torch.baddbmm(bias, q, k.mT).softmax(-1).bmm(v)
        return self.b(out.unflatten(0, (len(x), HEADS)).transpose(1, 2).flatten(2))


class Einsum(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.o = (
            nn.Parameter(torch.randn(WIDTH, HEADS, HEAD) / 5) for _ in range(4)
        )

    def forward(self, x):
        q, k, v = (torch.einsum("bsd,dhk->bhsk", x, w) for w in (self.q, self.k, self.v))
        weights = torch.einsum("bhsk,bhtk->bhst", q, k).softmax(-1)
        return torch.einsum("bhsk,dhk->bsd", torch.einsum("bhst,bhtk->bhsk", weights, v), self.o)


class Gated(nn.Module):
    def __init__(self, interleaved):
        super().__init__()
        self.interleaved, self.a, self.b = interleaved, nn.Linear(WIDTH, 70), nn.Linear(35, WIDTH)

    def forward(self, x):
        both = self.a(x)
        gate, up = (both[..., ::2], both[..., 1::2]) if self.interleaved else both.chunk(2, -1)
        return self.b(F.silu(gate) * up)


class Convolutions(nn.Sequential):
    def __init__(self):
        depthwise = nn.Conv1d(32, 32, 3, padding=1, groups=32)
        super().__init__(
            nn.Conv1d(WIDTH, 32, 3, padding=1), nn.ReLU(), depthwise, nn.Conv1d(32, WIDTH, 1)
        )

    def forward(self, x):
        return super().forward(x.mT).mT


class Residual(nn.Module):
    """Behind an input projection, and with no norm to give the residual stream away."""

    def __init__(self, make, count):
        super().__init__()
        self.stem, self.blocks = nn.Linear(5, WIDTH), nn.ModuleList(make() for _ in range(count))

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = x + block(x)
        return x


BLOCKS = {
    "three blocks": lambda: Fused("t h d"),
    "interleaved": lambda: Fused("h t d"),
    "innermost": lambda: Fused("h d t"),
    "grouped": Grouped,
    "einsum": Einsum,
    "gate and up": lambda: Gated(False),
    "gate between up": lambda: Gated(True),
    "convolutions": Convolutions,
}


def collectives_of_a_step(model, loss_of):
    with spectp.record_collectives() as records:
        loss = loss_of(model)
        loss.backward()
    return loss, len(records)


@pytest.mark.parametrize("name", BLOCKS)
@pytest.mark.core
@on_ranks(2, 3)
def test_a_block_costs_two_collectives(name):
    counts, x = [], torch.randn(3, 7, 5)
    for depth in (2, 3):
        model, plain = with_twin(Residual(BLOCKS[name], depth), example_inputs=torch.ones(2, 4, 5))
        loss, count = collectives_of_a_step(model, lambda net: net(x).square().mean())
        assert_close(loss, collectives_of_a_step(plain, lambda net: net(x).square().mean())[0])
        assert_same_gradients(model, plain, floor=1e-6)
        assert_sharded(model, 0.15)
        counts.append(count)
    assert counts[1] - counts[0] == 2


FAMILIES = {
    "BertForMaskedLM": ({}, 4),
    "GPT2LMHeadModel": ({}, 4),
    "BloomForCausalLM": ({}, 4),
    "LlamaForCausalLM": ({"num_attention_heads": 8, "num_key_value_heads": 4}, 4),
    "MistralForCausalLM": ({"num_key_value_heads": 1}, 6),
    "Qwen3ForCausalLM": ({"num_key_value_heads": 4}, 6),
    "Phi3ForCausalLM": ({}, 4),
    "MixtralForCausalLM": ({"num_key_value_heads": 4}, 4),
    "DebertaV2ForMaskedLM": (
        {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 8},
        6,
    ),
}


@pytest.mark.sweep
@pytest.mark.parametrize("name", FAMILIES)
@on_ranks(3)
def test_transformers_models_need_no_example(name):
    (options, budget), counts = FAMILIES[name], []
    for depth in (2, 3):
        model, plain = with_twin(
            tiny_models.build(name, dropout=0.1, num_hidden_layers=depth, **options)
        )
        results = []
        for net in (model, plain):
            torch.manual_seed(2)
            results.append(
                collectives_of_a_step(net, lambda net: net(**tiny_models.text_batch()).loss)
            )
        assert_close(results[0][0], results[1][0])
        assert_same_gradients(model, plain)
        assert_sharded(model, 0.15)
        counts.append(results[0][1])
    assert 0 < counts[1] - counts[0] <= budget


@on_ranks(2)
def test_torch_s_own_transformer():
    layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 50, dropout=0.1, batch_first=True)
    model, _ = with_twin(layer, example_inputs=torch.ones(2, 4, WIDTH))
    assert is_split(model.self_attn.in_proj_weight)
    with spectp.record_collectives() as records:
        model(torch.randn(3, 5, WIDTH, requires_grad=True)).sum().backward()
    assert len(records) == 4
    assert spectp.verify(model, torch.randn(3, 5, WIDTH)) < 1e-4


def test_uneven_heads_are_evened_out():
    sizes = {"hidden_size": 72, "head_dim": 8, "num_attention_heads": 9, "num_key_value_heads": 3}
    plan = spectp.make_plan(tiny_models.build("LlamaForCausalLM", num_hidden_layers=3, **sizes), 2)
    assert plan["model.layers.0.self_attn.q_proj.weight"].spec == spectp.ShardSpec(
        [0], [2], sizes=[[48, 24]]
    )
    first, second = plan.bytes_by_rank()
    assert abs(first - second) < 0.01 * first


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts, self.norm = nn.ModuleList(mlp(6, 40) for _ in range(3)), nn.BatchNorm1d(6)
        self.register_buffer("calls", torch.zeros(()))
        self.history = []

    def forward(self, x):
        self.calls += 1
        self.history.append(torch.rand(1))
        return self.experts[int(x[0, 0] > 0)](self.norm(x))


@on_ranks(2)
def test_tracing_leaves_no_trace_and_idle_experts_are_split_too():
    model = Experts()
    model(torch.randn(4, 6)).sum().backward()
    before, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    gradient = model.norm.weight.grad.clone()
    plan = spectp.init_module(model, example_inputs=torch.ones(4, 6))
    assert torch.equal(torch.get_rng_state(), state)
    torch.testing.assert_close(spectp.full_state_dict(model), before, rtol=0, atol=0)
    assert (model.training, model.norm.training, len(model.history)) == (True, True, 1)
    assert torch.equal(model.norm.weight.grad, gradient)
    assert {name.split(".")[1] for name in plan.unreached} == {"0", "2"}
    assert plan["experts.2.2.weight"].role == "row"
    assert spectp.verify(model, torch.randn(4, 6) - 9) < 1e-3


@on_ranks(2)
def test_without_an_example_it_warns_once_and_is_right():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model, _ = with_twin(mlp())
    assert ["example_inputs" in str(one.message) for one in caught] == [True] * (rank() == 0)
    assert_sharded(model)
    assert spectp.verify(model, torch.randn(3, 6)) < 1e-5


@on_ranks(2)
def test_verify_names_the_first_module_that_differs():
    model, _ = mlp_pair()
    model[1].register_forward_hook(lambda _, __, out: out * spectp.local_tensor(out).shape[-1])
    with pytest.raises(spectp.VerificationError, match=r"output of '1' \(Tanh\)"):
        spectp.verify(model, torch.randn(3, 6))


@on_ranks(2)
def test_a_plan_can_be_saved_overridden_and_followed(tmp_path):
    model = tiny_models.build("GPT2LMHeadModel")
    plan = spectp.make_plan(model, 2, plan={"*.h.0.mlp": "replicate", "*.h.1.mlp.c_fc": "row"})
    assert not any(map(is_split, model.parameters()))
    assert "transformer.h.*.attn.c_attn.weight" in str(plan)
    assert len(str(plan).splitlines()) < len(plan) / 2
    path = tmp_path / f"plán {torch.distributed.get_rank()}.json"
    path.write_bytes(b"\xef\xbb\xbf" + plan.to_json().replace("\n", "\r\n").encode())
    assert spectp.init_module(model, plan=path) == plan == Plan.from_json(plan.to_json())
    assert not is_split(model.transformer.h[0].mlp.c_fc.weight)
    assert model.transformer.h[1].mlp.c_fc.weight.dist_spec == spectp.ShardSpec([0], [2])
    assert spectp.verify(model, tiny_models.text_batch()) < 1e-4


def test_the_plan_of_format_1_still_opens(request):
    plan = Plan.load(request.path.parents[1] / "fixtures" / "plan-1.json")
    assert plan == spectp.make_plan(Gated(False), 2, example_inputs=torch.ones(1, WIDTH))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda data: data.update(version=3), "version 3"),
        (lambda data: data.update(tp_degree=3), "'0.weight'"),
        (lambda data: data["parameters"].pop("2.bias"), "no entry for parameter '2.bias'"),
        (lambda data: data["parameters"]["2.bias"].update(shape=[7]), "'2.bias' has shape"),
        (lambda data: data["parameters"]["0.bias"].update(spec={"dims": [0]}), "'0.bias'"),
        (
            lambda data: data["parameters"].update(extra=data["parameters"]["2.bias"]),
            "'extra' matches no",
        ),
    ],
)
def test_a_plan_that_does_not_fit_names_the_entry(change, words):
    data = json.loads(spectp.make_plan(mlp(), 2, mode="col").to_json())
    change(data)
    with pytest.raises(ShardError, match=words):
        spectp.make_plan(mlp(), 2, plan=Plan.from_json(json.dumps(data)))


@pytest.mark.parametrize(
    "text", ["", "[" * 100_000, "[]", '{"a": 1, "a": 2}'], ids=lambda text: text[:9]
)
def test_other_text_is_no_plan(text):
    with pytest.raises(ShardError, match="plan"):
        Plan.from_json(text)


GENERATION = {
    "greedy": {},
    "beams": {"num_beams": 3},
    "sampling": {"do_sample": True},
    "static": {"cache_implementation": "static"},
}


@pytest.mark.sweep
@pytest.mark.parametrize("kind", GENERATION)
@pytest.mark.core
@on_ranks(2, 3)
def test_generate_gives_the_same_tokens_and_keeps_the_cache_split(kind):
    sizes = {
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "num_hidden_layers": 2,
        "initializer_range": 0.2,
    }
    prompt, outputs = tiny_models.text_batch(2, 5)["input_ids"], []
    for net in with_twin(tiny_models.build("LlamaForCausalLM", **sizes).eval()):
        torch.manual_seed(3)
        with spectp.record_fallbacks() as fallbacks:
            outputs.append(
                net.generate(
                    prompt, max_new_tokens=8, return_dict_in_generate=True, **GENERATION[kind]
                )
            )
        assert not fallbacks
    assert torch.equal(outputs[0].sequences, outputs[1].sequences)
    assert outputs[0].past_key_values.layers[1].keys.dist_spec.dims == (1,)

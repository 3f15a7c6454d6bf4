"""Models that are not language models, and the ways of attention and experts that they bring."""

import time

import diffusers
import pytest
import tiny_diffusers
import tiny_models
import torch
import torch.nn.functional as F
import transformers
from helpers import (
    assert_close,
    assert_same_gradients,
    kinds,
    on_ranks,
    rank,
    stored_share,
    with_twin,
)
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.utils.parametrizations import weight_norm

import spectp
from spectp.cli import main
from spectp.planner.exploring import explore

DENOISERS = "FluxTransformer2DModel SD3Transformer2DModel DiTTransformer2DModel "
DENOISERS += "WanTransformer3DModel UNet2DConditionModel"


@pytest.mark.sweep
@pytest.mark.parametrize("name", DENOISERS.split())
def test_a_denoiser_needs_no_example_and_gathers_nothing(name, tmp_path):
    plain = tiny_diffusers.build(name)
    plain.save_pretrained(tmp_path)
    ((_, inputs),) = explore(plain).runs

    def job():
        model = spectp.hf.from_pretrained(tmp_path)
        assert model.config == type(plain).from_pretrained(str(tmp_path)).config
        with spectp.record_fallbacks() as fallbacks:
            output = spectp.full_tensor(model(**inputs).sample)
            output.sum().backward()
        assert_close(output, plain(**inputs).sample)
        assert stored_share(model) <= 0.55 and not fallbacks

    spectp.spawn(job, 2, threads=1)


def test_a_pipeline_loads_draws_exports_and_is_planned(tmp_path, capsys):
    vae = diffusers.AutoencoderKL(block_out_channels=[16], norm_num_groups=4)
    transformer = tiny_diffusers.build("DiTTransformer2DModel", sample_size=8, out_channels=4)
    plain = diffusers.DiTPipeline(transformer, vae.eval(), diffusers.DDIMScheduler())
    plain.save_pretrained(tmp_path / "in")

    def draw(pipeline):
        options = {"num_inference_steps": 2, "output_type": "np"}
        return pipeline([3], generator=torch.Generator().manual_seed(0), **options).images

    def job():
        pipeline = spectp.hf.from_pretrained(tmp_path / "in")
        assert stored_share(pipeline.transformer) < 0.55
        spectp.checkpoint.export(tmp_path / "out", pipeline)
        return draw(pipeline)

    found = spectp.spawn(job, 2, threads=1)[0]
    exported = draw(diffusers.DiffusionPipeline.from_pretrained(tmp_path / "out"))
    torch.testing.assert_close([found, exported], [draw(plain)] * 2, atol=1e-4, rtol=1e-3)
    assert main(["plan", str(tmp_path / "in"), "--tp", "2"]) == 0
    assert "with backward" in capsys.readouterr().out


@pytest.mark.parametrize(
    "name", ["LlavaModel", "Qwen2_5_VLModel", "Qwen2AudioForConditionalGeneration"]
)
def test_every_tower_is_split_by_heads(name):
    model = tiny_models.build(name, most=0)
    plan = spectp.make_plan(model, 2)
    layers = [n for n, p in model.named_parameters() if p.ndim == 2 and ".1." in n]
    assert len({n.partition(".1.")[0] for n in layers}) >= 2
    assert {plan[name].role for name in layers} == {"col", "row"}


def test_heads_and_neurons_that_share_a_projection_are_each_dealt_evenly():
    plan = spectp.make_plan(tiny_diffusers.build("FluxTransformer2DModel"), 4)
    assert max(plan.bytes_by_rank()) == min(plan.bytes_by_rank())
    assert (
        plan.layout("single_transformer_blocks.0.attn.to_q.weight").splits[0].cut.sizes == (16,) * 4
    )


class Attention(nn.Module):
    """One fused projection, in which each key head follows its queries."""

    def __init__(self, key_heads, attend):
        super().__init__()
        self.key_heads, self.attend = key_heads, attend
        self.fused, self.out = nn.Linear(96, (6 + 2 * key_heads) * 16), nn.Linear(96, 96)

    def forward(self, x):
        groups = self.fused(x).unflatten(-1, (self.key_heads, -1, 16))
        heads = groups[..., :-2, :].flatten(2, 3), groups[..., -2, :], groups[..., -1, :]
        mixed = self.attend(*(one.transpose(1, 2) for one in heads), enable_gqa=True)
        return F.layer_norm(x + self.out(mixed.transpose(1, 2).flatten(2)), [96])


@on_ranks(3)
def test_groups_of_heads_that_the_ranks_do_not_divide_are_not_gathered():
    plain = tiny_models.build("CodeGenForCausalLM", n_embd=96, n_head=12, rotary_dim=4)  # 4 groups
    (model, _), batch = with_twin(plain), tiny_models.text_batch()
    with spectp.record_collectives() as records:
        model.transformer(batch["input_ids"])[0].sin().sum().backward()
    plain.transformer(batch["input_ids"])[0].sin().sum().backward()
    assert_same_gradients(model, plain)
    assert "all_gather" not in kinds(records) and stored_share(model.transformer.h) < 0.36


@on_ranks(2)
def test_fused_projections_cost_what_a_hand_written_plan_does():
    for key_heads, most in ((1, 4), (2, 2), (3, 2)):
        x = torch.randn(2, 5, 96, generator=torch.Generator().manual_seed(0)).requires_grad_()
        layers = (Attention(key_heads, F.scaled_dot_product_attention) for _ in range(2))
        model, _ = with_twin(nn.Sequential(*layers), example_inputs=x)
        with spectp.record_collectives() as records, spectp.record_fallbacks() as fallbacks:
            model(x).square().sum().backward()
        assert len(records) == 2 * most and not fallbacks and stored_share(model) < 0.55


@on_ranks(2)
def test_flex_attention_knows_each_head_s_number():
    slopes, x = torch.arange(6.0) / 4, torch.arange(1920.0).sin().view(2, 10, 96)
    mask = create_block_mask(lambda b, h, q, k: (q >= k) & (q - k <= h), None, 6, 10, 10, "cpu")

    def attend(*heads, **options):
        return flex_attention(*heads, lambda s, b, h, q, k: s + slopes[h] * k, mask, **options)

    torch.manual_seed(0)
    model, plain = with_twin(Attention(3, attend), example_inputs=x)
    with torch.no_grad(), spectp.record_collectives() as records:
        assert_close(model(x), plain(x))
    assert [record.kind for record in records] == ["all_reduce"]


@pytest.mark.sweep
@on_ranks(2)
def test_flex_attention_compiled_by_transformers():
    plain, model = (tiny_models.build("LlamaForCausalLM", num_hidden_layers=1) for _ in range(2))
    model.set_attn_implementation("flex_attention")
    spectp.init_module(model)
    ids = tiny_models.text_batch()["input_ids"]
    with torch.no_grad(), spectp.record_collectives() as records:
        assert_close(model(ids).logits, plain(ids).logits)
    assert len(records) == 4


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.ups = nn.ModuleList(nn.Linear(8, 16) for _ in range(3))
        self.downs = nn.ModuleList(nn.Linear(16, 8) for _ in range(3))

    def forward(self, x, chosen):
        pairs = enumerate(zip(self.ups, self.downs, strict=True))
        return torch.cat([down(up(x[chosen == n]).relu()) for n, (up, down) in pairs])


def test_experts_that_get_no_rows_are_split_like_the_others():
    plan = spectp.make_plan(Experts(), 2, example_inputs=(torch.ones(2, 8), torch.zeros(2)))
    assert [plan[f"{n}.2.weight"].role for n in ("ups", "downs")] == ["col", "row"]


@on_ranks(2)
def test_generating_stops_everywhere_when_one_rank_s_time_is_up():
    model = tiny_models.build("LlamaForCausalLM", num_hidden_layers=1).eval()
    spectp.init_module(model)
    ids, options = torch.tensor([[4, 5]]), {"max_new_tokens": 9, "eos_token_id": None}
    assert model.generate(ids, max_time=1e-9 if rank() else 100.0, **options).shape == (1, 3)
    late = [transformers.MaxTimeCriteria(1, time.time() - 2)] * rank()
    assert model.generate(ids, stopping_criteria=late, num_beams=2, **options).shape == (1, 3)
    assert model.generate(ids, **options).shape == (1, 11)


ON_LOGITS = {
    "logsumexp": lambda x, at: x.logsumexp(-1),
    "gather": lambda x, at: x.log_softmax(-1).gather(-1, at.unsqueeze(-1)),
    "nll_loss": lambda x, at: F.nll_loss(x.log_softmax(-1), at, ignore_index=3),
    "topk": lambda x, at: sum(x.topk(3)),
    "max": lambda x, at: sum(x.max(-1)) + x.round().argmin(-1),
    "cumsum": lambda x, at: x.softmax(-1).cumsum(-1),
    "std": lambda x, at: x.std(-1),
    "mse_loss": lambda x, at: F.mse_loss(x, x.detach().cos()),
}


@on_ranks(3)
def test_what_scripts_do_to_logits_gathers_none():
    torch.manual_seed(0)
    head, plain = with_twin(nn.Linear(4, 100), mode="col")
    x, at = torch.randn(5, 4), torch.tensor([0, 3, 40, 70, 99])
    for name, function in ON_LOGITS.items():
        with spectp.record_fallbacks() as fallbacks:
            result = function(head(x), at)
        assert not fallbacks, name
        pairs = (result, head), (function(plain(x), at), plain)
        ours, theirs = ((y, *torch.autograd.grad(y.sin().sum(), net.weight)) for y, net in pairs)
        for pair in zip(ours, theirs, strict=True):
            assert_close(*pair)
    tied = head(x).round()
    assert tied.topk(3).indices.equal(spectp.full_tensor(tied).topk(3).indices)


@pytest.mark.parametrize("norm", [nn.BatchNorm2d(12), nn.GroupNorm(4, 12), nn.InstanceNorm2d(12)])
@on_ranks(3)
def test_channels_stay_split_between_two_convolutions(norm):
    torch.manual_seed(0)
    between = norm, nn.Upsample(scale_factor=2), nn.ReflectionPad2d(1), nn.MaxPool2d(2)
    net = nn.Sequential(nn.Conv2d(4, 12, 3, bias=False), *between, nn.ConvTranspose2d(12, 8, 2))
    x = torch.randn(2, 4, 6, 6)
    model, plain = with_twin(net, example_inputs=x)
    with spectp.record_fallbacks() as fallbacks:
        for one in (model, plain):
            one(x).square().sum().backward()
    assert not fallbacks and spectp.local_tensor(model[-1].weight).shape[0] < 12
    assert_close(model[0].weight.grad, plain[0].weight.grad)
    assert_close(model.eval()(x), plain.eval()(x))


@on_ranks(3)
def test_convolutions_under_weight_norm_are_split():
    torch.manual_seed(0)
    first, second, third = map(weight_norm, (nn.Conv1d(12, 12, 3) for _ in range(3)))
    net, x = nn.Sequential(first, nn.ELU(), second, third, nn.Tanh()), torch.randn(2, 12, 8)
    model, _ = with_twin(net, example_inputs=x)
    assert stored_share(model) < 0.4 and spectp.verify(model, x) < 1e-3


class Tokens(nn.Module):
    def forward(self, x):
        return x.flatten(2).transpose(1, 2)


@on_ranks(2)
def test_a_gradient_lies_in_memory_as_its_input_does():
    """Else torch's batch norm gets it wrong, for a batch of one."""
    torch.manual_seed(0)
    net = nn.Sequential(nn.BatchNorm2d(8), Tokens(), nn.Linear(8, 8)).eval()
    (model, plain), x = with_twin(net, mode="col"), torch.randn(1, 8, 3, 3)
    for one in (model, plain):
        one(x).sin().sum().backward()
    assert_close(model[0].bias.grad, plain[0].bias.grad)

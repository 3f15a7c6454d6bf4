"""Lazy models get an eager build's values, and pretrained ones are read slice by slice."""

import pytest
import tiny_models
import torch
import transformers
from helpers import (
    assert_close,
    assert_same_gradients,
    assert_same_weights,
    assert_sharded,
    mlp,
    on_ranks,
    rank,
)
from torch import nn

import spectp
from spectp.hf import lazy_files


class Quirky(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(11, 6, padding_idx=2)
        self.body, self.head = mlp(6, 40), nn.Linear(6, 11)
        self.head.weight = self.table.weight
        nn.init.trunc_normal_(self.body[0].weight, std=0.5, a=-0.6, b=0.6)
        self.body[2].weight.data = self.body[2].weight.data / self.body[0].weight.std().item()
        with torch.random.fork_rng():
            torch.manual_seed(7)
            nn.init.orthogonal_(self.body[0].weight[:6])
        self.rates = torch.linspace(0, 1, 3).tolist()
        self.mask = torch.rand(6) > 0.3
        self.register_buffer("scale", torch.arange(6.0) + torch.randn(6))

    def forward(self, ids):
        return self.head(self.body(self.table(ids) * self.scale * self.mask) * self.rates[1])


@on_ranks(1, 3)
def test_own_initialisers_ties_and_buffers():
    plain, following = Quirky(), torch.rand(3)
    torch.manual_seed(0)
    with spectp.ShardInitContext(lazy=True):
        model = Quirky()
    ids = torch.tensor([[1, 2, 10]])
    for use in (lambda: model(ids), model.head.bias.tolist, lambda: model.head.bias.sum().item()):
        with pytest.raises(spectp.ShardError, match=r"lazy.*init_module"):
            use()
    spectp.init_module(model, example_inputs=ids)
    assert torch.equal(torch.rand(3), following)
    assert model.head.weight is model.table.weight
    assert_same_weights(model, plain, tolerance=0, floor=0)
    assert_sharded(model)
    assert_close(model(ids), plain(ids))


@pytest.mark.parametrize("name", ["BertForMaskedLM", "MixtralForCausalLM", "GPT2LMHeadModel"])
@on_ranks(2)
def test_transformers_models(name):
    plain = tiny_models.build(name, most=0)
    with spectp.ShardInitContext(lazy=True):
        model = tiny_models.build(name, most=0)
    assert spectp.init_module(model) == spectp.make_plan(plain, 2)
    assert_same_weights(model, plain, tolerance=0, floor=0)
    assert_close(*(net(**tiny_models.text_batch()).logits for net in (model, plain)))


def test_an_earlier_lazy_build_does_not_leak_into_a_later_one():
    with torch.random.fork_rng():
        found = []
        for first_lazy, second_lazy in ((False, False), (True, None), (False, True)):
            torch.manual_seed(0)
            with spectp.ShardInitContext(lazy=first_lazy):
                nn.Linear(2, 2, bias=False), nn.Linear(1 + 8 * first_lazy, 4, bias=False)
            with spectp.ShardInitContext(lazy=bool(second_lazy)):
                found.append(nn.Linear(3, 3))
        spectp.init_module(found[2])
    assert_same_weights(found[2], found[0], tolerance=0, floor=0)


def test_planning_needs_no_weights():
    config = transformers.LlamaConfig(
        hidden_size=65536,
        intermediate_size=262144,
        num_attention_heads=64,
        num_key_value_heads=8,
        num_hidden_layers=2,
    )
    with spectp.ShardInitContext(lazy=True, dtype=torch.bfloat16):
        model = transformers.LlamaForCausalLM(config)  # 250 GB
    plan = spectp.make_plan(model, 8)
    assert plan["model.layers.1.self_attn.o_proj.weight"].role == "row"
    assert max(plan.bytes_by_rank()) < sum(p.numel() for p in model.parameters()) * 2 / 7.9


@pytest.mark.parametrize(
    ("name", "size"),
    [("LlamaForCausalLM", "100KB"), ("MixtralForCausalLM", "1GB"), ("BertForMaskedLM", "1GB")],
)
@on_ranks(2)
def test_from_pretrained(name, size, tmp_path):
    plain = tiny_models.build(name).eval()
    if rank() == 0:
        plain.save_pretrained(tmp_path / "modèle 1", max_shard_size=size)
    torch.distributed.barrier()
    model = spectp.hf.from_pretrained(tmp_path / "modèle 1")
    assert type(model) is type(plain)
    assert_same_weights(model, plain, tolerance=0, floor=0)
    assert_sharded(model, 0.05)
    assert_close(*(net(**tiny_models.text_batch()).logits for net in (model, plain)))
    halved = spectp.hf.from_pretrained(tmp_path / "modèle 1", dtype=torch.bfloat16, mode="col")
    assert_same_weights(halved, plain.bfloat16(), tolerance=0, floor=0)


@pytest.mark.parametrize("name", ["RwkvForCausalLM", "Wav2Vec2Model"])
@on_ranks(2)
def test_from_pretrained_with_initialisers_that_read_weights(name, tmp_path):
    sizes = {"conv_dim": [8] * 7} if name == "Wav2Vec2Model" else {}
    plain = tiny_models.build(name, **sizes)
    plain.save_pretrained(tmp_path)
    torch.distributed.barrier()
    model = spectp.hf.from_pretrained(tmp_path)
    assert_same_weights(model, plain, tolerance=0, floor=0)
    assert_sharded(model)


@on_ranks(2)
def test_from_pretrained_reads_only_its_rows(tmp_path):
    plain = tiny_models.build("LlamaForCausalLM")
    plain.save_pretrained(tmp_path)
    torch.distributed.barrier()
    read, original = [], lazy_files._Mapped.read
    with pytest.MonkeyPatch.context() as patch:
        counted = lambda *args: read.append((found := original(*args)).nbytes) or found  # noqa: E731
        patch.setattr(lazy_files._Mapped, "read", counted)
        spectp.hf.from_pretrained(tmp_path, mode="col", plan={"*embed*": "row"})
    assert 0.45 < sum(read) / sum(p.nbytes for p in plain.parameters()) < 0.55
    torch.distributed.barrier()
    (tmp_path / "model.safetensors").write_bytes(b"\x10" + bytes(9))
    with pytest.raises(spectp.checkpoint.CheckpointError, match=r"model\.safetensors"):
        spectp.hf.from_pretrained(tmp_path)


@pytest.mark.parametrize("lazy", [False, True])
@on_ranks(2)
def test_a_parameter_can_be_made_from_another(lazy):
    def build():
        torch.manual_seed(0)
        net = nn.Sequential(*mlp(), nn.utils.parametrizations.weight_norm(nn.Linear(6, 6)))
        net[2].weight = nn.Parameter(net[2].weight)
        return net

    plain, x = build(), torch.randn(2, 6)
    with spectp.ShardInitContext(lazy=lazy):
        model = build()
    spectp.init_module(model, example_inputs=x)
    for net in (model, plain):
        net[0].weight = nn.Parameter(net[0].weight)
        net(x).square().sum().backward()
    assert_sharded(model)
    assert_same_gradients(model, plain)

"""2.5D and sequence parallelism."""

import pytest
import tiny_models
import torch
from helpers import (
    assert_close,
    assert_same_gradients,
    each,
    is_split,
    kinds,
    on_ranks,
    rank,
    shard,
    stored_share,
    with_twin,
    world,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import spectp
from spectp import layers
from spectp.planner.simulation import count_step, simulate

DEPTHS = {2: 2, 4: 1, 8: 2}
sizes = st.integers(1, 7)


def grid(**options):
    return spectp.ProcessGroup(depth=DEPTHS[world()], **options)


def compare(ours, theirs, *inputs):
    found = []
    for function in (ours, theirs):
        leaves = [x.clone().requires_grad_(x.is_floating_point()) for x in inputs]
        result = function(*leaves)
        torch.manual_seed(1)
        result.backward(torch.randn(result.shape))
        found.append([result, *(leaf.grad for leaf in leaves)])
    for pair in zip(*found, strict=True):
        assert_close(*pair, floor=1e-4)
    return found[0][0]


def check_products(m, k, n, transport):
    torch.manual_seed(0)
    pg, a, b, c = grid(transport=transport), torch.randn(m, k), torch.randn(k, n), torch.randn(m, n)
    assert is_split(compare(lambda *x: layers.summa_ab(*x, pg), torch.mm, a, b))
    assert is_split(compare(lambda *x: layers.summa_abt(*x, pg), lambda c, b: c @ b.T, c, b))
    compare(lambda *x: layers.summa_atb(*x, pg), lambda a, c: a.T @ c, a, c)


@pytest.mark.parametrize("count", DEPTHS)
@settings(max_examples=10)
@given(sizes, sizes, sizes, st.sampled_from(["auto", "torch"]))
def test_the_three_products(ranks, count, m, k, n, transport):
    ranks(count, check_products, m, k, n, transport)


def check_layer(layer, twin, *inputs):
    result = compare(layer, twin, *inputs)
    assert_same_gradients(layer, twin, floor=1e-4)
    assert all(map(is_split, layer.parameters()))
    before = spectp.full_state_dict(twin)
    twin.load_state_dict(layer.state_dict())
    torch.testing.assert_close(twin.state_dict(), before)
    return result


def check_layers(batch, width, classes):
    torch.manual_seed(0)
    pg, x, ids = grid(), torch.randn(batch, 3, width), torch.randint(classes, (batch, 3))
    for kind in (layers.Linear, layers.Classifier, layers.VocabParallelClassifier):
        twin = nn.Linear(width, classes)
        assert is_split(check_layer(kind.from_module(twin, pg), twin, x))
    twin = nn.LayerNorm(width + 2)
    nn.init.normal_(twin.weight)
    assert is_split(
        check_layer(layers.LayerNorm.from_module(twin, pg), twin, torch.randn(batch, 3, width + 2))
    )
    for table, head, loss in (
        (layers.Embedding, layers.Classifier, layers.CrossEntropyLoss),
        (
            layers.VocabParallelEmbedding,
            layers.VocabParallelClassifier,
            layers.VocabParallelCrossEntropyLoss,
        ),
    ):
        twin = nn.Embedding(classes, width, padding_idx=0)
        assert is_split(check_layer(table.from_module(twin, pg), twin, ids)) or batch == 1
        tied = nn.Sequential(nn.Embedding(classes, width), nn.Linear(width, classes))
        tied[1].weight = tied[0].weight
        first = table.from_module(tied[0], pg)
        logits = check_layer(
            nn.Sequential(first, head.from_module(tied[1], pg, weight=first.weight)), tied, ids
        )
        target, plain_loss = ids.clone(), nn.CrossEntropyLoss(ignore_index=-7)
        target[0, 1:] = -7
        ours, whole = loss.from_module(plain_loss, pg), spectp.full_tensor(logits.detach()).mT
        assert_close(ours(logits.mT, target), plain_loss(whole, target), floor=1e-6)
        compare(ours, plain_loss, whole, target)

    convolution = nn.Conv2d(2, width, 2, 2)
    token, positions = torch.randn(1, 1, width), torch.randn(1, 7, width)
    patches = layers.PatchEmbedding.from_module(
        convolution, pg, img_size=(4, 6), cls_token=token, pos_embed=positions
    )
    token.requires_grad_(), positions.requires_grad_()

    def by_hand(images):
        return (
            torch.cat([token.expand(batch, 1, width), convolution(images).flatten(2).mT], 1)
            + positions
        )

    assert is_split(compare(patches, by_hand, torch.randn(batch, 2, 4, 6)))
    for ours, theirs in zip(
        patches.parameters(), (*convolution.parameters(), token, positions), strict=True
    ):
        assert_close(ours.grad, theirs.grad, floor=1e-5)


@each("count", DEPTHS, swept=[8])
@settings(max_examples=8)
@given(sizes, sizes, sizes)
def test_layers_match_their_twins(ranks, count, batch, width, classes):
    ranks(count, check_layers, batch, width, classes)


@on_ranks(4)
def test_a_layer_copies_its_twin_s_settings():
    torch.manual_seed(0)
    twin, ids = nn.Embedding(5, 4, sparse=True), torch.tensor([[1, 3], [3, 4]])
    table = layers.Embedding.from_module(twin, grid())
    for one in (table, twin):
        one(ids).square().sum().backward()
    assert is_split(table.weight) and table.weight.grad.is_sparse
    assert_close(table.weight.grad.to_dense(), twin.weight.grad.to_dense())
    assert not layers.Classifier.from_module(nn.Linear(4, 5).eval(), grid()).training


@on_ranks(2, 4, 8)
def test_a_linear_s_traffic():
    pg, (m, k, n) = grid(), (64, 48, 80)
    d, q = pg.mesh.depth, pg.mesh.side
    layer = layers.Linear(k, n, pg=pg)
    spec = spectp.ShardSpec([0, 0, 1], [d, q, q], segments=[1, d, 1], axes=["depth", "row", "col"])
    x = shard(torch.randn(m, k, requires_grad=True), spec, pg)
    with spectp.record_collectives() as records:
        result = layer(x)
        result.backward(torch.ones_like(result))
    ideal = 3 * (q - 1) * (m * k / d + k * n) / q**2 + 2 * (d - 1) * k * n / (d * q**2)
    assert ideal <= sum(record.nbytes for record in records) / 4 <= 1.1 * ideal


@pytest.mark.parametrize("name", ["BertForMaskedLM", "GPT2LMHeadModel", "LlamaForCausalLM"])
@on_ranks(2, 4)
def test_unmodified_models_on_a_grid(name):
    model, _ = with_twin(
        tiny_models.build(name, num_hidden_layers=2, dropout=0.1), pg=grid(), mode="2.5d"
    )
    with spectp.record_fallbacks() as fallbacks:
        logits = model(**tiny_models.text_batch()).logits
    assert not fallbacks
    assert spectp.local_tensor(logits).numel() < 1.5 * logits.numel() / world()
    assert stored_share(model) <= DEPTHS[world()] / world() + 0.05
    assert spectp.verify(model, tiny_models.text_batch()) < 1e-4


@pytest.mark.parametrize("name", ["BertForMaskedLM", "GPT2LMHeadModel", "LlamaForCausalLM"])
@on_ranks(3)
def test_sequence_parallelism_at_any_length(name):
    options = {"num_key_value_heads": 4} if "Llama" in name else {}
    model, _ = with_twin(
        tiny_models.build(name, num_hidden_layers=2, dropout=0.1, **options), sequence_parallel=True
    )
    with spectp.record_collectives() as records:
        hidden = model(**tiny_models.text_batch(), output_hidden_states=True).hidden_states[1]
    assert hidden.dist_spec == spectp.ShardSpec([1], [3])
    assert "all_reduce" not in kinds(records)
    assert kinds(records).count("all_gather") <= 2 * 2 + 3  # and the head's
    for length in (1, 2, 10):
        assert spectp.verify(model, tiny_models.text_batch(2, length)["input_ids"]) < 1e-4


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["BertForMaskedLM", "LlamaForCausalLM"])
@on_ranks(4)
def test_activations_are_split_too(name):
    options = {"num_key_value_heads": 4} if "Llama" in name else {}
    plain, batch = tiny_models.build(name, **options), tiny_models.text_batch(4, 32)
    whole = count_step(plain, batch).saved_bytes
    for mode in ({"mode": "2.5d"}, {"sequence_parallel": True}):
        cost = count_step(with_twin(plain, **mode)[0], batch)
        assert cost.saved_bytes <= 0.35 * whole
        with spectp.ShardInitContext(lazy=True):
            lazy = tiny_models.build(name, most=0, **options)
        counted = simulate(lazy, spectp.make_plan(lazy, 4, **mode), batch)
        assert counted.step_bytes == pytest.approx(cost.step_bytes, rel=0.01) or rank() != 0

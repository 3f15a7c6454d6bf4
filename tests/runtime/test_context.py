"""Context parallelism: one process's numbers, from a share of its activations."""

import copy
from functools import partial
from unittest import mock

import pytest
import tiny_models
import torch
import torch.nn.functional as F
from helpers import (
    assert_close,
    assert_same_gradients,
    assert_same_weights,
    cut,
    each,
    kept_bytes,
    kinds,
    on_ranks,
    staged,
    with_twin,
    world,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import spectp
from spectp import checkpoint


def group(cp=None, **degrees):
    return spectp.ProcessGroup(cp_degree=cp or world(), **degrees)


def assert_trains_alike(model, plain, batch, slack=0.1):
    outputs = []
    for net in (model, plain):
        torch.manual_seed(1)
        outputs.append(net(**batch))
        outputs[-1].loss.backward()
    assert_close(outputs[0].loss, outputs[1].loss)
    assert_close(outputs[0].logits, outputs[1].logits)
    assert_same_gradients(model, plain, floor=1e-6)
    ours, theirs = (kept_bytes(net, lambda net=net: net(**batch)) for net in (model, plain))
    assert (
        ours / theirs
        <= 1 / spectp.tensor.placement.group_of_tensors(model.parameters()).mesh.cp + slack
    )


def check_attention(heads, group_size, queries, keys, mask, is_causal, dropout):
    torch.manual_seed(0)
    pg, shapes = group(), [(2, heads * group_size, queries, 4), *[(2, heads, keys, 4)] * 2]
    masks = {
        "none": lambda: None,
        "padding": lambda: torch.arange(keys).lt(torch.tensor([[1], [keys]])).view(2, 1, 1, keys),
        "window": lambda: torch.ones(queries, keys, dtype=torch.bool).tril(1).triu(-2),
        "bias": lambda: torch.randn(1, shapes[0][1], queries, keys, requires_grad=True),
    }
    inputs = [*(torch.randn(shape, requires_grad=True) for shape in shapes), masks[mask]()]
    options = {"is_causal": is_causal and mask == "none", "dropout_p": dropout, "enable_gqa": True}
    leaves, results = [t for t in inputs if t is not None and t.requires_grad], []
    for split in (lambda t: cut(t, 2, pg), lambda t: t):
        torch.manual_seed(1)
        with (
            mock.patch("spectp.ops.attention_blocks._BLOCK_ROWS", 2),
            spectp.record_fallbacks() as fallbacks,
        ):
            result = F.scaled_dot_product_attention(*map(split, inputs[:3]), inputs[3], **options)
        assert not fallbacks
        results.append([result, *torch.autograd.grad(result.square().sum(), leaves)])
    for ours, theirs in zip(*results, strict=True):
        assert_close(ours, theirs, floor=1e-5)
    assert dropout or spectp.local_tensor(results[0][0]).shape[2] <= -(-queries // world())


@given(
    st.sampled_from([2, 3]),
    st.tuples(
        *(st.integers(1, most) for most in (4, 3, 11, 11)),
        st.sampled_from(["none", "none", "padding", "window", "bias"]),
        st.booleans(),
        st.sampled_from([0.0, 0.0, 0.3]),
    ),
)
@settings(max_examples=4 * settings().max_examples)
def test_attention_of_any_shape(ranks, count, case):
    ranks(count, check_attention, *case)


@on_ranks(2)
def test_attention_trades_the_cut_or_keeps_no_keys():
    pg, model = group(), nn.Identity()
    for heads, travelled in ((2, ["all_to_all"] * 4), (1, ["all_to_all", *["all_gather"] * 2])):
        q, k, v = (cut(torch.randn(1, heads, 16, 4, requires_grad=True), 2, pg) for _ in range(3))
        with spectp.record_collectives() as records:
            attend = partial(F.scaled_dot_product_attention, q, k, v, is_causal=True)
            kept = kept_bytes(model, attend)
        assert kinds(records)[: len(travelled)] == travelled
        assert kept <= 4.5 * spectp.local_tensor(q).nbytes


@on_ranks(4)
def test_any_cut_by_the_tensor_ranks_beside_it():
    pg, rows = group(2), torch.randn(8, 4)

    def both(tensor, by_tensor, by_context):
        spec = spectp.ShardSpec([by_tensor, by_context], [2, 2], axes=["tp", "cp"], segments=[2, 1])
        return spectp.SpecTensor(tensor, spectp.TensorSpec(pg, spec))

    for dim, heads in [(0, 1), (1, 2), (1, 4), (2, 1), (2, 2), (3, 1), (3, 2)]:
        q, k, v = torch.randn(3, 2, heads, 8, 4)
        found = F.scaled_dot_product_attention(
            *(both(t, dim, 2) for t in (q, k, v)), is_causal=True
        )
        assert_close(found, F.scaled_dot_product_attention(q, k, v, is_causal=True))
    experts = torch.randn(2, 4, 4), torch.tensor([3, 8], dtype=torch.int32)
    for dim in (0, 1):
        found = torch._grouped_mm(both(rows, dim, 0), *experts)
        assert_close(found, torch._grouped_mm(rows, *experts))


@on_ranks(3)
def test_causal_work_is_balanced():
    q, work = cut(torch.randn(1, 1, 60, 4), 2, group()), []
    stock = F.scaled_dot_product_attention
    noting = lambda q, k, *a, **kw: work.append(q.shape[2] * k.shape[2]) or stock(q, k, *a, **kw)  # noqa: E731
    with mock.patch.multiple("spectp.ops.attention_blocks", _attend=noting, _BLOCK_ROWS=10):
        stock(q, q, q, is_causal=True)
    assert set(group().everyone.exchange_json("", sum(work))) == {700}


@pytest.mark.parametrize("lengths", [None, [[5, 1, 9], [15]], [[2, 13]]], ids=str)
@on_ranks(3)
def test_causal_and_packed_attention_get_no_dense_mask(lengths):
    from torch.nn.attention.bias import CausalBias

    q, stock, masks = (
        torch.randn(2, 1, 15, 4, requires_grad=True),
        F.scaled_dot_product_attention,
        [],
    )
    options = {"is_causal": True}
    if lengths:
        numbers = torch.stack([torch.repeat_interleave(torch.tensor(row)) for row in lengths])
        options = {"attn_mask": (numbers[:, None, :, None] == numbers[:, None, None]).tril()}
    noting = lambda q, k, v, mask, **kw: masks.append(type(mask)) or stock(q, k, v, mask, **kw)  # noqa: E731

    def compare():
        masks.clear()
        with mock.patch.multiple("spectp.ops.attention_blocks", _attend=noting, _BLOCK_ROWS=2):
            found, expected = stock(*[cut(q, 2, group())] * 3, **options), stock(q, q, q, **options)
            assert_close(found, expected)
            assert_close(*(torch.autograd.grad(y.square().sum(), q)[0] for y in (found, expected)))

    compare()
    assert set(masks) == {CausalBias}
    if lengths:  # what was found out about a mask must not outlive a write to it
        options["attn_mask"][..., -1] = True
        compare()
        assert set(masks) == {torch.Tensor}


@pytest.mark.parametrize("length", [2, 11])
@on_ranks(3)
def test_causal_attention_with_a_device_s_dropout(length):
    """The CPU takes another way, so this one is called directly, and drops next to nothing."""
    from spectp.ops.context_parallel import _by_queries

    q = torch.randn(2, 1, length, 4, requires_grad=True)
    split = cut(q, 2, group())
    with torch._C.DisableTorchFunctionSubclass():
        found = _by_queries(split, split, split, None, 1e-9, True)
    assert_close(found, expected := F.scaled_dot_product_attention(q, q, q, is_causal=True))
    assert_close(*(torch.autograd.grad(y.square().sum(), q)[0] for y in (found, expected)))
    assert spectp.local_tensor(found).shape[2] <= 4


@each("heads", [(6, 6), (6, 2), (4, 1)], swept=[(6, 6), (4, 1)], ids=str)
@on_ranks(3)
def test_flex_attention_trades_the_cut_for_heads(heads):
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    pg, count = group(), heads[0]
    q, k, v = (torch.randn(1, one, 10, 16) for one in (count, heads[1], heads[1]))
    mask = create_block_mask(lambda b, h, q, k: (q >= k) & (q - k <= h), None, count, 10, 10, "cpu")
    options = {"score_mod": lambda s, b, h, q, k: s + h * k / 9, "block_mask": mask}
    split = [cut(tensor, 2, pg) for tensor in (q, k, v)]
    with spectp.record_collectives() as records:
        found = flex_attention(*split, **options, enable_gqa=True)
    assert_close(found, flex_attention(q, k, v, **options, enable_gqa=True))
    assert found.dist_spec == split[0].dist_spec
    assert heads[1] == 1 or set(kinds(records)) == {"all_to_all"}


FAMILIES = {
    "rotary, one key head": ("LlamaForCausalLM", {"num_key_value_heads": 1}),
    "eager, with dropout": ("GPT2LMHeadModel", {"attn_implementation": "eager", "dropout": 0.1}),
    "sliding window": ("MistralForCausalLM", {"sliding_window": 5}),
    "ALiBi": ("BloomForCausalLM", {}),
    "cross-attention": (
        "T5ForConditionalGeneration",
        {"num_layers": 2, "decoder_start_token_id": 0},
    ),
    "experts": ("MixtralForCausalLM", {}),
    "masked, with dropout": ("BertForMaskedLM", {"dropout": 0.1}),
}


@each("family", FAMILIES, swept=["ALiBi", "masked, with dropout"])
@on_ranks(3)
def test_models_match_one_process(family):
    name, options = FAMILIES[family]
    model, plain = with_twin(tiny_models.build(name, **options), pg=group())
    assert_trains_alike(model, plain, tiny_models.text_batch(2, 20))


def llama(**options):
    return tiny_models.build("LlamaForCausalLM", num_hidden_layers=2, **options)


@on_ranks(2)
def test_packed_rows_and_activation_checkpointing():
    model, plain = with_twin(llama(use_cache=False), pg=group())
    batch = tiny_models.text_batch(1, 21)
    batch["position_ids"] = torch.cat([torch.arange(8), torch.arange(13)])[None]
    del batch["attention_mask"]
    with spectp.record_fallbacks() as fallbacks:
        assert_trains_alike(model, plain, batch)
    assert not fallbacks
    for reentrant in (False, True):
        model.zero_grad()
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        model(**batch).loss.backward()
        assert_same_gradients(model, plain)


@each(
    "options", [{}, {"sequence_parallel": True}, {"mode": "row"}], swept=[{"mode": "row"}], ids=str
)
@on_ranks(4)
def test_with_tensor_ranks(options):
    model, plain = with_twin(llama(), pg=group(2), **options)
    assert_trains_alike(model, plain, tiny_models.text_batch(2, 13))


@pytest.mark.sweep
@on_ranks(8)
def test_with_a_grid():
    model, plain = with_twin(llama(), pg=group(2, depth=1), mode="2.5d")
    assert_trains_alike(model, plain, tiny_models.text_batch(2, 13), slack=0)


@each("stage", [1, 2, 3], swept=[1, 2])
@on_ranks(4)
def test_with_zero_and_a_checkpoint(stage, tmp_path):
    pg, plain = group(2, dp_degree=2), llama()
    model, optimizer = staged(with_twin(plain, pg=pg)[0], stage, eps=1e-4)
    reference, ids = torch.optim.AdamW(plain.parameters(), eps=1e-4), tiny_models.text_batch(2, 9)
    own = ids["input_ids"][pg.dp_local_rank()][None]
    for net, stepper, rows in ((model, optimizer, own), (plain, reference, ids["input_ids"])):
        for _ in range(3):
            net(rows, labels=rows).loss.backward()
            stepper.step(), stepper.zero_grad()
    assert_same_weights(model, plain, floor=1e-5)
    checkpoint.async_save(tmp_path, model, optimizer).wait()
    drawn = torch.rand(1)
    for other in (spectp.ProcessGroup(), pg):
        loaded, _ = with_twin(llama(seed=1), pg=other)
        checkpoint.load(tmp_path, loaded, torch.optim.AdamW(loaded.parameters()))
        assert_same_weights(loaded, plain, floor=1e-5)
    assert torch.equal(torch.rand(1), drawn)


@each("cache", ["dynamic", "static"], swept=["static"])
@on_ranks(2)
def test_generating_leaves_the_cache_where_it_is(cache):
    (model, plain), batch = with_twin(llama().eval(), pg=group()), tiny_models.text_batch(2, 30)
    options = {"max_new_tokens": 4, "cache_implementation": cache, "do_sample": False}
    inputs = {"input_ids": batch["input_ids"], "attention_mask": batch["attention_mask"].flip(1)}
    assert torch.equal(model.generate(**inputs, **options), plain.generate(**inputs, **options))
    with torch.no_grad():
        found = model(**inputs).past_key_values
        with spectp.record_collectives() as records:
            model(batch["input_ids"][:, :1], past_key_values=found)
    assert spectp.local_tensor(found.layers[0].keys).shape[2] <= 16
    assert set(kinds(records)) == {"all_reduce"}


@pytest.mark.sweep
@pytest.mark.parametrize("dynamic", [False, True])
@on_ranks(2)
def test_compiling_gives_one_graph(dynamic):
    from torch._dynamo.utils import counters

    model, plain = with_twin(tiny_models.build("LlamaForCausalLM", num_hidden_layers=1), pg=group())
    torch.compiler.reset(), counters.clear()
    model.forward = torch.compile(model.forward, backend="aot_eager", dynamic=dynamic)
    for length in (12, 14)[: 1 + dynamic]:
        assert_trains_alike(model, plain, tiny_models.text_batch(2, length), slack=0.3)
    assert counters["stats"]["unique_graphs"] == 1


class Mixing(nn.Sequential):
    def forward(self, x):
        return self[1](self[0](x).put(torch.tensor([3]), torch.ones(1)))


@on_ranks(2)
def test_an_op_with_no_rule_gathers_and_is_shown():
    model, plain = with_twin(Mixing(nn.Linear(4, 4), nn.Linear(4, 4)), pg=group())
    with spectp.record_fallbacks() as fallbacks:
        found = model(x := torch.randn(2, 7, 4))
    assert_close(found, plain(x))
    assert [fallback.op for fallback in fallbacks] == ["aten.put.default"]
    assert found.dist_spec == spectp.ShardSpec([1], [2], axes=["cp"])
    assert spectp.verify(copy.deepcopy(model), x) < 1e-4


@each(
    "name",
    ["FluxTransformer2DModel", "DiTTransformer2DModel", "WanTransformer3DModel"],
    swept=["DiTTransformer2DModel", "WanTransformer3DModel"],
)
@on_ranks(2)
def test_diffusion_transformers(name):
    import tiny_diffusers

    from spectp.planner.exploring import explore

    model, plain = with_twin(tiny_diffusers.build(name), pg=group())
    inputs = explore(plain).runs[0][1]
    assert spectp.verify(model, inputs) < 1e-3
    ours, theirs = (kept_bytes(net, lambda net=net: net(**inputs)) for net in (model, plain))
    assert ours < 0.75 * theirs


@each("format", ["int8", "nf4"], swept=["nf4"])
@on_ranks(2)
def test_quantised_layers_keep_the_cut(format):
    from quantizers import network

    model, plain = network(format), network(format)
    spectp.init_module(model, pg=group())
    x = torch.randn(2, 5, plain[0].in_features, requires_grad=True)
    found, expected = model(x), plain(x)
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(y.square().sum(), x)[0] for y in (found, expected)))
    assert spectp.local_tensor(found).shape[1] <= 3


@on_ranks(4)
def test_the_group_and_its_guards():
    pg, rank = group(2, tp_degree=1), torch.distributed.get_rank()
    assert (pg.cp_local_rank(), pg.cp_world_size(), pg.dp_local_rank()) == (rank % 2, 2, rank // 2)
    assert pg.cp_process_group().size() == 2 == group(2).tp_world_size()
    with pytest.raises(spectp.ShardError, match="cp_degree=3 does not divide the world of 4"):
        group(3)
    model, _ = with_twin(nn.Linear(2, 2), pg=pg)
    with pytest.raises(spectp.RankError, match="different inputs"):
        model(torch.full((1, 4, 2), float(rank)))

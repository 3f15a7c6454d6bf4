"""A split model under torch.compile: one graph, the same numbers, and no more collectives."""

import copy
import os
import time
from contextlib import contextmanager
from unittest import mock

import pytest
import tiny_models
import torch
import torch._dynamo
import torch._inductor.compile_fx  # once, before the ranks are forked
import torch.nn.functional as F
from helpers import (
    along,
    assert_close,
    assert_same_gradients,
    assert_same_weights,
    assert_sharded,
    each,
    is_split,
    kinds,
    mlp,
    mlp_pair,
    on_ranks,
    rank,
    shard,
    with_twin,
    world,
)
from torch import nn
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

import spectp
from spectp import zero
from spectp.testing import assert_shard_equal

IS_RECENT = torch.__version__ >= "2.13"  # docs/compiling.md says what older ones lack
OPTIONS = {"backend": "aot_eager", "fullgraph": True}


def compiled(function, **options):
    return torch.compile(function, **OPTIONS | options)


@contextmanager
def graphs(count):
    """A test of compiling would also pass if everything fell back to eager mode."""
    torch._dynamo.reset()
    counters.clear()
    yield
    assert counters["stats"]["unique_graphs"] == count


class Block(nn.Module):
    """Attention with its heads folded into the batch, and an MLP."""

    def __init__(self, width=20, heads=5):
        super().__init__()
        self.heads, self.norm, self.mlp = heads, nn.LayerNorm(width), mlp(width, 34)
        self.qkv = nn.ModuleList(nn.Linear(width, width) for _ in range(3))
        self.out = nn.Linear(width, width)

    def forward(self, x):
        normed = self.norm(x)
        q, k, v = (one(normed).unflatten(-1, (self.heads, -1)).transpose(1, 2) for one in self.qkv)
        x = x + self.out(((q @ k.mT).softmax(-1) @ v).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Net(nn.Module):
    def __init__(self, depth=1):
        super().__init__()
        self.table, self.head = nn.Embedding(23, 20, padding_idx=3), nn.Linear(20, 23)
        self.blocks = nn.Sequential(*(Block() for _ in range(depth)))

    def forward(self, ids):
        logits = self.head(self.blocks(self.table(ids)))
        return F.cross_entropy(logits.flatten(0, 1), ids.flatten()), logits


def tokens(*shape, seed=0):
    return torch.randint(23, shape or (4, 7), generator=torch.Generator().manual_seed(seed))


def net_pair(depth=1, **options):
    model, plain = with_twin(Net(depth), example_inputs=tokens(), **options)
    assert_sharded(model, 0.25)
    return model, plain


def step(model, ids):
    model.zero_grad()
    with spectp.record_collectives() as records:
        loss, logits = model(ids)
        loss.backward()  # the logits are left without a gradient of their own
    return loss, logits, kinds(records)


def assert_same_step(fast, model, plain, ids, **options):
    eager = step(model, ids)[2]
    found, wanted = step(fast, ids), step(plain, ids)
    assert 0 < len(found[2]) <= len(eager)
    assert is_split(found[1])
    for ours, theirs in zip(found[:2], wanted[:2], strict=True):
        assert_close(ours, theirs, **options)
    assert_same_gradients(model, plain, **{"floor": 1e-6} | options)


MODES = {
    "auto": (3, {}),
    "row": (2, {"mode": "col", "plan": {"table": "row", "*.out": "row", "*.mlp.?": "row"}}),
    "sequence": (2, {"sequence_parallel": True}),
    "2.5d": (4, {"mode": "2.5d"}),
}


def check_mode(name, dynamic):
    torch.manual_seed(0)
    model, plain = net_pair(**MODES[name][1])
    with graphs(1):
        fast = compiled(model, dynamic=dynamic)
        for shape in ((5, 7), (4, 10), (9, 6)) if dynamic else ((5, 7),):
            assert_same_step(fast, model, plain, tokens(*shape))


@each("name", MODES, swept=["2.5d"])
def test_every_mode_is_one_graph(ranks, name):
    """With SPECTP_FUZZ, all have dynamic shapes, which takes minutes."""
    ranks(MODES[name][0], check_mode, name, "SPECTP_FUZZ" in os.environ)


@pytest.mark.sweep
def test_one_graph_serves_every_batch_size_and_length(ranks):
    ranks(MODES["auto"][0], check_mode, "auto", True)


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


@on_ranks(2)
def test_block_by_block_with_split_activations_between_the_graphs():
    plain = nn.Sequential(mlp(6, 14), *(Residual(mlp(6, 14)) for _ in range(2)))
    model, _ = with_twin(plain, example_inputs=torch.ones(2, 3, 6), sequence_parallel=True)
    fast = copy.deepcopy(model)
    for block in fast[1:]:
        block.compile(**OPTIONS, dynamic=True)
    with graphs(1 if IS_RECENT else 3), torch._functorch.config.patch(donated_buffer=IS_RECENT):
        for x in (torch.randn(2, 9, 6), torch.randn(7, 16, 6)):
            found = []
            for net in (fast, model, plain):
                with spectp.record_collectives() as records:
                    (result := net(x)).square().sum().backward()
                found.append((result, sorted(kinds(records))))
            assert found[0][0].dist_spec == along(1)
            assert found[0][1] == found[1][1]
            assert_close(found[0][0], found[2][0])
    assert_same_gradients(fast, plain)


def checkpointed(model, x):
    return checkpoint(model, x, use_reentrant=False)


def lowered(model, x):
    with torch.autocast("cpu"):
        return model(x).float()


def dropped(model, x):
    return model[2](F.dropout(model[0](x), 0.4))


def written(model, x):
    hidden = model[0](x)
    hidden[:, 2:9].mul_(2)
    return model[2](hidden) + spectp.full_tensor(hidden)[:, :6] + hidden[:, 12:]


@pytest.mark.parametrize("habit", [checkpointed, lowered, dropped, written])
@on_ranks(2)
def test_habits(habit):
    results = []
    with graphs(2):
        for net in (pair := mlp_pair()):
            torch.manual_seed(1)
            x = torch.randn(3, 6, requires_grad=True)
            (result := compiled(habit)(net, x)).square().sum().backward()
            results.append((result, x.grad))
    tolerance = 2e-2 if habit is lowered else 1e-4
    for ours, theirs in zip(*results, strict=True):
        assert_close(ours, theirs, tolerance)
    assert_same_gradients(*pair, tolerance=tolerance)


@on_ranks(3)
def test_results_take_any_gradient_and_may_be_views_or_empty():
    def views(x):
        y = x * 2
        return y[:1], y[1:].t(), y[0], y.sum(0)

    values = torch.randn(2, 5, requires_grad=True)
    tensor = shard(values, 0)  # the last rank has no row
    with graphs(1):
        for x, function in ((tensor, compiled(views)), (values, views)):
            first, rest, row, total = function(x)
            (first.sum() + (rest * rest).sum() + row[1] + (total * x[0]).sum()).backward()
    assert_shard_equal(tensor.grad, values.grad, along(0))


@each("foreach", [False, True], swept=[False])
@on_ranks(2)
def test_a_compiled_optimizer_step_and_clipping(foreach):
    counts = []
    for net in (pair := mlp_pair()):
        torch._dynamo.reset()
        counters.clear()
        optimizer = torch.optim.AdamW(net.parameters(), lr=0.1, foreach=foreach)

        @torch.compile(backend="aot_eager")
        def update(net=net, optimizer=optimizer):
            nn.utils.clip_grad_norm_(net.parameters(), 0.1)
            optimizer.step()

        for _ in range(3):
            optimizer.zero_grad()
            net(torch.ones(4, 6)).square().sum().backward()
            update()
        counts.append(counters["stats"]["unique_graphs"])
    assert 0 < counts[0] <= counts[1]
    assert_same_weights(*pair)
    assert_sharded(pair[0])


@on_ranks(2)
@pytest.mark.sweep
def test_a_compiled_transformer_and_inference_mode():
    model, plain = with_twin(tiny_models.build("LlamaForCausalLM", num_hidden_layers=1))
    batch, compiled = tiny_models.text_batch(), torch.compile(model, backend="aot_eager")
    for net in (compiled, plain):
        net(**batch).loss.backward()
    assert_same_gradients(model, plain)
    for mode in (torch.inference_mode, torch.no_grad):
        for net in (model, model, compiled):
            with mode():
                logits = net(**batch).logits
            assert type(logits) is torch.Tensor
            assert_close(logits, plain(**batch).logits)


@on_ranks(2)
def test_generate_keeps_a_static_cache_split():
    sizes = {"num_hidden_layers": 1, "initializer_range": 0.2}
    model, plain = with_twin(tiny_models.build("LlamaForCausalLM", **sizes).eval())

    def generate(net):
        options = {"cache_implementation": "static", "return_dict_in_generate": True}
        with spectp.record_collectives() as records:
            output = net.generate(torch.tensor([[5, 9, 7]]), max_new_tokens=5, **options)
        return output, kinds(records)

    eager = generate(model)[1]
    with graphs(2):  # the prompt, and one token
        model.compile(**OPTIONS, dynamic=False)
        output, found = generate(model)
    assert torch.equal(output.sequences, generate(plain)[0].sequences)
    assert output.past_key_values.layers[0].keys.dist_spec.dims == (1,)
    assert found == eager


@on_ranks(2)
def test_a_single_query_attends_as_in_one_process():
    q, k, v = (torch.randn(2, *size, 8) for size in ((4, 1), (2, 5), (2, 5)))
    flags = torch.tensor([[1, 0, 1, 1, 0], [0] * 5]).bool()[:, None, None]  # one row sees nothing
    cases = [{}, {"attn_mask": flags, "scale": 2.0}, {"is_causal": True}]
    cases += [{"attn_mask": torch.randn(1, 5)}]

    def attend(q, k, v):
        return [F.scaled_dot_product_attention(q, k, v, enable_gqa=True, **one) for one in cases]

    plain = [t.requires_grad_() for t in (q, k, v)]
    split = [shard(t, 1) for t in plain]
    spy = mock.patch("spectp._torch.safe_softmax", wraps=spectp._torch.safe_softmax)
    with graphs(1), spy as spelled_out:
        results = compiled(attend)(*split), attend(*plain)
    assert spelled_out.called and all(map(is_split, results[0]))
    for outputs in results:
        sum(output.sin().sum() for output in outputs).backward()
    grads = ([t.grad for t in inputs] for inputs in (split, plain))
    for ours, theirs in (*zip(*results, strict=True), *zip(*grads, strict=True)):
        assert_close(ours, theirs)


@pytest.mark.sweep
@pytest.mark.parametrize("stage", [0, 1, 2, 3])
@on_ranks(4)
def test_zero(stage):
    pg, plain = spectp.ProcessGroup(tp_degree=2), nn.Sequential(mlp(), mlp())
    plain.register_buffer("count", torch.zeros(2))
    model = copy.deepcopy(plain)
    spectp.init_module(model, pg=pg, example_inputs=torch.ones(2, 6))
    if stage in (0, 3):
        model = (zero.ShardedModel if stage else zero.data_parallel)(model, pg)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    else:
        optimizer = zero.ShardedOptimizer(model.parameters(), pg=pg, lr=0.1)
        model = zero.ShardedDataParallel(model, optimizer) if stage == 2 else model
    if stage == 3:
        for name, block in model.named_children():
            setattr(model.module, name, compiled(block))
    fast, reference = (
        model if stage == 3 else compiled(model),
        torch.optim.SGD(plain.parameters(), 0.1),
    )
    model.count.fill_(pg.dp_local_rank())
    with graphs(2 if stage == 3 else 1):  # the first block's input needs no gradient
        for _ in range(2):
            x = torch.randn(4, 6)
            for net, stepper, rows in (
                (plain, reference, x),
                (fast, optimizer, x.chunk(2)[pg.dp_local_rank()]),
            ):
                stepper.zero_grad()
                with spectp.record_collectives() as records:
                    loss = net(rows).square().mean()
                    forward = len(records)
                    loss.backward()
                stepper.step()
    assert_same_weights(model, plain)
    assert stage != 2 or not model.count.any()
    assert stage != 3 or "all_gather" in kinds(records[forward:])  # so no whole weight was kept


@on_ranks(2)
def test_zero_3_computes_in_its_dtype():
    plain, x = nn.Sequential(mlp()), torch.randn(4, 6)
    model = zero.ShardedModel(copy.deepcopy(plain), compute_dtype=torch.bfloat16)
    with graphs(1):
        model.module[0] = compiled(model.module[0])
        for net in (model, plain):
            (result := net(x)).float().square().sum().backward()
            assert result.dtype == (torch.float32 if net is plain else torch.bfloat16)
    assert_same_gradients(model, plain, tolerance=5e-2)


@on_ranks(2)
def test_the_guards_work_inside_the_graph():
    model, plain = with_twin(nn.Sequential(mlp(), nn.Dropout(0.5)), example_inputs=torch.ones(2, 6))
    with graphs(1):
        fast = compiled(model)  # torch traces a Sequential's hooks along with it
        torch.manual_seed(rank())
        result = fast(torch.ones(4, 6))
        with pytest.raises(spectp.RankError, match="different inputs"):
            fast(torch.full((4, 6), float(rank())))
    torch.manual_seed(0)
    assert_close(result, plain(torch.ones(4, 6)))


@on_ranks(2)
def test_users_rules_are_traced():
    doubled_sum = spectp.register_op(lambda a, b: (a * b).sum(0) * 2, "k n, k n -> n")
    x = torch.randn(5, 3)
    with graphs(1), spectp.record_collectives() as records:
        assert_close(compiled(lambda a: doubled_sum(a, x))(shard(x, 0)), (x * x).sum(0) * 2)
    assert kinds(records) == ["all_reduce"]


@pytest.mark.sweep
def test_compiling_is_no_stall_and_a_death_is_named():
    def slowly(graph, inputs):
        time.sleep(3 * rank())
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    def run():
        model, plain = mlp_pair(pg=spectp.ProcessGroup())
        compiled(model)(torch.ones(2, 6))  # the imports
        model, plain = mlp_pair(pg=spectp.ProcessGroup(timeout=1))
        fast = compiled(model, backend=slowly)
        assert_close(fast(torch.ones(2, 6)), plain(torch.ones(2, 6)))
        if rank() == 1:
            os._exit(0)
        with pytest.raises(spectp.RankError, match="rank 1 died"):
            fast(torch.ones(2, 6))
        raise KeyError("all went as it should")

    with pytest.raises((KeyError, spectp.RankError)) as caught:
        spectp.spawn(run, 2, timeout=120)
    assert caught.type is KeyError or "exit code 0" in str(caught.value)


@pytest.mark.sweep
def test_a_second_start_gets_this_rank_s_and_this_layout_s_graphs(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))

    def run(mode):
        torch.manual_seed(0)
        plain = nn.Sequential(nn.Embedding(24, 256), mlp(256, 512), nn.Dropout(0.2))
        model, ids = with_twin(plain, mode=mode, example_inputs=tokens())[0], tokens(1, 1) + 1
        values = torch.arange(8.0)
        with graphs(3):
            total = torch.compile(lambda x: x + values, fullgraph=True)(shard(values, 0))
            results = []
            for net in (model, plain):
                torch.manual_seed(rank() if net is model else 0)
                results.append(torch.compile(net, fullgraph=True)(ids))
                results[-1].square().sum().backward()
        assert_shard_equal(total, 2 * values, along(0))
        assert_close(*results)
        assert_same_gradients(model, plain)
        assert not torch.ops.higher_order.with_effects.cacheable()  # torch is as it was
        return counters["aot_autograd"]["autograd_cache_miss"]

    misses = [
        spectp.spawn(run, 2, mode, timeout=600, threads=1) for mode in ("auto", "auto", "row")
    ]
    assert min(misses[0]) >= 2 and (misses[1:] == [[0, 0], [1, 1]] or not IS_RECENT)


def test_only_compiling_needs_a_compiler(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))

    def run():
        with torch._inductor.config.patch({"cpp.cxx": (str(tmp_path / "missing"),)}):
            torch.manual_seed(0)
            (model, plain), x = mlp_pair(), torch.ones(2, 6)
            assert_close(model(x), plain(x))
            with pytest.raises(RuntimeError, match=r"No working C\+\+ compiler"):
                torch.compile(model)(x)
        return world()

    assert spectp.spawn(run, 2, timeout=120) == [2, 2]

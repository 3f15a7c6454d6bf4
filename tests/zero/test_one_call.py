"""`init_module` sets every axis up for a stock optimizer. The oracle is one process."""

import copy
from contextlib import nullcontext
from typing import NamedTuple

import pytest
import tiny_models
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
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint as recompute

import spectp
from spectp import ProcessGroup, checkpoint, init_module, zero
from spectp.spec.mesh import Mesh
from spectp.zero.bucket_collectives import start_all_gather, start_reduce_scatter
from spectp.zero.partition import share_of


class Net(nn.Module):
    def __init__(self, recomputes=False):
        super().__init__()
        self.table, self.norm, self.block = nn.Embedding(11, 6), nn.LayerNorm(6), mlp()
        self.head, self.gain = nn.Linear(6, 11, bias=False), nn.Parameter(torch.tensor(0.5))
        self.head.weight, self.recomputes = self.table.weight, recomputes

    def forward(self, ids):
        x = self.norm(self.table(ids))
        x = x + (
            recompute(self.block, x, use_reentrant=False) if self.recomputes else self.block(x)
        )
        return nn.functional.cross_entropy((self.head(x) * self.gain).flatten(0, 1), ids.flatten())


class Setup(NamedTuple):
    ranks: int
    degrees: dict
    stage: int
    dtype: torch.dtype | None
    transport: str
    offload: bool


class Loop(NamedTuple):
    optimizer: str
    is_made_first: bool
    accumulation: str
    clips: bool
    has_closure: bool
    recomputes: bool
    sets_to_none: bool


@st.composite
def setups(draw):
    def divisor(count):
        return draw(st.sampled_from([n for n in (1, 2, 3, 4) if count % n == 0]))

    ranks = draw(st.sampled_from([2, 3, 4, 4]))
    data = divisor(ranks)
    context = divisor(ranks // data)
    degrees = {"dp_degree": data, "cp_degree": context, "dp_replicate_degree": divisor(data)}
    dtype, transport, offload = [None, None, torch.bfloat16], ["auto", "torch"], [False, True]
    rest = (draw(st.sampled_from(values)) for values in (range(4), dtype, transport, offload))
    return Setup(ranks, degrees, *rest)


loops = st.builds(
    Loop,
    st.sampled_from(["AdamW", "SGD", "Adagrad"]),
    st.booleans(),
    st.sampled_from(["none", "synced", "no_sync", "scattered"]),
    *[st.booleans()] * 4,
)
OPTIONS = {"AdamW": {"eps": 0.1}, "SGD": {"momentum": 0.5}, "Adagrad": {"eps": 0.1}}


def build(setup, loop, seed):
    torch.manual_seed(seed)
    model, kind = Net(loop.recomputes), getattr(torch.optim, loop.optimizer)
    optimizer = loop.is_made_first and kind(model.parameters(), 0.05, **OPTIONS[loop.optimizer])
    pg = setup and ProcessGroup(**setup.degrees, transport=setup.transport)
    if setup:
        options = {
            "zero_stage": setup.stage,
            "compute_dtype": setup.dtype,
            "offload": setup.offload,
        }
        init_module(model, pg=pg, example_inputs=torch.ones(1, 4).long(), **options)
    return model, optimizer or kind(model.parameters(), 0.05, **OPTIONS[loop.optimizer]), pg


def train(model, optimizer, pg, loop, steps):
    norms = []

    def closure():
        optimizer.zero_grad(loop.sets_to_none)
        batches = torch.randint(11, (2, 12, 5), generator=torch.Generator().manual_seed(step))
        for index, ids in enumerate(batches[: 1 if loop.accumulation == "none" else 2]):
            waits = pg and not index and loop.accumulation in ("no_sync", "scattered")
            scatters = loop.accumulation == "scattered"
            with zero.no_sync(model, reduce_scatter=scatters) if waits else nullcontext():
                model(ids.chunk(pg.dp_world_size())[pg.dp_local_rank()] if pg else ids).backward()
        if loop.clips:
            norms.append(float(nn.utils.clip_grad_norm_(model.parameters(), 0.2)))

    for step in steps:  # noqa: B007
        optimizer.step(closure) if loop.has_closure else (closure(), optimizer.step())
    return norms


def train_and_compare(setup, loop, path, resumes, tolerance):
    steps = range(3 * resumes, 3 + 2 * resumes)
    plain, reference, _ = build(None, loop, 0)
    before = copy.deepcopy(plain)
    expected = train(plain, reference, None, loop, range(steps.stop))[steps.start :]
    model, optimizer, pg = build(setup, loop, rank() + resumes)
    if resumes:
        checkpoint.load(path, model, optimizer)
    assert train(model, optimizer, pg, loop, steps) == pytest.approx(expected, rel=tolerance)
    for ours, theirs, old in zip(*(m.parameters() for m in (model, plain, before)), strict=True):
        assert ours.dtype == torch.float32
        assert_close(spectp.full_tensor(ours) - old, theirs - old, tolerance, floor=tolerance / 50)
    spectp.check_module(model, replicas=True)
    shards, weight = pg.world_size() // pg.mesh.dp_replicate, model.block[0].weight
    moment = next(t for t in optimizer.state[weight].values() if t.ndim)
    for tensor, stage in ((moment, 1), (weight.grad, 2), (weight, 3)):
        parts = shards if setup.stage >= stage else pg.tp_world_size()
        assert spectp.local_tensor(tensor).numel() <= 1.5 * weight.numel() / parts
    checkpoint.save(path, model, optimizer)


@given(setups(), setups(), loops)
def test_any_setup_trains_saves_and_resumes_as_one_process(
    ranks, tmp_path_factory, first, second, loop
):
    path, tolerance = tmp_path_factory.mktemp("run"), 0.1 if first.dtype or second.dtype else 1e-3
    ranks(first.ranks, train_and_compare, first, loop, path, False, tolerance)
    ranks(second.ranks, train_and_compare, second, loop, path, True, tolerance)


def traffic(records, axis=None, kind=None):
    return [r.nbytes for r in records if axis in (None, r.axis) and kind in (None, r.kind)]


@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.core
@on_ranks(4)
def test_one_all_reduce_of_a_shard_crosses_between_copies(stage):
    model, pg = mlp(8, 16), ProcessGroup(dp_replicate_degree=2)
    init_module(model, pg=pg, zero_stage=stage)
    optimizer, size = (
        torch.optim.Adam(model.parameters()),
        sum(p.nbytes for p in model.parameters()),
    )
    for scatters in (True, True, True, False, False):  # the later steps replay a trace
        with spectp.record_collectives() as early, zero.no_sync(model, reduce_scatter=scatters):
            for _ in range(2):
                model(torch.randn(2, 8)).sum().backward()
        assert {record.axis for record in early} <= {"dp_shard"}
        assert is_split(model[0].weight.grad) == (scatters and stage > 1)
        with spectp.record_collectives() as last:
            model(torch.randn(2, 8)).sum().backward()
            optimizer.step(), optimizer.zero_grad()
        crossing = [record[:2] for record in last if record.axis != "dp_shard"]
        assert crossing == [("all_reduce", size / 2)]
    assert stored_share(model) == (0.5 if stage == 3 else 1)


@pytest.mark.parametrize("stage", [0, 3])
@on_ranks(2)
def test_context_gradients_travel_in_buckets_and_hooks_see_whole_ones(stage):
    plain, ids = Net(), torch.randint(11, (2, 6))
    init_module(model := copy.deepcopy(plain), pg=ProcessGroup(cp_degree=2), zero_stage=stage)
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    with spectp.record_collectives() as records:
        model(ids).backward(), optimizer.step()
    assert len(traffic(records, "dp_cp", "reduce_scatter" if stage else "all_reduce")) == 1
    assert not traffic(records, "cp", "all_reduce")
    assert not traffic(records, kind="broadcast")
    plain(ids).backward()
    assert_close(torch.autograd.grad(model(ids), model.norm.bias)[0], plain.norm.bias.grad)
    seen = []
    model.table.weight.register_hook(lambda grad: seen.append(grad.clone()))
    model(ids).backward()
    assert_close(seen[0], plain.table.weight.grad)
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        assert_close(ours.grad, 2 * theirs.grad)


@on_ranks(2)
def test_a_stage_alone_means_data_ranks_and_none_leaves_them_independent():
    init_module(model := mlp(8, 16), zero_stage=3)
    assert (model[0].weight.pg.dp_world_size(), stored_share(model)) == (2, 0.5)
    init_module(model)  # keeps the stage
    assert stored_share(model) == stored_share(zero.data_parallel(model)) == 0.5
    with pytest.raises(spectp.ShardError, match="zero_stage=None"):
        init_module(model, zero_stage=None)
    with pytest.raises(spectp.ShardError, match="zero_stage must be"):
        init_module(mlp(), zero_stage=4)
    with pytest.raises(spectp.RankError, match="stage=1"):
        init_module(mlp(), zero_stage=1 + rank())
    with pytest.raises(spectp.ShardError, match="dp_replicate_degree=3 does not divide the 2"):
        ProcessGroup(dp_replicate_degree=3)
    torch.manual_seed(rank())
    plain, x = mlp(), torch.randn(2, 6)
    init_module(model := copy.deepcopy(plain), pg=ProcessGroup(1), zero_stage=None)
    for net in (model, plain):
        net(x).sum().backward(), torch.optim.SGD(net.parameters(), 0.1).step()
    assert_same_weights(model, plain)


def gathered_in_a_step(model, ids, context=nullcontext):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(4):  # the first ones may gather what a trace has wrongly predicted
        with spectp.record_collectives() as records:
            with context():
                loss = model(ids, labels=ids).loss
            loss.backward(), optimizer.step(), optimizer.zero_grad()
    sums = sum(traffic(records, kind="reduce_scatter") + traffic(records, kind="all_reduce"))
    return sum(traffic(records, kind="all_gather")), sums


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
@on_ranks(2)
def test_weights_travel_in_the_compute_dtype_and_gradients_in_float32(stage):
    plain, ids = tiny_models.build("LlamaForCausalLM"), tiny_models.text_batch(2)["input_ids"]
    full, half, found = copy.deepcopy(plain), copy.deepcopy(plain), []
    for model, dtype in ((full, None), (half, torch.bfloat16)):
        init_module(model, pg=ProcessGroup(1), zero_stage=stage, compute_dtype=dtype)
        found.append(gathered_in_a_step(model, ids))
        with torch.inference_mode():
            assert model(ids).logits.dtype == (dtype or torch.float32)
    assert found[1][0] == pytest.approx(found[0][0] / 2, rel=0.01)
    assert found[1][1] == pytest.approx(found[0][1] / (1 + (stage == 1)), rel=0.01)  # it scatters
    half.load_state_dict(plain.state_dict())
    assert_close(half(ids).logits.float(), plain.bfloat16()(ids).logits.float(), 1e-2)


@on_ranks(2)
def test_autocast_gathers_matrices_in_its_dtype_and_keeps_its_numbers():
    plain, ids = tiny_models.build("LlamaForCausalLM"), tiny_models.text_batch(2)["input_ids"]
    init_module(model := copy.deepcopy(plain), zero_stage=3)
    init_module(full := copy.deepcopy(plain), zero_stage=3)
    with torch.autocast("cpu"):
        assert torch.equal(model(ids).logits, plain(ids).logits)
    half = gathered_in_a_step(model, ids, lambda: torch.autocast("cpu"))[0]
    assert half < 0.55 * gathered_in_a_step(full, ids)[0]


class Timed(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, times, adjacency):
        self.waves = (times[:, None] * torch.arange(1.0, 5)).sin()
        return adjacency.softmax(-1) @ self.layer(self.waves)


@on_ranks(2)
def test_inputs_are_cast_only_where_a_product_uses_them():
    plain, inputs = Timed(), (torch.tensor([770.0, 998.0]), torch.randn(2, 2))
    for pg, stage in ((ProcessGroup(), 0), (ProcessGroup(1), 3)):
        options = {"zero_stage": stage, "compute_dtype": torch.bfloat16, "mode": "col"}
        init_module(model := copy.deepcopy(plain), pg=pg, **options)
        found = model(*inputs)
        assert found.dtype == torch.bfloat16
        assert_close(found.float(), plain(*inputs), 2e-2)
        assert torch.equal(model.waves, plain.waves)
    with pytest.raises(RuntimeError, match=r"dtype|scalar type"):  # as ever, outside the model
        inputs[1] @ found


def assert_averaged_over(pg, members):
    plain, rows = mlp(), torch.randn(world(), 2, 6)
    init_module(model := copy.deepcopy(plain), pg=pg, zero_stage=3, mode="col")
    for net, x in ((model, rows[members[pg.dp_local_rank()]]), (plain, rows[members])):
        net(x).square().mean().backward(), torch.optim.SGD(net.parameters(), 0.1).step()
    assert_same_weights(model, plain)
    assert stored_share(model) < pg.mesh.dp_replicate / pg.world_size() + 0.1
    return model, plain


@on_ranks(4)
def test_a_device_mesh_is_read_by_its_names(tmp_path):
    def named(**sizes):
        return init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))

    read = ProcessGroup.from_device_mesh
    assert read(named(dp=4)) == ProcessGroup(1)
    assert read(named(dp_replicate=2, dp_shard=2)) == ProcessGroup(dp_replicate_degree=2)
    assert read(named(dp_shard=1, cp=2, tp=2)) == ProcessGroup(cp_degree=2)
    for sizes, words in (({"pp": 2, "tp": 2}, "dim 'pp'"), ({"tp": 2, "dp": 2}, "order its dims")):
        with pytest.raises(spectp.ShardError, match=words):
            read(named(**sizes))
    mesh = named(dp=2, tp=2)
    assert read(mesh["tp"]).world_size() == 2 and read(mesh["tp"]).rank() == rank() % 2
    assert_averaged_over(read(mesh["tp"]), [rank() // 2])
    model, plain = assert_averaged_over(read(mesh["dp"]), [rank() % 2, rank() % 2 + 2])
    checkpoint.save(tmp_path / str(rank() % 2), model)
    checkpoint.load(tmp_path / str(rank() % 2), loaded := mlp())
    assert_same_weights(loaded, plain)
    back = spectp.from_dtensor(spectp.to_dtensor(model[0].weight.detach(), mesh["dp"]))
    assert is_split(back)
    assert_close(back, plain[0].weight)


def test_a_sub_mesh_needs_no_other_rank():
    def run():
        mesh = DeviceMesh("cpu", [1, 2], mesh_dim_names=("dp",))
        if rank():
            assert_averaged_over(ProcessGroup.from_device_mesh(mesh), [1, 2])

    spectp.spawn(run, 3, timeout=100)


class CountKernels(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += not func.is_view
        return func(*args, **kwargs or {})


def test_a_bucket_s_kernels_do_not_grow_with_the_ranks():
    counts = []
    for ranks in (8, 512):
        pg = ProcessGroup.simulated(Mesh(1, ranks), ranks - 1)
        wholes = [torch.empty(size, device="meta") for size in [4096, 4099] * 32]
        shares = [share_of(whole, pg, "dp") for whole in wholes]
        for _ in range(2):  # the first time makes the maps of the padding
            with CountKernels() as kernels:
                shards = start_reduce_scatter(wholes, shares, torch.float32, pg.axis("dp"), None)()
                joined = start_all_gather(shards, shares, pg.axis("dp"), "")()
        assert [one.shape for one in joined] == [one.shape for one in wholes]
        counts.append(kernels.count)
    assert counts[0] == counts[1] < 8 * len(wholes)

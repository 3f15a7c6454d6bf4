"""Expert ranks give the losses, gradients and weights of one process."""

import copy

import pytest
import torch
from expert_models import KINDS, Batched, Grouped, Looped, Model, tokens
from helpers import assert_close, each, on_ranks, rank, world
from torch import nn

import spectp
from spectp import zero


def split(plain, stage=0, compute_dtype=None, **degrees):
    model, pg = copy.deepcopy(plain), spectp.ProcessGroup(**{"ep_degree": world()} | degrees)
    options = {"zero_stage": stage, "compute_dtype": compute_dtype}
    spectp.init_module(model, pg=pg, example_inputs=tokens(0), **options)
    for block in model.blocks:
        most = -(-block.count // pg.ep_world_size())
        assert len(spectp.local_tensor(block.experts.up)) <= most < block.count
    return model, pg


def plain_loss(model, data_rank, step):
    return model(tokens(data_rank, step)).square().mean()


def assert_trains_alike(model, plain, pg, loss_of=plain_loss, steps=3, tolerance=1e-4):
    """`loss_of(model, data_rank, step)`. The third step replays what the first two have shown."""
    ours, theirs = (torch.optim.SGD(m.parameters(), 0.1, momentum=0.5) for m in (model, plain))
    ranks = range(pg.dp_world_size())
    for step in range(steps):
        losses = [loss_of(plain, one, step) for one in ranks]
        (sum(losses) / len(losses)).backward()
        (loss := loss_of(model, pg.dp_local_rank(), step)).backward()
        assert_close(loss, losses[pg.dp_local_rank()], tolerance)
        for mine, reference in zip(model.parameters(), plain.parameters(), strict=True):
            assert_close(mine.grad, reference.grad, tolerance)
        norms = [nn.utils.clip_grad_norm_(m.parameters(), 0.5) for m in (model, plain)]
        assert_close(*norms, tolerance)
        for optimizer in ours, theirs:
            optimizer.step()
            optimizer.zero_grad()
    for mine, reference in zip(model.parameters(), plain.parameters(), strict=True):
        assert_close(mine, reference, tolerance)


@pytest.mark.sweep
@pytest.mark.core
@on_ranks(3)
def test_every_way_of_calling_experts():
    for stage, kind in enumerate(KINDS):
        model, pg = split(plain := Model(kind), stage % 4)
        assert_trains_alike(model, plain, pg)
        with spectp.record_collectives() as records:
            model(tokens(rank()))
        moved = {record.kind for record in records if record.axis == "ep" and record.nbytes > 200}
        assert moved <= {"all_to_all"} and "all_to_all" in {record.kind for record in records}


MESHES = {
    "copies": {"ep_degree": 2},
    "hybrid": {"ep_degree": 2, "dp_replicate_degree": 2},
    "tensor": {"ep_degree": 2, "tp_degree": 2},
    "context": {"ep_degree": 4, "cp_degree": 2, "tp_degree": 1},
    "context-copies": {"ep_degree": 2, "cp_degree": 4, "tp_degree": 1},
    "tensor-context": {"ep_degree": 2, "cp_degree": 2, "tp_degree": 2},
}


@pytest.mark.sweep
@each("mesh", MESHES, swept=["context", "tensor"])
@on_ranks(4)
def test_with_the_other_axes(mesh):
    for stage, (kind, count) in enumerate([(Looped, 3), (Batched, 4), (Grouped, 4), (Grouped, 5)]):
        model, pg = split(plain := Model(kind, count, layers=1), stage, **MESHES[mesh])
        assert_trains_alike(model, plain, pg)


@pytest.mark.sweep
@pytest.mark.parametrize("mesh", MESHES)
@pytest.mark.parametrize("kind", KINDS)
@on_ranks(4)
def test_every_convention_stage_and_mesh(kind, mesh):
    for stage in range(4):
        for count in 2, 5, 8:
            model, pg = split(plain := Model(kind, count), stage, **MESHES[mesh])
            assert_trains_alike(model, plain, pg)


@on_ranks(3)
def test_fewer_experts_than_ranks():
    for kind in KINDS:
        model, pg = split(plain := Model(kind, count=2), 3)
        assert_trains_alike(model, plain, pg, steps=1)


@on_ranks(3)
def test_all_tokens_choose_one_expert():
    for kind in Looped, Grouped:
        plain = Model(kind, choices=1)
        for block in plain.blocks:
            block.router.bias.data[3] = 8
        plain.first.requires_grad_(False)  # so that the first layer's tokens need no gradient
        model, pg = split(plain, 3)
        assert_trains_alike(model, plain, pg)


@on_ranks(2)
def test_a_rank_without_tokens():
    def loss_of(model, data_rank, step):
        return model(tokens(data_rank, step, length=3 * data_rank)).square().sum() / 20

    model, pg = split(plain := Model(), 3)
    assert_trains_alike(model, plain, pg, loss_of)


PATHS = [[0, 1, 2], [0, 2], [], [1]]


@pytest.mark.sweep
@pytest.mark.parametrize("checkpoints", [None, False, True])
@pytest.mark.core
@on_ranks(4)
def test_ranks_that_skip_layers(checkpoints):
    def loss_of(model, data_rank, step):
        path = PATHS[(data_rank + step) % 4] if step in (0, 4, 5) else None
        return model(tokens(data_rank, step), path).square().mean()

    for stage, mesh in (0, {}), (3, MESHES["copies"]), (2, MESHES["tensor"]):
        plain = Model(Grouped, layers=3)
        model, pg = split(plain, stage, **mesh)
        model.checkpoints = checkpoints
        assert_trains_alike(model, plain, pg, loss_of, steps=6)


@on_ranks(3)
def test_ranks_in_other_orders_and_with_unused_results():
    def loss_of(model, data_rank, step):
        first = model(tokens(data_rank, step), [[0, 1], [1, 0], [1, 1, 0]][data_rank])
        second = model(tokens(data_rank, step + 9))
        return first.square().mean() + (second.square().mean() if data_rank else 0)

    for stage in 0, 3:
        model, pg = split(plain := Model(), stage)
        assert_trains_alike(model, plain, pg, loss_of)


@on_ranks(4)
def test_accumulating_without_syncing():
    def loss_of(model, data_rank, step):
        if model is plain:
            return plain_loss(plain, data_rank, step) + early(plain, data_rank)
        with zero.no_sync(model, reduce_scatter=bool(step)):
            (first := early(model, data_rank)).backward()
        return plain_loss(model, data_rank, step) + first.detach()

    def early(model, data_rank):
        return model(tokens(data_rank, 7), [data_rank % 2]).square().mean()

    for stage in 1, 3:
        model, pg = split(plain := Model(), stage, ep_degree=2)
        assert_trains_alike(model, plain, pg, loss_of)


@on_ranks(4)
def test_a_compute_dtype_and_autocast():
    def loss_of(model, data_rank, step):
        with torch.autocast("cpu", enabled=uses_autocast and model is not plain):
            return model(tokens(data_rank, step), [0][: data_rank + step]).float().square().mean()

    for stage, uses_autocast in (0, False), (2, False), (3, False), (3, True):
        plain = Model(count=2, layers=1)  # every token takes both, so rounding changes no choice
        model, pg = split(plain, stage, None if uses_autocast else torch.bfloat16, ep_degree=2)
        with spectp.record_collectives() as records:
            assert_trains_alike(model, plain, pg, loss_of, tolerance=0.05)
        assert model.blocks[0].experts.up.dtype == torch.float32 and records


@on_ranks(4)
def test_a_penalty_on_the_weights_and_gradients_by_hand():
    def loss_of(model, data_rank, step):
        penalty = model.blocks[0].experts.up.square().sum() * (1 + data_rank) / 100
        return plain_loss(model, data_rank, step) + penalty

    model, pg = split(plain := Model(), 1, ep_degree=2)
    assert_trains_alike(model, plain, pg, loss_of)
    (sum(plain_loss(plain, one, 0) for one in range(4)) / 4).backward()
    found = torch.autograd.grad(plain_loss(model, rank(), 0), list(model.parameters()))
    for parameter, grad in zip(model.parameters(), found, strict=True):
        parameter.grad = grad
    for one in model, plain:
        torch.optim.SGD(one.parameters(), 1.0).step()
    for mine, reference in zip(model.parameters(), plain.parameters(), strict=True):
        assert_close(mine, reference)


@on_ranks(2)
def test_a_deep_copy_has_experts_of_its_own():
    model, pg = split(plain := Model(), 3)
    clone, reference = copy.deepcopy(model), copy.deepcopy(plain)
    assert_trains_alike(clone, reference, pg)
    with torch.no_grad():
        assert_close(model(tokens(rank()), [rank()]), plain(tokens(rank()), [rank()]))
        assert_close(clone(tokens(rank()), [rank()]), reference(tokens(rank()), [rank()]))


@on_ranks(4)
def test_another_expert_degree_for_a_model_that_is_set_up():
    model, _ = split(plain := Model(), 3)
    for degree in 2, 1, 4:
        pg = spectp.ProcessGroup(tp_degree=1, ep_degree=degree)
        spectp.init_module(model, pg=pg)
        assert_trains_alike(model, plain, pg, steps=1)


@on_ranks(2)
def test_compiling_block_by_block():
    torch._dynamo.reset()
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    model, pg = split(plain := Model(), 3)
    for block in model.blocks:
        block.compile(backend=backend)
    assert_trains_alike(model, plain, pg)
    assert len(graphs) == 2  # before the experts and after them, whatever rows arrive

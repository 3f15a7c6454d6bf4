"""Data ranks stop voting once their steps repeat, and stay right when they no longer do."""

import copy
import gc
import random
import weakref
from contextlib import contextmanager, nullcontext
from unittest import mock

import pytest
import torch
from helpers import assert_same_gradients, assert_sharded, each, mlp, on_ranks, rank, staged, world
from torch import nn

import spectp
from spectp import zero
from spectp.comm.shared_memory import SharedMemory
from spectp.comm.torch_transport import TorchTransport
from spectp.tensor.saved_tensors import Hooks


class Paths(nn.ModuleList):
    def __init__(self):
        super().__init__(nn.Linear(6, 6) for _ in range(4))

    def forward(self, x, path=(0, 1, 2)):
        for index in path:
            x = self[index](x).tanh()
        return x.square().mean()


@contextmanager
def small_buckets():
    with mock.patch("spectp.zero.all_gather.SMALL_ELEMENTS", 30):
        yield


@contextmanager
def counting_messages():
    """Yields the purposes of the small messages, those that precede a collective included."""
    found = []

    def counted(kind):
        def exchange(self, call, message, stock=kind.exchange):
            found.append(call.kind)
            return stock(self, call, message)

        return mock.patch.object(kind, "exchange", exchange)

    with counted(SharedMemory), counted(TorchTransport):
        yield found


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
@pytest.mark.core
@on_ranks(2)
def test_a_steady_step_takes_a_vote_a_pass(stage):
    with small_buckets():
        model, optimizer = staged(Paths(), stage, bucket=30)
    for _ in range(3):
        with counting_messages() as messages:
            model(torch.randn(2, 6)).backward()
            optimizer.step()
            optimizer.zero_grad()
    votes = ["a vote of the data ranks"] * (1 + (stage == 3))
    assert messages == [*votes, "the start of an optimizer's step"]


@pytest.mark.parametrize("stage", [0, 2, 3])
@pytest.mark.core
@each("count", [2, 3], swept=[3])
def test_ranks_may_stray_from_the_routine(ranks, stage, count):
    ranks(count, stray, stage)


def stray(stage):
    torch.manual_seed(0)
    usual, x = [(0, 1, 2)], torch.randn(world(), 2, 6)
    others = [usual, [(0, 2)], [(2, 1, 0)], [(0, 1, 2, 3)], [(3,)], [(0, 1, 1, 2)], usual * 2]
    for seed in range(0, 2 * len(others), 1 if world() > 2 else 3):
        plain, draw = Paths(), random.Random(seed)
        with small_buckets():
            model, _ = staged(copy.deepcopy(plain), stage, bucket=30)
        odd = [others[seed // 2], *(draw.choice(others) if seed % 2 else usual for _ in x[1:])]
        for step, calls in enumerate([[usual] * world()] * 3 + [odd, [usual] * world()]):
            if step == 3 and seed % 3 == 0:
                with torch.no_grad():
                    model(x[0])
            loss = sum(model(x[rank()], path) for path in calls[rank()])
            if seed % 4:  # else they accumulate
                model.zero_grad(), plain.zero_grad()
            loss.backward()
            rows = zip(x, calls, strict=True)
            (sum(plain(one, path) for one, paths in rows for path in paths) / world()).backward()
            for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
                assert (ours.grad is None) == (theirs.grad is None)
                if ours.grad is not None:
                    torch.testing.assert_close(spectp.full_tensor(ours.grad), theirs.grad)


@pytest.mark.parametrize("stage", [0, 3])
@pytest.mark.core
@on_ranks(2)
def test_a_failure_in_the_routine_leaves_nothing_behind(stage):
    def fail(_):
        raise MemoryError

    plain, x = Paths(), torch.randn(2, 6)
    with small_buckets():
        model, _ = staged(copy.deepcopy(plain), stage)
    plain(x).backward()
    for fails in (False, False, False, True, False):
        model.zero_grad()
        (own := (x * (1 + fails)).requires_grad_()).register_hook(fail if fails else lambda g: g)
        with pytest.raises(MemoryError) if fails else nullcontext():
            model(own).backward()
    assert_same_gradients(model, plain)


@pytest.mark.core
@on_ranks(2)
def test_a_routine_keeps_no_model_alive():
    kept, model, x = zero.ShardedModel(mlp()), zero.ShardedModel(mlp()), torch.ones(1, 6)
    for _ in range(3):
        model(x).sum().backward()
    alive = weakref.ref(model.module[0].weight)
    if rank():
        del model
        gc.collect()
        assert alive() is None
    assert kept(x).isfinite().all()


def test_a_rank_that_goes_on_alone_is_named():
    def run():
        pg = spectp.ProcessGroup(1, transport="torch")
        model, x = zero.ShardedModel(mlp(), pg), torch.ones(1, 6)
        for _ in range(3):
            model(x).sum().backward()
        with pytest.raises(spectp.RankError, match=r"(?s)mismatched.*only on rank 0"):
            model(x) if rank() else spectp.full_tensor(model.module[0].weight)

    spectp.spawn(run, 2, timeout=60)


@pytest.mark.core
@on_ranks(2)
def test_autocast_keeps_no_whole_copy_of_a_weight():
    class Both(nn.Sequential):
        def forward(self, x):
            return self[0](x) @ self[1].weight.t()

    plain, x = Both(nn.Linear(64, 64), nn.Linear(64, 64, bias=False)), torch.randn(2, 64)
    model, saved = zero.ShardedModel(copy.deepcopy(plain)), []
    with torch.autocast("cpu"):
        expected = plain(x.requires_grad_())
        with (
            mock.patch.object(Hooks, "pack", lambda _, t: saved.append(t) or t),  # sees weights too
            torch.autograd.graph.saved_tensors_hooks(lambda t: t, lambda t: t),
        ):
            found = model(x)
    assert torch.equal(found, expected)
    assert [type(t).__name__ for t in saved if t.numel() == 64 * 64] == ["LazyView"] * 2
    found.sum().backward(), expected.sum().backward()
    assert_same_gradients(model, plain)
    assert_sharded(model)

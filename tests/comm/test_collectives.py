import os
import pickle
import warnings

import pytest
import torch
from helpers import on_ranks, rank, world
from hypothesis import given
from hypothesis import strategies as st

import spectp
from spectp.comm.collectives import ADJOINTS, Along, collective
from spectp.comm.pieces import take
from spectp.spec.cut import Cut

DTYPES = [
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn),
    *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.uint16),
    *(torch.bool, torch.complex64),
]


def held_by(owner, shape, dtype):
    """Small whole numbers, so that every dtype adds them exactly."""
    values = torch.randint(0, 3, shape, generator=torch.Generator().manual_seed(owner))
    return values.to(dtype)


def assert_bits(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert torch.equal(actual.to(torch.complex128), expected.to(torch.complex128))


def check_every_collective(shape, dtype):
    rows, columns = Cut.even(shape[0], world()), Cut.even(shape[1], world())
    mine, first = held_by(rank(), shape, dtype), held_by(0, shape, dtype)
    total = sum(held_by(other, shape, dtype).to(torch.complex128) for other in range(world()))
    total = (total if dtype.is_complex else total.real).to(dtype)
    for transport in ("auto", "torch"):
        axis = spectp.ProcessGroup(transport=transport).axis("tp")
        assert_bits(axis.all_reduce(mine), total)
        assert_bits(axis.broadcast_(mine.clone()), first)
        for dim, cut in enumerate((rows, columns)):
            assert_bits(axis.all_gather(take(first, dim, cut, rank()), dim, cut), first)
            assert_bits(axis.reduce_scatter(mine, dim, cut), take(total, dim, cut, rank()))
        moved = axis.all_to_all(take(first, 0, rows, rank()), 0, rows, 1, columns)
        assert_bits(moved, take(first, 1, columns, rank()))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@on_ranks(1, 2, 3)
def test_both_transports_are_exact(dtype):
    check_every_collective((5, 2), dtype)


@given(st.integers(1, 4), st.tuples(st.integers(0, 9), st.integers(0, 9)), st.sampled_from(DTYPES))
def test_any_size(ranks, count, shape, dtype):
    ranks(count, check_every_collective, shape, dtype)


@pytest.mark.sweep
@on_ranks(2, 3, 8)
def test_payloads_larger_than_the_buffer():
    check_every_collective((1201, 701), torch.float32)


@on_ranks(3)
def test_all_ranks_get_the_same_bits():
    pg = spectp.ProcessGroup()
    assert pg.transport() == "shared memory"
    torch.manual_seed(rank())
    for size in (100, 100_000):
        copies = pg.axis("tp").stack(pg.axis("tp").all_reduce(torch.randn(size)))
        assert (copies == copies[0]).all()


@pytest.mark.parametrize("name", ADJOINTS)
@on_ranks(1, 3)
def test_backward_is_the_adjoint(name):
    axis = spectp.ProcessGroup().axis("tp")
    along = Along(spectp.ProcessGroup(), "tp", 0, Cut.even(5, world()), 1, Cut.even(4, world()))
    # The space on each side of a collective: one tensor for all, or one a rank (whole or a piece).
    takes = {"copy": "shared", "keep_slice": "shared", "keep_first": "shared"}
    takes |= dict.fromkeys(("all_gather", "gather_copies", "all_to_all"), "rows")
    takes |= {"all_to_all_back": "columns"}

    def draw(collective_name, seed):
        space = takes.get(collective_name, "own")
        torch.manual_seed(seed + 2 * rank() * (space == "own"))
        tensor = torch.randn(5, 4, dtype=torch.float64)
        piece = {"rows": (0, along.cut), "columns": (1, along.new_cut)}.get(space)
        return (take(tensor, *piece, rank()) if piece else tensor), space

    def dot(a, b, space):
        return (a * b).sum() if space == "shared" else axis.all_reduce((a * b).sum())

    (x, x_space), (y, y_space) = draw(name, 0), draw(ADJOINTS[name], 1)
    result = collective(name, x.requires_grad_(), along)
    (back,) = torch.autograd.grad(result, x, y)
    torch.testing.assert_close(dot(result.detach(), y, y_space), dot(x.detach(), back, x_space))


@on_ranks(4)
def test_tensor_ranks_are_consecutive_and_data_ranks_strided():
    pg = spectp.ProcessGroup(tp_degree=2)
    assert (pg.rank(), pg.world_size(), pg.tp_world_size(), pg.dp_world_size()) == (rank(), 4, 2, 2)
    assert (pg.dp_local_rank(), pg.tp_local_rank()) == divmod(rank(), 2)
    peers = torch.distributed.get_process_group_ranks(pg.dp_process_group())
    assert peers == [rank() % 2, rank() % 2 + 2]
    with pytest.raises(spectp.ShardError, match="tp_degree=3 does not divide"):
        spectp.ProcessGroup(tp_degree=3)


@on_ranks(4)
def test_records_count_received_bytes():
    axis = spectp.ProcessGroup().axis("tp")
    with spectp.record_collectives() as records, torch.profiler.profile() as profile:
        axis.all_reduce(torch.ones(100))
        axis.stack(torch.ones(10))
    assert [record[:2] for record in records] == [("all_reduce", 600), ("all_gather", 120)]
    assert "spectp::all_reduce" in {event.name for event in profile.events()}


def test_without_torchrun_the_world_is_one():
    pg = spectp.ProcessGroup()
    assert (pg.rank(), pg.world_size(), pg.transport()) == (0, 1, "none")


def test_too_little_shared_memory_falls_back_with_one_warning():
    def run():
        import resource
        import signal

        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            pg = spectp.ProcessGroup(tp_degree=2)
        total = pg.everyone.all_reduce(torch.ones(1)).item()
        return pg.transport(), total, [str(one.message) for one in caught]

    before = os.listdir("/dev/shm")
    found = spectp.spawn(run, 4, timeout=300)
    assert [one[:2] for one in found] == [("torch", 4)] * 4
    assert len(found[0][2]) == 1
    assert "--shm-size" in found[0][2][0]
    assert os.listdir("/dev/shm") == before


@on_ranks(2)
def test_a_piece_that_does_not_fit_its_cut_is_refused():
    axis, x, cut = spectp.ProcessGroup().everyone, torch.ones(3, 2), Cut.even(2, 2)
    for run in (axis.all_gather, axis.reduce_scatter, lambda *at: axis.all_to_all(*at, 1, cut)):
        with pytest.raises(spectp.ShardError, match="cut gives dim 0"):
            run(x, 0, cut)


@on_ranks(2)
def test_a_pickled_group_keeps_its_timeout():
    pg = spectp.ProcessGroup(timeout=77)
    assert pickle.loads(pickle.dumps(pg)) == pg != spectp.ProcessGroup()

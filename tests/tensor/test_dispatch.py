"""One path for every op: what a call does follows from its arguments, never from earlier calls."""

import gc
import io
import weakref
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import (
    along,
    assert_close,
    assert_same_gradients,
    is_split,
    kinds,
    mlp_pair,
    on_ranks,
    rank,
    shard,
    with_twin,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import spectp
from spectp.tensor.keys import RECIPES
from spectp.tensor.rules import RULES, USER_RULES
from spectp.testing import assert_shard_equal, shard_specs

SHAPE = (4, 6, 6)
SHARED_LIST = [0, 0]


def with_one_list(x, n):
    SHARED_LIST[:] = n, x.shape[-1] - n  # the same object on every call
    return torch.cat(x.split(SHARED_LIST, -1)[::-1], -1)


def padded(part, x):
    return torch.cat([part, x[part.shape[0] :] * 2])


# Each keeps the shape, and depends on a number from 1 to 3.
LINKS = {
    "int": lambda x, n: x * n - n,
    "float": lambda x, n: (x + n / 7).pow(2) / (n + 0.5),
    "zero": lambda x, n: F.dropout(x, (n - 1) / 4) + (n - 1.0),
    "bool": lambda x, n: x * [True, 1, 1.0][n - 1],
    "numpy": lambda x, n: padded(x[: np.int64(n)], x) * np.float64(n),
    "slice": lambda x, n: padded(x[:n], x),
    "tensor bound": lambda x, n: padded(x[: torch.tensor(n)], x),
    "tensor index": lambda x, n: x + x[torch.tensor(n)],
    "tensor size": lambda x, n: x.reshape(torch.tensor(n), -1).cumsum(0).view(SHAPE),
    "tensor operand": lambda x, n: x * torch.arange(6.0 if n > 1 else 1.0) + torch.tensor(n),
    "list index": lambda x, n: x[[n, 0, 3, n - 1]],
    "list of sizes": with_one_list,
    "list of dims": lambda x, n: x - x.mean(list(range(n)), keepdim=True),
    "last dim": lambda x, n: torch.cat([x[..., n:], -x[..., :n]], -1),
    "dims": lambda x, n: x.transpose(1, n % 2 + 1).softmax(n - 1),
    "write": lambda x, n: x.clone().add_(x, alpha=n).mul_(n / 2),
    "product": lambda x, n: F.linear(x, x[n], x[0, n]).tanh(),
}


def check_program(spec, names, rounds, with_gradients):
    torch.manual_seed(0)
    values = torch.randn(SHAPE, dtype=torch.float64, requires_grad=with_gradients)

    def run(x, numbers, is_cold=False):
        torch.manual_seed(1)
        start = x
        with torch.set_grad_enabled(with_gradients), spectp.record_collectives() as records:
            for name, n in zip(names, numbers, strict=False):
                if is_cold:
                    RECIPES.clear()
                x = LINKS[name](x, n)
            found = [x, *(torch.autograd.grad(x.square().sum(), start) if with_gradients else ())]
        layouts = [getattr(one, "dist_spec", None) for one in found]
        return [spectp.full_tensor(one) for one in found], layouts, records

    for numbers in rounds:  # each round finds what the earlier ones have left
        warm = run(shard(values, spec), numbers)
        kept = dict(RECIPES)
        cold = run(shard(values, spec), numbers, is_cold=True)
        RECIPES.update(kept)
        assert warm[1:] == cold[1:]
        torch.testing.assert_close(warm[0], cold[0], rtol=0, atol=0)
        torch.testing.assert_close(warm[0], run(values, numbers)[0])


@settings(max_examples=2 * settings.default.max_examples)
@given(
    count=st.integers(2, 3),
    names=st.lists(st.sampled_from(sorted(LINKS)), min_size=1, max_size=4),
    rounds=st.lists(st.tuples(*[st.integers(1, 3)] * 4), min_size=2, max_size=3),
    with_gradients=st.booleans(),
    data=st.data(),
)
def test_warm_caches_change_nothing(ranks, count, names, rounds, with_gradients, data):
    spec = data.draw(shard_specs(SHAPE, count))
    ranks(count, check_program, spec, names, rounds, with_gradients)


@on_ranks(2)
def test_every_kind_of_argument_is_read_on_every_call():
    for name in LINKS:
        for dim in (0, 2):
            check_program(along(dim), [name], [(1,), (2,), (3,)], with_gradients=False)


@contextmanager
def rules_restored():
    with mock.patch.dict(RULES), mock.patch.dict(USER_RULES):
        yield
    RECIPES.clear()


HANDLED = {
    "linear": (F.linear, lambda net, x: net[0](x)),
    "activation": (F.silu, lambda net, x: F.silu(net[0](x))),
    "operator": (torch.Tensor.mul, lambda net, x: net[0](x) * 3),
    "view": (torch.Tensor.transpose, lambda net, x: net[0](x).transpose(0, 1)),
    "ATen op": (torch.ops.aten.tanh, lambda net, x: net[0](x).tanh()),
    "ATen op of a layer": (torch.ops.aten.addmm, lambda net, x: net[0](x)),
}


@pytest.mark.parametrize("name", HANDLED)
@on_ranks(2)
def test_a_handler_is_used_on_every_call(name):
    (model, plain), (op, use), calls = mlp_pair(), HANDLED[name], []
    x = torch.randn(3, 6)
    with torch.no_grad():
        use(model, x)
    with rules_restored():

        @spectp.register_op(op)
        def _(*args, **kwargs):
            calls.append(op)
            return op(*args, **kwargs)

        for mode in (torch.no_grad, torch.enable_grad, torch.inference_mode) * 2:
            with mode():
                result = use(model, x)
            assert is_split(result)
            assert_close(result, use(plain, x))
    assert len(calls) == 6


@torch.library.custom_op("spectp_tests::gate", mutates_args=())
def gate(x: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    return x.sigmoid() * scale


def opaque(x):
    return x.flip(-1).tanh().flip(-1)


class Between(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.up, self.down = nn.Linear(6, 14), nn.Linear(14, 6)
        self.scale, self.activation = nn.Parameter(torch.randn(14)), activation

    def forward(self, x):
        return self.down(self.activation(self.up(x), self.scale))


@on_ranks(2)
def test_a_user_s_pattern_guides_the_planner():
    def roles(activation):
        plan = spectp.make_plan(Between(activation), 2, example_inputs=torch.ones(2, 6))
        return [plan[name].role for name in ("up.weight", "down.weight")]

    assert "row" not in roles(gate) + roles(lambda x, scale: opaque(x))
    with rules_restored(), torch.no_grad():
        spectp.register_op(gate, "... d, d -> ... d")
        known = spectp.register_op(opaque, "... d -> ... d")
        for activation in (lambda x, scale: gate(x, scale), lambda x, scale: known(x)):
            assert roles(activation) == ["col", "row"]
            model, plain = with_twin(Between(activation), example_inputs=torch.ones(2, 6))
            with spectp.record_collectives() as records:
                assert_close(model(x := torch.randn(3, 6)), plain(x))
            assert kinds(records) == ["all_reduce"]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
@on_ranks(2)
def test_a_dispatch_mode_sees_one_process_s_ops_every_time(mode):
    def flops(net):
        with mode():
            net(x)
            with FlopCounterMode(display=False) as counter:
                net(x)
        return counter.get_flop_counts()["Global"]

    (model, plain), x = mlp_pair(), torch.randn(3, 6)
    assert [flops(model) for _ in range(3)] == [flops(plain)] * 3


@on_ranks(2)
def test_a_cache_is_split_only_if_no_rank_holds_a_view():
    new = torch.randn(1, 4, 1, 2)
    for holder in (None, 1):
        cache, wanted = torch.zeros(1, 4, 3, 2), torch.zeros(1, 4, 3, 2)
        view = cache[0] if rank() == holder else None
        with torch.no_grad():
            cache.index_copy_(2, torch.tensor([1]), shard(new, 1))
        assert is_split(cache) == (holder is None)
        assert_close(cache, wanted.index_copy_(2, torch.tensor([1]), new))
        assert view is None or torch.equal(view, wanted[0])


@on_ranks(3)
def test_a_slice_s_gradient_returns_to_its_own_source():
    values = torch.randn(2, 9, requires_grad=True)
    specs = [spectp.ShardSpec([1], [3], sizes=[[2, 1 + n, 6 - n]]) for n in (1, 4)]
    sources = [shard(values, spec) for spec in specs]
    slices = [source[:, :3] for source in sources]  # cut alike, unlike their sources
    with spectp.record_collectives() as records:
        grads = [
            torch.autograd.grad(p, s, p.detach()) for p, s in zip(slices, sources, strict=True)
        ]
    assert not records
    for (grad,), spec in zip(grads, specs, strict=True):
        assert_shard_equal(grad, F.pad(values[:, :3], (0, 6)), spec)


@on_ranks(2)
def test_a_used_input_can_be_saved_and_is_not_kept_alive():
    model, plain = mlp_pair()
    leaf = torch.randn(3, 6, requires_grad=True)
    for net in (model, plain):
        (net(leaf) + net(hidden := leaf * 2)).sum().backward()
        torch.save([leaf, hidden], file := io.BytesIO())
        assert torch.equal(torch.load(io.BytesIO(file.getvalue()))[1], hidden)
    assert_same_gradients(model, plain)
    model(leaf), model(hidden)
    gc.disable()
    references = weakref.ref(leaf), weakref.ref(hidden)
    del leaf, hidden
    gc.enable()
    assert [reference() for reference in references] == [None, None]

"""The ranks of a tensor group act as one process, or all are told why they do not."""

import dataclasses
import random
import threading
import types
from collections import Counter, deque

import numpy
import pytest
import torch
from helpers import assert_close, assert_sharded, mlp, mlp_pair, on_ranks, rank, with_twin
from torch import nn

import spectp
from spectp import RankError


class Tolerant(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp = mlp()

    def forward(self, x, extra=None):
        return self.mlp(x)


@dataclasses.dataclass(slots=True)
class Record:
    value: object


class Holder:
    def __init__(self, value):
        self.value, self.itself, self._address = value, self, id(self)


INPUTS = {
    "dataclass": lambda n: Record(torch.tensor(n)),
    "namespace": lambda n: types.SimpleNamespace(inner=Record([n])),
    "object": Holder,
    "deep in objects": lambda n: Holder(Holder(torch.full((300, 300), n))),
    "text": lambda n: ["é" * (n + 1)],
    "bytes": lambda n: bytes([n]),
    "keys": lambda n: {n: 1},
    "set": lambda n: {"a", "b", n},
    "deque": lambda n: deque([n]),
    "large number": lambda n: 2**70 + n,
    "numpy": lambda n: numpy.arange(6).reshape(2, 3).T + n,
    "numpy scalar": numpy.float32,
    "parameter": lambda n: nn.Parameter(torch.tensor(float(n))),
    "sparse": lambda n: torch.eye(2).roll(n, 0).to_sparse(),
    "dtype": lambda n: torch.zeros(1, dtype=[torch.int32, torch.float32][n]),
    "generator": lambda n: torch.Generator().manual_seed(n),
    "numpy generator": numpy.random.default_rng,
    "missing": lambda n: n or None,
}


@on_ranks(2)
def test_any_kind_of_input_is_compared():
    x = torch.ones(1, 6)
    model, plain = with_twin(Tolerant(), example_inputs=x)
    for name, make in INPUTS.items():
        assert_close(model(x, extra=make(1)), plain(x))
        with pytest.raises(RankError, match=r"different inputs \(argument 'extra'\)"):
            model(x, extra=make(rank()))
            pytest.fail(name)
    assert_close(model(x, extra=[object(), lambda: 0, threading.Lock(), plain]), plain(x))


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp, self.own = mlp(), numpy.random.default_rng(rank())

    def forward(self, x):
        noise = random.gauss(0, 1) + numpy.random.randn() + self.own.random()
        return self.mlp(x + noise)


@on_ranks(2)
def test_python_s_and_numpy_s_random_state_is_shared():
    x, model = torch.ones(1, 6), Noisy()
    torch.manual_seed(0)
    plain = Noisy()
    spectp.init_module(model, example_inputs=x, plan={"mlp.0": "col", "mlp.2": "row"})
    plain.own.bit_generator.state = first = model.own.bit_generator.state
    assert spectp.ProcessGroup().everyone.exchange_json("states", first) == [first] * 2
    results = []
    for net, seed in ((model, rank()), (plain, 0)):
        random.seed(seed), numpy.random.seed(seed)
        results.append(net(x))
    assert_close(*results)
    assert_sharded(model)


@on_ranks(2)
def test_parameters_added_later_get_the_first_rank_s_values():
    x, (model, plain) = torch.ones(1, 6), mlp_pair()
    for mode in (torch.enable_grad, torch.no_grad):
        for net, seed in ((plain, 0), (model, rank())):
            torch.manual_seed(seed)
            net.append(nn.Linear(6, 6))
        with mode():
            assert_close(model(x), plain(x))
    model.append(nn.Linear(6, 6, bias=bool(rank())))
    with pytest.raises(RankError, match="model differs"):
        model(x)


@pytest.mark.parametrize("transport", ["auto", "torch"])
@on_ranks(2)
def test_evaluating_on_one_rank_is_named(transport):
    pg, x = spectp.ProcessGroup(transport=transport), torch.ones(1, 6)
    (model, _), (other, _) = mlp_pair(pg=pg), mlp_pair(pg=pg)
    for first, second, words in (
        (lambda: model.eval()(x), lambda: model.train()(x), "rank 0 evaluates.*rank 1 trains"),
        (torch.no_grad()(lambda: model.train()(x)), lambda: model(2 * x), "rank 0 .* without"),
        (lambda: other(x), lambda: model(x), "different models"),
        (lambda: model(x), lambda: spectp.full_tensor(model[0].weight), "mismatched"),
    ):
        with pytest.raises(RankError, match=f"(?s){words}.*only on rank 0"):
            second() if rank() else first()


@pytest.mark.parametrize("transport", ["auto", "torch"])
def test_two_threads_are_right_or_refused(transport):
    def run():
        pg, x, seen = spectp.ProcessGroup(transport=transport), torch.ones(2, 6), Counter()
        pairs = [mlp_pair(pg=pg) for _ in range(2)]

        def work(model, plain, times):
            try:
                for _ in range(times):
                    seen[torch.allclose(model(x), plain(x), atol=1e-5)] += 1
            except RankError as error:
                seen["refused" if "thread" in str(error) else str(error)] += 1

        def start(*args):
            (thread := threading.Thread(target=work, args=args)).start()
            return thread

        for pair in pairs:  # one after the other is fine
            start(*pair, 2).join()
        assert seen == {True: 4}
        for thread in [start(*pair, 300) for pair in pairs]:
            thread.join()
        return set(seen)

    torch.manual_seed(0)
    assert spectp.spawn(run, 2, timeout=200) == [{True, "refused"}] * 2


def test_a_pass_that_another_thread_has_overtaken_is_refused():
    def run():
        (model, _), (other, _) = mlp_pair(), mlp_pair()
        x = torch.ones(2, 6, requires_grad=True)
        loss = model(x).sum()
        (thread := threading.Thread(target=other, args=(x,))).start()
        thread.join()
        spectp.full_tensor(model[0].weight)  # no part of a pass
        with pytest.raises(RankError, match="two threads"):
            loss.backward()

    spectp.spawn(run, 2, timeout=200)

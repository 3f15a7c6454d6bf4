"""Nothing that is remembered outlives a write to its source, however that was made."""

import copy

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_close, kinds, mlp, on_ranks, rank, shard, staged, with_twin
from torch import nn

import spectp
from spectp import zero


def fused(tensor):
    settings = dict(weight_decay=0, momentum=0, lr=1, dampening=0, nesterov=False, maximize=False)
    torch._fused_sgd_([tensor], [torch.ones_like(tensor)], [], is_first_step=True, **settings)


def assign_data(tensor):
    tensor.data = tensor.data * 2


def assign_items(tensor):
    tensor[1:] = 0.5


WRITES = {
    "in place": lambda t: t.mul_(2),
    "view": lambda t: t.transpose(0, 1).mul_(2),
    "row": lambda t: t[0].zero_(),
    "items": assign_items,
    "detached": lambda t: t.detach().add_(1),
    ".data": lambda t: t.data.add_(1),
    ".data =": assign_data,
    "out=": lambda t: torch.mul(t.detach().clone(), 2, out=t.detach()),
    "foreach": lambda t: torch._foreach_mul_([t], 2),
    "fused": fused,
    "local": lambda t: spectp.local_tensor(t).mul_(2),
    "local .data": lambda t: spectp.local_tensor(t).data.mul_(2),
    "local numpy": lambda t: spectp.local_tensor(t).detach().numpy().fill(0.25),
}


class Twice(nn.Module):
    """Uses a weight, lets `write` change it, and uses it again."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(6, 6)

    def forward(self, x, write):
        x = self.layer(x)
        with torch.no_grad():
            write(self.layer.weight)
        return self.layer(x)


@pytest.mark.parametrize("transport", ["auto", "torch"])
@on_ranks(2)
def test_gathered_weights(transport):
    pg, x = spectp.ProcessGroup(1, transport=transport), torch.randn(2, 6) + rank()
    for name, write in WRITES.items():
        plain = Twice()
        model = zero.ShardedModel(copy.deepcopy(plain), pg)
        for _ in range(2):
            torch.testing.assert_close(model(x, write), plain(x, write), msg=name)
        for net in (model, plain):  # and between passes
            with torch.no_grad():
                write(net.layer.weight)
        torch.testing.assert_close(model(x, id), plain(x, id), msg=name)
        model.load_state_dict((plain := Twice()).state_dict())
        torch.testing.assert_close(model(x, id), plain(x, id), msg=name)


@on_ranks(2)
def test_gathered_activations():
    layer, plain = with_twin(nn.Linear(6, 8), mode="col", plan={"weight": "col"})
    leaf = torch.randn(4, 6, requires_grad=True)
    for name, write in WRITES.items():
        x, whole = shard(leaf, 0) * 1, leaf * 1
        with spectp.record_collectives() as records:
            layer(x), layer(x)
        assert kinds(records) == ["all_gather"]  # so there is a copy that could go stale
        with torch.no_grad():
            write(x), write(whole)
        torch.testing.assert_close(spectp.full_tensor(layer(x)), plain(whole), msg=name)


@on_ranks(2)
def test_an_input_that_is_repointed():
    weight, leaf = torch.randn(8, 6), torch.randn(6, 6, requires_grad=True)
    layer, _ = with_twin(nn.Linear(6, 8, bias=False), mode="col")
    layer.load_state_dict({"weight": weight})
    layer.forward(x := leaf * 1)
    for change in (lambda t: t.t(), lambda t: t[:3], lambda t: t + 1):
        x.data = change(x.data)
        assert_close(layer.forward(x), F.linear(x, weight))


@pytest.mark.parametrize("stage", [1, 2])
@on_ranks(2)
def test_the_optimizer_s_slices(stage):
    plain, x = mlp(6, 6), torch.ones(2, 6)
    model, optimizer = staged(copy.deepcopy(plain), stage, torch.optim.SGD, lr=0.1)
    reference = torch.optim.SGD(plain.parameters(), lr=0.1)
    for write in (*WRITES.values(), lambda t: setattr(t, "data", t.data.t())):
        for net, stepper in ((model, optimizer), (plain, reference)):
            with torch.no_grad():
                write(next(net.parameters()))
            net(x).sin().sum().backward()
            stepper.step()
            stepper.zero_grad()
        assert_close(model(x), plain(x))

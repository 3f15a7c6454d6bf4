"""Checkpoints of several optimizers, of master copies, and of state in other tensor classes."""

import pytest
import torch
from helpers import TESTS, assert_same_weights, assert_sharded, mlp, on_ranks
from torchao.optim import AdamW4bit, AdamW8bit

import spectp
from spectp import checkpoint

LAYOUTS = {"plain": None, "tensor": {"mode": "col"}, "zero3": {"zero_stage": 3}}


def placed(layout, seed, *sizes):
    torch.manual_seed(seed)
    model = mlp(*sizes)
    if LAYOUTS[layout] is not None:
        spectp.init_module(model, **LAYOUTS[layout])
        assert_sharded(model)
    return model


class WithMasters:
    def __init__(self, layout, seed):
        self.model = model = placed(layout, seed)
        self.masters = {p: p.detach().clone().requires_grad_() for p in model[0].parameters()}
        self.optimizers = [
            torch.optim.Adam(self.masters.values(), 0.01, eps=1e-3),
            torch.optim.SGD(model[2].parameters(), 0.1, momentum=0.9),
        ]

    def step(self):
        self.model(torch.linspace(-1, 1, 12).view(2, 6)).square().mean().backward()
        for parameter, master in self.masters.items():
            master.grad = parameter.grad
        for optimizer in self.optimizers:
            optimizer.step()
        with torch.no_grad():
            for parameter, master in self.masters.items():
                parameter.copy_(master)
        self.model.zero_grad()
        return self


@pytest.mark.parametrize(("saved", "loaded"), [("tensor", "zero3"), ("zero3", "plain")])
@on_ranks(2)
def test_two_optimizers_and_master_copies_resume_on_another_layout(saved, loaded, tmp_path):
    first, second = WithMasters(saved, 0).step(), WithMasters(loaded, 1)
    checkpoint.save(tmp_path, first.model, first.optimizers)
    summary = checkpoint.inspect(tmp_path)
    assert (summary["version"], summary["optimizer"]) == (4, "Adam, SGD")
    with pytest.raises(checkpoint.CheckpointError, match="of Adam and SGD, not of SGD and Adam"):
        checkpoint.load(tmp_path, second.model, second.optimizers[::-1])
    checkpoint.load(tmp_path, second.model, second.optimizers)
    assert_same_weights(second.step().model, WithMasters("plain", 0).step().step().model)


@on_ranks(2)
def test_the_pinned_checkpoint_of_format_3_opens():
    """It was saved on two tensor ranks, after one step of `WithMasters("tensor", 0)`."""
    run = WithMasters("zero3", 1)
    checkpoint.load(TESTS / "fixtures" / "checkpoint-3", run.model, run.optimizers)
    assert_same_weights(run.step().model, WithMasters("plain", 0).step().step().model)


@pytest.mark.parametrize(("kind", "layout"), [(AdamW8bit, "tensor"), (AdamW4bit, "zero3")])
@on_ranks(2)
def test_quantised_optimizer_state_resumes_bit_for_bit(kind, layout, tmp_path):
    def step(model, optimizer):
        model(torch.linspace(-1, 1, 128).view(2, 64)).square().mean().backward()
        with torch.compiler.set_stance("force_eager"):
            optimizer.step()
        optimizer.zero_grad()

    runs = [
        (model, kind(model.parameters())) for model in (placed(layout, s, 64, 64) for s in (0, 1))
    ]
    step(*runs[0])
    checkpoint.save(tmp_path, *runs[0])
    checkpoint.load(tmp_path, *runs[1])
    for model, optimizer in runs:
        step(model, optimizer)
        assert type(optimizer.state[model[0].weight]["exp_avg"]).__name__.startswith("OptimState")
    assert_same_weights(runs[1][0], runs[0][0], tolerance=0, floor=0)

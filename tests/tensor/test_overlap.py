"""Backward's all-reduces on the tensor axis, which run beside the weights' gradients."""

import contextlib
import copy
from unittest import mock

import pytest
import tiny_models
import torch
from helpers import assert_close, assert_same_gradients, assert_sharded, each, mlp, on_ranks, world

import spectp
from spectp import zero
from spectp.comm.axis import Axis
from spectp.ops import linear
from spectp.tensor import overlap
from spectp.tensor.keys import RECIPES


@contextlib.contextmanager
def logged():
    """Lets small tensors overlap too, and yields what backward does, in order."""
    log, start, gradients = [], Axis.start_all_reduce, linear._gradients

    def logged_start(axis, *args, **kwargs):
        wait = start(axis, *args, **kwargs)
        log.append("start")
        return lambda: (log.append("wait"), wait())[1]

    def logged_gradients(mm, grad, x, weight, wanted, *rest):
        log.append("weight" if wanted[1] else "input")
        return gradients(mm, grad, x, weight, wanted, *rest)

    RECIPES.clear()
    with (
        mock.patch.object(overlap, "_LEAST_ELEMENTS", 0),
        mock.patch.object(Axis, "start_all_reduce", logged_start),
        mock.patch.object(linear, "_gradients", logged_gradients),
    ):
        yield log
    RECIPES.clear()


def split_copy(plain, tp=None, **options):
    pg = spectp.ProcessGroup(tp or world(), transport="torch")
    spectp.init_module(model := copy.deepcopy(plain), pg=pg, **options)
    return model, pg


@pytest.mark.parametrize("autocast", [False, True])
@on_ranks(2)
def test_the_weights_gradients_come_between_start_and_wait(autocast):
    plain, x = mlp(), torch.randn(5, 6, requires_grad=True)
    with logged() as log:
        model, _ = split_copy(plain, example_inputs=x.detach())
        with torch.autocast("cpu", enabled=autocast):
            loss, wanted = model(x * 1).square().sum(), plain(x).square().sum()
        log.clear()
        loss.backward()
    assert log == ["input", "input", "start", "weight", "weight", "wait"]
    found, x.grad = x.grad, None
    wanted.backward()
    assert_close(found, x.grad, 3e-2 if autocast else 1e-4)
    assert_same_gradients(model, plain, tolerance=3e-2 if autocast else 1e-4)
    assert_sharded(model)


@each("way", ["checkpointed", "zero", "reentrant", "frozen"], swept=["reentrant", "frozen"])
@on_ranks(4)
def test_a_language_model_gets_one_process_s_gradients(way):
    plain, batch = tiny_models.build("LlamaForCausalLM"), tiny_models.text_batch()
    for parameter in list(plain.parameters())[1::3] if way == "frozen" else ():
        parameter.requires_grad_(False)
    with logged() as log:
        model, pg = split_copy(plain, tp=2)
        if way in ("checkpointed", "reentrant"):
            model.train().gradient_checkpointing_enable({"use_reentrant": way == "reentrant"})
        wrapped = zero.ShardedModel(model, pg) if way == "zero" else model
        for one in (wrapped, plain) * 2:
            one(**batch, use_cache=False).loss.backward()
    assert "start weight" in " ".join(log)
    assert_same_gradients(model, plain)


@on_ranks(2)
def test_hooks_some_gradients_and_second_derivatives():
    plain, x = mlp(), torch.randn(5, 6, requires_grad=True)

    def derivatives(model):
        seen, hidden = [], x * 2
        hidden.register_hook(lambda grad: seen.append(grad.detach().clone()))
        loss = model(hidden).relu_().square().sum()
        of_x = torch.autograd.grad(loss, x, retain_graph=True)
        of_weight = torch.autograd.grad(loss, model[0].weight, retain_graph=True)
        first = torch.autograd.grad(loss, [x, model[2].weight], create_graph=True)
        second = torch.autograd.grad(sum(g.square().sum() for g in first), [x, model[0].weight])
        return [*of_x, *of_weight, *first, *second, *seen]

    with logged() as log:
        found = derivatives(split_copy(plain, example_inputs=x.detach())[0])
    assert "start" in log
    for ours, theirs in zip(found, derivatives(plain), strict=True):
        assert_close(ours, theirs)

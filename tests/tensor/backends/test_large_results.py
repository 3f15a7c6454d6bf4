"""Large shards live in blocks that are used again. Here, small ones count as large."""

import ctypes
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    assert_close,
    assert_same_gradients,
    assert_same_weights,
    assert_sharded,
    mlp,
    on_ranks,
    shard,
    with_twin,
)
from torch import nn

import spectp
from spectp.tensor.backends import cpu_kernels as kernels
from spectp.tensor.backends import cpu_memory as large_results
from spectp.tensor.backends.cpu_trials import Choice
from spectp.tensor.keys import RECIPES


def forget():
    for memo in (RECIPES, large_results._idle):
        memo.clear()


@contextmanager
def all_large():
    forget()
    with (
        mock.patch.object(large_results, "_LEAST_BYTES", 1),
        mock.patch.object(kernels, "_choice", Choice()),
    ):
        yield
    forget()


def in_a_block(tensor):
    return not spectp.local_tensor(tensor.detach()).untyped_storage().resizable()


def tied_pair(bias):
    table, head = nn.Embedding(3301, 8, padding_idx=2), nn.Linear(8, 3301, bias=bias)
    head.weight = table.weight
    plain = nn.Sequential(table, nn.Tanh(), head)
    return with_twin(plain, example_inputs=torch.zeros(2, 3, dtype=torch.int64))


def test_a_block_is_used_again_only_when_nothing_refers_to_it():
    forget()
    first = large_results.empty((4, 8), torch.float32, (1, 4)).fill_(1)
    address, row = first.data_ptr(), first[1].numpy()
    assert first.stride() == (1, 4)
    del first
    second = large_results.empty((32,), torch.float32).zero_()
    assert second.data_ptr() != address and row.sum() == 8
    del row
    third = large_results.empty((3, 4), torch.float64)
    assert third.data_ptr() == address and third.untyped_storage().nbytes() == 96


def test_idle_blocks_are_few_and_small():
    forget()
    large_results.empty((129 << 20,), torch.uint8)
    assert not large_results._idle
    held = [large_results.empty((64,), torch.uint8) for _ in range(9)]
    del held
    assert len(large_results._idle) == 3


@pytest.mark.parametrize("bias", [False, True])
@on_ranks(2, 3)
def test_training_in_used_blocks_gives_one_process_s_numbers(bias):
    with all_large():
        models = model, plain = tied_pair(bias)
        assert_sharded(model)
        optimizers = [torch.optim.AdamW(one.parameters(), eps=1e-3) for one in models]
        for _ in range(3):
            ids = torch.cat([torch.randint(3301, (2, 5)), torch.tensor([[2, 7], [7, 3300]])], 1)
            logits = [one(ids) for one in models]
            for one, optimizer in zip(logits, optimizers, strict=True):
                optimizer.zero_grad()
                F.cross_entropy(one.flatten(0, 1), ids.flip(1).flatten()).backward()
                optimizer.step()
            assert in_a_block(logits[0])
            assert_close(*logits)
            assert_same_gradients(model, plain)
            assert_same_weights(model, plain)
        assert in_a_block(model[0].weight.grad)


@on_ranks(2)
def test_second_derivatives_and_autocast_pass_through():
    with all_large():
        models, ids = tied_pair(bias=True), torch.tensor([[2, 7, 3300]])
        for model in models:
            loss = F.cross_entropy(model(ids)[0], ids[0].flip(0))
            (grad,) = torch.autograd.grad(loss, model[0].weight, create_graph=True)
            grad.square().sum().backward()
        assert_same_gradients(*models)
        for model in models:
            model.zero_grad()
            with torch.autocast("cpu"):
                F.cross_entropy(model(ids)[0], ids[0].flip(0)).backward()
        assert_same_gradients(*models, tolerance=2e-2)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@on_ranks(2)
def test_pointwise_results_keep_their_values_dtypes_and_strides(mode):
    whole = torch.rand(6, 5)
    ops = (torch.sqrt, F.silu, lambda t: t.t() / 3, lambda t: t.half() * whole[0].double())
    with all_large(), mode():
        sharded = shard(whole, 0)
        rounds = [[op(sharded) for op in ops] for _ in range(3)]
        for op, result in zip(ops * 3, [one for row in rounds for one in row], strict=True):
            assert (result.dtype, result.stride()) == (op(whole).dtype, op(whole).stride())
            assert_close(result, op(whole))
        assert all(map(in_a_block, rounds[-1]))


@on_ranks(2)
def test_weights_share_a_block_and_give_their_pages_back():
    model, plain = with_twin(mlp(256, 512), example_inputs=torch.ones(1, 256))
    first, second = (spectp.local_tensor(layer.weight) for layer in model[::2])
    assert in_a_block(first) and first.untyped_storage().nbytes() == first.nbytes
    address, size = first.data_ptr(), first.nbytes
    assert second.data_ptr() == address + size
    del first
    model[0].double()
    assert not any(ctypes.string_at(address, size))
    assert_close(model[2].weight, plain[2].weight)

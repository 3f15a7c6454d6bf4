"""Hooks that offload or pack activations store a rank's shard, and never a gathered weight."""

from unittest import mock

import pytest
import tiny_models
import torch
from helpers import assert_same_gradients, each, on_ranks, staged, with_twin

import spectp
from spectp.tensor.saved_tensors import Hooks
from spectp.tensor.wrapper import stored


def offloading(pin_memory):
    """torch's hooks, and what they have stored."""
    hooks, packed = torch.autograd.graph.save_on_cpu(pin_memory), []
    stock = hooks.pack_hook

    def pack(tensor):
        packed.append(found := stock(tensor))
        return found

    hooks.pack_hook = pack
    return hooks, packed


def as_bytes():
    """Hooks that work on raw memory, as TRL's do."""

    def pack(tensor):
        packed.append(found := (tensor.shape, torch.from_numpy(tensor.detach().numpy().copy())))
        return found

    packed, hooks = [], Hooks(pack, lambda found: found[1], on_shards=True)
    return torch.autograd.graph.saved_tensors_hooks(hooks.pack, hooks.unpack), packed


def copying():
    """What `save_on_cpu(pin_memory=True)` does where there is a GPU."""

    def pack(tensor):
        copy = torch.empty(tensor.size(), dtype=tensor.dtype)
        copy.copy_(tensor)
        packed.append((None, copy))
        return copy

    packed = []
    return torch.autograd.graph.saved_tensors_hooks(pack, lambda copy: copy), packed


HOOKS = {"save_on_cpu": lambda: offloading(False), "pinned": copying, "raw": as_bytes}


@each("stage", [None, 3], swept=[None])
@pytest.mark.parametrize("name", HOOKS)
@on_ranks(2)
def test_a_rank_stores_its_shard(name, stage):
    built = tiny_models.build("LlamaForCausalLM", num_hidden_layers=1, use_cache=False)
    inner, plain = with_twin(built, pg=spectp.ProcessGroup(cp_degree=2))
    model = inner if stage is None else staged(inner, stage)[0]
    ids, sizes = tiny_models.text_batch(1, 200)["input_ids"], []
    for net in (model, plain):
        hooks, packed = HOOKS[name]()
        with hooks:
            loss = net(ids, labels=ids).loss
        sizes.append(sum(stored(one[1]).nbytes for one in packed))
        loss.backward()
    assert_same_gradients(inner, plain)
    assert 0.3 < sizes[0] / sizes[1] < (0.6 if stage is None else 0.5)


@on_ranks(2)
def test_transformers_offloads_the_inputs_of_checkpointed_blocks():
    model, plain = with_twin(
        tiny_models.build("LlamaForCausalLM", num_hidden_layers=1),
        pg=spectp.ProcessGroup(cp_degree=2),
    )
    model.gradient_checkpointing_enable(offload=True)
    no_pinning = mock.patch("torch.cpu.is_available", lambda: False)  # it needs a GPU
    with no_pinning, spectp.record_fallbacks() as fallbacks:
        for net in (model, plain):
            net(**tiny_models.text_batch(2, 12)).loss.backward()
    assert_same_gradients(model, plain)
    assert not fallbacks

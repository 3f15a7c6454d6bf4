"""Checks that need to see, or to set, what only the simulated device shows."""

import copy
import tempfile
from unittest import mock

import simulated
import torch
from checks import (
    Model,
    adam,
    assert_same,
    assert_split,
    batch,
    check,
    our_waits,
    pair,
    split,
    step,
)
from torch import nn

import spectp
from spectp import devices, zero


@check("the simulation itself")
def simulation(device):
    ones = torch.ones(2, device=device)
    simulated.waits.clear()
    ones.sum().item(), ones.cpu(), ones[ones > 0], torch.ones(2).to(device)
    assert len(simulated.waits) >= 4, simulated.waits
    try:
        ones + torch.ones(2)
    except RuntimeError as error:
        assert "device" in str(error)
    else:
        raise AssertionError("it mixes devices")


@check("each rank takes its own device")
def choice(device):
    second = mock.patch.multiple(simulated.module, device_count=lambda: 2, current_device=lambda: 1)
    model = nn.Linear(2, 2).to(device)  # as `.cuda()` does, before the rank has its device
    with second, mock.patch.object(model, "to") as move:
        devices.choose(5)  # the script has picked one already
        assert simulated.chosen == [0]
        devices.match_module(model)
    move.assert_called_once_with(torch.device("sim", 1))
    with mock.patch.object(simulated.module, "device_count", lambda: 2):
        devices.choose(5)
    assert simulated.chosen.pop() == 1


@check("copies that drift")
def drift(device):
    def add_own(tensor):
        return tensor.add_(pg.rank())

    pg, x = spectp.ProcessGroup(1), torch.ones(2, 4, device=device)
    edits = {
        "changed their gradients in place": lambda model: add_own(model.weight.grad),
        "written different values": lambda model: add_own(model.weight.data),
    }
    for words, edit in edits.items():
        spectp.init_module(model := nn.Linear(4, 4).to(device), pg=pg)
        optimizer = adam(model.parameters())
        try:
            for _ in range(3):
                model(x).sum().backward(), edit(model), optimizer.step()
        except spectp.RankError as error:
            assert words in str(error), error
        else:
            raise AssertionError(words)


@check("side streams")
def streams(device):
    side, model = simulated.Stream(), zero.ShardedModel(nn.Linear(4, 4).to(device))

    def on_two_streams(x):
        first = nn.functional.linear(x, model.weight)
        with simulated.module.stream(side):
            return first + nn.functional.linear(x, model.weight)

    model.module.forward = on_two_streams
    model(torch.ones(2, 4, device=device))
    assert side.awaited and side.recorded
    with simulated.module.stream(side):
        model.weight.record_stream(side)
    assert side.recorded[-1] == spectp.local_tensor(model.weight).untyped_storage().data_ptr()


@check("a decoding graph has only torch's ops")
@torch.no_grad()
def graph(device):
    from torch._dynamo.backends.common import aot_autograd

    def note(graph, _):
        ops.extend(
            node.args[1] if "with_effects" in str(node.target) else node.target
            for node in graph.graph.nodes
        )
        return graph

    ops, plain, ids = [], Model(layers=1).to(device), batch(device, 1, 1)
    torch.compiler.reset()
    eager = split(copy.deepcopy(plain))
    model = torch.compile(
        lambda ids: eager(ids), fullgraph=True, backend=aot_autograd(fw_compiler=note)
    )
    torch.testing.assert_close(model(ids), plain(ids))
    (ours,) = {op for op in ops if getattr(op, "namespace", "") == "spectp"}
    assert ours is torch.ops.spectp.begin_pass.default
    assert sum("wait_tensor" in str(op) for op in ops) == 4
    silence = mock.patch.object(spectp.comm.axis.Axis, "exchange", side_effect=AssertionError)
    with mock.patch.object(simulated.module, "is_capturing", True), silence:
        model(ids)


@check("ranks that share a device")
def sharing(device):
    world = spectp.comm.world.World.current()
    with mock.patch.object(world, "backend", "gloo"):
        pg = spectp.ProcessGroup()
        assert not pg.device_groups()
        (model, plain), ids = pair(device, pg=pg, sequence_parallel=True), batch(device)
        for net in (model, plain):
            step(net, adam(net.parameters()), ids)
    assert_same(model, plain)


@check("transformers: loading and generating")
def pretrained(device):
    import tiny_models

    plain, ids = tiny_models.build("LlamaForCausalLM").eval(), batch(device, 2, 4)
    with tempfile.TemporaryDirectory() as folder:
        everyone = spectp.ProcessGroup().everyone
        plain.save_pretrained(folder)
        model = spectp.hf.from_pretrained(everyone.exchange_json("", folder)[0], device=device)
        everyone.exchange("the end of reading", b"")
    assert_same(model, plain.to(device), 0)
    assert_split(model)
    model(ids)
    with our_waits(device) as waits:
        tokens = model.generate(
            ids, max_new_tokens=3, cache_implementation="static", disable_compile=True
        )
        model(ids, attention_mask=torch.ones_like(ids), labels=ids).loss.backward()
    assert torch.equal(tokens, plain.generate(ids, max_new_tokens=3))
    assert not waits, waits

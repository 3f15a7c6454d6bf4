"""Checks that need to see, or to set, what only the simulated device shows."""

import copy
import signal
import tempfile
import time
import warnings
from contextlib import contextmanager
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
    compiled,
    our_waits,
    pair,
    raises,
    shared_folder,
    split,
    step,
)
from torch import nn
from training_checks import capturing

import spectp
from spectp import devices, zero
from spectp.tensor import offload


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


@check("offload: gradients leave on one stream, during backward")
def downloads(device):
    model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(4))).to(device)
    spectp.init_module(model, zero_stage=3, offload=True)
    stream, under_way = offload._download_stream(model[0].weight.device), []
    for _ in range(3):
        x = torch.ones(1, 512, device=device, requires_grad=True)
        x.register_hook(lambda _: under_way.append(len(stream.copies)))
        with mock.patch("spectp.zero.reducer.BUCKET_ELEMENTS", 0), our_waits(device) as waits:
            model(x).sum().backward()
        assert not stream.copies and spectp.local_tensor(model[0].weight.grad).is_pinned()
        model.zero_grad()
    assert all(under_way) and waits == ["an event"], (under_way, waits)


@check("NCCL connects before the model takes memory", is_fatal=True)
def communicators(device):
    simulated.collectives.clear()
    split(Model().to(device))
    assert simulated.collectives[:1] == ["allreduce_"]


@check("the devices' problem is named", is_fatal=True, ranks=2)
def device_problem(device):
    store, own = torch.distributed.group.WORLD.get_group_store(), torch.distributed.get_rank()
    for identities, words in {
        ("a", "b"): None,
        ("a", "a"): "rank 0 and rank 1 share a GPU",
        ("a", None): "rank 1 sees no GPU",
    }.items():
        with mock.patch.object(devices, "identity", return_value=identities[own]):
            met = spectp.comm.rendezvous.meet(store, own, 2)
        assert met.device_problem == words and (met.backend == "gloo") == bool(words)
    world = spectp.comm.world.World.current()
    with mock.patch.multiple(world, backend="gloo", _device_problem=words):
        axis = spectp.ProcessGroup(timeout=99).everyone
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            axis.all_reduce(torch.ones(2, device=device))
    assert [words in str(one.message) for one in caught] == [True]
    with raises(spectp.ShardError, "cannot capture"), capturing(device):
        axis.all_reduce(torch.ones(2, device=device))


@contextmanager
def queueing():
    """Like NCCL's, an all-reduce then returns at once, whether or not the others come."""
    with mock.patch("torch.distributed.all_reduce"):
        yield


@check("different calls end a hang", is_fatal=True, ranks=2)
def hang(device):
    """Only the first rank reads a tensor, and would wait for its device forever."""
    (model, _), ids = pair(device), batch(device)
    axis, watchdog = spectp.ProcessGroup().everyone, spectp.comm.world.World.current().watchdog
    with raises(spectp.RankError, "rank 0: all_reduce.*rank 1: the start of a forward pass"):
        if axis.rank == 0:
            with queueing():
                axis.all_reduce(torch.ones(2, device=device))
            while not watchdog.has_failure(()):
                time.sleep(0.05)
            watchdog.raise_failure("reading a result")
        model(ids)


@check("a signal's handler cannot save beside a waiting device", is_fatal=True, ranks=2)
def handler(device):
    (model, _), folder = pair(device), shared_folder()
    if (axis := spectp.ProcessGroup().everyone).rank:
        with queueing():
            axis.all_reduce(torch.ones(2, device=device))
    signal.signal(signal.SIGUSR1, lambda *_: spectp.checkpoint.save(folder, model))
    with raises(spectp.RankError, "Use spectp.StopSignals"):
        signal.raise_signal(signal.SIGUSR1)


@check("compiled on some ranks only", is_fatal=True, ranks=2)
@torch.no_grad()
def partly_compiled(device):
    plain, x = nn.Linear(8, 8).to(device), torch.ones(2, 8, device=device)
    spectp.init_module(model := copy.deepcopy(plain), mode="row")
    run = compiled(model, device) if torch.distributed.get_rank() else model
    for _ in range(3):
        torch.testing.assert_close(run(x), plain(x))


@check("compiled collectives stay out of CUDA graphs")
def partitions(device):
    from torch._inductor import config

    spectp.init_module(model := nn.Linear(8, 8).to(device), mode="row")
    with config.patch(custom_should_partition_ops=[]):
        compiled(model, device)(torch.ones(2, 8, device=device))
        assert config.custom_should_partition_ops == ["spectp::sum", "spectp::collective"]

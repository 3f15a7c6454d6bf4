"""Checks of what a long training job meets: fused kernels, experts, mistakes and signals."""

import copy
import os
import signal
from contextlib import contextmanager
from unittest import mock

import expert_models
import torch
import torch.nn.functional as F
from checks import (
    Model,
    adam,
    assert_equal_everywhere,
    assert_same,
    batch,
    check,
    our_waits,
    pair,
    raises,
    shared_folder,
    split,
    step,
)
from helpers import assert_close, assert_same_gradients, rank, shard
from torch import nn

import spectp
from spectp import checkpoint
from spectp.ops.fused_head import FusedHead


@check("fused AdamW, with empty shards", ranks=2)
def fused_adamw(device):
    plain = nn.ParameterList(torch.randn(shape) for shape in ((3, 4), (4, 3), (2, 3, 4))).to(device)
    specs = (spectp.ShardSpec([dim], [2], sizes=[[3, 0]]) for dim in (0, 1, 1))
    model = nn.ParameterList(
        spectp.SpecParameter(shard(*one)) for one in zip(plain, specs, strict=True)
    )
    for net in (model, plain):
        optimizer = torch.optim.AdamW(net.parameters(), fused=True)
        for _ in range(2):
            x = torch.ones(2, 4, device=device)
            (F.linear(F.linear(x, net[0]), net[1]) @ net[2].mT).square().sum().backward()
            optimizer.step(), optimizer.zero_grad()
    assert not rank() or not any(spectp.local_tensor(p).numel() for p in model)
    assert_same(model, plain, 1e-5)


@check("the fused loss")
def fused_loss(device):
    """Through what torch's and TRL's functions both lead to, since older torch has neither."""
    x, weight = (torch.randn(shape).to(device).requires_grad_() for shape in ((48, 16), (101, 16)))
    ours, target = (x.detach().requires_grad_(), shard(weight, 0)), batch(device).flatten()
    with our_waits(device) as waits:
        found = FusedHead(*ours, None, target, []).per_token()
        (loss := (found.log_sum - found.picked).mean()).backward()
    (expected := F.cross_entropy(F.linear(x, weight), target)).backward()
    for one, other in ((loss, expected), (ours[0].grad, x.grad), (ours[1].grad, weight.grad)):
        assert_close(one, other, 1e-3)
    assert len(spectp.local_tensor(ours[1].grad)) < 101 and not waits, waits


@check("expert ranks, with ZeRO-3", expert_models.Looped, 3, ranks=4)
@check("expert ranks", expert_models.Listed, 0, ranks=2)
def experts(kind, stage, device):
    plain, pg = expert_models.Model(kind, layers=1).to(device), spectp.ProcessGroup(ep_degree=2)
    spectp.init_module(model := copy.deepcopy(plain), pg=pg, zero_stage=stage)
    assert len(spectp.local_tensor(model.blocks[0].experts.up)) < 5
    rows = [expert_models.tokens(one).to(device) for one in range(pg.dp_world_size())]
    model(rows[pg.dp_local_rank()]).square().mean().backward()
    plain(torch.cat(rows)).square().mean().backward()
    assert_same_gradients(model, plain, tolerance=1e-3)


@check("ZeRO-3 with uneven shares", ranks=3)
def uneven_shares(device):
    plain, x = nn.Linear(517, 517).to(device), torch.randn(3, 517).to(device)
    spectp.init_module(model := copy.deepcopy(plain), zero_stage=3)
    assert len(spectp.local_tensor(model.weight)) == (173, 172, 172)[rank()]
    with mock.patch(
        "torch.distributed.all_to_all_single", wraps=torch.distributed.all_to_all_single
    ) as sends:
        model(x[rank()]).square().mean().backward()
        whole = spectp.full_tensor(model.weight)
    plain(x).square().mean().backward()
    assert_same_gradients(model, plain, tolerance=1e-3)
    assert torch.equal(whole, plain.weight)
    assert not (sends.called and spectp.ProcessGroup().device_groups()), "pair by pair"


@contextmanager
def capturing(device):
    """Yields a function that replays what was captured."""
    if device.type == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
            yield graph.replay
    else:
        import simulated

        with mock.patch.object(simulated.module, "is_capturing", True):
            yield bool


@check("dropout in a CUDA graph", kinds=("cuda", "sim"), is_fatal=True)
@torch.no_grad()
def captured_dropout(device):
    model, ids = split(Model(layers=1, dropout=0.5).to(device)), batch(device)
    first = model(ids)
    if not spectp.ProcessGroup().device_groups():
        with raises(spectp.ShardError, "cannot capture.*share a GPU"), capturing(device):
            model(ids)
        return "refused"
    with capturing(device) as replay:
        logits = model(ids)
    replay()
    assert logits.isfinite().all() and not torch.equal(logits, first)
    assert_equal_everywhere(logits)
    assert_equal_everywhere(torch.rand(9, device=device))


@check("different calls are noticed before an export", checkpoint.export, is_fatal=True, ranks=2)
@check("different calls are noticed", checkpoint.save, is_fatal=True, ranks=2)
def different_calls(save, device):
    """Both calls move as many bytes, so NCCL pairs them up and gives wrong numbers."""
    (model, _), folder = pair(device), shared_folder()
    tensors = [shard(torch.ones(shape, device=device), 0) for shape in ((4, 6), (6, 4))]
    with raises(spectp.RankError, r"rank 0: all_gather.*\[4, 6\].*rank 1: all_gather.*\[6, 4\]"):
        with our_waits(device) as waits:
            spectp.full_tensor(tensors[rank()])
        assert not waits, waits
        save(folder, model)
    assert not os.listdir(folder)


@check("different inputs are noticed before a save", is_fatal=True)
def different_inputs(device):
    (model, _), ids, folder = pair(device), batch(device), shared_folder()
    model(ids)
    with raises(spectp.RankError, "different inputs"):
        model(ids.roll(rank(), 0))
        checkpoint.save(folder, model)
    assert not os.listdir(folder)


@check("a signal during backward stops all ranks")
def stop_signals(device):
    (model, _), folder = pair(device), shared_folder()
    optimizer, steps = adam(model.parameters()), 0

    def send(grad):
        if steps == 1 and rank() == 1:
            os.kill(os.getpid(), signal.SIGTERM)

    model.blocks[0].norms[0].weight.register_hook(send)
    with spectp.StopSignals() as stop:
        while steps < 5 and not stop.received():
            step(model, optimizer, batch(device))
            steps += 1
    checkpoint.save(folder, model, optimizer, extra=steps)
    resumed = Model().to(device)
    assert checkpoint.load(folder, resumed) == 2
    assert_same(model, resumed, 0)


@check("a signal's handler saves between steps")
def handler_between_steps(device):
    (model, _), folder = pair(device), shared_folder()
    step(model, adam(model.parameters()), batch(device))
    earlier = signal.signal(signal.SIGUSR1, lambda *_: checkpoint.save(folder, model))
    signal.raise_signal(signal.SIGUSR1)
    signal.signal(signal.SIGUSR1, earlier)
    checkpoint.load(folder, resumed := Model().to(device))
    assert_same(model, resumed, 0)


@check("a signal's handler cannot save in backward", kinds=("cuda", "sim"), is_fatal=True, ranks=2)
def handler_in_backward(device):
    """The second rank's handler could not run: its main thread waits for the device's."""
    model, folder = nn.Linear(4, 4).to(device), shared_folder()
    spectp.init_module(model, zero_stage=2)
    loss = model(torch.ones(1, 4, device=device)).sum()
    signal.signal(signal.SIGUSR1, lambda *_: checkpoint.save(folder, model))
    with raises(spectp.RankError, "Use spectp.StopSignals"):
        loss.backward() if rank() else signal.raise_signal(signal.SIGUSR1)
    assert not os.listdir(folder)

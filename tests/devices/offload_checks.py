"""Checks of `offload=True`. The oracle is the same layout without it."""

import copy
from contextlib import contextmanager, nullcontext
from functools import partial

import expert_models
import torch
from checks import Model, batch, check, compiled, shared_folder, split
from helpers import rank
from torch import nn

import spectp
from spectp import checkpoint, zero
from spectp.comm.buckets import BUCKET_ELEMENTS

HALF = torch.bfloat16
WITH_MEMORY = "cuda", "sim"


def assert_on_host(model, optimizer, device):
    state = [t for one in optimizer.state.values() for t in one.values() if t.ndim]
    for tensor in (*model.parameters(), *state):
        shard = spectp.local_tensor(tensor)
        assert tensor.device.type == device.type and shard.is_cpu
        assert device.type == "cpu" or shard.is_pinned() or not shard.numel()


def assert_equal(model, other, device, tolerance=1e-4):
    """A GPU's optimizer rounds otherwise than the CPU's, and in bfloat16 that grows."""
    for pair in zip(model.parameters(), other.parameters(), strict=True):
        bound = tolerance if device.type == "cuda" else 1e-6
        torch.testing.assert_close(*map(spectp.full_tensor, pair), rtol=0, atol=bound)


def train(model, optimizer, pg, device, steps, autocast=False):
    for seed in steps:
        first, second = batch(device, 4, 6, seed + 10 * pg.dp_local_rank()).chunk(2)
        for ids, context in (
            (first, zero.no_sync(model, reduce_scatter=True)),
            (second, nullcontext()),
        ):
            with context:
                with torch.autocast(device.type, HALF, enabled=autocast):
                    loss = model(ids, ids)
                loss.backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        assert norm.device.type == device.type and norm > 0.5
        optimizer.step(), optimizer.zero_grad()


@check("offload: hybrid sharding", {"dp_replicate_degree": 2}, 2, HALF, ranks=4)
@check("offload: context ranks, under autocast", {"cp_degree": 2}, 1, None, autocast=True, ranks=2)
@check("offload: data ranks", {"tp_degree": 1}, 0, None)
@check("offload: ZeRO-2", {"tp_degree": 1}, 2, HALF)
@check("offload: tensor ranks", {}, 0, HALF, fused=None)
@check("offload: ZeRO-3", {"tp_degree": 1}, 3, HALF)
def same_numbers(degrees, stage, dtype, device, fused=True, autocast=False):
    """With accumulation and clipping, and with a checkpoint half way."""
    pg, plain, folder = spectp.ProcessGroup(**degrees), Model(32, 1), shared_folder()

    def build(offload, moves_first=False):
        model = copy.deepcopy(plain).to(device if moves_first else "cpu")
        split(model, pg=pg, zero_stage=stage, compute_dtype=dtype, offload=offload).to(device)
        return model, torch.optim.AdamW(model.parameters(), eps=1e-4, fused=fused)

    run = partial(train, pg=pg, device=device, autocast=autocast)
    run(*(reference := build(False)), steps=range(3))
    run(*(first := build(True, moves_first=True)), steps=range(2))
    assert_on_host(*first, device)
    checkpoint.save(folder, *first)
    checkpoint.load(folder, *(resumed := build(True)))
    assert_on_host(*resumed, device)
    run(*resumed, steps=[2])
    assert_equal(resumed[0], reference[0], device, 2e-3 if dtype or autocast else 1e-4)


@check("offload: reading, writing and copying")
def as_a_tensor(device):
    plain, x = nn.Linear(6, 6).to(device), torch.ones(2, 6, device=device)
    spectp.init_module(model := copy.deepcopy(plain), zero_stage=3, offload=True)
    edits = [
        lambda net: net.weight.data[1].zero_(),
        lambda net: net.weight.data.mul_(2).add_(x[0]),
        lambda net: net.load_state_dict({"bias": torch.arange(6.0)}, strict=False),
        lambda net: setattr(net.weight, "data", torch.eye(6, device=device)),
        lambda net: net.weight.data.copy_(net.weight.data.t() @ net.weight.data + net.bias.data),
        lambda net: net.cpu().double().to(device).float(),
    ]
    for edit in edits:
        edit(model), edit(plain)
        for net in (model, copy.deepcopy(model)):
            assert spectp.local_tensor(net.weight).is_cpu
            torch.testing.assert_close(net(x), plain(x))
            torch.testing.assert_close(net.weight.data.norm(), plain.weight.data.norm())
    assert torch.equal(spectp.full_tensor(model.weight.cpu()), plain.weight.cpu())


@check("offload: with experts", ranks=2)
def experts(device):
    plain, pg, models = (
        expert_models.Model(expert_models.Listed, layers=1),
        spectp.ProcessGroup(ep_degree=2),
        [],
    )
    for offload in (False, True):
        models.append(model := copy.deepcopy(plain).to(device))
        spectp.init_module(model, pg=pg, zero_stage=1, offload=offload)
        optimizer = torch.optim.AdamW(model.parameters(), eps=1e-4)
        for step in range(4):
            model(expert_models.tokens(rank(), step).to(device)).square().mean().backward()
            if step % 2:
                optimizer.step(), optimizer.zero_grad()
    assert_on_host(model, optimizer, device)
    assert_equal(*models, device)


@check("offload: compiled blocks")
def compiled_blocks(device):
    plain, pg, models = Model(32, 1), spectp.ProcessGroup(1), []
    for offload in (False, True):
        models.append(
            model := split(copy.deepcopy(plain).to(device), pg=pg, zero_stage=3, offload=offload)
        )
        model.blocks[0] = compiled(model.blocks[0], device) if offload else model.blocks[0]
        train(model, torch.optim.SGD(model.parameters(), 0.1), pg, device, range(2))
    assert_equal(*models, device)


@contextmanager
def peak_memory(device):
    """Yields a function that tells the most that was held on the device since."""
    if device.type == "cuda":
        x = torch.ones(2, 2, device=device, requires_grad=True)
        (x @ x).sum().backward()  # cuBLAS takes its workspaces, in both threads
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        yield lambda: torch.cuda.max_memory_allocated() - before
    else:
        from simulated import memory

        memory.peak = before = memory.held
        yield lambda: memory.peak - before


@check("offload: memory at stage 3", 3, kinds=WITH_MEMORY, ranks=2)
@check("offload: memory at stage 1", 1, kinds=WITH_MEMORY, ranks=2)
def memory(stage, device):
    """The buckets have their real size, so the model must be large beside them."""
    layers = (nn.Linear(1024, 1024, bias=False) for _ in range(8 * BUCKET_ELEMENTS >> 20))
    with peak_memory(device) as peak:
        spectp.init_module(
            model := nn.Sequential(*layers), zero_stage=stage, compute_dtype=HALF, offload=True
        )
        optimizer = torch.optim.AdamW(model.to(device).parameters(), fused=True)
        for _ in range(2):
            model(torch.ones(1, 1024, device=device, dtype=HALF)).sum().backward()
            optimizer.step(), optimizer.zero_grad()
    halves = 2 * sum(p.numel() for p in model.parameters()) / (2 if stage == 3 else 1)
    buckets = (peak() - halves) / (4 * BUCKET_ELEMENTS)
    assert 0 < buckets < 4.5, f"it holds {buckets:.1f} buckets beside its weights"
    return f"{halves / 1e6:.0f} MB of weights and {(peak() - halves) / 1e6:.0f} MB more"

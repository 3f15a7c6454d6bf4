"""What check.py runs on every rank. It needs only torch, and a GPU's own results are the oracle."""

import copy
import re
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

import spectp
from spectp import checkpoint, zero
from spectp.testing import assert_shard_equal

ALL = {}
SOURCE = str(Path(spectp.__file__).parent)


class Check(NamedTuple):
    function: Callable
    ranks: int | None  # None for one a device, or two
    kinds: tuple[str, ...]  # of device
    needs: tuple[str, ...]  # libraries. They keep state, so such a check gets new processes
    is_fatal: bool  # to the group, so that it gets new processes too


def check(
    name, *args, ranks=None, kinds=("cuda", "cpu", "sim"), needs=(), is_fatal=False, **options
):
    def register(function):
        ALL[name] = Check(partial(function, *args, **options), ranks, kinds, needs, is_fatal)
        return function

    return register


class Block(nn.Module):
    def __init__(self, width, dropout):
        super().__init__()
        self.norms = nn.ModuleList([nn.RMSNorm(width), nn.LayerNorm(width)])
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.dropout = dropout

    def forward(self, x):
        q, k, v = self.qkv(self.norms[0](x)).unflatten(-1, (3, -1, 16)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, dropout_p=self.dropout, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(F.dropout(F.gelu(self.up(self.norms[1](x))), self.dropout))


class Model(nn.Module):
    def __init__(self, width=80, layers=2, dropout=0.0):
        super().__init__()
        self.embed, self.head = nn.Embedding(101, width), nn.Linear(width, 101)
        self.blocks = nn.Sequential(*(Block(width, dropout) for _ in range(layers)))

    def forward(self, ids, labels=None):
        logits = self.head(self.blocks(self.embed(ids)))
        return logits if labels is None else F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def batch(device, rows=4, length=12, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(101, (rows, length), generator=generator).to(device)


def split(model, **options):
    spectp.init_module(model, example_inputs=batch(next(model.parameters()).device), **options)
    return model


def pair(device, **options):
    plain = Model().to(device)
    return split(copy.deepcopy(plain), **options), plain


def assert_split(model):
    held = sum(spectp.local_tensor(p).numel() for p in model.parameters())
    assert held < 0.7 * sum(p.numel() for p in model.parameters()), "it is not split"


def assert_same(model, plain, tolerance=1e-4):
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        assert spectp.local_tensor(ours).device == theirs.device
        assert_shard_equal(ours, theirs, rtol=0, atol=tolerance)


def adam(parameters):
    return torch.optim.AdamW(parameters, lr=1e-3, eps=1e-4)


def step(model, optimizer, ids):
    model(ids, ids).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
    optimizer.step()
    optimizer.zero_grad()


def shared_folder():
    """check.py removes it."""
    everyone = spectp.ProcessGroup().everyone
    return Path(everyone.exchange_json("a folder", everyone.rank or tempfile.mkdtemp())[0])


def transport(kind):
    pg = spectp.ProcessGroup()
    if kind == "cpu":
        return pg.transport()
    torch.backends.cudnn.allow_tf32 = False
    return {"cuda": "NCCL"}.get(kind, "direct") if pg.device_groups() else "through the host"


@contextmanager
def our_waits(device):
    """Yields a list that is left with each time that spectp made the host wait for the device."""
    found = []
    if device.type == "sim":
        from simulated import waits

        waits.clear()
        yield found
        found += [what for what, file in waits if file.startswith(SOURCE)]
    elif device.type == "cuda" and spectp.ProcessGroup().device_groups():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            yield found
            torch.cuda.set_sync_debug_mode("default")
        synchronising = (one for one in caught if "synchronizing" in str(one.message))
        found += [f"{one.filename}:{one.lineno}" for one in synchronising]
    else:  # ranks that share a GPU send everything through the host
        yield found


@check("parity, 2.5d", ranks=4, mode="2.5d")
@check("parity, sequence parallel", sequence_parallel=True)
@check("parity, col", mode="col")
@check("parity, row", mode="row")
@check("parity, auto")
def parity(device, **options):
    (model, _), ids = pair(device, **options), batch(device)
    assert_split(model)
    with spectp.record_fallbacks() as fallbacks:
        model(ids, ids).backward()
    assert options or not fallbacks, fallbacks
    return f"differs by {spectp.verify(model, (ids, ids)):.0e}"


@check("parity, autocast")
def autocast(device):
    (model, _), ids = pair(device), batch(device)
    with torch.autocast(device.type, torch.bfloat16):
        return f"differs by {spectp.verify(model, (ids, ids)):.0e}"


@check("float16 partial sums")
def float16_sums(device):
    layer = nn.Linear(64, 8, bias=False, device=device, dtype=torch.float16)
    nn.init.ones_(layer.weight)
    x = torch.tensor([8192.0] * 32 + [-8192.0] * 31 + [-8064.0], device=device).half()
    spectp.init_module(layer, mode="row")
    assert spectp.local_tensor(layer.weight).shape[1] < 64
    assert layer(x.expand(2, 64)).eq(128).all()


@check("dropout")
def dropout(device):
    pg = spectp.ProcessGroup()
    spec = spectp.TensorSpec(pg, spectp.ShardSpec([0], [pg.world_size()]))
    ones = spectp.SpecTensor(torch.ones(pg.world_size(), 4000, device=device), spec)
    masks = spectp.full_tensor(F.dropout(ones, 0.25)) > 0
    assert abs(masks.float().mean() - 0.75) < 0.03 and not torch.equal(masks[0], masks[1])
    model = split(Model(dropout=0.1).to(device))
    optimizer = adam(model.parameters())
    for seed in range(2):
        step(model, optimizer, batch(device, seed=seed))
    assert_equal_everywhere(torch.rand(9, device=device))
    assert_equal_everywhere(model.blocks[0].norms[0].weight)


def assert_equal_everywhere(tensor):
    first, *others = spectp.ProcessGroup().everyone.stack(spectp.local_tensor(tensor).detach())
    assert all(torch.equal(first, other) for other in others)


@check("replicas stay equal")
def replicas(device):
    model, _ = pair(device)
    weight, optimizer = model.blocks[0].norms[0].weight, adam(model.parameters())
    weight.register_hook(lambda grad: grad * (1 + 1e-2 * torch.distributed.get_rank()))
    step(model, optimizer, batch(device))
    assert_equal_everywhere(weight)


@check("lazy build, and moves")
def placing(device):
    plain = Model().to(device)
    torch.manual_seed(0)
    with spectp.ShardInitContext(lazy=True):
        lazy = Model()
    assert_same(split(lazy.to(device)), plain, 0)
    torch.manual_seed(0)
    moved = split(Model()).to(device)
    assert_same(moved, plain, 0)
    assert_split(moved)
    assert spectp.verify(moved, batch(device)) < 1e-3
    assert_same(moved.cpu(), plain.cpu(), 0)
    with spectp.ShardInitContext(device=device):
        assert spectp.verify(split(Model()), batch(device)) < 1e-3


@check("LSTM under ZeRO-3")
def recurrent(device):
    plain, x = nn.LSTM(8, 16, 2), torch.randn(5, 3, 8).to(device)
    model = zero.ShardedModel(copy.deepcopy(plain)).to(device)
    assert_split(model)
    for net in (model, plain.to(device)):
        net(x)[0].square().mean().backward()
    assert_shard_equal(model.weight_hh_l0.grad, plain.weight_hh_l0.grad, rtol=1e-3, atol=1e-5)


@check("ZeRO-3 with tensor ranks", 3, 2, ranks=4)
@check("ZeRO-3", 3, 1)
@check("ZeRO-2", 2, 1)
@check("ZeRO-1", 1, 1)
def stages(stage, tensor_ranks, device):
    pg = spectp.ProcessGroup(tensor_ranks)
    model, plain = pair(device, pg=pg)
    if stage == 3:
        model = zero.ShardedModel(model)
        optimizer = adam(model.parameters())
        assert_split(model)
    else:
        optimizer = zero.ShardedOptimizer(model.parameters(), adam)
        model = zero.ShardedDataParallel(model, optimizer) if stage == 2 else model
    reference, ranks = adam(plain.parameters()), pg.dp_world_size()
    for seed in range(4):
        ids = batch(device, 2 * ranks, seed=seed)
        step(plain, reference, ids)
        with our_waits(device) as waits:
            step(model, optimizer, ids.chunk(ranks)[pg.dp_local_rank()])
    assert_same(model, plain)
    assert not waits, waits


@check("hybrid sharding in bfloat16", {"dp_replicate_degree": 2}, 3, ranks=4)
@check("ZeRO-1 over context ranks, in bfloat16", {"cp_degree": 2}, 1)
def one_call(degrees, stage, device):
    pg, options = spectp.ProcessGroup(**degrees), {"compute_dtype": torch.bfloat16}
    model, plain = pair(device, pg=pg, zero_stage=stage, **options)
    optimizer, reference = (torch.optim.SGD(net.parameters(), 0.1) for net in (model, plain))
    assert spectp.local_tensor(model.head.weight).numel() < 0.6 * model.head.weight.numel()
    for seed in range(4):
        ids = batch(device, 2 * pg.dp_world_size(), seed=seed)
        step(plain, reference, ids)
        with our_waits(device) as waits:
            step(model, optimizer, ids.chunk(pg.dp_world_size())[pg.dp_local_rank()])
    assert_same(model, plain, 2e-2)
    assert not waits, waits


@check("checkpoints")
def checkpoints(device):
    everyone, folder = spectp.ProcessGroup().everyone, shared_folder()
    (model, plain), ids = pair(device), batch(device)
    optimizers = adam(model.parameters()), adam(plain.parameters())
    for net, optimizer in zip((model, plain), optimizers, strict=True):
        step(net, optimizer, ids)
    checkpoint.async_save(folder, model, optimizers[0]).wait()
    drawn = torch.rand(3, device=device)
    resumed = zero.ShardedModel(Model().to(device))
    checkpoint.load(folder, resumed, optimizer := adam(resumed.parameters()))
    assert everyone.rank or torch.equal(torch.rand(3, device=device), drawn)
    step(resumed, optimizer, ids), step(plain, optimizers[1], ids)
    assert_same(resumed, plain)


@check("the host never waits")
def no_waits(device):
    (model, _), ids = pair(device), batch(device)
    optimizer = adam(model.parameters())
    step(model, optimizer, ids)
    with our_waits(device) as waits:
        step(model, optimizer, ids)
        with torch.no_grad():
            model(ids[:1, :1])
    assert not waits, waits


@contextmanager
def raises(kind, words):
    try:
        yield
    except kind as error:
        assert re.search(words, str(error), re.DOTALL), error
    else:
        raise AssertionError(f"no error said {words!r}")


@check("different inputs are noticed")
def guard(device):
    (model, _), ids = pair(device), batch(device)
    model(ids)
    with raises(spectp.RankError, "different inputs"):
        for rows in (ids.roll(torch.distributed.get_rank(), 0), ids, ids, ids):
            model(rows).sum().item()


def compiled(model, device, **options):
    torch.compiler.reset()
    options = {"backend": "aot_eager"} if device.type == "sim" else options
    return torch.compile(model, fullgraph=True, **options)


@check("compiled training")
def compiled_training(device):
    plain, ids = Model(layers=1).to(device), batch(device)
    model = split(copy.deepcopy(plain))
    for net in (compiled(model, device), plain):
        net(ids, ids).backward()
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        assert_shard_equal(ours.grad, theirs.grad, rtol=1e-3, atol=1e-5)


@check("compiled decoding")
@torch.no_grad()
def compiled_decoding(device):
    plain = Model(layers=1).to(device)
    captures = device.type == "cuda" and bool(spectp.ProcessGroup().device_groups())
    mode = "reduce-overhead" if captures else None
    model = compiled(split(copy.deepcopy(plain)), device, mode=mode)
    for seed in range(5):
        ids = batch(device, 1, 1, seed)
        torch.testing.assert_close(model(ids), plain(ids), rtol=1e-3, atol=1e-4)
    if captures:
        from torch._dynamo.utils import counters

        assert not counters["inductor"]["cudagraph_skips"], "no CUDA graph was captured"
    return "in a CUDA graph" * captures


@check("time a step")
def timing(device):
    size = (1024, 4, 512) if device.type == "cuda" else (80, 2, 12)
    plain, ids, seconds = Model(*size[:2]).to(device), batch(device, 4, size[2]), []
    for model in (plain, split(copy.deepcopy(plain))):
        optimizer, times = adam(model.parameters()), []
        for _ in range(3 if device.type == "sim" else 12):
            start = time.perf_counter()
            step(model, optimizer, ids)
            queued = time.perf_counter() - start
            spectp.local_tensor(model.head.bias).sum().item()
            times.append((1e3 * queued, 1e3 * (time.perf_counter() - start)))
        seconds += map(statistics.median, zip(*times[2:], strict=True))
    return "whole {1:.1f} ms (host {0:.1f}), split {3:.1f} ms (host {2:.1f})".format(*seconds)

"""Checks of what takes other kernels on a GPU: attention, half precision, optimizers, graphs."""

import copy

import torch
import torch.nn.functional as F
from checks import (
    Model,
    adam,
    assert_equal_everywhere,
    assert_same,
    assert_split,
    batch,
    check,
    compiled,
    pair,
    split,
    step,
)
from helpers import assert_close, assert_same_gradients, is_split, kept_bytes, shard, staged
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import spectp

REAL, GPU = ("cuda", "cpu"), ("cuda",)


class Attention(nn.Module):
    def __init__(self, kernel, heads=6, keys=2):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(48, 32 * count) for count in (heads, keys, keys))
        self.out, self.kernel = nn.Linear(32 * heads, 48), kernel

    def forward(self, x):
        heads = (one(x).unflatten(-1, (-1, 32)).transpose(1, 2) for one in (self.q, self.k, self.v))
        return self.out(self.kernel(*heads).transpose(1, 2).flatten(2))


def causal(q, k, v, **options):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True, **options)


def windowed(q, k, v):
    places = torch.arange(q.shape[2], device=q.device)
    distance = places[:, None] - places
    return F.scaled_dot_product_attention(
        q, k, v, (distance >= 0) & (distance < 9), enable_gqa=True
    )


def compare(plain, device, dtype, length=37, prepare=lambda model: model, **options):
    """Returns the split model and its input."""
    plain, x = plain.to(device, dtype), torch.randn(2, length, 48).to(device, dtype)
    spectp.init_module(model := copy.deepcopy(plain), example_inputs=x, **options)
    with spectp.record_fallbacks() as fallbacks:
        outputs = [net(x) for net in (prepare(model), plain)]
        for output in outputs:
            output.float().square().sum().backward()
    tolerance = 1e-3 if dtype == torch.float32 else 5e-2
    floor = tolerance * max(float(p.grad.abs().max()) for p in plain.parameters()) / 10
    assert_close(*outputs, tolerance)
    assert_same_gradients(model, plain, tolerance=tolerance, floor=floor)
    assert not fallbacks, fallbacks
    return model, x


@check("attention: cuDNN", SDPBackend.CUDNN_ATTENTION, 3, kinds=GPU)
@check("attention: memory-efficient", SDPBackend.EFFICIENT_ATTENTION, 6, kinds=GPU)
@check("attention: flash", SDPBackend.FLASH_ATTENTION, 3, kinds=REAL)
def attention(backend, keys, device):
    with sdpa_kernel(backend):
        assert_split(compare(Attention(causal, keys=keys), device, torch.bfloat16)[0])


@check("attention: ranks without a head", kinds=REAL)
def headless(device):
    for dtype in (torch.float32, torch.bfloat16):
        for kernel in (causal, windowed):
            compare(Attention(kernel, 1, 1), device, dtype)


@check("attention: the fused ops, called directly", kinds=GPU)
def fused_ops(device):
    for name, rest in (("flash", ()), ("efficient", (None, True)), ("cudnn", (None, True))):
        op = getattr(torch.ops.aten, f"_scaled_dot_product_{name}_attention")
        layer = Attention(lambda *heads, op=op, rest=rest: op(*heads, *rest)[0], 6, 6)
        assert_split(compare(layer, device, torch.bfloat16, 64)[0])


@check("attention: flex", kinds=GPU)
def flex(device):
    from torch.nn.attention.flex_attention import flex_attention

    def kernel(q, k, v):
        return flex_attention(q, k, v, lambda score, b, h, i, j: score - h * (i - j).abs() / 50)

    assert_split(compare(Attention(kernel, 6, 6), device, torch.float32)[0])


@check("context: with tensor ranks", causal, 8, 4, ranks=4, kinds=REAL)
@check("context: a window", windowed, 6, 2, kinds=REAL)
@check("context: one head", causal, 1, 1, kinds=REAL)
@check("context: by heads", causal, 6, 2, kinds=REAL)
def context(kernel, heads, keys, device):
    pg = spectp.ProcessGroup(cp_degree=2)
    for dtype in (torch.float32, torch.bfloat16):
        model, x = compare(plain := Attention(kernel, heads, keys), device, dtype, 1101, pg=pg)
    share = kept_bytes(model, lambda: model(x)) / kept_bytes(plain, lambda: plain(x))
    assert share < 0.8, share
    return f"keeps {share:.0%}"


@check("context: training, with dropout", kinds=REAL)
def context_training(device):
    model = split(Model(dropout=0.1).to(device), pg=spectp.ProcessGroup(cp_degree=2))
    optimizer = adam(model.parameters())
    for seed in range(2):
        step(model, optimizer, batch(device, seed=seed))
    assert_equal_everywhere(model.blocks[0].norms[0].weight)


@check("float16 with a GradScaler", kinds=REAL)
def scaled(device):
    """The first step overflows on one rank's shard only, and all must skip it."""
    for stage, fused in ((None, False), (None, True), (2, False), (3, True)):
        pg = spectp.ProcessGroup(None if stage is None else 1)
        (model, plain), ids, options = pair(device, pg=pg), batch(device), {"lr": 0.1}
        runs = [
            staged(model, stage or 0, torch.optim.SGD, pg, fused=fused, **options),
            (plain, torch.optim.SGD(plain.parameters(), **options)),
        ]
        for net, optimizer in runs:
            scaler, weight = torch.amp.GradScaler(device.type, 256.0), net.head.weight
            for number in range(3):
                with torch.autocast(device.type, torch.float16):
                    loss = net(ids, ids) + (0 if number else weight[-1, -1] * torch.inf)
                scaler.scale(loss).backward()
                scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
            assert scaler.get_scale() == 128
        assert_same(model, plain, 1e-3)


@check("optimizers: fused, foreach and single", kinds=REAL)
def optimizers(device):
    ways = {"fused": True}, {"foreach": True}, {"foreach": False}
    capturable = [{"capturable": True}] * (device.type == "cuda")
    for options in (*ways, *capturable):
        (model, plain), ids = pair(device), batch(device)
        with spectp.record_fallbacks() as fallbacks:
            for net in (model, plain):
                optimizer = torch.optim.AdamW(net.parameters(), eps=1e-4, **options)
                step(net, optimizer, ids), step(net, optimizer, ids)
        assert_same(model, plain)
        assert not fallbacks, fallbacks


@check("recomputing draws the same dropout", kinds=REAL)
def recomputing(device):
    model, ids, found = split(Model(dropout=0.3).to(device)), batch(device), []
    blocks = model.blocks.forward
    for way in (None, False, True):
        if way is not None:
            model.blocks.forward = lambda x, way=way: checkpoint(blocks, x, use_reentrant=way)
        torch.manual_seed(1)
        model.zero_grad(), model(ids, ids).backward()
        found.append(spectp.full_tensor(model.blocks[0].up.weight.grad))
    assert_close(found[1], found[0]), assert_close(found[2], found[0])


@check("ZeRO-3 computes in bfloat16", kinds=REAL)
def halved(device):
    plain, ids = Model().to(device), batch(device)
    model = spectp.zero.ShardedModel(copy.deepcopy(plain), compute_dtype=torch.bfloat16)
    for _ in range(4):
        for net in (model, plain):
            net.zero_grad(), net(ids, ids).backward()
    assert_split(model)
    assert_same_gradients(model, plain, tolerance=0.1, floor=1e-4)


@check("convolutions and their norms", kinds=REAL)
def convolutions(device):
    layers = [nn.Conv2d(3, 14, 3), nn.BatchNorm2d(14), nn.GELU(), nn.Conv2d(14, 8, 3)]
    layers += [nn.GroupNorm(4, 8), nn.ConvTranspose2d(8, 10, 2), nn.Conv2d(10, 10, 3, groups=10)]
    for form in (torch.contiguous_format, torch.channels_last):
        model = copy.deepcopy(nn.Sequential(*layers)).to(device, memory_format=form)
        x = torch.randn(2, 3, 9, 9).to(device, memory_format=form)
        spectp.init_module(model, example_inputs=x)
        assert_split(model)
        spectp.verify(model, x)


@check("a Triton kernel", kinds=GPU, needs=("triton",))
def triton_kernel(device):
    from triton_kernel import Doubled

    layer = Attention(lambda q, k, v: Doubled.apply(causal(q, k, v))).to(device)
    spectp.init_module(layer, example_inputs=(x := torch.randn(2, 5, 48).to(device)))
    assert_split(layer)
    spectp.verify(layer, x)
    found = spectp.register_op(lambda x: Doubled.apply(x), "... -> ...")(shard(x, 0))
    assert is_split(found)
    assert_close(found, 2 * x)


@check("compiled: context ranks", kinds=GPU)
def compiled_context(device):
    options = {"pg": spectp.ProcessGroup(cp_degree=2), "prepare": lambda net: compiled(net, device)}
    compare(Attention(causal), device, torch.bfloat16, **options)


@check("compiled: dropout and autocast", kinds=GPU)
def compiled_dropout(device):
    model = split(Model(layers=1, dropout=0.1).to(device))
    graph, optimizer = compiled(model, device), adam(model.parameters())
    for seed in range(3):
        with torch.autocast(device.type, torch.bfloat16):
            assert_equal_everywhere(loss := graph(ids := batch(device, seed=seed), ids))
        loss.backward(), optimizer.step()
    assert 4 < loss < 5.5


@check("compiled: ZeRO-3, block by block", kinds=GPU)
def compiled_blocks(device):
    plain, ids = Model().to(device), batch(device)
    model = spectp.zero.ShardedModel(copy.deepcopy(plain))
    torch.compiler.reset()
    for block in model.blocks:
        block.compile(fullgraph=True)
    for net in (model, plain):
        net(ids, ids).backward()
    assert_split(model)
    assert_same_gradients(model, plain, tolerance=1e-3, floor=1e-5)


@check("a CUDA graph, recorded by hand", kinds=GPU)
@torch.no_grad()
def recorded(device):
    if not spectp.ProcessGroup().device_groups():
        return "nothing to check: a graph cannot go through the host"
    (model, plain), ids, graph = pair(device), batch(device), torch.cuda.CUDAGraph()
    model(ids)
    with torch.cuda.graph(graph):
        logits = model(ids)
    for seed in (1, 2):
        ids.copy_(batch(device, seed=seed)), graph.replay()
        assert_close(logits, plain(ids), 1e-3)

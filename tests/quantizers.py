"""The quantisations under test, each as a function that changes a model in place."""

import copy
from functools import partial

import bitsandbytes as bnb
import torch
from helpers import each, world
from torch import nn
from torchao import quantization as ao
from torchao.prototype.quantization.int4 import PrototypeInt4WeightOnlyConfig

import spectp


def _gemv_4bit(x, codes, out=None, state=None):
    """Stands in for the kernel on processors that lack it."""
    plain = copy.copy(state)
    plain.original_nested = False
    codes, _ = bnb.functional._convert_weight_packed_for_cpu_inverse(codes, plain)
    plain.absmax = state.absmax.t().flatten().float()
    weight = bnb.functional.dequantize_4bit(codes, plain).bfloat16().double()
    return (x.bfloat16().double() @ weight.t()).bfloat16().to(x.dtype)


if not bnb.functional.has_avx512bf16():
    bnb.functional.gemv_4bit = _gemv_4bit


def _torchao(config, model):
    ao.quantize_(model, config)
    return model


def _bitsandbytes(kind, model, repacks=False, **options):
    for parent in list(model.modules()):
        for name, old in parent.named_children():
            if type(old) is nn.Linear:
                new = kind(old.in_features, old.out_features, old.bias is not None, **options)
                new.load_state_dict(old.state_dict())
                new.support_avx512bf16_for_cpu = repacks  # or it depends on the processor
                setattr(parent, name, new.to("cpu"))
    return model


_GROUP = ao.PerGroup(32)
_four_bit = partial(_bitsandbytes, bnb.nn.Linear4bit)
TORCHAO = {
    "int8": ao.Int8WeightOnlyConfig(),
    "int8-groups": ao.Int8WeightOnlyConfig(granularity=_GROUP),
    "int8-tensor": ao.Int8WeightOnlyConfig(granularity=ao.PerTensor()),
    "int8-dynamic": ao.Int8DynamicActivationInt8WeightConfig(),
    "float8": ao.Float8WeightOnlyConfig(),
    "int4": ao.IntxWeightOnlyConfig(torch.int4, _GROUP),
    "int4-dynamic": ao.Int8DynamicActivationIntxWeightConfig(torch.int4, _GROUP),
    "int4-packed": PrototypeInt4WeightOnlyConfig(group_size=32),
}
QUANTIZERS = {name: partial(_torchao, config) for name, config in TORCHAO.items()} | {
    "nf4": partial(_four_bit, quant_type="nf4", compress_statistics=False),
    "nf4-double": partial(_four_bit, quant_type="nf4"),
    "nf4-repacked": partial(_four_bit, quant_type="nf4", repacks=True),
    "fp4": partial(_four_bit, quant_type="fp4", quant_storage=torch.float32),
    "llm-int8": partial(_bitsandbytes, bnb.nn.Linear8bitLt, has_fp16_weights=False, threshold=2.0),
}


def in_formats(*quick, among=QUANTIZERS):
    """`make test` takes these, and `make sweep` the others."""
    return each("format", among, swept=set(among) - set(quick))


def network(format=None, width=128, hidden=384, seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(
        nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width), nn.LayerNorm(width)
    )
    return QUANTIZERS[format](model) if format else model


def mixed_network(seed):
    """What the pinned checkpoint of format 2 holds, with seed 0."""
    torch.manual_seed(seed)
    layers = [nn.Sequential(nn.Linear(64, 64)) for _ in range(4)]
    pairs = zip(("int8", "int4", "nf4-double", "llm-int8"), layers, strict=True)
    return nn.Sequential(*(QUANTIZERS[format](layer)[0] for format, layer in pairs))


def contents(weight):
    """The tensors in which a library's weight keeps its values."""
    if hasattr(weight, "__tensor_flatten__"):
        return [getattr(weight, name) for name in weight.__tensor_flatten__()[0]]
    if (state := getattr(weight, "quant_state", None)) is not None:
        nested = [state.state2.absmax, state.offset] if state.nested else []
        return [weight.data, state.absmax, *nested]
    return [weight.data, weight.SCB] if hasattr(weight, "SCB") else [weight]


def held_bytes(model):
    """By walking all that the modules refer to, so that a forgotten copy counts too."""
    storages, seen, waiting = {}, set(), [model]
    while waiting:
        one = waiting.pop()
        if id(one) in seen or isinstance(one, type | spectp.ProcessGroup):
            continue
        seen.add(id(one))
        if isinstance(one, torch.Tensor) and not hasattr(one, "__tensor_flatten__"):
            storages[one.untyped_storage().data_ptr()] = one.untyped_storage().nbytes()
        waiting += one.values() if isinstance(one, dict) else []
        waiting += one if isinstance(one, list | tuple) else []
        if isinstance(one, torch.Tensor | nn.Module) or "bitsandbytes" in type(one).__module__:
            waiting += vars(one).values()
    return sum(storages.values())


def assert_shared_out(model, plain):
    assert held_bytes(model) < held_bytes(plain) * (1 / world() + 0.1)


def bytes_of(tensor):
    return tensor.detach().flatten().view(torch.uint8)


def assert_same_bits(model, plain):
    for layer in plain.modules():
        if isinstance(layer, bnb.nn.Linear8bitLt) and layer.weight.SCB is None:
            layer.weight.SCB = layer.state.SCB  # the first forward pass moves it
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        pairs = zip(contents(spectp.full_tensor(ours)), contents(theirs), strict=True)
        for got, wanted in pairs:
            assert got.dtype == wanted.dtype and torch.equal(bytes_of(got), bytes_of(wanted))

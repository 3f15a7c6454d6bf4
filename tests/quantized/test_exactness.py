"""Quantised weights where a format, a processor or a cut could change what the codes mean."""

import os
import subprocess
import sys

import pytest
import torch
import torchao.quantization as ao
from helpers import TESTS, assert_close, each, is_split, on_ranks
from quantizers import QUANTIZERS, assert_same_bits, assert_shared_out, network
from torch import nn

import spectp
from spectp import checkpoint
from spectp.quantized import int4_packing


def quantized(config, model=None):
    ao.quantize_(model := model or network(), config)
    return model


def test_float8_codes_of_another_kind_are_refused(tmp_path):
    kinds = torch.float8_e5m2, torch.float8_e4m3fn
    saved, other = (quantized(ao.Float8WeightOnlyConfig(weight_dtype=kind)) for kind in kinds)
    checkpoint.save(tmp_path, saved)
    with pytest.raises(checkpoint.CheckpointError, match=r"e5m2 in the checkpoint, and .*e4m3fn"):
        checkpoint.load(tmp_path, other)


def packed_by_hand(codes, block, is_halved):
    """The order of torch's Int4mm kernel, written out element by element."""
    found = []
    for rows in codes.split(block):
        half = len(rows) // 2
        is_full = is_halved and len(rows) == block
        pairs = [(n, n + half) if is_full else (2 * n, 2 * n + 1) for n in range(half)]
        found += [
            column[low] | column[high] << 4 for column in rows.t().tolist() for low, high in pairs
        ]
    return torch.tensor(found, dtype=torch.uint8).view(len(codes), -1)


@pytest.mark.parametrize(
    ("packing", "block"), [("AVX512", 64), ("AVX2", 32), ("DEFAULT in blocks of 16 rows", 16)]
)
def test_int4_codes_of_any_processor_are_repacked(packing, block):
    codes = torch.randint(16, (112, 8), dtype=torch.int32)
    repacked = int4_packing.repacked(packed_by_hand(codes, block, "AVX" in packing), packing)
    assert torch.equal(repacked, torch.ops.aten._convert_weight_to_int4pack_for_cpu(codes, 1))


@pytest.mark.sweep
def test_packed_int4_opens_on_a_processor_without_vector_units(tmp_path):
    script = (
        "import sys, quantizers, spectp\n"
        "spectp.checkpoint.save(sys.argv[1], quantizers.network('int4-packed'))"
    )
    variables = os.environ | {"ATEN_CPU_CAPABILITY": "default", "PYTHONPATH": str(TESTS)}
    subprocess.run([sys.executable, "-c", script, tmp_path], env=variables, check=True)

    def run():
        model, plain, x = network("int4-packed", seed=1), network("int4-packed"), torch.ones(2, 128)
        spectp.init_module(model, example_inputs=x)
        checkpoint.load(tmp_path, model)
        assert_shared_out(model, plain)
        assert_close(model(x), plain(x), 0.02)

    spectp.spawn(run, 2, timeout=100)


@each("format", ["llm-int8", "by-tensor", "int8-dynamic"], swept=[])
@on_ranks(2)
def test_a_format_that_looks_at_all_tokens_sees_them_on_context_ranks(format):
    def build():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(64, 64))
        if format != "by-tensor":
            return QUANTIZERS[format](model)
        return quantized(
            ao.Int8DynamicActivationInt8WeightConfig(granularity=ao.PerTensor()), model
        )

    model, plain, x = build(), build(), torch.rand(1, 8, 64)
    x[0, 0, :8] = 30  # outliers that only the first rank's tokens have
    spectp.init_module(model, pg=spectp.ProcessGroup(cp_degree=2))
    result = model(x)
    assert is_split(result) == (format == "int8-dynamic")
    assert_close(result, plain(x), 1e-6)


@on_ranks(2)
def test_float16_parts_of_a_quantised_product_do_not_overflow():
    def build():
        nn.init.ones_((layer := nn.Linear(64, 8, bias=False)).weight)
        return quantized(ao.Float8WeightOnlyConfig(), nn.Sequential(layer.half()))

    model, x = build(), torch.tensor([[8192.0] * 32 + [-8192.0] * 31 + [-8064.0]]).half()
    spectp.init_module(model, mode="row")
    assert spectp.local_tensor(model[0].weight).shape == (8, 32)
    assert_same_bits(model, build())
    assert_close(model(x), build()(x), 1e-3)

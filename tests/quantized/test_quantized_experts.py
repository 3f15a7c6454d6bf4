"""Quantised experts are split, and give what their library gives in one process."""

import copy
from functools import partial

import pytest
import tiny_models
import torch
from bitsandbytes.nn.parametrize import replace_parameter_4bit
from helpers import assert_close, each, on_ranks, rank
from quantizers import TORCHAO, held_bytes
from safetensors.torch import load_file
from torchao import quantization as ao

import spectp

SIZES = {"num_hidden_layers": 1, "num_local_experts": 6, "vocab_size": tiny_models.VOCABULARY}


def _stacks(model):
    layers = (layer.mlp.experts for layer in model.model.layers)
    return [(experts, name) for experts in layers for name in ("gate_up_proj", "down_proj")]


def _bitsandbytes(model, **options):
    for experts, name in _stacks(model):
        replace_parameter_4bit(experts, name, **options)
    return model


def _torchao(config, model):
    names = [name for name, _ in model.named_parameters() if ".experts." in name]
    ao.quantize_(model, ao.FqnToConfig(dict.fromkeys(names, config)), filter_fn=None)
    return model


FORMATS = {
    "nf4": _bitsandbytes,
    "nf4-double": partial(_bitsandbytes, compress_statistics=True),
    "fp4-long-blocks": partial(
        _bitsandbytes, quant_type="fp4", blocksize=256, compress_statistics=True
    ),
    "float8": partial(_torchao, TORCHAO["float8"]),
    "int8": partial(_torchao, TORCHAO["int8"]),
    "int8-dynamic": partial(_torchao, TORCHAO["int8-dynamic"]),
}
MESHES = [
    ({"ep_degree": 4}, 0),
    ({"ep_degree": 2}, 3),
    ({"ep_degree": 2, "tp_degree": 2}, 0),
    ({"tp_degree": 2}, 3),
]


def mixtral(seed=0):
    return tiny_models.build("MixtralForCausalLM", intermediate_size=128, seed=seed, **SIZES)


def assert_like_the_library(model, plain, pg, is_dynamic=False):
    """torchao has no backward for its grouped product, so its oracle takes one expert at a time."""
    tolerance = 0.02 if is_dynamic else 1e-3  # another order of sums may tip a token's rounding
    for one in (model, plain) if is_dynamic else (plain,):
        one.set_experts_implementation("eager")
    for one in range(pg.dp_world_size()):
        (plain(**tiny_models.text_batch(seed=one)).loss / pg.dp_world_size()).backward()
    batch = tiny_models.text_batch(seed=pg.dp_local_rank())
    (output := model(**batch)).loss.backward()
    assert_close(output.logits, plain(**batch).logits, tolerance)
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        assert_close(ours.grad, theirs.grad if theirs.requires_grad else None, tolerance)
    plain.zero_grad()


def experts_share(model, plain):
    ours, theirs = (one.model.layers[0].mlp.experts for one in (model, plain))
    return held_bytes(ours) / held_bytes(theirs)


@each("format", FORMATS, swept=["nf4", "fp4-long-blocks", "int8", "int8-dynamic"])
@on_ranks(4)
def test_they_are_split_before_or_after_quantising(format):
    plain, needs_whole_experts = (
        FORMATS[format](mixtral()),
        format in ("int8-dynamic", "fp4-long-blocks"),
    )
    for index, (degrees, stage) in enumerate(MESHES):
        pg, model = spectp.ProcessGroup(**degrees), mixtral()
        steps = FORMATS[format], partial(spectp.init_module, pg=pg, zero_stage=stage)
        for step in steps if index % 2 else reversed(steps):
            step(model)
        assert_like_the_library(model, plain, pg, format == "int8-dynamic")
        assert experts_share(model, plain) < (0.6 if needs_whole_experts else 0.4)


@each("format", ["nf4-double", "float8"], swept=["float8"])
@on_ranks(2)
def test_checkpoints_and_exports(format, tmp_path):
    model, plain = (FORMATS[format](mixtral()) for _ in range(2))
    spectp.init_module(model, pg=spectp.ProcessGroup(ep_degree=2), zero_stage=3)
    spectp.checkpoint.save(tmp_path / "saved", copy.deepcopy(model))
    other = FORMATS[format](mixtral(seed=1))
    spectp.init_module(other, pg=(pg := spectp.ProcessGroup(tp_degree=2)))
    spectp.checkpoint.load(tmp_path / "saved", other)
    assert_like_the_library(other, plain, pg)
    spectp.checkpoint.export(tmp_path / "exported", model.model.layers[0])
    exported = load_file(tmp_path / "exported" / "model.safetensors")
    if format == "nf4-double":
        torch.testing.assert_close(
            exported, dict(plain.model.layers[0].state_dict()), rtol=0, atol=0
        )


@on_ranks(2)
def test_a_lazy_model_with_a_compute_dtype():
    with spectp.ShardInitContext(lazy=True):
        model = FORMATS["nf4-double"](mixtral())
    plain = FORMATS["nf4-double"](mixtral())
    spectp.init_module(model, pg=spectp.ProcessGroup(ep_degree=2), compute_dtype=torch.bfloat16)
    batch = tiny_models.text_batch(seed=rank())
    assert_close(model(**batch).loss, plain(**batch).loss, 0.01)
    assert experts_share(model, plain) < 0.6


@pytest.mark.sweep
@each("format", ["nf4-double", "float8"], swept=[])
@on_ranks(2)
def test_compiled_blocks(format):
    for degrees in {"ep_degree": 2}, {"tp_degree": 2}:
        torch._dynamo.reset()
        model, plain = (FORMATS[format](mixtral()) for _ in range(2))
        spectp.init_module(model, pg=(pg := spectp.ProcessGroup(**degrees)))
        model.model.layers[0].compile(backend="aot_eager")
        assert_like_the_library(model, plain, pg)

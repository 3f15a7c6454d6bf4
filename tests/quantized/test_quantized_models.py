"""Quantised transformers models: loading, saving and QLoRA, against the libraries' own."""

import json
from functools import partial
from unittest import mock

import peft
import pytest
import safetensors.torch
import tiny_models
import torch
import transformers
from frameworks import ALONE, Mesh, on_meshes, run_on
from helpers import TESTS, assert_close, assert_same_gradients, each, is_split, on_ranks, world
from quantizers import (
    TORCHAO,
    assert_same_bits,
    assert_shared_out,
    bytes_of,
    held_bytes,
    in_formats,
    mixed_network,
    network,
)

import spectp
from spectp import checkpoint, zero
from spectp.checkpoint import CheckpointError
from spectp.checkpoint.folder import read_manifest
from spectp.cli import main
from spectp.cli.quantizing import NAMES

AUTO = transformers.AutoModelForCausalLM
BNB = {
    "nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    "fp4": {"load_in_4bit": True, "bnb_4bit_quant_storage": torch.bfloat16},
    "llm-int8": {"load_in_8bit": True},
}
FORMATS = [*BNB, "int8", "int8-dynamic", "float8", "int4"]
SIZES = {"hidden_size": 128, "intermediate_size": 384, "head_dim": 64, "num_hidden_layers": 1}
BATCH = tiny_models.text_batch(4, 8)


def quantization(format):
    if format in BNB:
        return {"quantization_config": transformers.BitsAndBytesConfig(**BNB[format])}
    return {"quantization_config": transformers.TorchAoConfig(TORCHAO[format])}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    tiny_models.build("LlamaForCausalLM", **SIZES).save_pretrained(folder)
    return folder


def assert_same_model(model, plain):
    assert_shared_out(model, plain)
    assert_same_bits(model, plain)
    with torch.no_grad():  # train(), since evaluating may have bitsandbytes repack `plain`
        assert_close(model.train()(**BATCH).logits, plain.train()(**BATCH).logits, 2e-3)


def files(folder):
    return safetensors.torch.load_file(folder / "model.safetensors")


@in_formats("nf4", "llm-int8", "int8", among=FORMATS)
@on_ranks(2)
def test_loading_exporting_and_loading_that(format, base, tmp_path):
    plain = AUTO.from_pretrained(base, **quantization(format))
    model = spectp.hf.from_pretrained(base, **quantization(format))
    assert_same_model(model, plain)
    checkpoint.export(tmp_path / "ours", model)
    plain.save_pretrained(tmp_path / "theirs")
    torch.distributed.barrier()
    ours, theirs = files(tmp_path / "ours"), files(tmp_path / "theirs")
    assert ours.keys() == theirs.keys()
    for name, value in theirs.items():
        assert (ours[name].shape, ours[name].dtype) == (value.shape, value.dtype)
        assert torch.equal(bytes_of(ours[name]), bytes_of(value))
    assert_same_bits(AUTO.from_pretrained(tmp_path / "ours"), plain)
    assert_same_model(spectp.hf.from_pretrained(tmp_path / "ours"), plain)
    assert spectp.full_state_dict(model).keys() == plain.state_dict().keys()


@in_formats("nf4", among=FORMATS)
@on_ranks(4)
def test_loading_into_zero_3(format, base, tmp_path):
    plain = AUTO.from_pretrained(base, **quantization(format))
    pg = spectp.ProcessGroup(tp_degree=2)
    model = spectp.hf.from_pretrained(base, pg=pg, zero_stage=3, **quantization(format))
    assert_same_model(model, plain)
    checkpoint.export(tmp_path, model)
    assert_same_model(spectp.hf.from_pretrained(tmp_path, pg=pg, zero_stage=3), plain)


def _save(format, folder):
    model = network(format)
    spectp.init_module(model, mode="row")
    with torch.no_grad():
        model.eval()(torch.ones(1, 128))
    checkpoint.save(folder, model)


def _load(format, folder):
    model = network(format, seed=1)
    model = zero.ShardedModel(model) if world() == 2 else model
    if world() == 3:
        spectp.init_module(model, mode="col")
    checkpoint.load(folder, model)
    assert_same_bits(model, network(format))


@in_formats("float8", "nf4-double", "nf4-repacked", "llm-int8")
def test_checkpoints_keep_the_bits_on_any_layout(format, ranks, tmp_path):
    ranks(2, _save, format, tmp_path / "saved")
    checkpoint.redist(tmp_path / "saved", tmp_path / "cut", 3)
    for count, name in ((3, "saved"), (2, "cut")):
        ranks(count, _load, format, tmp_path / name)
    checkpoint.load(tmp_path / "saved", alone := network(format, seed=1))
    assert_same_bits(alone, network(format))


@pytest.mark.parametrize(
    ("saved", "loaded"), [("nf4", "fp4"), ("int8", None), (None, "int8"), ("int8", "int8-groups")]
)
def test_another_quantisation_is_refused(saved, loaded, tmp_path):
    checkpoint.save(tmp_path, network(saved))
    model = network(loaded, seed=1)
    with pytest.raises(CheckpointError, match=r"'0\.weight' is .* in the checkpoint, and"):
        checkpoint.load(tmp_path, model)
    assert_same_bits(model, network(loaded, seed=1))


def test_only_its_library_exports_a_quantised_checkpoint(tmp_path, capsys):
    checkpoint.save(tmp_path / "saved", network("int8"))
    assert main(["checkpoint", "export", str(tmp_path / "saved"), str(tmp_path / "out")]) == 1
    assert "holds quantised weights" in capsys.readouterr().err


def with_adapters(model, **options):
    model = peft.prepare_model_for_kbit_training(model)
    torch.manual_seed(0)
    options = {"r": 4, "target_modules": "all-linear", "task_type": "CAUSAL_LM"} | options
    return peft.get_peft_model(model, peft.LoraConfig(**options)).train()


@pytest.mark.parametrize("late", [True, False], ids=["adapted-last", "split-last"])
@in_formats("nf4", among=[*BNB, "int8"])
@on_ranks(2)
def test_qlora_by_hand(format, late, base):
    def load(kind, **options):
        model = kind.from_pretrained(base, **quantization(format))
        return with_adapters(model, init_lora_weights=False, **options)

    model, plain = load(spectp.hf if late else AUTO), load(AUTO)
    if not late:
        spectp.init_module(model)
    assert held_bytes(model) < 0.62 * held_bytes(plain)
    with spectp.record_fallbacks() as fallbacks:
        for one in (model, plain):
            one(**BATCH).loss.backward()
    assert not fallbacks
    assert_same_gradients(model, plain, tolerance=2e-2 if format == "llm-int8" else 1e-4)


@on_ranks(2)
def test_peft_adapts_the_same_layers_in_zero_3_s_wrapper(base):
    model = spectp.hf.from_pretrained(base, zero_stage=3, **quantization("nf4"))
    plain = AUTO.from_pretrained(base, **quantization("nf4"))
    model, plain = (with_adapters(one, init_lora_weights=False) for one in (model, plain))
    for one in (model, plain):
        one(**BATCH).loss.backward()
    assert held_bytes(model) < 0.62 * held_bytes(plain)
    assert_same_gradients(model, plain)


@in_formats("nf4", among=[*BNB, "int8"])
@on_ranks(2)
def test_merging_an_adapter(format, base, tmp_path):
    model, plain = (
        with_adapters(kind.from_pretrained(base, **quantization(format)), init_lora_weights=False)
        for kind in (spectp.hf, AUTO)
    )
    model, plain = model.merge_and_unload(), plain.merge_and_unload()
    assert_same_model(model, plain)
    checkpoint.export(tmp_path, model)
    assert_same_bits(AUTO.from_pretrained(tmp_path), plain)


def qlora(mesh, base, folder, resume=None, optim="adamw_torch", **options):
    if mesh is ALONE:
        model, kind = AUTO.from_pretrained(base, **quantization("nf4")), transformers.Trainer
    else:
        pg = spectp.ProcessGroup(mesh.tp, cp_degree=mesh.cp)
        model = spectp.hf.from_pretrained(base, pg=pg, **quantization("nf4"))
        kind = partial(spectp.hf.parallel(transformers.Trainer), **mesh.options)
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=4 // mesh.dp,
        max_steps=4,
        save_steps=2,
        logging_steps=1,
        learning_rate=1e-2,
        adam_epsilon=1e-4,
        optim=optim,
        disable_tqdm=True,
        use_cpu=True,
    )
    rows = [{"input_ids": row, "labels": row} for row in tiny_models.text_batch(16, 8)["input_ids"]]
    before = held_bytes(AUTO.from_pretrained(base, **quantization("nf4")))
    frozen = list(model.parameters())
    trainer = kind(with_adapters(model, **options), arguments, train_dataset=rows)
    trainer.train(resume_from_checkpoint=resume)
    trainer.save_model(folder / "final")
    ways = mesh.tp * (mesh.dp if mesh.stage == 3 else 1)
    assert held_bytes(frozen) < before * (1 / ways + 0.1)
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


@on_meshes()
@pytest.mark.usefixtures("fresh_accelerate")
def test_qlora_under_the_trainer_resumes_on_other_ranks(mesh, base, tmp_path):
    ours = run_on(mesh, lambda mesh: qlora(mesh, base, tmp_path / "ours"))
    half = tmp_path / "ours" / "checkpoint-2"
    resumed = run_on(Mesh(3), lambda mesh: qlora(mesh, base, tmp_path / "again", str(half)))
    stock = run_on(ALONE, lambda mesh: qlora(mesh, base, tmp_path / "stock"))
    assert ours == pytest.approx(stock, rel=1e-3) and resumed == pytest.approx(stock, rel=1e-3)
    assert "quantized" not in read_manifest(half)  # the base is not in it
    opened = [
        peft.PeftModel.from_pretrained(AUTO.from_pretrained(base, **quantization("nf4")), folder)
        for folder in (tmp_path / "again" / "final", tmp_path / "stock" / "final")
    ]
    assert_close(*(one.train()(**BATCH).logits for one in opened), 2e-3)


@on_meshes()
@pytest.mark.usefixtures("fresh_accelerate")
def test_qlora_with_bitsandbytes_optimizer(mesh, base, tmp_path):
    def job(mesh, resume=None):
        return qlora(mesh, base, tmp_path / str(mesh), resume, "paged_adamw_8bit", r=32)

    ours, half = run_on(mesh, job), str(tmp_path / str(mesh) / "checkpoint-2")
    assert ours == pytest.approx(run_on(ALONE, job), rel=1e-3)
    assert ours == pytest.approx(run_on(Mesh(1, 4, 1), partial(job, resume=half)), rel=1e-3)


@each("name", NAMES, swept=NAMES[1:])
def test_the_command_line_plans_and_verifies(name, base, capsys):
    def plan(*options):
        assert main(["plan", str(base), "--json", *options]) == 0
        return json.loads(capsys.readouterr().out)

    floats, quantized = plan(), plan("--quantize", name)
    assert 0.15 < quantized["inference_bytes"] / floats["inference_bytes"] < 0.4
    assert quantized["traffic"]["forward_bytes"] >= floats["traffic"]["forward_bytes"]
    assert main(["verify", str(base), "--quantize", name]) == 0


@pytest.mark.parametrize("format", ["nf4-double", "llm-int8"])
@on_ranks(2)
def test_a_first_format_checkpoint_of_bitsandbytes_layers_opens(format, tmp_path):
    """That format holds the layers' own state dicts."""
    with mock.patch("spectp.checkpoint.flat_state.quantized_weights", lambda _: []):
        checkpoint.save(tmp_path, network(format))
    assert "quantized" not in read_manifest(tmp_path)
    spectp.init_module(model := network(format, seed=1), mode="row")
    checkpoint.load(tmp_path, model)
    assert_same_bits(model, network(format))


@on_ranks(2)
def test_the_pinned_files_of_format_2_open():
    fixtures = TESTS / "fixtures"
    model, plain = (mixed_network(seed) for seed in (1, 0))
    spectp.init_module(model, plan=fixtures / "plan-2.json")
    checkpoint.load(fixtures / "checkpoint-2", model, rng=False)
    assert_close(model(torch.ones(64)), plain(torch.ones(64)), 0.02)
    assert all(is_split(layer.weight) for layer in model)


def test_ranks_are_balanced_by_bytes(base):
    """A rank without heads makes up for it with rows of the tables, which are still floats."""
    sizes = spectp.make_plan(AUTO.from_pretrained(base, **quantization("nf4")), 3).bytes_by_rank()
    assert max(sizes) < 1.1 * min(sizes)


def test_a_folder_is_planned_as_quantised_only_in_a_known_format(base, tmp_path, capsys):
    def planned_bytes(settings):
        config = json.loads((base / "config.json").read_text()) | {"quantization_config": settings}
        (tmp_path / "config.json").write_text(json.dumps(config))
        assert main(["plan", str(tmp_path), "--json"]) == 0
        return json.loads(capsys.readouterr().out)["inference_bytes"]

    floats = planned_bytes(None)
    assert planned_bytes({"quant_method": "gptq", "bits": 4}) == floats
    assert planned_bytes({"quant_method": "bitsandbytes", "load_in_4bit": True}) < 0.4 * floats

"""`hf.from_pretrained` and `export` on folders as they come, against the libraries' own."""

import json
import sys
import time

import peft
import pytest
import safetensors.torch
import tiny_models
import torch
import transformers
from helpers import assert_close, assert_same_weights, on_ranks, rank, stored_share

import spectp
from spectp.checkpoint import CheckpointError, library_format
from spectp.cli import main

IDS = torch.tensor([[4, 5, 6]])
AUTO = transformers.AutoModelForCausalLM
OWN_CODE = """
import sys, transformers
sys.own_code_ran = True
class OwnConfig(transformers.LlamaConfig):
    model_type = "own"
class OwnModel(transformers.LlamaForCausalLM):
    config_class = OwnConfig
"""


def llama(seed=0):
    return tiny_models.build("LlamaForCausalLM", num_hidden_layers=1, seed=seed).eval()


def edit_config(folder, **values):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def adapter(base, folder):
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    peft.get_peft_model(AUTO.from_pretrained(base), config).save_pretrained(folder)


def make_folders(root):
    """Each starts with other weights in model.safetensors, which a wrong loader would take."""
    names = "variant named beside unknown generation pickled base own nested/deep".split()
    for name in names:
        llama(1).save_pretrained(root / name)
    llama().save_pretrained(root / "variant", variant="ema", max_shard_size="100KB")
    safetensors.torch.save_file(llama().state_dict(), root / "named" / "other.safetensors")
    edit_config(root / "named", transformers_weights="other.safetensors")
    adapter(root / "beside", root / "beside"), adapter(root / "base", root / "alone")
    edit_config(root / "unknown", architectures=["LLaMAForCausalLM"])
    torch.save(llama().state_dict(), root / "pickled" / "pytorch_model.bin")
    (root / "own" / "own.py").write_text(OWN_CODE)
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    edit_config(root / "own", model_type="own", architectures=["OwnModel"], auto_map=classes)


@on_ranks(2)
def test_it_loads_what_the_library_loads(tmp_path):
    if rank() == 0:
        make_folders(tmp_path)
    torch.distributed.barrier()
    transformers.dynamic_module_utils.HF_MODULES_CACHE = str(tmp_path / f"modules{rank()}")
    with pytest.raises(ValueError, match="trust_remote_code"):
        spectp.hf.from_pretrained(tmp_path / "own")
    assert not hasattr(sys, "own_code_ran")
    cases = {name: {} for name in ("named", "beside", "alone", "unknown")} | {
        "variant": {"variant": "ema"},
        "generation": {"generation_config": transformers.GenerationConfig(max_new_tokens=2)},
        "pickled": {"use_safetensors": False},
        "own": {"trust_remote_code": True},
        "nested": {"subfolder": "deep"},
    }
    for name, options in cases.items():
        ours = spectp.hf.from_pretrained(tmp_path / name, **options)
        theirs = AUTO.from_pretrained(tmp_path / name, **options)
        assert type(ours) is type(theirs) and stored_share(ours) < 0.6, name
        assert_same_weights(ours, theirs, tolerance=0, floor=0)
        assert ours.generation_config == theirs.generation_config
        assert_close(ours(IDS).logits, theirs(IDS).logits)
        assert_exports_alike(ours, theirs, tmp_path / "out" / name)


class Trap:
    def __reduce__(self):
        return print, ("unpickled",)


@on_ranks(2)
def test_what_it_refuses(tmp_path):
    llama().config.save_pretrained(folder := tmp_path / str(rank()))
    torch.save({"weight": Trap()}, folder / "pytorch_model.bin")
    with pytest.raises(Exception, match="weights_only"):
        spectp.hf.from_pretrained(folder)
    with pytest.raises(spectp.ShardError, match="device_map"):
        spectp.hf.from_pretrained(folder, device_map="auto")
    edit_config(folder, architectures=["Mystery"])
    with pytest.raises(CheckpointError, match="model_class="):
        spectp.hf.from_pretrained(folder)
    adapted = peft.get_peft_model(llama(), peft.LoraConfig(target_modules=["q_proj"]))
    spectp.checkpoint.save(folder / "saved", adapted)
    with pytest.raises(CheckpointError, match="holds another model"):
        spectp.hf.from_pretrained(folder / "saved", AUTO, config=llama().config)
    assert torch.load is torch.serialization.load and torch.load.__name__ == "load"


@on_ranks(4)
def test_it_reads_straight_into_both_axes(tmp_path):
    llama().save_pretrained(tmp_path)
    torch.distributed.barrier()
    with spectp.record_collectives() as records:
        model = spectp.hf.from_pretrained(tmp_path, pg=spectp.ProcessGroup(2), zero_stage=3)
    assert type(model) is transformers.LlamaForCausalLM and not records
    assert stored_share(model) < 0.27
    assert_close(model(IDS).logits, llama()(IDS).logits)


def contents(folder):
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    read = lambda path: safetensors.torch.load_file(path) if "safetensors" in path.suffix else {}  # noqa: E731
    return {str(path.relative_to(folder)): read(path) for path in files}


def assert_exports_alike(model, plain, folder, **options):
    spectp.checkpoint.export(folder / "ours", model, **options)
    if rank() == 0:
        plain.save_pretrained(str(folder / "theirs"), **options)
        torch.testing.assert_close(*map(contents, folder.iterdir()), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["MixtralForCausalLM", "GPTNeoXForCausalLM", "BertForMaskedLM"])
@on_ranks(2)
def test_an_export_has_the_library_s_keys(name, tmp_path):
    plain, model = (tiny_models.build(name, num_hidden_layers=1) for _ in range(2))
    spectp.init_module(model)
    assert_exports_alike(model, plain, tmp_path / "a", max_shard_size="100KB")
    loaded = spectp.hf.from_pretrained(tmp_path / "a" / "ours")
    assert_exports_alike(loaded, plain, tmp_path / "b")
    spectp.checkpoint.save(tmp_path / "saved", model)
    if rank() == 0:
        plain.config.save_pretrained(tmp_path / "saved")
        assert main(["checkpoint", "export", str(tmp_path / "saved"), str(tmp_path / "c")]) == 0
        torch.testing.assert_close(contents(tmp_path / "c"), contents(tmp_path / "b" / "theirs"))


def test_sentence_transformers(tmp_path):
    import sentence_transformers as library

    tiny_models.build("BertModel", num_hidden_layers=1).save_pretrained(tmp_path / "bert")
    words = {word: n for n, word in enumerate("[PAD] [UNK] [CLS] [SEP] [MASK] a b".split())}
    transformers.BertTokenizer(vocab=words).save_pretrained(tmp_path / "bert")
    plain = library.SentenceTransformer(str(tmp_path / "bert"))
    plain.append(library.sentence_transformer.modules.Dense(64, 64))
    expected = plain.encode(["a b", "b"])

    def job():
        spectp.init_module(plain)
        assert stored_share(plain) < 0.55
        spectp.checkpoint.export(tmp_path / "out", plain)
        return plain.encode(["a b", "b"])

    found = spectp.spawn(job, 2)[0]
    opened = library.SentenceTransformer(str(tmp_path / "out")).encode(["a b", "b"])
    torch.testing.assert_close([found, opened], [expected, expected])


@pytest.mark.sweep
@pytest.mark.parametrize("transport", ["auto", "torch"])
def test_a_slow_export_is_no_stall(transport, tmp_path, monkeypatch):
    write = library_format.write_file
    monkeypatch.setattr(library_format, "write_file", lambda *a: time.sleep(4) or write(*a))
    model = torch.nn.Linear(8, 8)

    def job():
        spectp.init_module(
            model, mode="col", pg=spectp.ProcessGroup(transport=transport, timeout=2)
        )
        spectp.checkpoint.export(tmp_path, model)

    spectp.spawn(job, 2)
    torch.testing.assert_close(contents(tmp_path)["model.safetensors"], dict(model.state_dict()))

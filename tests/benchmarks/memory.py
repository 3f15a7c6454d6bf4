"""Peak resident memory a rank, over what the process held before. Linux only."""

import re
import tempfile
from functools import partial
from pathlib import Path

import common
import torch
import transformers
from common import TrainingStep, bert, llama, sharded, token_batch

import spectp

BILLION = {"layers": 20, "width": 2048, "intermediate_size": 5632, "num_attention_heads": 32}
SEVENTY = {
    "layers": 80,
    "width": 8192,
    "intermediate_size": 28672,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
}


def status(key):
    return int(re.search(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def peak(work, ranks, prepare=lambda: None):
    """Only `work` counts towards the peak, but what `prepare` leaves behind is included."""

    def measure():
        with spectp.ShardInitContext(lazy=True):
            small = llama(1, 96, vocab_size=64)
        spectp.init_module(small)  # so that imports and connections are in the baseline
        baseline, prepared = status("VmRSS"), prepare()
        Path("/proc/self/clear_refs").write_text("5")
        work(prepared)
        return status("VmHWM") - baseline

    return max(common.on_ranks(measure, ranks=ranks))


def gigabytes(count):
    return f"{count / 1e9:.2f} GB"


def lazy(**sizes):
    with spectp.ShardInitContext(lazy=True):
        return llama(**sizes)


def training():
    ids = token_batch(4)
    pairs = {
        "BERT-base training": (
            lambda: TrainingStep(sharded(bert()), ids),
            "DTensor",
            lambda: common.dtensor_step(ids)[1],
        ),
        "the same with ZeRO-3": (
            lambda: TrainingStep(spectp.zero.ShardedModel(bert()), ids[:2]),
            "FSDP2",
            lambda: TrainingStep(common.bert_on_fsdp(), ids[:2]),
        ),
    }
    for title, (ours, peer, theirs) in pairs.items():
        found = [peak(lambda step: [step() for _ in range(3)], 2, make) for make in (ours, theirs)]
        yield f"{title}, 2 ranks", gigabytes(found[0]), f"{peer}'s {gigabytes(found[1])}"


def experts(folder):
    common.on_ranks(common.save_experts, folder)
    found = {
        name: peak(
            lambda step: [step() for _ in range(3)],
            2,
            lambda load=load: common.experts_step(load()),
        )
        for name, load in common.with_experts(folder).items()
        if name != "spectp, ZeRO-3 alone"
    }
    ours, peers = found.pop("spectp"), (f"{name}: {gigabytes(n)}" for name, n in found.items())
    yield "Qwen3-MoE training, 2 expert ranks", gigabytes(ours), "; ".join(peers)


def large_models(folder):
    sizes = common.on_ranks(lambda: [p.nbytes for p in lazy(**BILLION).parameters()], ranks=1)[0]
    share = gigabytes(sum(sizes) / 4 + max(sizes))
    limit = f"a quarter of the model and its largest tensor: {share}"
    built = peak(lambda _: sharded(lazy(**BILLION)), 4)
    yield f"lazy build of a {gigabytes(sum(sizes))} Llama, 4 ranks", gigabytes(built), limit
    exported = peak(lambda _: spectp.checkpoint.export(folder, sharded(lazy(**BILLION))), 4)
    yield "the same, then `export`", gigabytes(exported), ""
    loaded = peak(lambda _: spectp.hf.from_pretrained(folder), 4)
    yield "`from_pretrained` of it, 4 ranks", gigabytes(loaded), limit
    import bitsandbytes  # noqa: F401  (so that it is in the baseline)
    from torchao.quantization import Int8WeightOnlyConfig

    for name, config, share in (
        ("int8", transformers.TorchAoConfig(Int8WeightOnlyConfig()), 1 / 4),
        (
            "nf4",
            transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4"),
            9 / 64,
        ),
    ):
        load = partial(spectp.hf.from_pretrained, folder, quantization_config=config)
        tables = 2 * max(sizes)  # they stay floats
        whole = gigabytes(tables + share * (sum(sizes) - tables))
        found = peak(lambda _, load=load: load(), 4)
        yield f"the same, quantised to {name}", gigabytes(found), f"the whole model's {whole}"
    planned = peak(lambda _: spectp.make_plan(lazy(**SEVENTY), 8), 1)
    yield "`make_plan` of a 70B Llama for 8 ranks", gigabytes(planned), ""


if __name__ == "__main__":
    torch.set_num_threads(1)
    # Imported here, once, and not in every forked rank.
    assert transformers.LlamaForCausalLM and transformers.BertForMaskedLM
    with tempfile.TemporaryDirectory() as path:
        rows = [*training(), *experts(f"{path}/experts"), *large_models(path)]
    common.publish(
        "benchmarks.md", "memory", common.table(("work", "peak a rank", "for comparison"), rows)
    )

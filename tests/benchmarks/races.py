"""spectp beside its peers: `races.py [RACE ...]`. Each race's rows are published as it ends."""

import glob
import math
import os
import statistics
import sys
import tempfile
from functools import partial
from unittest import mock

import chart
import common
import torch
import torch.distributed as dist
import transformers
from common import TrainingStep, bert, compiled, decoding, one_process, sharded, token_batch

import spectp
from spectp.tensor.backends import cpu_kernels as kernels
from spectp.tensor.keys import RECIPES

ROUNDS = int(os.environ.get("ROUNDS", "11"))
ONE, THREADS = "one process", "one process, two threads"
THREADS_COMPILED = f"{THREADS}, compiled"
OWN_FLOATS = "float32 on spectp, compiled"
SAME_KERNELS = "spectp, torch's default kernels"


def baselines(run):
    return {ONE: one_process(run), THREADS: one_process(run, threads=2)}


def ours(run):
    """spectp as it comes, and without its choice of kernels where it makes one for float32."""

    def plainly():
        with mock.patch("spectp._torch.onednn_enabled", bool):  # which returns False
            return run()

    choice, *_ = kernels.settings()
    if choice is not None and (choice.onednn_for_matrices or choice.bags_for_rows):
        return {"spectp": run, SAME_KERNELS: plainly}
    return {"spectp": run}


def ours_compiled(load, use):
    def with_default_kernels(graph, inputs):
        no_choice = mock.patch("spectp.tensor.backends.kernel_for", lambda op, *_: op)
        no_gradients = mock.patch("spectp.tensor.backends.gradient_kernel", lambda _: torch.mm)
        with no_choice, no_gradients, mock.patch.dict(RECIPES, clear=True):
            return torch._dynamo.lookup_backend("inductor")(graph, inputs)

    systems = {"spectp": use(compiled(sharded(load())))}
    if os.environ.get("KERNELS", "1") != "0":
        systems[SAME_KERNELS] = use(compiled(sharded(load()), backend=with_default_kernels))
    return systems


def train(folder):
    ids = token_batch(4)
    peers = baselines(TrainingStep(bert(), ids)) | {"DTensor": common.dtensor_step(ids)[1]}
    return peers | ours(TrainingStep(sharded(bert()), ids))


def train_compiled(folder):
    ids = token_batch(4)
    peers = {
        ONE: one_process(TrainingStep(bert(), ids)),
        THREADS_COMPILED: one_process(TrainingStep(compiled(bert()), ids), threads=2),
        "DTensor, compiled": common.dtensor_step(ids, compiled)[1],
    }
    return peers | ours_compiled(bert, lambda model: TrainingStep(model, ids))


def zero(folder):
    ids = token_batch(4)
    own = ids.chunk(2)[dist.get_rank()]
    peers = baselines(TrainingStep(bert(), ids)) | {
        "FSDP2": TrainingStep(common.bert_on_fsdp(), own)
    }
    return peers | ours(TrainingStep(spectp.zero.ShardedModel(bert()), own))


def _on_deepspeed(model):
    import deepspeed

    engine = deepspeed.init_inference(model, tensor_parallel={"tp_size": 2}, dtype=model.dtype)
    torch.set_num_threads(1)
    return engine.module


def _decoders(load):
    peers = baselines(decoding(load())) | {"DeepSpeed": decoding(_on_deepspeed(load()))}
    return peers | ours(decoding(sharded(load())))


def _compiled_decoders(load):
    static = partial(decoding, cache_implementation="static")
    peers = {
        ONE: one_process(decoding(load())),
        THREADS_COMPILED: one_process(static(compiled(load())), threads=2),
        "DeepSpeed": decoding(_on_deepspeed(load())),
        "DeepSpeed, compiled": static(compiled(_on_deepspeed(load()))),
    }
    return peers | ours_compiled(load, static)


def decode_int8(folder):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    def quantized(model):
        quantize_(model, Int8WeightOnlyConfig())
        return model

    static = partial(decoding, cache_implementation="static")
    return {
        ONE: one_process(decoding(quantized(common.llama()))),
        THREADS_COMPILED: one_process(static(compiled(quantized(common.llama()))), threads=2),
        OWN_FLOATS: static(compiled(sharded(common.llama()))),
        "spectp": static(compiled(sharded(quantized(common.llama())))),
    }


def _smol(dtype):
    return partial(transformers.AutoModelForCausalLM.from_pretrained, common.SMOL, dtype=dtype)


def host(folder, prepare=lambda model: model):
    """A model of negligible width: all that is left is Python time, which a GPU must hide."""
    sizes = {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 64}
    thin = partial(common.llama, 32, 32, vocab_size=128, use_cache=False, **sizes)

    def passes(model):
        ids = torch.arange(4).unsqueeze(0)
        for _ in range(10):
            model.zero_grad()
            (loss := model(ids, labels=ids).loss).backward()
        return loss.item()

    split = prepare(sharded(thin().train()))
    return {ONE: partial(passes, thin().train()), "spectp": partial(passes, split)}


def by_blocks(model):
    for block in model.model.layers:
        block.compile()
    return model


def checkpoint(folder):
    import torch.distributed.checkpoint as dcp

    theirs, their_step = common.dtensor_step(token_batch(1))
    step = TrainingStep(sharded(bert()), token_batch(1))
    their_step(), step()

    def with_dcp():
        for action in (dcp.save, dcp.load):
            state = {
                "model": theirs.model.state_dict(),
                "optimizer": theirs.optimizer.state_dict()["state"],
            }
            action(state, checkpoint_id=f"{folder}/dcp")

    def with_spectp():
        for action in (spectp.checkpoint.save, spectp.checkpoint.load):
            action(f"{folder}/spectp", step.model, step.optimizer)

    return {"DCP": with_dcp, "spectp": with_spectp}


def experts(folder):
    common.save_experts(folder)
    return {name: common.experts_step(load()) for name, load in common.with_experts(folder).items()}


LLAMA, SMOL, BERT = "16-layer Llama, 32 tokens", "SmolLM2-135M, 32 tokens", "BERT-base step"
THIN = "32 thin layers, 10 passes"
# For each race: its systems, its title, and its peers. None stands for the fastest other system.
RACES = {
    "train": (train, BERT, "DTensor"),
    "decode": (lambda _: _decoders(common.llama), LLAMA, "DeepSpeed"),
    "smol": (lambda _: _decoders(_smol(torch.float32)), SMOL, "DeepSpeed"),
    "zero": (zero, f"{BERT}, ZeRO-3", "FSDP2"),
    "experts": (experts, "Qwen3-MoE step, 2 expert ranks", None),
    "checkpoint": (checkpoint, "BERT-base + AdamW, save and load", "DCP"),
    "host": (host, THIN, ONE),
    "train_compiled": (train_compiled, f"{BERT}, compiled", None),
    "decode_compiled": (lambda _: _compiled_decoders(common.llama), f"{LLAMA}, compiled", None),
    "smol_compiled": (
        lambda _: _compiled_decoders(_smol(torch.bfloat16)),
        f"{SMOL}, bfloat16, compiled",
        None,
    ),
    "host_compiled": (partial(host, prepare=compiled), f"{THIN}, compiled", ONE),
    "host_blocks": (partial(host, prepare=by_blocks), f"{THIN}, compiled by blocks", ONE),
    "decode_int8": (decode_int8, f"{LLAMA}, int8, compiled", THREADS_COMPILED, OWN_FLOATS),
}
HEAD = ("system", "ms", "x one process", "against the peer (range)")


def run(name, folder):
    torch._dynamo.config.recompile_limit = 64  # the systems share their forward's code
    results, seconds = common.take_turns(RACES[name][0](folder), ROUNDS)
    if dist.get_rank() == 0 and (oracle := results.get("FSDP2", results.get(ONE))):
        # FSDP2 is the oracle of data ranks, whose loss is that of their own rows.
        for found, wanted in zip(results["spectp"], oracle, strict=True):
            if name == "smol_compiled":  # bfloat16 may round a near tie the other way, later on
                found, wanted = found[0][:24], wanted[0][:24]
            assert found == wanted or math.isclose(found, wanted, rel_tol=1e-3)
    return seconds


def rows_of(name, seconds):
    others = [system for system in seconds if not system.startswith("spectp") and system != ONE]
    best = min(others, key=lambda system: statistics.median(seconds[system]), default=None)
    for system, times in seconds.items():
        over_one = f"{common.speed_up(seconds, system, ONE)[0]:.2f}" if ONE in seconds else ""
        ratios = []
        for peer in RACES[name][2:] if system.startswith("spectp") else ():
            middle, least, most = common.speed_up(seconds, system, peer or best)
            ratios.append(f"{middle:.2f} ({least:.2f} to {most:.2f}) x {peer or best}")
        yield system, f"{statistics.median(times) * 1e3:.0f}", over_one, "; ".join(ratios)


def main(names):
    before = set(glob.glob("/dev/shm/deepspeed_*"))
    for name in names or RACES:
        with tempfile.TemporaryDirectory() as folder:
            seconds = common.on_ranks(run, name, folder)[0]
        rows = common.table(HEAD, rows_of(name, seconds))
        common.publish("benchmarks.md", name, f"**{RACES[name][1]}.**\n\n{rows}")
        chart.draw()
    for path in set(glob.glob("/dev/shm/deepspeed_*")) - before:  # DeepSpeed leaves these behind
        os.remove(path)


if __name__ == "__main__":
    main(sys.argv[1:])

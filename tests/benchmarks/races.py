"""spectp beside its peers: `races.py [RACE ...]`. With no names it runs and publishes all."""

import glob
import importlib.util
import math
import os
import statistics
import sys
import tempfile
from datetime import date
from importlib.metadata import version
from unittest import mock

import common
import torch
import torch.distributed as dist
import transformers
from common import TrainingStep, bert, decoding, one_process, sharded, token_batch

import spectp
from spectp.backends import cpu_kernels as kernels

ROUNDS = int(os.environ.get("ROUNDS", "11"))  # twice as many for decoding
ONE, THREADS = "one process", "one process, two threads"
SAME_KERNELS = "spectp, torch's default kernels"


def baselines(run):
    return {ONE: one_process(run), THREADS: one_process(run, threads=2)}


def ours(run):
    """spectp as it comes, and without its choice of kernels where it makes one."""

    def plainly():
        with mock.patch("spectp._torch.onednn_enabled", bool):  # which returns False
            return run()

    return {"spectp": run} | ({SAME_KERNELS: plainly} if kernels._default_is_slow() else {})


def train(folder):
    ids = token_batch(4)
    peers = baselines(TrainingStep(bert(), ids)) | {"DTensor": common.dtensor_step(ids)[1]}
    return peers | ours(TrainingStep(sharded(bert()), ids))


def zero(folder):
    ids = token_batch(4)
    own = ids.chunk(2)[dist.get_rank()]
    peers = baselines(TrainingStep(bert(), ids)) | {
        "FSDP2": TrainingStep(common.bert_on_fsdp(), own)
    }
    return peers | {"spectp": TrainingStep(spectp.zero.ShardedModel(bert()), own)}


def _decoders(load):
    systems = baselines(decoding(load()))
    if importlib.util.find_spec("deepspeed"):
        import deepspeed

        engine = deepspeed.init_inference(
            load(), tensor_parallel={"tp_size": 2}, dtype=torch.float32
        )
        torch.set_num_threads(1)
        systems["DeepSpeed"] = decoding(engine.module)
    return systems | ours(decoding(sharded(load())))


def decode(folder):
    return _decoders(common.llama)


def smol(folder):
    return _decoders(
        lambda: transformers.AutoModelForCausalLM.from_pretrained(common.SMOL, dtype=torch.float32)
    )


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


# The race, what it does, the system to beat, and by how much.
RACES = {
    "train": (train, "BERT-base step", "DTensor", 1.3),
    "decode": (decode, "16-layer Llama, 32 tokens", "DeepSpeed", 1.1),
    "smol": (smol, "SmolLM2-135M, 32 tokens", ONE, 1.25),
    "zero": (zero, "BERT-base step, ZeRO-3", "FSDP2", 1.6),
    "checkpoint": (checkpoint, "BERT-base + AdamW, save and load", "DCP", 1.2),
}


def run(name, folder):
    make, _, peer, _ = RACES[name]
    rounds = ROUNDS * (2 if name in ("decode", "smol") else 1)
    results, seconds = common.take_turns(make(folder), rounds)
    if dist.get_rank() == 0 and peer in results:
        for found, wanted in zip(results["spectp"], results[peer], strict=True):
            assert found == wanted or math.isclose(found, wanted, rel_tol=1e-3)
    return seconds


def rows_of(name, seconds):
    _, title, peer, target = RACES[name]
    peer = peer if peer in seconds else ONE
    for system, times in seconds.items():
        middle, least, most = common.speed_up(seconds, system, peer)
        over_one = f"{common.speed_up(seconds, system, ONE)[0]:.2f}" if ONE in seconds else ""
        over_peer = (
            f"{middle:.2f} ({least:.2f} to {most:.2f}) x {peer}"
            if system.startswith("spectp")
            else ""
        )
        verdict = (
            f"{target}: {'met' if middle >= target else '**missed**'}" if system == "spectp" else ""
        )
        yield title, system, f"{statistics.median(times) * 1e3:.0f}", over_one, over_peer, verdict
        title = ""


def draw(timings):
    import matplotlib.pyplot as plt

    figure, panels = plt.subplots(
        len(timings),
        figsize=(8, 8),
        layout="constrained",
        height_ratios=[*map(len, timings.values())],
    )
    for panel, (name, seconds) in zip(panels, timings.items(), strict=True):
        medians = [statistics.median(times) * 1e3 for times in seconds.values()]
        colours = ["#1f6fb2" if system.startswith("spectp") else "#a8a8a8" for system in seconds]
        panel.bar_label(panel.barh(list(seconds), medians, color=colours), fmt="%.0f ms", padding=3)
        panel.set_title(f"{RACES[name][1]} (shorter is better)", loc="left", fontsize=10)
        panel.set(xticks=[], xlim=(0, 1.15 * max(medians)))
        panel.invert_yaxis()
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(common.DOCS / "benchmarks.png", dpi=90)


def main(names):
    timings, before = {}, set(glob.glob("/dev/shm/deepspeed_*"))
    for name in names or RACES:
        with tempfile.TemporaryDirectory() as folder:
            timings[name] = common.on_ranks(run, name, folder)[0]
        print(*rows_of(name, timings[name]), sep="\n", flush=True)
    for path in set(glob.glob("/dev/shm/deepspeed_*")) - before:  # DeepSpeed leaves these behind
        os.remove(path)
    if not names:
        packages = [
            p for p in ("torch", "transformers", "deepspeed") if importlib.util.find_spec(p)
        ]
        processor = torch.cpu.get_capabilities()["cpu_name"]
        machine = f"{processor} ({torch.backends.cpu.get_cpu_capability()}), {os.cpu_count()} cores"
        setting = f"{machine}; {', '.join(f'{p} {version(p)}' for p in packages)}; {date.today()}."
        setting += f" `ROUNDS={ROUNDS} make bench`."
        chart = "![The same times as bars](benchmarks.png)"
        head = ("race", "system", "ms", "x one process", "against the peer (range)", "target")
        rows = [row for name, seconds in timings.items() for row in rows_of(name, seconds)]
        common.publish(
            "benchmarks.md", "races", f"{setting}\n\n{common.table(head, rows)}\n\n{chart}"
        )
        draw(timings)


if __name__ == "__main__":
    main(sys.argv[1:])

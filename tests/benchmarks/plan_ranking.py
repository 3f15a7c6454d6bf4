"""`spectp plan`'s ranking, against measured steps on the slow link. It needs root."""

import contextlib
import io
import json
import statistics
import sys
import tempfile
import time

import common
import slow_link
import torch.distributed as dist

import spectp
from spectp.cli import main as command

JOBS, ROUNDS = ((1, 64), (2, 256), (1, 160)), 3  # samples for each data rank, and their tokens


def planned(folder, batch, tokens):
    words = f"--devices 2 --devices-per-host 1 --hardware cpu --network {slow_link.RATE} --train"
    words += f" --batch {batch} --tokens {tokens} --json"
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        command(["plan", folder, *words.split()])
    return [one for one in json.loads(printed.getvalue())["layouts"] if one["zero_stage"] != 2]


def on_rank(jobs):
    rank = spectp.ProcessGroup().rank()
    slow_link.slow_down()
    for (batch, tokens), layouts in zip(JOBS, jobs, strict=True):
        steps, seconds = [], [[] for _ in layouts]
        for layout in layouts:
            exec(layout["code"], {"spectp": spectp, "model": (model := slow_link.model())})
            ids = common.token_batch(batch, tokens, rank * (layout["data"] > 1), 4096)
            steps.append(common.TrainingStep(model, ids))
        for _ in range(2 + ROUNDS):
            for step, times in zip(steps, seconds, strict=True):
                dist.barrier()
                start = time.perf_counter()
                step()
                dist.barrier()
                times.append(time.perf_counter() - start)
        if rank == 0:
            print("measured", json.dumps([statistics.median(t[2:]) for t in seconds]), flush=True)


def main():
    with slow_link.two_hosts() as hosts, tempfile.TemporaryDirectory() as folder:
        config = slow_link.model().config
        config.architectures = ["LlamaForCausalLM"]
        config.save_pretrained(folder)
        jobs = [planned(folder, *job) for job in JOBS]
        lines = slow_link.torchrun(hosts, 1, __file__, json.dumps(jobs), timeout=1500)
    measured = [json.loads(line[9:]) for line in lines if line.startswith("measured")]
    rows = [
        [
            f"{batch} x {tokens}",
            "{tensor} x {context} x {data}, ZeRO {zero_stage}".format(**one),
            f"{one['seconds_per_sample'] * 1e3:.0f}",
            f"{step / batch / one['data'] * 1e3:.0f}",
        ]
        for (batch, tokens), layouts, seconds in zip(JOBS, jobs, measured, strict=True)
        for one, step in zip(layouts, seconds, strict=True)
    ]
    head = ["tokens a data rank", "tensor x context x data", "estimate, ms a sample", "measured"]
    common.publish("benchmarks.md", "ranking", common.table(head, rows))


if __name__ == "__main__":
    on_rank(json.loads(sys.argv[1])) if sys.argv[1:] else main()

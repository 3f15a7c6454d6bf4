"""What spectp adds: to one op, to one rank, to a save, and as models grow."""

import copy
import statistics
import tempfile
import time
import timeit
from functools import partial

import common
import torch
import torch.nn.functional as F
from common import TrainingStep, bert, decoding, llama, sharded, token_batch

import spectp


def microseconds(run, number=1000):
    return min(timeit.repeat(run, number=number, repeat=7)) / number * 1e6


def best_in_turns(runs, number=200):
    """Short spells in turns, so that a busy stretch of the machine favours no one."""
    rounds = [[timeit.timeit(run, number=number) for run in runs] for _ in range(100)]
    return [min(times) / number * 1e6 for times in zip(*rounds, strict=True)]


def single_ops():
    spec = spectp.TensorSpec(
        spectp.ProcessGroup(),
        spectp.ShardSpec([0], [2]),
        spectp.ComputeSpec(spectp.ComputePattern.TP1D),
    )
    rows = []
    for gradients in (False, True):
        ours, x = spectp.SpecTensor(torch.ones(16, 8), spec), torch.ones(4, 8)
        theirs = spectp.to_dtensor(ours)
        replicated = type(theirs).from_local(x, theirs.device_mesh)
        operands = [(torch.ones(8, 8), x), (ours, x), (theirs, replicated)]
        operands = [(w.requires_grad_(gradients), x) for w, x in operands]
        ops = {
            "add": lambda w, x: w + w,
            "transpose": lambda w, x: w.transpose(0, 1),
            "linear": lambda w, x: F.linear(x, w),
        }
        for name, op in ops.items():
            with torch.set_grad_enabled(gradients):
                plain, *others = best_in_turns([partial(op, *pair) for pair in operands])
            ours, theirs = (one - plain for one in others)
            label = f"time added to {name}, {'with' if gradients else 'without'} gradients"
            rows.append((label, f"{ours:.1f} µs; DTensor {theirs:.1f} µs"))
    return rows


def one_rank():
    plain = llama(4, 192, vocab_size=1000)
    model = copy.deepcopy(plain)
    spectp.init_module(model)
    _, seconds = common.take_turns({"plain": decoding(plain, 8), "spectp": decoding(model, 8)}, 150)
    cost = 1 / common.speed_up(seconds, "spectp", "plain")[0] - 1
    return [("`init_module` on one rank, decoding a small Llama", f"{cost:+.1%}")]


class Idle(torch.nn.Linear):
    def __init__(self):
        super().__init__(2, 2)

    def forward(self, **inputs):
        return None


def guards():
    model = sharded(llama())
    inputs = {"input_ids": token_batch(1, 1), "attention_mask": torch.ones(1, 48)}
    guarded, unguarded = Idle(), Idle()
    spectp.init_module(guarded, mode="col")
    spectp.init_module(unguarded, mode="col", guards=False)
    times = best_in_turns([partial(one, **inputs) for one in (guarded, unguarded)], number=20)
    cost = times[0] - times[1]
    step = microseconds(decoding(model), number=1) / 32
    return [
        (
            "the guards, by themselves, against one decoding step",
            f"{cost:.0f} µs, {cost / step:.2%}",
        )
    ]


def background_save(folder):
    step = TrainingStep(sharded(bert()), token_batch(1))
    step()
    blocking, stalls = [], []
    for _ in range(5):
        for times, save in (
            (blocking, spectp.checkpoint.save),
            (stalls, spectp.checkpoint.async_save),
        ):
            torch.distributed.barrier()
            start = time.perf_counter()
            pending = save(folder, step.model, step.optimizer)
            times.append(time.perf_counter() - start)
            if pending:
                pending.wait()
    stall, whole = statistics.median(stalls), statistics.median(blocking)
    return [
        (
            "`async_save`'s stall, BERT-base + AdamW",
            f"{stall * 1e3:.0f} of {whole * 1e3:.0f} ms, {stall / whole:.0%}",
        )
    ]


def planning():
    def seconds_to_plan(model):
        with torch.no_grad():
            forward = min(
                timeit.repeat(lambda: model(token_batch(2, 8, high=100)), number=1, repeat=2)
            )
        return min(timeit.repeat(lambda: spectp.make_plan(model, 2), number=1, repeat=2)) - forward

    base, shallow, deep = map(seconds_to_plan, (bert(), llama(12, 192), llama(120, 192)))
    return [
        ("planning BERT-base, beyond one forward pass", f"{base:.2f} s"),
        ("planning a Llama of 12 and of 120 layers", f"{shallow:.2f} s and {deep:.2f} s"),
    ]


def growth():
    sizes, systems = ((4, 128), (4, 1280), (40, 128)), {}
    for layers, length in sizes:
        plain, ids = llama(layers, 384, vocab_size=2000).train(), token_batch(1, length, high=2000)
        systems[layers, length] = TrainingStep(sharded(copy.deepcopy(plain)), ids)
        systems["one", layers, length] = common.one_process(TrainingStep(plain, ids))
    _, seconds = common.take_turns(systems, 15)  # all in turns, as the rows are to be compared
    return [
        (
            "training a Llama of {} layers on {} tokens".format(*size),
            "{:.2f} ({:.2f} to {:.2f}) x one process".format(
                *common.speed_up(seconds, size, ("one", *size))
            ),
        )
        for size in sizes
    ]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as path:
        parts = [
            (single_ops, 2),
            (one_rank, 1),
            (guards, 2),
            (lambda: background_save(path), 2),
            (planning, 1),
            (growth, 2),
        ]
        found = [row for part, ranks in parts for row in common.on_ranks(part, ranks=ranks)[0]]
    common.publish("benchmarks.md", "overheads", common.table(("measure", "result"), found))

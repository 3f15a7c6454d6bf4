"""How near compiled runs come to the machine's limits.

A token cannot come sooner than both ranks can read their weights from memory. A training step on
two ranks should take half the time of one compiled process. Each limit is measured in turns with
the run that it bounds.
"""

import functools
import statistics
import time
from itertools import pairwise

import common
import torch
import torch.distributed as dist

import spectp
from spectp.quantized.finding import stored_tensors
from spectp.tensor.backends import on_huge_pages

TOKENS, ROUNDS = 32, 9


def quantized(model):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    quantize_(model, Int8WeightOnlyConfig())
    return model


def reading(model):
    """Sums as many bytes as a token needs: all weights, but one row of the table."""
    table = model.get_input_embeddings().weight
    parts = stored_tensors(parameter for parameter in model.parameters() if parameter is not table)
    block = on_huge_pages(torch.ones(sum(spectp.local_tensor(part).nbytes for part in parts) // 4))

    def seconds():
        dist.barrier()
        start = time.perf_counter()
        block.sum()
        return time.perf_counter() - start

    return lambda: statistics.median(seconds() for _ in range(9))


def decode(kind):
    """For each round: the limit, a whole token, and the part of it in the model."""
    model = common.llama().to(torch.bfloat16 if kind == "bfloat16" else torch.float32)
    spectp.init_module(quantized(model) if kind == "int8" else model)
    eager, graph, calls, rounds = model.forward, common.compiled(model).forward, [], []

    @functools.wraps(eager)
    def forward(input_ids, **rest):
        start = time.perf_counter()
        output = (graph if input_ids.shape[1] == 1 else eager)(input_ids, **rest)
        calls.append((start, time.perf_counter() - start))
        return output

    model.forward, limit = forward, reading(model)
    for _ in range(1 + ROUNDS):
        common.decoding(model, TOKENS, cache_implementation="static")()
        starts, lengths = zip(*calls[1 - TOKENS :], strict=True)
        token = statistics.mean(after - before for before, after in pairwise(starts))
        rounds.append((limit(), token, statistics.mean(lengths)))
    return rounds[1:]


def train(_):
    ids = common.token_batch(4)
    systems = {
        "whole": common.one_process(common.TrainingStep(common.compiled(common.bert()), ids)),
        "split": common.TrainingStep(common.compiled(common.sharded(common.bert())), ids),
    }
    seconds = common.take_turns(systems, ROUNDS)[1]
    return [(whole / 2, split) for whole, split in zip(*seconds.values(), strict=True)]


def row(name):
    rounds = common.on_ranks(train if name == "train" else decode, name)[0]
    limit, taken, *inside = (1e3 * statistics.median(one) for one in zip(*rounds, strict=True))
    share = statistics.median(one[0] / one[1] for one in rounds)
    work = "A BERT-base step" if name == "train" else f"A token of the 16-layer Llama in {name}"
    outside = f"{taken - inside[0]:.1f}" if inside else ""
    return work, f"{taken:.1f}", outside, f"{limit:.1f}", f"{share:.0%}"


if __name__ == "__main__":
    head = ("work", "ms", "of which outside the model", "limit, ms", "share of the limit")
    rows = map(row, ("float32", "bfloat16", "int8", "train"))
    common.publish("benchmarks.md", "limits", common.table(head, rows))

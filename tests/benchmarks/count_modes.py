"""Counts one rank's traffic and memory in each mode, on meta tensors and a simulated group."""

import common
import torch

import spectp
from spectp.planner.plan import human_bytes
from spectp.planner.simulation import simulate

SIZES = {
    "layers": 2,
    "width": 32768,
    "intermediate_size": 131072,
    "num_attention_heads": 512,
    "num_key_value_heads": 512,
}
GRIDS = {4: [1], 8: [2], 16: [1], 32: [2], 64: [1, 4], 256: [1, 4], 512: [2, 8]}


def count(ranks, **options):
    with spectp.ShardInitContext(lazy=True, dtype=torch.bfloat16):
        model = common.llama(**SIZES, vocab_size=32768).train()
    plan, ids = spectp.make_plan(model, ranks, **options), torch.zeros(256, 512, dtype=torch.int64)
    cost = simulate(model, plan, {"input_ids": ids, "labels": ids, "use_cache": False})
    return cost.step_collectives, *map(
        human_bytes, (cost.step_bytes, max(plan.bytes_by_rank()), cost.saved_bytes)
    )


def rows():
    for ranks, depths in GRIDS.items():
        yield ranks, "1D", *count(ranks)
        yield "", "1D + sequence", *count(ranks, sequence_parallel=True)
        for depth in depths:
            yield (
                "",
                f"2.5D, depth {depth}" if depth > 1 else "2D",
                *count(ranks, mode="2.5d", depth=depth),
            )


if __name__ == "__main__":
    head = ("ranks", "mode", "collectives", "bytes received", "weights", "activations kept")
    common.publish("modes.md", "counted", common.table(head, list(rows())))

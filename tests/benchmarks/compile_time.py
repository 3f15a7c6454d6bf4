"""How long the first call of a compiled model takes, split and whole, in two starts."""

import os
import tempfile
import time

import common
import torch


def first_call(is_split, is_training, folder):
    """Both ranks compile in either case, so that the cores are equally busy."""
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{folder}/{torch.distributed.get_rank()}"
    torch.compile(torch.sin)(torch.ones(2))  # imports, and Inductor's probes of the C++ compiler
    model = common.llama(layers=4)
    model = common.compiled(common.sharded(model) if is_split else model)
    ids, start = common.token_batch(2), time.perf_counter()
    if is_training:
        model.train()(ids, labels=ids).loss.backward()
    else:
        common.decoding(model, tokens=3, cache_implementation="static")()
    return time.perf_counter() - start


def main():
    rows = []
    for is_training, work in ((True, "forward and backward"), (False, "prompt and decoding")):
        starts = []
        for is_split in (False, True):
            with tempfile.TemporaryDirectory() as folder:
                args = first_call, is_split, is_training, folder
                starts.append([max(common.on_ranks(*args)) for _ in range(2)])
        for cache, whole, split in zip(("empty", "filled"), *starts, strict=True):
            rows.append((work, cache, f"{whole:.1f}", f"{split:.1f}", f"{split / whole:.2f}"))
    head = ("4-layer Llama", "disk cache", "whole, s", "split, s", "ratio")
    common.publish("benchmarks.md", "compile_time", common.table(head, rows))


if __name__ == "__main__":
    main()

"""The time that a `remote` handle adds to a call."""

import statistics
import time

import common
import torch
from torch import nn

import spectp

X = torch.ones(1, 8)


def build():
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8))
    spectp.init_module(model, example_inputs=X)
    return model


@torch.no_grad()
def seconds(function):
    def once():
        start = time.perf_counter()
        function(X)
        return time.perf_counter() - start

    return statistics.median(once() for _ in range(500))


if __name__ == "__main__":
    with spectp.remote(build, 2) as model:
        on_ranks = model.run(seconds)
        calls = {"`model(x)`": model, "`model.forward(x)`": lambda x: model.forward(x)}
        rows = [(name, f"{(seconds(call) - on_ranks) * 1e3:.2f}") for name, call in calls.items()]
    common.publish("benchmarks.md", "remote", common.table(("call", "ms added"), rows))

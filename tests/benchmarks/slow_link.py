"""Training steps on two hosts joined by a slow link. It needs root, for network namespaces.

A step is timed with the link slowed and with it at full speed. The difference is communication that
was not hidden. The time that its bytes take on the slow link, when nothing else runs, is all of it.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import product
from pathlib import Path

import common
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import spectp
from spectp import zero

sys.path.append(str(Path(__file__).parents[1]))
from hosts import run, torchrun, two_hosts

RATE, ROUNDS = "1gbit", 7
EVEN = {"intermediate_size": 1376}  # DTensor needs sizes that the ranks divide


def slow_down():
    """Returns how, since a kernel may lack netem."""
    try:
        run(f"tc qdisc add dev wire root netem rate {RATE} delay 1ms limit 100000")
    except subprocess.CalledProcessError:
        run(f"tc qdisc add dev wire root tbf rate {RATE} burst 256kb latency 100ms")
        return "tbf"
    return "netem, with 1 ms of delay"


def model(**sizes):
    return common.llama(8, 512, num_attention_heads=8, vocab_size=4096, **sizes).train()


def on_fsdp():
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import init_device_mesh

    whole, mesh = model(), init_device_mesh("cpu", (2,))
    for layer in whole.model.layers:
        fully_shard(layer, mesh=mesh)
    return fully_shard(whole, mesh=mesh)


def with_tensor_ranks(pg):
    spectp.init_module(split := model(), pg=pg)
    return zero.ShardedModel(split)


def on_dtensor():
    """The plan that transformers has for Llama's blocks."""
    from torch.distributed.tensor import init_device_mesh, parallel

    columns, rows = parallel.ColwiseParallel, parallel.RowwiseParallel
    styles = {f"model.layers.*.*.{name}_proj": columns() for name in ("[qkv]", "gate", "up")}
    styles |= {f"model.layers.*.*.{name}_proj": rows() for name in ("o", "down")}
    return parallel.parallelize_module(model(**EVEN), init_device_mesh("cpu", (2,)), styles)


def split_by_tensor_ranks():
    spectp.init_module(split := model(**EVEN), pg=spectp.ProcessGroup(2))
    return split


class Backward:
    """Only the backward pass of a step, over one graph."""

    def __init__(self, model, ids):
        self.model, self.loss = model, model(input_ids=ids, labels=ids).loss

    def __call__(self):
        self.model.zero_grad()
        self.loss.backward(retain_graph=True)


def sent_bytes():
    return int(Path("/sys/class/net/wire/statistics/tx_bytes").read_text())


def on_rank():
    ids = common.token_batch(4, 192, pg.dp_local_rank(), 4096)
    races = [{"spectp, ZeRO-3 with 2 tensor ranks": lambda: with_tensor_ranks(pg)}]
    if pg.mesh.tp == 1:
        races = [
            {
                "spectp, `data_parallel`": lambda: zero.data_parallel(model(), pg),
                "DDP": lambda: DistributedDataParallel(model()),
            },
            {"spectp, ZeRO-3": lambda: zero.ShardedModel(model(), pg), "FSDP2": on_fsdp},
        ]
        common.save_experts(sys.argv[1])
        loaders = common.with_experts(sys.argv[1]).items()
        races.append({f"experts: {name}": load for name, load in loaders})
        same = common.token_batch(4, 192, 0, 4096)
        makers = {"spectp, 2 tensor ranks": split_by_tensor_ranks, "DTensor": on_dtensor}
        for kind, suffix in ((common.TrainingStep, ""), (Backward, ": backward alone")):
            time_steps({name + suffix: kind(make(), same) for name, make in makers.items()})
    for race in races:
        ids = ids[:2, :128] if "experts: spectp" in race else ids
        time_steps({name: common.TrainingStep(make(), ids) for name, make in race.items()})


def time_steps(steps):
    is_host = dist.get_rank() % pg.mesh.tp == 0
    seconds, sent, how = {}, {}, ""
    for is_slow, name in product([None] * 2 + [True, False] * ROUNDS, steps):
        how = slow_down() if is_slow and is_host else how
        dist.barrier()
        start, before = time.perf_counter(), sent_bytes()
        steps[name]()
        dist.barrier()
        seconds.setdefault((name, is_slow), []).append(time.perf_counter() - start)
        sent[name] = sent_bytes() - before
        if is_slow and is_host:
            run("tc qdisc del dev wire root")
    for name in steps if dist.get_rank() == 0 else ():
        slow, fast = (statistics.median(seconds[name, is_slow]) for is_slow in (True, False))
        print(json.dumps([name, slow, fast, sent[name] * 8 / 1e9, how]), flush=True)


def main():
    with two_hosts() as hosts, tempfile.TemporaryDirectory() as folder:
        lines = [
            line
            for each in (1, 2)
            for line in torchrun(hosts, each, __file__, folder, timeout=1500)
        ]
    results = [json.loads(line) for line in lines if line.startswith('["')]
    rows = [
        [name, f"{slow:.2f}", f"{fast:.2f}", f"{wire:.2f}", f"{1 - (slow - fast) / wire:.0%}"]
        for name, slow, fast, wire, _ in results
    ]
    head = [f"seconds a step, at {RATE} ({results[0][4]})", "slow", "fast", "on the wire", "hidden"]
    common.publish("benchmarks.md", "slow link", common.table(head, rows))


if __name__ == "__main__":
    if sys.argv[1:]:
        pg = spectp.ProcessGroup(dp_degree=2)
        on_rank()
    else:
        main()

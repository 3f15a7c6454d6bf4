"""What a rank pays for the size of its job: in connections, and in a checkpoint's bookkeeping.

Connections are counted on real ranks. For checkpoints, the first rank of a large job runs by
itself: its messages are echoed as the others', and their files are hard links to its own.
"""

import os
import tempfile
import time
import tracemalloc
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import common
import psutil
import torch
from torch import nn

import spectp
from spectp import checkpoint
from spectp.checkpoint import files, reader
from spectp.comm import gossip
from spectp.comm.axis import Axis
from spectp.spec.cut import Cut
from spectp.spec.layout import Layout, Split
from spectp.spec.mesh import DP, TP, Mesh
from spectp.tensor.placement import install
from spectp.zero.partition import share_of, with_zero_split

# Llama's layers, width and MLP. The vocabulary is rounded up, so that all ranks' files are alike.
JOBS = {8: ("1B", 16, 2048, 8192), 512: ("70B", 80, 8192, 28672), 4096: ("405B", 126, 16384, 53248)}
VOCABULARY, KEYS = 131072, 1024


def count_connections(folder):
    pg = spectp.ProcessGroup(tp_degree=2)
    spectp.init_module(model := nn.Linear(8, 8), pg=pg, mode="col", zero_stage=3)
    model(torch.ones(1, 8)).sum().backward()
    checkpoint.async_save(folder, model).wait()
    found = psutil.Process().net_connections("tcp")
    pg.everyone.exchange("the end", b"")
    return sum(one.status == psutil.CONN_ESTABLISHED for one in found)


class Clock:
    """Leaves out what is not bookkeeping: the data itself, and the making of the links."""

    def __init__(self):
        self.left_out = 0.0

    def leaving_out(self, function):
        def timed(*args):
            start = time.perf_counter()
            try:
                return function(*args)
            finally:
                self.left_out += time.perf_counter() - start

        return timed

    @contextmanager
    def measuring(self, seconds):
        data = (
            (files, "_write_tensor"),
            (os, "fsync"),
            (files, "read_into"),
            (reader.Reader, "_matches"),
        )
        with ExitStack() as stack:
            for owner, name in data:
                stack.enter_context(
                    mock.patch.object(owner, name, self.leaving_out(getattr(owner, name)))
                )
            self.left_out, start = 0.0, time.perf_counter()
            yield
            seconds.append(time.perf_counter() - start - self.left_out)


class Echo:
    """A transport on which every rank says what the first one does."""

    def __init__(self, size, folder, clock):
        self.size, self.folder, self.order = size, folder, self
        self.link_files = clock.leaving_out(self.link_files)

    def run(self, doing, collective, *args):
        return collective(*args)

    def exchange(self, call, message):
        return [message] * self.size

    def link_files(self):
        for path in list(self.folder.glob("*-rank0-*")):
            for rank in range(1, self.size):
                os.link(path, path.with_name(path.name.replace("-rank0-", f"-rank{rank}-")))

    def exchange_long(self, call, data, lengths):
        if call.kind != "checkpoint: files":
            return [data] * self.size
        self.link_files()
        return [data.replace(b"-rank0-", b"-rank%d-" % rank) for rank in range(self.size)]


def job(ranks, sizes, folder, clock):
    """The first rank's model and AdamW, on 8 tensor ranks with ZeRO-3."""
    layers, width, inner = sizes
    pg = spectp.ProcessGroup.simulated(Mesh(8, ranks // 8))
    pg._axes["world"] = Axis("world", tuple(range(ranks)), 0, Echo(ranks, folder, clock))
    by_rows = [(width, width), (KEYS, width), (KEYS, width), (inner, width), (inner, width)]
    layer = [*((shape, 0) for shape in by_rows), ((width, width), 1), ((width, inner), 1)]
    layer += [((width,), None)] * 2
    model = nn.ParameterList()
    for shape, dim in [*layer * layers, *[((VOCABULARY, width), 0)] * 2]:
        layout = Layout.of([] if dim is None else [Split(TP, dim, Cut.even(shape[dim], 8))])
        layout = with_zero_split(layout, shape, pg, DP).effective
        model.append(parameter := nn.Parameter(torch.empty(0)))
        install(parameter, torch.zeros(layout.local_shape(shape, pg.mesh, 0)), pg, layout, None)
        share_of(parameter, pg, DP)
    optimizer = torch.optim.AdamW(model.parameters())
    for parameter in model:
        moments = {key: torch.zeros_like(parameter) for key in ("exp_avg", "exp_avg_sq")}
        optimizer.state[parameter] = {"step": torch.tensor(1.0), **moments}
    return model, optimizer


def bookkeeping(ranks, traces):
    """Seconds to save, to load, and to load on half as many ranks; or the most memory of those."""
    clock, seconds, peaks = Clock(), [], []
    with tempfile.TemporaryDirectory() as name:
        folder, sizes = Path(name), JOBS[ranks][1:]
        for count, work in (
            (ranks, checkpoint.save),
            (ranks, checkpoint.load),
            (max(8, ranks // 2), checkpoint.load),
        ):
            state = job(count, sizes, folder, clock)
            traces and tracemalloc.start()
            with clock.measuring(seconds):
                work(folder, *state)
            peaks.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()
            del state
        return max(peaks) if traces else (seconds, (folder / "manifest.json").stat().st_size)


def main():
    rows = []
    for ranks in (2, 8, 32):
        with tempfile.TemporaryDirectory() as folder:
            most = max(common.on_ranks(count_connections, folder, ranks=ranks))
        assert most == 2 * len(gossip.neighbours(0, ranks))
        rows.append([ranks, most, "counted"])
    rows += [[f"{n:,}", 2 * len(gossip.neighbours(0, n)), "by the same rule"] for n in (512, 4096)]
    common.publish(
        "benchmarks.md", "connections", common.table(["ranks", "a rank's connections", ""], rows)
    )
    rows = []
    for ranks, (model, *_) in JOBS.items():
        ((seconds, size),), (peak,) = (
            common.on_ranks(bookkeeping, ranks, flag, ranks=1) for flag in (False, True)
        )
        times = [f"{one:.2f} s" for one in seconds[: 2 + (ranks > 8)]] + ["-"] * (ranks == 8)
        rows.append([f"{ranks:,}", model, *times, f"{peak / 1e6:.0f} MB", f"{size / 1e6:.1f} MB"])
    head = "ranks", "model", "save", "load", "load on half the ranks", "most memory", "manifest"
    common.publish("benchmarks.md", "bookkeeping", common.table(head, rows))


if __name__ == "__main__":
    main()

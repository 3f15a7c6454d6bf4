"""Runs a framework's job on a mesh, and with its stock classes in one process."""

import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import torch
from helpers import each, stored_share

import spectp


class Mesh(NamedTuple):
    tp: int = 1
    dp: int = 1
    stage: int = 0
    cp: int = 1
    copies: int = 1
    ep: int = 1

    def __str__(self):
        more = f"-cp{self.cp}" * (self.cp > 1) + f"-copies{self.copies}" * (self.copies > 1)
        more += f"-ep{self.ep}" * (self.ep > 1)
        return f"{self.tp}x{self.dp}-stage{self.stage}{more}"

    @property
    def options(self):
        degrees = {"tp_degree": self.tp, "cp_degree": self.cp, "dp_replicate_degree": self.copies}
        return degrees | {"ep_degree": self.ep, "zero_stage": self.stage}

    @property
    def shards(self):
        return self.dp * self.cp // self.copies


ALONE = Mesh()  # stands for the stock classes
TENSOR, BOTH = Mesh(2), Mesh(2, 2, 3)
CONTEXT, HYBRID = Mesh(1, 2, 3, 2), Mesh(1, 2, 2, 2, copies=2)
DATA = [Mesh(1, 2, stage) for stage in range(4)]


def on_meshes(*quick):
    """`make test` takes these, and `make sweep` the others."""
    every = dict.fromkeys([*quick, TENSOR, *DATA, BOTH, CONTEXT, HYBRID])
    return each("mesh", every, swept=every.keys() - quick, ids=str)


def weights(model):
    return {name: spectp.full_tensor(p).detach().clone() for name, p in model.named_parameters()}


def assert_spread(model, mesh):
    most = 1 / (mesh.tp * (mesh.shards if mesh.stage == 3 else 1))
    assert stored_share(model) < most + 0.15


def assert_shared_out(optimizer, mesh):
    state = [t for one in optimizer.state.values() for t in one.values() if getattr(t, "ndim", 0)]
    share = sum(spectp.local_tensor(t).numel() for t in state) / sum(t.numel() for t in state)
    assert share < 1 / (mesh.shards if mesh.stage else 1) + 0.05


_jobs = []


def _run_latest():
    return _jobs[-1]()


def run_on(mesh, job):
    """`job(mesh)` on the first rank. One process is forked too, since frameworks keep state."""
    if mesh is not ALONE:
        return spectp.spawn(job, mesh.tp * mesh.cp * mesh.dp, mesh, timeout=400, threads=1)[0]
    _jobs.append(lambda: pickle.dumps(job(ALONE)))
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pickle.loads(pool.submit(_run_latest).result())


def assert_like_one_process(mesh, job, tolerance=1e-3):
    ours, theirs = run_on(mesh, job), run_on(ALONE, job)
    torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance / 10)
    return ours

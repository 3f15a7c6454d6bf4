"""Failures are quick, reach every rank, and name the one at fault."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
import torch
from helpers import TESTS, assert_same_weights, mlp, mlp_pair, on_ranks, rank, shard
from torch import nn

import spectp
from spectp import RankError

both_transports = pytest.mark.parametrize("transport", ["auto", "torch"])


@contextmanager
def job(count, tp, transport):
    """Ranks of rank_script.py, once they are training. Nothing reaps them until the end."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    shared = {
        "WORLD_SIZE": str(count),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "GLOO_SOCKET_IFNAME": "lo",
    }
    command = [sys.executable, str(TESTS / "rank_script.py"), str(tp), transport]
    with ExitStack() as stack:
        processes = []
        for index in range(count):
            environment = os.environ | shared | {"RANK": str(index)}
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
            processes.append(
                stack.enter_context(subprocess.Popen(command, env=environment, text=True, **pipes))
            )
            stack.callback(processes[-1].kill)
        assert [process.stdout.readline() for process in processes] == ["running\n"] * count
        yield processes


@pytest.mark.parametrize(
    ("transport", "victim"), [("auto", 3), pytest.param("torch", 0, marks=pytest.mark.sweep)]
)
def test_every_survivor_names_the_dead_rank(transport, victim):
    before = os.listdir("/dev/shm")
    with job(4, 2, transport) as processes:
        assert os.listdir("/dev/shm") == before  # so even killing them all leaves nothing
        os.kill(processes.pop(victim).pid, signal.SIGKILL)  # it stays a zombie
        for process in processes:
            assert f"RankError: rank {victim} died" in process.communicate(timeout=30)[1]
            assert process.returncode != 0


@pytest.mark.sweep
@pytest.mark.parametrize("transport", ["auto", "torch"])
def test_ctrl_c_ends_all_ranks(transport):
    with job(2, 2, transport) as (first, second):
        second.send_signal(signal.SIGSTOP)
        time.sleep(0.5)  # so that the first is interrupted while it waits
        first.send_signal(signal.SIGINT)
        assert any("KeyboardInterrupt" in line for line in first.stderr)
        second.send_signal(signal.SIGCONT)
        assert first.wait(30) != 0
        assert second.wait(30) != 0


@both_transports
def test_a_stalled_rank_is_named(transport):
    def run():
        axis = spectp.ProcessGroup(transport=transport, timeout=1).everyone
        if rank() == 1:
            time.sleep(3)
            return
        with pytest.raises(RankError, match=r"^rank 1 stalled"):
            axis.all_reduce(torch.ones(1))

    spectp.spawn(run, 3, timeout=300)


@both_transports
def test_mismatched_collectives_say_what_each_rank_did(transport, monkeypatch):
    def run():
        pg = spectp.ProcessGroup(transport=transport)
        weight = shard(torch.ones(4, 2), 0, pg)
        with pytest.raises(
            RankError, match=r"rank 0: all_gather\(dim 0, \[4, 2\].*\n.*rank 1: all_reduce"
        ):
            weight.sum() if rank() else spectp.full_tensor(weight)
        for different in (
            torch.ones(1 + rank()),
            torch.ones(2, dtype=[torch.int32, torch.float32][rank()]),
        ):
            with pytest.raises(RankError, match="mismatched"):
                pg.everyone.all_reduce(different)
        return weight.sum().item()

    monkeypatch.setenv("SPECTP_DEBUG", str(int(transport == "torch")))
    assert spectp.spawn(run, 2, timeout=300) == [8, 8]


@both_transports
@on_ranks(3)
def test_ranks_that_disagree(transport):
    options = {"pg": spectp.ProcessGroup(transport=transport), "example_inputs": torch.ones(1, 6)}
    with pytest.raises(RankError, match=r"(?s)rank 2.*\[13, 6\].*\[14, 6\]"):
        spectp.init_module(mlp(6, 13 + rank() // 2), **options)
    with pytest.raises(RankError, match="plan differs"):
        spectp.init_module(mlp(), mode="col" if rank() else "row", **options)
    with pytest.raises(spectp.ShardError, match="unknown mode"):
        spectp.init_module(mlp(), mode="auto" if rank() else "typo", **options)

    torch.manual_seed(0)
    first = mlp()
    for lazy in (False, True):
        torch.manual_seed(rank())
        with spectp.ShardInitContext(lazy=lazy):
            model = mlp()
        spectp.init_module(model, **options)
        assert_same_weights(model, first, tolerance=0, floor=0)
    with pytest.raises(RankError, match=r"rank 1 and rank 0 got different inputs.*DataSampler"):
        model(torch.ones(2, 6) * (rank() == 1))
    spectp.init_module(model, guards=False, **options)
    assert model(torch.ones(2, 6) * rank()).shape == (2, 6)


@on_ranks(2)
def test_check_module_finds_replicas_that_drifted():
    model, _ = mlp_pair()
    spectp.check_module(model, replicas=True)
    nn.init.constant_(model[2].bias, rank())
    with pytest.raises(RankError, match=r"'2\.bias' differ between rank 0 and rank 1"):
        spectp.check_module(model, replicas=True)


@on_ranks(2)
def test_segments_are_private():
    spectp.ProcessGroup()
    links = [link for link in Path("/proc/self/fd").iterdir() if link.exists()]
    segments = [link for link in links if os.readlink(link).startswith("/dev/shm/")]
    assert segments
    assert {(link.stat().st_mode & 0o777, link.stat().st_nlink) for link in segments} == {
        (0o600, 0)
    }


def test_a_rank_s_exception_comes_back_with_its_traceback():
    def fail_on_one():
        axis = spectp.ProcessGroup().everyone
        return axis.all_reduce(torch.ones(1)) if rank() == 0 else {}["absent"]

    with pytest.raises(KeyError, match="absent") as caught:
        spectp.spawn(fail_on_one, 2, timeout=300)
    assert "on rank 1" in str(caught.value.__cause__)
    assert "in fail_on_one" in str(caught.value.__cause__)

"""Ranks that srun, mpirun or a restarting torchrun has started."""

import os
import subprocess
import sys
import tempfile
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import spectp
from spectp.comm import network, rendezvous
from spectp.comm.launch import launch_variables
from spectp.comm.network import Route

SRUN = "SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_PROCID=5 SLURM_LOCALID=1 SLURM_STEP_NUM_TASKS=8 "
OPEN_MPI = "OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_SIZE=8 OMPI_COMM_WORLD_LOCAL_RANK=1 "


def set_variables(monkeypatch, text):
    for pair in text.split():
        monkeypatch.setenv(*pair.split("="))


@pytest.mark.parametrize(
    ("given", "address"),
    [
        (SRUN + "SLURM_STEP_NODELIST=gpu[03-08,11]-ib[2,4],big1", "gpu03-ib2"),
        (SRUN + "SLURM_STEP_NODELIST=a,b MASTER_ADDR=mine", "mine"),
        (SRUN + "SLURM_STEP_NODELIST=a,b PMI_RANK=5 PMI_SIZE=8", "a"),
        (OPEN_MPI + "OMPI_COMM_WORLD_LOCAL_SIZE=8", "127.0.0.1"),
        (OPEN_MPI + "PMIX_NAMESPACE=x MASTER_ADDR=mine SLURM_PROCID=1 SLURM_NTASKS=2", "mine"),
        ("PMI_RANK=5 PMI_SIZE=8 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=8", "127.0.0.1"),
    ],
)
def test_launchers_variables_are_understood(monkeypatch, given, address):
    set_variables(monkeypatch, given)
    found = launch_variables()
    assert [found[name] for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK")] == ["5", "8", "1"]
    assert found["MASTER_ADDR"] == address
    assert 1024 < int(found["MASTER_PORT"]) < 32768


@pytest.mark.parametrize(
    ("given", "missing"),
    [
        (OPEN_MPI + "OMPI_COMM_WORLD_LOCAL_SIZE=4", "MASTER_ADDR and MASTER_PORT"),
        (OPEN_MPI + "PMIX_NAMESPACE=x SLURM_PROCID=0 SLURM_STEP_NODELIST=b", "MASTER_ADDR"),
        ("SLURM_PROCID=1 SLURM_NTASKS=2 MASTER_PORT=1", "MASTER_ADDR"),
        ("PMIX_RANK=0 MASTER_ADDR=a MASTER_PORT=1", "WORLD_SIZE"),
    ],
)
def test_a_missing_variable_is_named(monkeypatch, given, missing):
    set_variables(monkeypatch, given)
    with pytest.raises(spectp.ShardError, match=f"several ranks, but {missing} not set"):
        spectp.ProcessGroup()


@pytest.mark.parametrize(
    "given",
    [
        "SLURM_JOB_ID=7 SLURM_PROCID=0 SLURM_NTASKS=8",
        "SLURM_JOB_ID=7 SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_STEP_ID=4294967290",
        "SLURM_JOB_ID=7 SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=1",
    ],
)
def test_a_batch_script_or_a_single_task_runs_alone(monkeypatch, given):
    set_variables(monkeypatch, given)
    assert launch_variables() == {}


def test_srun_s_ranks_find_each_other(monkeypatch):
    set_variables(monkeypatch, f"SLURM_JOB_ID={os.getpid()} SLURM_STEP_ID=0 GLOO_SOCKET_IFNAME=lo")
    set_variables(monkeypatch, "SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NODELIST=localhost")
    children = []
    for rank in range(2):
        if not (child := os.fork()):
            try:
                os.environ["SLURM_PROCID"] = str(rank)
                os._exit(sum(spectp.ProcessGroup().everyone.exchange_json("", 20 + rank)))
            finally:
                os._exit(1)
        children.append(child)
    assert [os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children] == [41, 41]


def test_new_ranks_do_not_read_the_dead_ones_keys():
    def run():
        from spectp.comm.rendezvous import fresh_store

        rank, store = spectp.ProcessGroup().rank(), spectp.comm.launch.dist.FileStore(path)
        for attempt in range(3):
            fresh = fresh_store(store, rank, 3)
            fresh.set(f"address/{rank}", str(attempt))
            assert {fresh.get(f"address/{other}") for other in range(3)} == {b"%d" % attempt}

    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "store")
        spectp.spawn(run, 3, timeout=60)


@pytest.mark.sweep
def test_torchrun_restarts_a_job(tmp_path):
    script = """
        import os, time, spectp
        attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
        time.sleep(2 * (os.environ["RANK"] == attempt))
        pg = spectp.ProcessGroup()
        print(sum(pg.everyone.exchange_json("", int(attempt))), flush=True)
        if attempt != "2":
            os._exit(1) if pg.rank() else pg.everyone.exchange("", b"")
    """
    (tmp_path / "job.py").write_text(textwrap.dedent(script))
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    command += ["--local-addr=127.0.0.1", "--max-restarts=2", tmp_path / "job.py"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert (done.returncode, "".join(done.stdout.split())[-2:]) == (0, "44"), done.stderr


@pytest.mark.sweep
def test_a_job_that_ends_right_after_a_collective_exits_cleanly(tmp_path):
    """gloo's threads are put last in line for the core, so they still run as Python exits."""
    script = """
        import os, pathlib, spectp
        pg = spectp.ProcessGroup(transport="torch")
        core = sorted(os.sched_getaffinity(0))[-pg.rank()]
        for task in pathlib.Path("/proc/self/task").iterdir():
            os.sched_setaffinity(int(task.name), {core})
            if "gloo_run" in (task / "comm").read_text():
                os.sched_setscheduler(int(task.name), os.SCHED_IDLE, os.sched_param(0))
        pg.everyone.exchange_json("", 1)
    """
    (tmp_path / "job.py").write_text(textwrap.dedent(script))
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    for _ in range(6):
        subprocess.run([*command, "--local-addr=127.0.0.1", tmp_path / "job.py"], check=True)


def test_the_first_host_takes_the_address_at_which_the_others_reach_it(monkeypatch):
    """As on Debian, where a host's own name means 127.0.1.1."""
    routes = {
        ("first", "head"): Route("127.0.0.1", "127.0.1.1"),
        ("first", "192.0.2.1"): Route("192.0.2.1", "192.0.2.1"),
        ("second", "head"): Route("192.0.2.2", "192.0.2.1"),
    }
    own, store = threading.local(), torch.distributed.HashStore()
    monkeypatch.setattr(network, "route_to", lambda host: routes[own.name, host])
    monkeypatch.setenv("MASTER_ADDR", "head")
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)

    def address(rank):
        own.name = ("first", "second")[rank]
        return rendezvous.meet(store, rank, 2).address

    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(address, range(2))) == ["192.0.2.1", "192.0.2.2"]
    for named in (None, "mine"):
        named and monkeypatch.setenv("GLOO_SOCKET_IFNAME", named)
        with network.gloo_settings("127.0.0.1"):
            assert os.environ["GLOO_SOCKET_IFNAME"] == (named or "lo")
        assert os.environ.get("GLOO_SOCKET_IFNAME") == named


@pytest.mark.sweep
def test_a_job_ends_when_a_rank_dies_before_gloo_has_connected_to_it(tmp_path):
    script = """
        import os, sys, torch, spectp
        pg = spectp.ProcessGroup(1, transport="torch")
        axis = pg.axis("dp", spectp.comm.world.Channel.AGREED)
        axis.all_reduce(torch.ones(1)) if axis.rank != int(sys.argv[1]) else os._exit(0)
    """
    (tmp_path / "job.py").write_text(textwrap.dedent(script))
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=3"]
    for victim in "02":
        arguments = "--local-addr=127.0.0.1", "--monitor-interval=8", tmp_path / "job.py", victim
        done = subprocess.run([*command, *arguments], capture_output=True, text=True, timeout=100)
        assert done.stderr.count(f"RankError: rank {victim} died") == 2
        assert "SIGTERM" not in done.stderr

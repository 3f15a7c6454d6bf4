"""Starts torch.distributed in a process that torchrun, srun or mpirun has started."""

import os
import re
import zlib

import torch.distributed as dist

from spectp import devices
from spectp.comm import network, rendezvous
from spectp.errors import ShardError

_NEEDED = "RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"
# Each launcher's names for the rank, the number of ranks, and both again within this host.
_SRUN = (
    "SLURM_PROCID SLURM_STEP_NUM_TASKS SLURM_LOCALID -",
    "SLURM_PROCID SLURM_NTASKS SLURM_LOCALID -",
)
_LAUNCHERS = (
    "OMPI_COMM_WORLD_RANK OMPI_COMM_WORLD_SIZE OMPI_COMM_WORLD_LOCAL_RANK "
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MV2_COMM_WORLD_RANK MV2_COMM_WORLD_SIZE MV2_COMM_WORLD_LOCAL_RANK MV2_COMM_WORLD_LOCAL_SIZE",
    "PMI_RANK PMI_SIZE MPI_LOCALRANKID MPI_LOCALNRANKS",
    *_SRUN,
    "PMIX_RANK PMIX_SIZE - -",
)
_MPI_JOBS = "PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"
_PORTS = range(20000, 30000)  # below those that Linux hands out by itself


def _is_batch_script() -> bool:
    """A batch script has SLURM_NTASKS but runs alone, and so does salloc's shell."""
    step = os.environ.get("SLURM_STEP_ID", os.environ.get("SLURM_STEPID"))
    if step is None:
        return os.environ["SLURM_PROCID"] == "0" and "SLURM_JOB_ID" in os.environ
    return not step.isdecimal() or int(step) >= 0xFFFFFFF0


def _first_host(hosts: str) -> str:
    """The first name in a Slurm host list, such as "gpu[03-08,11],big1"."""
    return re.sub(r"\[(\d+)[^]]*\]", r"\1", hosts).partition(",")[0]


def _told_by(launcher: str) -> dict[str, str]:
    theirs = launcher.split()
    if theirs[0] not in os.environ or (theirs[0] == "SLURM_PROCID" and _is_batch_script()):
        return {}
    ours = "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"
    return {
        new: os.environ[old] for new, old in zip(ours, theirs, strict=True) if old in os.environ
    }


def _from_other_launchers() -> dict[str, str]:
    """What srun's or mpirun's variables say, under torchrun's names."""
    told = list(filter(None, map(_told_by, _LAUNCHERS)))
    found = next((one for one in told if "WORLD_SIZE" in one), told[0] if told else {})
    if found.get("WORLD_SIZE") == "1" or not found:
        return {}
    # Under mpirun, Slurm's step is that of its daemons, and says nothing about the ranks.
    of_step, job = _told_by(_SRUN[1]) | _told_by(_SRUN[0]), list[str]()
    if all(of_step.get(name, "") == found.get(name) for name in ("RANK", "WORLD_SIZE")):
        found, job = of_step | found, ["SLURM_JOB_ID", "SLURM_STEP_ID"]
        if hosts := os.environ.get("SLURM_STEP_NODELIST"):
            found["MASTER_ADDR"] = _first_host(hosts)
    job = [os.environ[name] for name in job or _MPI_JOBS if name in os.environ]
    if found.get("LOCAL_WORLD_SIZE", "") == found.get("WORLD_SIZE"):
        found["MASTER_ADDR"], job = "127.0.0.1", job or [str(os.getppid())]
    if job:
        found["MASTER_PORT"] = str(_PORTS[zlib.crc32(" ".join(job).encode()) % len(_PORTS)])
    return found


def launch_variables() -> dict[str, str]:
    """torchrun's variables for this process. Empty if it runs alone."""
    found = {} if "RANK" in os.environ else _from_other_launchers()
    found |= {name: os.environ[name] for name in (*_NEEDED, *found) if name in os.environ}
    missing = [name for name in _NEEDED if name not in found]
    if {"RANK", "WORLD_SIZE"} <= set(missing) or (missing and found.get("WORLD_SIZE") == "1"):
        return {}
    if missing:
        raise ShardError(
            f"this process is one of several ranks, but {' and '.join(missing)} not set: export "
            f"{'them' if missing[1:] else 'it'} on every rank (MASTER_ADDR and MASTER_PORT are the "
            "first rank's host and a free port there), or start the script with torchrun"
        )
    return found


def choose_device() -> None:
    """In one of several ranks, makes "cuda" mean the rank's own device."""
    if devices.kind() and not dist.is_initialized() and (found := launch_variables()):
        devices.choose(int(os.environ.get("LOCAL_RANK", found.get("LOCAL_RANK", found["RANK"]))))


def start_distributed(address: str = "env://") -> None:
    """Does nothing in a process that runs alone, or that has started torch.distributed itself."""
    if dist.is_initialized() or not (variables := launch_variables()):
        return
    os.environ.update(variables)  # accelerate and transformers read them too
    rank, size = int(variables["RANK"]), int(variables["WORLD_SIZE"])
    choose_device()
    network.raise_file_limit()
    store = next(dist.rendezvous(address, rank, size))[0]
    store.set_timeout(dist.default_pg_timeout)
    met = rendezvous.meet(store, rank, size)
    with network.gloo_settings(met.address):
        dist.init_process_group(met.backend, store=met.store, rank=rank, world_size=size)

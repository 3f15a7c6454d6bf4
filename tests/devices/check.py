"""`make gpu-check`: runs spectp on this machine's GPUs, and prints a table. It downloads nothing.

    python tests/devices/check.py [cuda | cpu | sim] [NAME ...]

`sim` is the simulated device that `make test` uses. A name picks the checks that contain it,
and a name that starts with "-" leaves them out. Where ranks have to share a GPU, a check runs
twice: the second time, its name ends in ", over NCCL".
"""

import os
import sys
import tempfile
import time
import traceback
import warnings
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib.util import find_spec
from multiprocessing import get_context
from pathlib import Path

os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")  # keeps CUDA asleep until the fork
sys.path[:0] = [str(Path(__file__).parents[level]) for level in range(3)]
warnings.simplefilter("ignore")

import checks  # noqa: E402
import kernel_checks  # noqa: E402, F401
import library_checks  # noqa: E402, F401
import offload_checks  # noqa: E402, F401
import torch  # noqa: E402
import training_checks  # noqa: E402, F401

from spectp.comm.cores import usable_cores  # noqa: E402
from spectp.comm.launch import start_distributed  # noqa: E402
from spectp.testing import RankPool  # noqa: E402

BUDGET_SECONDS, CHECK_SECONDS = 450, 150
# If the time runs out, those that are likeliest to fail on real hardware have been tried.
FIRST = "parity, auto", "fused", "offload", "graph", "different", "signal", "expert", "ZeRO"


def run(name, kind):
    torch.manual_seed(0)
    return checks.ALL[name].function(torch.device(kind))


def pose_as_a_host():
    """NCCL refuses two ranks on one GPU, unless it takes them for two hosts."""
    if "NCCL_HOSTID" not in os.environ:
        os.environ.update(NCCL_HOSTID=f"rank{os.environ['RANK']}", NCCL_SOCKET_IFNAME="lo")
        os.environ.update(NCCL_NET="Socket")
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()
        start_distributed()


def is_picked(name, parts):
    wanted = [part for part in parts if not part.startswith("-")] or [""]
    unwanted = [part[1:] for part in parts if part.startswith("-")]
    return any(part in name for part in wanted) and not any(part in name for part in unwanted)


def urgency(name):
    return next((place for place, part in enumerate(FIRST) if part in name), len(FIRST))


def rows(kind, count):
    """Each one's title, check and ranks, and whether they pose as hosts."""
    for name, check in sorted(checks.ALL.items(), key=lambda item: urgency(item[0])):
        ranks = check.ranks or max(2, min(count, 4))
        if kind in check.kinds:
            yield name, name, ranks, False
        if kind in check.kinds and kind == "cuda" and ranks > count:
            yield f"{name}, over NCCL", name, ranks, True


def attempt(pool, name, kind, poses, seconds):
    """The transport, and the result."""
    if missing := [library for library in checks.ALL[name].needs if not find_spec(library)]:
        return "", f"skipped: no {missing[0]}"
    if seconds <= 0:
        raise TimeoutError("not run: the time is up")
    if poses:
        pool.run(pose_as_a_host, timeout=seconds)
    transport = pool.run(checks.transport, kind, timeout=seconds)[0]
    note = pool.run(run, name, kind, timeout=seconds)[0]
    return transport, f"ok: {note}" if note else "ok"


def run_lane(lane, kind, end):
    """Prints a row for each check. Returns whether all have passed."""
    pools, have_passed = {}, True
    for title, name, ranks, poses in lane:
        is_alone = checks.ALL[name].needs or checks.ALL[name].is_fatal
        key = ranks, name if is_alone else None
        pool, start = pools.setdefault(key, RankPool(ranks, threads=1)), time.monotonic()
        try:
            transport, result = attempt(pool, name, kind, poses, min(CHECK_SECONDS, end - start))
        except Exception as error:
            print(f"{title}:\n{''.join(traceback.format_exception(error))}", file=sys.stderr)
            transport, have_passed = "", False
            result = f"FAILED: {' '.join(str(error).split()):.100}"
        taken = round(time.monotonic() - start)
        print(f"| {title} | {ranks} | {transport} | {taken} | {result} |\n", end="", flush=True)
        if is_alone:
            pool.close()
    for pool in pools.values():
        pool.close()
    return have_passed


def main(kind="cuda", *names):
    count = torch.cuda.device_count() if kind == "cuda" else 1
    if not count:
        sys.exit("torch sees no GPU. DEVICE=cpu runs the same checks without one.")
    if kind == "sim":
        import simulated

        simulated.install()
        import simulated_checks  # noqa: F401
    print(f"torch {torch.__version__}, Python {sys.version.split()[0]}, {count} x {kind}\n")
    print("| check | ranks | transport | seconds | result |\n|---|---|---|---|---|", flush=True)
    # Lanes run side by side where there are cores for it, and timings afterwards, alone.
    lanes, timings = defaultdict(list), defaultdict(list)
    for row in (row for row in rows(kind, count) if is_picked(row[0], names)):
        _, name, _, poses = row
        key = poses, bool(checks.ALL[name].needs), "compiled" in name
        (timings if name.startswith("time") else lanes)[key].append(row)
    work = partial(run_lane, kind=kind, end=time.monotonic() + BUDGET_SECONDS)
    with ProcessPoolExecutor(max(1, len(usable_cores()) // 2), get_context("fork")) as workers:
        results = list(workers.map(work, lanes.values()))
    sys.exit(not all([*results, *map(work, timings.values())]))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TMPDIR"] = tempfile.tempdir = folder
        main(*sys.argv[1:])

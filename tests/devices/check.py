"""`make gpu-check`: runs spectp on this machine's GPUs, and prints a table. It downloads nothing.

    python tests/devices/check.py [cuda | cpu | sim] [NAME ...]

`sim` is the simulated device that `make test` uses. A name picks the checks that contain it,
and a name that starts with "-" leaves them out.
"""

import os
import sys
import time
import traceback
import warnings
from pathlib import Path

os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")  # keeps CUDA asleep until the fork
sys.path[:0] = [str(Path(__file__).parents[level]) for level in range(3)]
warnings.simplefilter("ignore")

import checks  # noqa: E402
import torch  # noqa: E402

from spectp.testing import RankPool  # noqa: E402

BUDGET_SECONDS, CHECK_SECONDS = 450, 150


def run(name, kind):
    torch.manual_seed(0)
    return checks.ALL[name][0](torch.device(kind))


def is_picked(name, parts):
    wanted = [part for part in parts if not part.startswith("-")] or [""]
    unwanted = [part[1:] for part in parts if part.startswith("-")]
    return any(part in name for part in wanted) and not any(part in name for part in unwanted)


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
    pools, failures, end = {}, [], time.monotonic() + BUDGET_SECONDS
    for name, (_, ranks) in checks.ALL.items():
        if not is_picked(name, names):
            continue
        ranks = ranks or max(2, min(count, 4))
        pool, start = pools.setdefault(ranks, RankPool(ranks, threads=1)), time.monotonic()
        transport, seconds = "", min(CHECK_SECONDS, end - start)
        try:
            if seconds <= 0:
                raise TimeoutError("not run: the time is up")
            transport = pool.run(checks.transport, kind, timeout=seconds)[0]
            note = pool.run(run, name, kind, timeout=seconds)[0]
            result = f"ok: {note}" if note else "ok"
        except Exception as error:
            failures.append(f"{name}:\n{''.join(traceback.format_exception(error))}")
            result = f"FAILED: {' '.join(str(error).split()):.100}"
        taken = round(time.monotonic() - start)
        print(f"| {name} | {ranks} | {transport} | {taken} | {result} |", flush=True)
    for pool in pools.values():
        pool.close()
    print(*failures, sep="\n", file=sys.stderr)
    sys.exit(bool(failures))


if __name__ == "__main__":
    main(*sys.argv[1:])

"""A rank whose device waits for another that `dies` or `stalls`, as one does in NCCL."""

import os
import sys
import time

import simulated
import torch

import spectp


def run(fault):
    pg = spectp.ProcessGroup(timeout=1 if fault == "stalls" else 100)
    if pg.rank() == 0:
        simulated.module.current_stream().is_stuck = True
    pg.everyone.all_reduce(torch.ones(2, device="sim"))
    if pg.rank() == 1 and fault == "dies":
        os._exit(0)
    time.sleep(60)  # stands for a call that reads a result, and that nothing interrupts


if __name__ == "__main__":
    simulated.install()
    with spectp.testing.RankPool(2) as pool:
        spectp.launcher.pool._GRACE_SECONDS = 30 if sys.argv[1] == "dies" else 0
        pool.run(run, sys.argv[1])

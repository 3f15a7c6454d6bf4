"""A long run: random collectives with random delays must be exact, and memory must stay flat.

It also times how soon the survivors name a rank that was killed.
"""

import multiprocessing
import os
import random
import signal
import time
from contextlib import suppress

import common
import torch
import torch.distributed as dist
from memory import status

import spectp
from spectp.comm.pieces import take
from spectp.spec.cut import Cut

COLLECTIVES, STEPS, TOKENS = 100_000, 2000, 2000
DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.int64, torch.int16, torch.uint8)


def collectives():
    axis = spectp.ProcessGroup().everyone
    shared, own = random.Random(0), random.Random(1 + axis.rank)
    count, rank, pattern = axis.size, axis.rank, torch.arange(800_000) % 11
    for step in range(COLLECTIVES):
        size = shared.randrange(300_000 if shared.random() < 0.002 else 100)
        dtype = shared.choice(DTYPES)
        base = pattern[step % 97 :][: 2 * size].view(size, 2)
        whole, mine, total = (
            t.to(dtype) for t in (base, base + rank, base * count + sum(range(count)))
        )
        rows, columns, source = Cut.even(size, count), Cut.even(2, count), shared.randrange(count)
        if own.random() < 0.002:
            time.sleep(own.random() / 200)
        match shared.randrange(5):
            case 0:
                found, wanted = axis.all_reduce(mine), total
            case 1:
                found, wanted = axis.all_gather(take(whole, 0, rows, rank), 0, rows), whole
            case 2:
                found, wanted = axis.reduce_scatter(mine, 0, rows), take(total, 0, rows, rank)
            case 3:
                found, wanted = axis.broadcast_(mine, source), (base + source).to(dtype)
            case _:
                found = axis.all_to_all(take(whole, 0, rows, rank), 0, rows, 1, columns)
                wanted = take(whole, 1, columns, rank)
        assert torch.equal(found, wanted), step


def resident_over_time():
    model = common.sharded(common.llama(2, 96, vocab_size=500, max_position_embeddings=4096))
    step, lengths = common.TrainingStep(model, None), random.Random(0)
    for index in range(1, STEPS + 1):
        step.ids = common.token_batch(2, lengths.randrange(1, 64), index, high=500)
        step()
        if index % 500 == 0 and dist.get_rank() == 0:
            print(f"{index} steps: {status('VmRSS') >> 20} MiB", flush=True)
    for index in range(1, 4):
        common.decoding(model, TOKENS)()
        if dist.get_rank() == 0:
            print(f"{index} x {TOKENS} tokens: {status('VmRSS') >> 20} MiB", flush=True)


def seconds_to_name_a_death(transport, ranks=4):
    times = multiprocessing.Array("d", ranks)  # when the last rank died, and the others knew

    def work():
        axis = spectp.ProcessGroup(transport=transport).everyone
        axis.all_reduce(torch.ones(1))
        if axis.rank == ranks - 1:
            time.sleep(0.5)
            times[-1] = time.monotonic()
            os.kill(os.getpid(), signal.SIGKILL)
        try:
            axis.all_reduce(torch.ones(1))
        except spectp.RankError as error:
            assert f"rank {ranks - 1} died" in str(error)
            times[axis.rank] = time.monotonic()

    with suppress(spectp.RankError):
        common.on_ranks(work, ranks=ranks)
    assert all(times), "a survivor did not name the dead rank"
    return max(times) - times[-1]


if __name__ == "__main__":
    for name in ("auto", "torch"):
        print(f"transport={name}: a death is named in {seconds_to_name_a_death(name):.2f} s")
    for ranks in (2, 3, 8):
        start = time.monotonic()
        common.on_ranks(collectives, ranks=ranks)
        print(
            f"{COLLECTIVES} collectives on {ranks} ranks: exact, {time.monotonic() - start:.0f} s",
            flush=True,
        )
    common.on_ranks(resident_over_time)

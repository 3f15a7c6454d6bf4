"""The small messages that ranks exchange on the host, such as votes and checksums.

Those of all axes share one gloo group, and tags keep them apart. gloo's own all-gather goes round a
ring, and its all-to-all connects every pair of ranks. So this is Bruck's all-gather on gloo's send
and receive: log2(ranks) rounds, in which a rank meets those 1, 2, 4, ... places away.

A send or a receive cannot be polled, and one that times out closes the whole group. So a thread
waits for them, and the caller polls that thread.
"""

import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from itertools import accumulate, pairwise

import torch
import torch.distributed as dist

from spectp.comm.gossip import distances

_Job = tuple[Callable[[], list[bytes]], Future[list[bytes]]]


class HostMessages:
    """Runs all-gathers of bytes on a gloo group, each in a thread that the caller can poll."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group, self._idle = group, list[queue.SimpleQueue[_Job]]()

    def start_all_gather(
        self, places: Sequence[int], tag: int, data: bytes, lengths: Sequence[int]
    ) -> Future[list[bytes]]:
        """The data of the ranks at these `places` in the group, which has these `lengths`."""
        try:
            jobs = self._idle.pop()
        except IndexError:
            # An executor would not do: Python joins its threads at exit, even if a peer is dead.
            jobs = queue.SimpleQueue()
            threading.Thread(
                target=self._work, args=[jobs], name="spectp-host", daemon=True
            ).start()
        jobs.put(
            (partial(self._all_gather, places, tag, data, lengths), result := Future[list[bytes]]())
        )
        return result

    def _work(self, jobs: queue.SimpleQueue[_Job]) -> None:
        while True:
            job, result = jobs.get()
            try:
                finish = partial(result.set_result, job())
            except Exception as error:
                finish = partial(result.set_exception, error)
            self._idle.append(jobs)
            finish()

    def _all_gather(
        self, places: Sequence[int], tag: int, data: bytes, lengths: Sequence[int]
    ) -> list[bytes]:
        size, own = len(places), places.index(self._group.rank())
        # The buffer starts with this rank's data, and each round doubles the part that is filled.
        offsets = [0, *accumulate([*lengths[own:], *lengths[:own]])]
        buffer = bytearray(data.ljust(max(1, offsets[-1])))
        memory = torch.frombuffer(buffer, dtype=torch.uint8)
        for distance in distances(size):
            count, works = min(distance, size - distance), []
            if (start := offsets[distance]) < (stop := offsets[distance + count]):
                source = places[(own + distance) % size]
                works.append(self._group.recv([memory[start:stop]], source, tag))
            if offsets[count]:
                works.append(
                    self._group.send([memory[: offsets[count]]], places[own - distance], tag)
                )
            for work in works:
                work.wait()
        whole = bytes(buffer)
        found = [whole[start:stop] for start, stop in pairwise(offsets)]
        return found[size - own :] + found[: size - own]

"""What a rank needs must not grow with the number of ranks, or only with its logarithm."""

import os
import resource
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
import torch.distributed as dist
from helpers import each, on_ranks, rank, world
from torch import nn

import spectp
from spectp.comm import gossip, rendezvous


class CountingStore(dist.Store):
    """Counts one rank's requests to a store in this process."""

    def __init__(self, shared):
        super().__init__()
        self.shared, self.requests = shared, Counter()

    def _pass_on(name):
        def request(self, *args):
            self.requests[name] += 1
            return getattr(self.shared, name)(*args)

        return request

    set, get, add = _pass_on("set"), _pass_on("get"), _pass_on("add")
    check, wait, compare_set = _pass_on("check"), _pass_on("wait"), _pass_on("compare_set")


def test_gossip_reaches_everyone_over_few_connections(monkeypatch):
    """The ranks are threads. A quarter of them have ended, and the rest still hear each other."""
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    size, shared = 24, dist.HashStore()
    stores, heard = [CountingStore(shared) for _ in range(size)], [[] for _ in range(size)]

    def connect(place):
        met = rendezvous.meet(stores[place], place, size)
        return gossip.Gossip(met, range(size), place, heard[place].append)

    with ThreadPoolExecutor(size) as threads:
        ranks = list(threads.map(connect, range(size)))
    assert {len(one._peers) for one in ranks} == {8}
    assert max(store.requests["get"] for store in stores) < size
    for place, one in enumerate(ranks):
        one._close() if place % 4 == 1 else one.start()
    ranks[0].broadcast({"alarm": "all"}), ranks[0].send(14, {"alarm": "one"})
    expected = [{"alarm": "all"}, *({"gone": place} for place in range(1, size, 4))]
    for place in (place for place in range(size) if place % 4 != 1):
        wanted, deadline = (
            expected + [{"alarm": "one", "to": 14}] * (place == 14),
            time.monotonic() + 30,
        )
        while len(heard[place]) < len(wanted) and time.monotonic() < deadline:
            time.sleep(0.01)
        assert sorted(heard[place], key=str) == sorted(wanted, key=str)
    assert len(gossip.neighbours(7, 4096)) == 23


@on_ranks(3, 4)
def test_messages_of_any_length_arrive_in_rank_order():
    axis = spectp.ProcessGroup(transport="torch").everyone
    for lengths in ([0, 0, 0, 0], [0, 70_000, 0, 1], [5, 0, 3, 0]):
        messages = [bytes([place + 1]) * length for place, length in enumerate(lengths)][: world()]
        assert axis.exchange_bytes("a test", messages[rank()]) == messages
    assert axis.broadcast_json("a test", [rank()], 2) == [2]


def connections():
    found = psutil.Process().net_connections("tcp")
    return sum(one.status == psutil.CONN_ESTABLISHED for one in found)


@each("count", [8, 20], swept=[20])
def test_sockets_grow_with_the_logarithm_and_the_limit_is_raised(count, tmp_path):
    def run():
        pg = spectp.ProcessGroup(tp_degree=2)
        spectp.init_module(model := nn.Linear(8, 8), pg=pg, mode="col", zero_stage=3)
        model(torch.ones(1, 8)).sum().backward()
        spectp.checkpoint.async_save(tmp_path, model).wait()
        found = connections(), resource.getrlimit(resource.RLIMIT_NOFILE)
        pg.everyone.exchange("the end", b"")
        return found

    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(limits[0], 1000), limits[1]))
    try:
        found = spectp.spawn(run, count, timeout=300)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    # One to each neighbour for the watchdog, and one for the hosts' messages.
    assert set(found) == {(2 * len(gossip.neighbours(0, count)), (limits[1], limits[1]))}


@pytest.mark.sweep
def test_a_frozen_rank_is_named_by_ranks_that_are_not_its_neighbours():
    def run():
        axis = spectp.ProcessGroup(transport="torch", timeout=2).everyone
        frozen = axis.broadcast_json("a process", os.getpid(), 5)
        if rank() == 5:
            os.kill(frozen, signal.SIGSTOP)
            return
        try:
            with pytest.raises(spectp.RankError, match=r"^rank 5 stalled"):
                axis.exchange("a test", b"")
        finally:
            if rank() == 0:
                (later := threading.Timer(3, os.kill, (frozen, signal.SIGCONT))).start()
                later.join()

    assert 5 not in gossip.neighbours(0, 12)
    spectp.spawn(run, 12, timeout=300)

"""Ranks keep to a NUMA node each, on a topology that is made up."""

import os
import threading
from unittest import mock

import pytest

import spectp
from spectp.comm import cores


@pytest.fixture
def topology(tmp_path, monkeypatch):
    def make(*nodes):
        for index, listed in enumerate(nodes):
            (tmp_path / f"node{index}").mkdir()
            (tmp_path / f"node{index}" / "cpulist").write_text(f"{listed}\n")

    monkeypatch.setattr(cores, "NODES", tmp_path)
    monkeypatch.setattr(cores, "ALLOWED", tmp_path / "allowed")
    return make


def pinned(count, usable=frozenset(range(8))):
    """For each of `count` ranks: the cores that it is kept on, if any, and its share of them."""
    found = []
    for place in range(count):
        with mock.patch("os.sched_setaffinity") as pin, mock.patch("torch.set_num_threads"):
            share = cores.share_cores(place, [usable] * count, may_pin=True)
        found.append((pin.call_args and sorted(pin.call_args.args[1]), share))
    return found


def test_neighbouring_ranks_share_a_node(topology):
    topology("0-1,4-5", "2-3,6-7", "")  # the last is memory alone
    first, second = [0, 1, 4, 5], [2, 3, 6, 7]
    assert pinned(2) == [(first, 4), (second, 4)]
    assert pinned(3) == [(first, 2), (first, 2), (second, 4)]
    assert pinned(1) == [(None, 8)]


def test_no_node_is_left_idle_and_a_container_s_limit_holds(topology):
    topology("0-1", "2-3", "4-5", "6-7")
    assert pinned(2) == [([0, 1, 2, 3], 4), ([4, 5, 6, 7], 4)]
    cores.ALLOWED.write_text("1-2")
    assert pinned(2, {1, 2}) == [([1], 1), ([2], 1)]


def test_the_user_s_affinity_is_left_alone(topology, monkeypatch):
    topology("0-3", "4-7")
    assert pinned(2, {0, 1, 4, 5}) == [(None, 2)] * 2
    monkeypatch.setenv("OMP_PROC_BIND", "close")
    assert pinned(2) == [(None, 4)] * 2


@pytest.mark.skipif(len(cores.usable_cores()) < 2, reason="needs two cores")
def test_every_thread_of_a_real_rank_moves(topology):
    first, *rest = sorted(cores.usable_cores())
    topology(first, ",".join(map(str, rest)))

    def run():
        spectp.ProcessGroup()
        return {frozenset(os.sched_getaffinity(t.native_id)) for t in threading.enumerate()}

    assert spectp.spawn(run, 2, timeout=60) == [{frozenset([first])}, {frozenset(rest)}]

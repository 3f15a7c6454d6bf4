"""The device paths, on the simulated device. It cannot be taken out again, so it gets a process."""

import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from helpers import on_ranks, shard
from torch import nn

import spectp
from spectp.launcher.processes import can_fork

SLOW = "2.5d", "tensor ranks", "compiled", "time", "transformers", "parity, row", "parity, col"
SLOW += "memory at", "hybrid", "moves only", "with ZeRO-3", "an export", "context ranks", "ZeRO-2"


def run(script, *arguments):
    command = [sys.executable, Path(__file__).with_name(script), *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=500)


@pytest.mark.parametrize(
    "arguments",
    [
        ["sim", *(f"-{name}" for name in SLOW)],
        pytest.param(["sim", *SLOW], marks=pytest.mark.sweep),
        pytest.param(["cpu"], marks=pytest.mark.sweep),
    ],
    ids=["sim", "the rest", "cpu"],
)
def test_gpu_check_passes(arguments):
    done = run("check.py", *arguments)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("| ok") >= len(SLOW)


@pytest.mark.sweep
@pytest.mark.parametrize("fault", ["dies", "stalls"])
def test_the_rank_that_a_device_waits_for_is_named(fault):
    words = {"dies": "died or exited", "stalls": "stalled"}[fault]
    assert f"spectp.RankError: rank 1 {words}" in run("stuck.py", fault).stderr


@pytest.mark.parametrize("is_awake", [False, True])
def test_ranks_are_forked_only_while_the_driver_sleeps(is_awake):
    parent = os.getpid()
    driver = mock.Mock(_is_in_bad_fork=lambda: is_awake and os.getpid() != parent)
    has_gpu = {"count": lambda: os.getpid() == parent, "_runtime": lambda: driver}
    with mock.patch.multiple(spectp.devices, is_started=bool, **has_gpu):
        assert can_fork() != is_awake


@on_ranks(2)
def test_cudnn_is_not_asked_to_flatten_split_weights():
    model = spectp.zero.ShardedModel(nn.LSTM(4, 4))
    lone = nn.RNN(4, 4, bias=False)
    lone.weight_hh_l0 = spectp.SpecParameter(shard(lone.weight_hh_l0, 0))
    with (
        mock.patch.object(torch.Tensor, "is_cuda", True),
        mock.patch("torch.backends.cudnn.is_acceptable", return_value=True),
        mock.patch("torch.cuda.device_of"),
        mock.patch("torch.backends.cudnn.rnn.get_cudnn_mode", return_value=0),
        mock.patch("torch._use_cudnn_rnn_flatten_weight", return_value=True) as is_asked,
    ):
        model.module.flatten_parameters(), lone.flatten_parameters()
    is_asked.assert_called_once()  # for `lone`; on this build the op itself would have raised

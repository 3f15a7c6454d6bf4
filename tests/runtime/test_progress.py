"""What spectp tells its user while it works."""

import io
import logging
import sys
import time
import warnings

import torch
from helpers import mlp, rank
from torch import nn

import spectp
from spectp import checkpoint, progress


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_long_work_shows_on_the_first_rank_s_terminal_only(tmp_path):
    class Slow(nn.Sequential):
        def forward(self, x):
            time.sleep(0.05)
            return super().forward(x)

    def run(kind):
        sys.stderr, progress._DELAY_SECONDS = kind(), 0
        with spectp.ShardInitContext(lazy=True):
            model = Slow(*mlp())
        spectp.init_module(model, example_inputs=torch.ones(2, 6))
        torch.compile(model[0], backend="eager")(torch.ones(2, 6))
        checkpoint.save(tmp_path / "saved", model)
        checkpoint.export(tmp_path / "exported", model)
        return sys.stderr.getvalue()

    first, second = spectp.spawn(run, 2, Terminal)
    assert all(work in first for work in "planning loading compiling writing exporting".split())
    assert [second, *spectp.spawn(run, 2, io.StringIO)] == [""] * 3


def test_decisions_are_logged():
    def run():
        logging.basicConfig(stream=(stream := io.StringIO()), force=True)
        logging.getLogger("spectp").setLevel("INFO")
        spectp.tensor.backends.cpu_kernels._choice = None
        spectp.init_module(mlp(256, 256), example_inputs=torch.ones(2, 256))
        return stream.getvalue()

    text = spectp.spawn(run, 2)[0]
    assert "transport along" in text and "0.weight" in text and "kernels on the CPU" in text


def test_a_line_that_gathers_a_large_weight_on_every_step_warns_once():
    def run():
        spectp.init_module(model := mlp(1024, 1024), example_inputs=torch.ones(2, 1024))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.trace(model[0].weight.inverse())  # once is no habit
            for _ in range(5):
                model[0].weight.take(torch.tensor([0])), model[0].bias.take(torch.tensor([0]))
        line = sys._getframe().f_lineno - 1
        assert [f"{__file__}:{line}" in str(one.message) for one in caught] == [True][rank() :]

    spectp.spawn(run, 2)

import gc
import os
import signal

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

import spectp
from spectp.tensor.backends import cpu_kernels
from spectp.tensor.backends.cpu_trials import Choice
from spectp.testing import RankPool

# Seeded and quick; SPECTP_FUZZ=N runs N fresh random examples of each property instead.
FUZZ = int(os.environ.get("SPECTP_FUZZ", "0"))
settings.register_profile(
    "spectp",
    max_examples=FUZZ or 10,
    derandomize=not FUZZ,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
    report_multiple_bugs=False,
    phases=[Phase.explicit, Phase.generate],  # no shrinking: each failure restarts the ranks
)
settings.load_profile("spectp")
torch.set_num_threads(1)
# A shell starts background jobs with Ctrl-C ignored, and the tests of Ctrl-C would then never end.
signal.signal(signal.SIGINT, signal.default_int_handler)
os.environ["CUDA_VISIBLE_DEVICES"] = ""  # `make gpu-check` is for those
# Forked ranks inherit this, so that no test depends on how a trial of kernels comes out.
cpu_kernels._choice = Choice(*[torch.backends.mkldnn.is_available()] * len(Choice()))


def pytest_collection_finish():
    gc.freeze()  # or every forked rank would walk, and so copy, all that has been imported


def pytest_generate_tests(metafunc):
    if metafunc.definition.get_closest_marker("core"):
        metafunc.parametrize("ranks", ["auto", "torch"], indirect=True)


def make_default(transport):
    spectp.ProcessGroup.__init__.__defaults__ = (None, None, None, transport)
    return spectp.ProcessGroup().transport()


@pytest.fixture(scope="session")
def pools():
    started = {}
    yield started
    for pool in started.values():
        pool.close()


@pytest.fixture
def ranks(pools, request):
    """`ranks(n, function, *args)` runs a module-level function on a pool of n ranks.

    A test marked `core` runs twice: the second time, every new group has `transport="torch"`.
    """
    transport = getattr(request, "param", "auto")

    def run(count, function, *args):
        pool = pools.setdefault(count, RankPool(count, threads=1))
        if transport == "auto":
            return pool.run(function, *args, timeout=300)
        assert set(pool.run(make_default, transport)) <= {"torch", "none"}
        results = pool.run(function, *args, timeout=300)  # a failure ends the ranks
        pool.run(make_default, "auto")
        return results

    return run


@pytest.fixture
def fresh_accelerate():
    """accelerate keeps process-wide state, which forked ranks would inherit."""
    assert spectp.hf.Trainer  # imported once, before the forks
    yield
    from accelerate.state import AcceleratorState, GradientState

    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()

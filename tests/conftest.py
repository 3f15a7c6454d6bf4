import os

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

from spectp.testing import RankPool

# Seeded and quick; SPECTP_FUZZ=N runs N fresh random examples of each property instead.
FUZZ = int(os.environ.get("SPECTP_FUZZ", "0"))
settings.register_profile(
    "spectp",
    max_examples=FUZZ or 25,
    derandomize=not FUZZ,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
    report_multiple_bugs=False,
    phases=[
        Phase.explicit,
        Phase.generate,
    ],  # each failure restarts the ranks, so shrinking is slow
)
settings.load_profile("spectp")
torch.set_num_threads(1)


@pytest.fixture(scope="session")
def ranks():
    """`ranks(n, function, *args)` runs a module-level function on a pool of n ranks."""
    pools = {}

    def run(count, function, *args):
        if count not in pools:
            pools[count] = RankPool(count, threads=1)
        return pools[count].run(function, *args, timeout=300)

    yield run
    for pool in pools.values():
        pool.close()

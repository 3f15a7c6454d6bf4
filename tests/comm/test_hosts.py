"""Ranks on two hosts."""

import json
import shutil
import subprocess
from contextlib import ExitStack

import pytest
from helpers import TESTS
from hosts import torchrun, two_hosts


@pytest.fixture
def hosts():
    if not (shutil.which("ip") and shutil.which("unshare")):
        pytest.skip("making hosts needs iproute2 and unshare")
    with ExitStack() as stack:
        try:
            names = stack.enter_context(two_hosts())
        except subprocess.CalledProcessError as error:
            pytest.skip(f"cannot make network namespaces here: {error.stderr.strip()}")
        yield names


@pytest.mark.sweep
def test_each_axis_picks_its_transport(hosts, tmp_path):
    """The hosts' name leads to neither's interface, so gloo alone would not connect them."""
    script = TESTS / "rank_script.py", "2", "auto", tmp_path
    lines = torchrun(hosts, 2, *script, names_interface=False)
    found = [json.loads(line) for line in lines if line.startswith('["')]
    assert found == [["shared memory", "torch"]] * 4

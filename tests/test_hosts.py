"""Two hosts made of network namespaces: one hostname, but each with a /dev/shm of its own."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

ADDRESSES = ("10.231.0.1", "10.231.0.2")  # these exist only inside the two namespaces


@pytest.fixture
def hosts():
    names = [f"spectp{os.getpid()}{side}" for side in "ab"]
    if not (shutil.which("ip") and shutil.which("unshare")):
        pytest.skip("making hosts needs iproute2 and unshare")

    def ip(*words):
        subprocess.run(["ip", *words], check=True, capture_output=True, text=True)

    with ExitStack() as stack:
        try:
            for name in names:
                ip("netns", "add", name)
                stack.callback(ip, "netns", "delete", name)
            ip(
                "-n",
                names[0],
                "link",
                "add",
                "wire",
                "type",
                "veth",
                "peer",
                "name",
                "wire",
                "netns",
                names[1],
            )
            for name, address in zip(names, ADDRESSES, strict=True):
                ip("-n", name, "address", "add", f"{address}/24", "dev", "wire")
                ip("-n", name, "link", "set", "wire", "up")
                ip("-n", name, "link", "set", "lo", "up")
        except subprocess.CalledProcessError as error:
            pytest.skip(f"cannot make network namespaces here: {error.stderr.strip()}")
        yield names


def test_each_axis_picks_its_transport(hosts, tmp_path):
    script = Path(__file__).with_name("rank_script.py")
    with ExitStack() as stack:
        launchers = []
        for node, name in enumerate(hosts):
            command = [
                *("ip", "netns", "exec", name, "unshare", "--mount"),
                *("sh", "-c", 'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"', "sh"),
                *(
                    sys.executable,
                    "-m",
                    "torch.distributed.run",
                    "--nnodes=2",
                    "--nproc-per-node=2",
                ),
                *(
                    f"--node-rank={node}",
                    f"--master-addr={ADDRESSES[0]}",
                    script,
                    "2",
                    "auto",
                    tmp_path,
                ),
            ]
            environment = os.environ | {"GLOO_SOCKET_IFNAME": "wire"}
            launchers.append(
                stack.enter_context(
                    subprocess.Popen(command, env=environment, stdout=subprocess.PIPE)
                )
            )
            stack.callback(launchers[-1].terminate)
        lines = [
            line
            for launcher in launchers
            for line in launcher.communicate(timeout=300)[0].splitlines()
        ]
    assert [launcher.returncode for launcher in launchers] == [0, 0]
    assert [json.loads(line) for line in lines if line.startswith(b'["')] == [
        ["shared memory", "torch"]
    ] * 4

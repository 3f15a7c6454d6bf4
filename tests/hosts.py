"""Two hosts made of network namespaces: one hostname, but each with a /dev/shm of its own."""

import os
import subprocess
import sys
from contextlib import ExitStack, contextmanager

ADDRESSES = ("10.231.0.1", "10.231.0.2")  # these exist only inside the two namespaces


def run(command):
    subprocess.run(command.split(), check=True, capture_output=True, text=True)


@contextmanager
def two_hosts():
    """Yields their names. Each has an interface, `wire`, that leads to the other."""
    names = [f"spectp{os.getpid()}{side}" for side in "ab"]
    with ExitStack() as stack:
        for name in names:
            run(f"ip netns add {name}")
            stack.callback(run, f"ip netns delete {name}")
        run(f"ip -n {names[0]} link add wire type veth peer name wire netns {names[1]}")
        for name, address in zip(names, ADDRESSES, strict=True):
            run(f"ip -n {name} address add {address}/24 dev wire")
            run(f"ip -n {name} link set wire up")
            run(f"ip -n {name} link set lo up")
        yield names


def torchrun(hosts, ranks_each, *arguments, timeout=300, names_interface=True):
    """Runs a script on both, and returns all the lines that it prints."""
    with ExitStack() as stack:
        launchers = []
        for node, name in enumerate(hosts):
            command = [
                *("ip", "netns", "exec", name, "unshare", "--mount"),
                *("sh", "-c", 'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"', "sh"),
                *(sys.executable, "-m", "torch.distributed.run", "--nnodes=2"),
                *(f"--nproc-per-node={ranks_each}", f"--node-rank={node}"),
                *(f"--master-addr={ADDRESSES[0]}", *arguments),
            ]
            environment = os.environ | ({"GLOO_SOCKET_IFNAME": "wire"} if names_interface else {})
            launcher = subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)
            launchers.append(stack.enter_context(launcher))
            stack.callback(launcher.terminate)
        outputs = [launcher.communicate(timeout=timeout)[0] for launcher in launchers]
    assert [launcher.returncode for launcher in launchers] == [0, 0]
    return "".join(outputs).splitlines()

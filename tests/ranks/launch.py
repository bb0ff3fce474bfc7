"""Start ranks on loopback, with or without `torchrun`."""

import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def environment():
    paths = os.pathsep.join(map(str, (HERE, HERE.parent)))
    quiet = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "USE_HUB_KERNELS": "NO", "GLOO_SOCKET_IFNAME": "lo"}
    return os.environ | quiet | {"PYTHONPATH": paths, "PYTHONUNBUFFERED": "1"}


def torchrun(ranks, *arguments, port=None):
    address = ["--master-addr", "127.0.0.1", "--master-port", str(port or free_port())]
    return [
        sys.executable,
        "-m",
        "torch.distributed.run",
        *address,
        "--nproc-per-node",
        str(ranks),
        *map(str, arguments),
    ]


def run_ranks(ranks, folder, *arguments, timeout):
    """Each rank's status and output. There is no launcher, which would end the others as soon as one fails."""
    address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    command = [sys.executable, HERE / "forked.py", str(ranks), *arguments]
    options = {"cwd": folder, "env": environment() | address, "stdout": subprocess.PIPE, "start_new_session": True}
    with subprocess.Popen(command, **options) as parent:
        try:
            statuses = json.loads(parent.communicate(timeout=timeout)[0])
        except BaseException:
            os.killpg(parent.pid, signal.SIGKILL)
            raise
    return statuses, [Path(folder, f"rank{rank}.log").read_text() for rank in range(ranks)]


def outputs(processes, timeout):
    try:
        return [process.communicate(timeout=timeout)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()

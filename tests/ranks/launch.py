"""Start ranks on loopback, with or without `torchrun`."""

import os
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


def start_ranks(ranks, folder, *arguments):
    """Ranks without a launcher, which would end the others as soon as one fails."""
    shared = environment() | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(ranks)}
    command = [sys.executable, *map(str, arguments)]
    options = {"cwd": folder, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return [
        subprocess.Popen(command, env=shared | {"RANK": str(r), "LOCAL_RANK": str(r)}, **options) for r in range(ranks)
    ]


def outputs(processes, timeout):
    try:
        return [process.communicate(timeout=timeout)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()

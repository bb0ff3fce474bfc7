"""Start ranks on loopback, with or without `torchrun`."""

import json
import os
import signal
import socket
import subprocess
import sys
from functools import cache
from multiprocessing.connection import wait
from pathlib import Path

HERE = Path(__file__).parent


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def environment():
    paths = os.pathsep.join(map(str, (HERE, HERE.parent, HERE.parents[1])))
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


@cache
def _forker():
    """It ends with its input, and so with this process."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command = [sys.executable, HERE / "forked.py"]
    return subprocess.Popen(command, cwd=HERE, env=environment(), start_new_session=True, **pipes)


def run_ranks(ranks, folder, *arguments, timeout):
    """Each rank's status and output. There is no launcher, which would end the others as soon as one fails."""
    address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    job, forker = {"ranks": ranks, "folder": folder, "arguments": arguments, "address": address}, _forker()
    try:
        print(json.dumps(job, default=str), file=forker.stdin, flush=True)
        if not wait([forker.stdout], timeout):
            raise subprocess.TimeoutExpired(arguments, timeout)
        statuses = json.loads(forker.stdout.readline())
    except BaseException:
        _forker.cache_clear()
        with forker:
            os.killpg(forker.pid, signal.SIGKILL)
        raise
    return statuses, [Path(folder, f"rank{rank}.log").read_text() for rank in range(ranks)]


def outputs(processes, timeout):
    try:
        return [process.communicate(timeout=timeout)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()

"""Start several gloo ranks once, run many cases in them, and collect what each rank saw."""

import importlib.util
import json
import os
import re
import socket
import subprocess
import sys
import traceback
import warnings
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


def run_cases(module, ranks, folder, timeout=1400):
    """For each case of `module` on this many ranks, the ranks' tracebacks; None where it passed."""
    printed = outputs(start_ranks(ranks, folder, __file__, module), timeout)
    files = [Path(folder, f"rank{rank}.json") for rank in range(ranks)]
    results = [json.loads(file.read_text()) if file.exists() else {} for file in files]
    return lambda name: [
        found.get(name, f"did not run:\n{text[-3000:]}") for found, text in zip(results, printed, strict=True)
    ]


def cases_of(module):
    spec = importlib.util.spec_from_file_location(module, HERE / f"{module}.py")
    spec.loader.exec_module(loaded := importlib.util.module_from_spec(spec))
    return loaded.CASES


def main(module):
    import torch.distributed as dist

    warnings.simplefilter("ignore", FutureWarning)
    results = {}
    for name, case in cases_of(module)[int(os.environ["WORLD_SIZE"])].items():
        if re.search(os.environ.get("BLURR_MP_RANK_CASES", ""), name):
            try:
                results[name] = case()
            except Exception:
                results[name] = traceback.format_exc()
            Path(f"rank{os.environ['RANK']}.json").write_text(json.dumps(results))
            if dist.is_initialized():
                dist.barrier()


if __name__ == "__main__":
    main(sys.argv[1])

"""What it costs to plan GPT-NeoX 20B on 16 devices, by wall clock."""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor

from data_scaling import peak_mib
from tables import print_table

MACHINES = {"One process": {"devices": "16x40GiB"}, "Two nodes": {"devices": "8x40GiB", "nodes": 2}}


def measure(name: str) -> dict[str, str]:
    """Runs in a fresh process, so that nothing has been traced before."""
    from transformers import GPTNeoXConfig, GPTNeoXForCausalLM  # noqa: F401  Its import is not to be timed.

    from blurr_mp.all import plan_training

    start = time.perf_counter()
    plan_training(GPTNeoXConfig(), batch_size=16, seq_len=2048, precision="bf16", **MACHINES[name]).to_dict()
    seconds = time.perf_counter() - start
    return {"Plan": name, "Time after imports": f"{seconds:.1f} s", "Memory with imports": f"{peak_mib():.0f} MiB"}


if __name__ == "__main__":
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        print_table("Planning 20B on 16 devices, by wall clock.", pool.map(measure, MACHINES))

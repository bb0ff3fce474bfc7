"""What planning costs, by wall clock: GPT-NeoX 20B on 16 devices, and the callback's plan for each full-size job."""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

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


class _Planned(Exception):
    """Ends a fit once it has its plan."""


def seconds_to_plan(name: str) -> float:
    """Runs in a fresh process too. It includes moving the weights, which have no values."""
    from jobs import JOBS

    from blurr_mp.engines.one_process.engine import OneProcessEngine

    prepare = OneProcessEngine.prepare

    def timed(*args: object) -> None:
        start = time.perf_counter()
        prepare(*args)
        raise _Planned(time.perf_counter() - start)

    with mock.patch.object(OneProcessEngine, "prepare", timed):
        try:
            JOBS[name].run()
        except _Planned as planned:
            return planned.args[0]
    raise RuntimeError(f"{name} was not planned.")


def job_names() -> list[str]:
    from jobs import JOBS

    return list(JOBS)


if __name__ == "__main__":
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        print_table("Planning 20B on 16 devices, by wall clock.", pool.map(measure, MACHINES))
        names = pool.submit(job_names).result()
        times = zip(names, pool.map(seconds_to_plan, names), strict=True)
        print_table(
            "Planning in the callback, by wall clock.", ({"Job": job, "Time": f"{s:.1f} s"} for job, s in times)
        )

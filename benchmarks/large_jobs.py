"""Jobs that fit only with a quantized base, with the host's memory, or with `CompactAdamW`."""

import multiprocessing
import resource
import sys

from accuracy import errors
from jobs import Job
from tables import choose, print_table

QLORA = {"lora": True, "quantize": "nf4", "options": {"host_memory": "256GiB"}}
JOBS = {
    "llama_70b_qlora_2": Job(model="llama_70b", devices=2, length=2048, **QLORA),
    "llama_70b_qlora_1": Job(model="llama_70b", devices=1, rows=4, length=2048, **QLORA),
    "llama_8b_qlora_long": Job(model="llama_8b", devices=2, rows=1, length=65_536, **QLORA),
    "llama_8b_compact_4": Job(model="llama_8b", compact=True, devices=4, length=2048),
    "neox_20b_compact_8": Job(model="neox_20b", compact=True, devices=8, gib=40, length=2048),
}


def measure(job: Job) -> dict[str, str]:
    plan, step = job.run()
    details = plan.to_dict()
    return job.cells(plan) | {
        "Tokens/s": f"{job.tokens / step.seconds:,.0f}",
        "Micro-batches": str(plan.micro_batches),
        "Blocks checkpointed": str(len(plan.checkpointed_blocks)),
        "Inputs on the host": str(len(details["offloaded_inputs"])),
        "Blocks on the host": str(len(plan.offloaded_blocks)),
        "Planned host memory": f"{plan.host_bytes / 2**30:.1f} GiB",
        "Worst error": f"{max(errors(plan.peak_bytes, step.peak_bytes), key=abs):+z.1%}",
        "Memory of the simulation": f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.1f} GiB",
    }


if __name__ == "__main__":
    # Each job gets a new process, whose peak is then its own.
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        rows = pool.imap(measure, choose(JOBS, sys.argv[1:]).values())
        print_table("Large jobs on virtual devices. The rates are simulated.", rows)

"""Planned against measured peaks of the full-size jobs, in one process."""

import sys
from collections.abc import Sequence

from jobs import JOBS, Job
from tables import choose, print_table

MORE_JOBS = {
    "llama_8b_8": Job(model="llama_8b", devices=8, length=2048),
    "gpt2_xl_13_rows": Job(model="gpt2_xl", devices=4, rows=13, length=1024),  # Micro-batches of unequal size
    "gpt2_medium_offloaded": Job(model="gpt2_medium", devices=2, gib=2.5, length=1024),
}


def errors(planned: Sequence[int], measured: Sequence[int]) -> list[float]:
    """For each device; above 0 where the plan asked for more than was used."""
    return [(plan - peak) / max(peak, 1) for plan, peak in zip(planned, measured, strict=True)]


def error_cells(planned: Sequence[int], measured: Sequence[int]) -> dict[str, str]:
    found = errors(planned, measured)
    return {
        "Highest peak": f"{max(measured) / 2**30:.1f} GiB",
        "Worst error": f"{max(found, key=abs):+z.1%}",
        "Error on each device, %": ", ".join(f"{100 * error:+z.1f}" for error in found),
    }


def compare(job: Job) -> dict[str, str]:
    plan, step = job.run()
    return job.cells(plan) | error_cells(plan.peak_bytes, step.peak_bytes)


if __name__ == "__main__":
    chosen = choose(JOBS | MORE_JOBS, sys.argv[1:])
    print_table("Planned against measured peaks at full size, on virtual devices.", map(compare, chosen.values()))

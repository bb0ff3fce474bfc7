"""Simulated speed of the full-size jobs, beside the peer's."""

import sys

import peer
from jobs import JOBS, Job
from tables import choose, print_table


def compare(job: Job) -> dict[str, str]:
    plan, ours = job.run()
    row = job.cells(plan) | {
        "Tokens/s": f"{job.tokens / ours.seconds:,.0f}",
        "Peer's tokens/s": "out of memory",
        "Speed-up": "",
        "Busy": f"{ours.busy_share:.0%}",
        "Micro-batches": str(plan.micro_batches),
        "Checkpointed blocks": str(len(plan.checkpointed_blocks)),
        "Peer's rows at once": "",
    }
    if found := peer.fastest(job):
        setting, theirs = found
        row["Peer's tokens/s"] = f"{job.tokens / theirs.seconds:,.0f}"
        row["Speed-up"] = f"{theirs.seconds / ours.seconds:.2f}"
        row["Peer's rows at once"] = f"{setting.rows}, checkpointed" if setting.checkpointing else str(setting.rows)
    return row


if __name__ == "__main__":
    print_table("Speed at full size. Every figure is simulated.", map(compare, choose(JOBS, sys.argv[1:]).values()))

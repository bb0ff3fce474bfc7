"""Planned against measured peaks of full-size jobs on four ranks, each with a virtual device."""

import importlib
import sys
from dataclasses import replace

import torch.distributed as dist
from accuracy import error_cells
from jobs import Job
from tables import choose, print_table

JOBS = {
    "dp": Job(model="gpt2_xl", devices=4, gib=40, length=1024, options={"dp": 4, "shard": False}),
    "dp_lora": Job(model="llama_8b", lora=True, devices=4, gib=40, length=2048, options={"dp": 4, "shard": False}),
    "sharded": Job(model="llama_8b", devices=4, gib=80, length=2048, options={"dp": 4, "shard": True}),
    "pp": Job(model="llama_8b", devices=4, gib=80, length=2048, options={"pp": 4}),
    "pp_t5": Job(model="t5_3b", devices=4, length=512, options={"pp": 4}),
    "tp": Job(model="llama_8b", devices=4, gib=80, length=2048, options={"tp": 4}),
    "dp_pp": Job(model="gpt2_xl", devices=4, length=1024, options={"dp": 2, "pp": 2, "shard": False}),
    "pp_tp": Job(model="neox_13b", devices=4, gib=80, length=2048, options={"pp": 2, "tp": 2}),
    "sharded_tight": Job(model="llama_8b", devices=4, gib=44, length=2048, options={"dp": 4, "shard": True}),
    "sharded_pp": Job(model="gpt2_xl", devices=4, gib=16, length=1024, options={"dp": 2, "pp": 2, "shard": True}),
    "pp_lora": Job(model="llama_8b", lora=True, devices=4, gib=12, length=2048, options={"pp": 4, "interleave": 1}),
}


def compare(job: Job, hosts: dist.ProcessGroup) -> dict[str, str]:
    # Tensors without values give `verify` nothing to compare, and it would refuse the layout.
    plan, step = replace(job, options={**job.options, "verify": False}).run()
    peaks = [0] * job.devices
    dist.all_gather_object(peaks, step.peak_bytes[dist.get_rank()], hosts)
    return job.cells(plan) | error_cells(plan.peak_bytes, peaks)


def main() -> None:
    chosen = choose(JOBS, sys.argv[1:])
    importlib.import_module("vgpu.distributed")  # Registers the backend.
    dist.init_process_group("vccl")
    hosts = dist.new_group(backend="gloo")
    rows = (compare(job, hosts) for job in chosen.values())
    print_table("Planned against measured peaks of ranks at full size, on virtual devices.", rows)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

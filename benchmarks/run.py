"""Run the benchmarks, each in a process of its own. They print Markdown tables."""

import argparse
import os
import socket
import subprocess
import sys
from pathlib import Path

# Each section is the script of that name, and takes this many processes.
SECTIONS = {
    "speed": 1,
    "large_jobs": 1,
    "largest_models": 1,
    "accuracy": 1,
    "rank_accuracy": 4,
    "small_accuracy": 1,
    "gpu_accuracy": 1,
    "fused_loss": 1,
    "planning_time": 1,
    "host_time": 1,
    "one_device": 1,
    "two_ranks": 2,
    "families": 1,
    "packing": 1,
    "conversations": 1,
}


def torchrun(ranks: int) -> list[str]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = ["--master-addr", "127.0.0.1", "--master-port", str(probe.getsockname()[1])]
    return ["-m", "torch.distributed.run", *address, "--nproc-per-node", str(ranks)]


def run(section: str, jobs: list[str]) -> bool:
    """Whether the section ran to its end."""
    ranks = SECTIONS[section]
    launcher = torchrun(ranks) if ranks > 1 else []
    script = Path(__file__).with_name(f"{section}.py")
    quiet = {"TRANSFORMERS_VERBOSITY": "error", "PYTHONWARNINGS": "ignore::FutureWarning"}
    return subprocess.run([sys.executable, *launcher, script, *jobs], env=quiet | dict(os.environ)).returncode == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("section", nargs="?", choices=SECTIONS, help="by default, all of them")
    parser.add_argument("jobs", nargs="*", help="names or shell patterns, such as 'gpt2_xl_*'; by default, all")
    args = parser.parse_args()
    sections = [args.section] if args.section else SECTIONS
    failed = [section for section in sections if not run(section, args.jobs)]
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()

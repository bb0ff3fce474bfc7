"""Every job beside its peer, in one table. The ratio is the peer's figure over this library's, so more is better."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import one_process
from common import Row


def two_ranks():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = ["--master-addr", "127.0.0.1", "--master-port", str(probe.getsockname()[1])]
    script = Path(__file__).with_name("two_ranks.py")
    command = [sys.executable, "-m", "torch.distributed.run", *address, "--nproc-per-node", "2", script]
    printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    return [Row(*json.loads(line[4:])) for line in printed.splitlines() if line.startswith("ROW ")]


def main():
    table = [Row("Job", "Peer", "The peer's", "blurr_mp", "Ratio", "Limit or note", "Figure")]
    for source in (two_ranks, one_process.rows):
        for row in source():
            print(*row, sep="; ", file=sys.stderr)
            table.append(row)
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    table.insert(1, ["-" * width for width in widths])
    for row in table:
        print("| " + " | ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) + " |")


if __name__ == "__main__":
    main()

"""CPU time and peak memory of `HFDataLoaders.from_file` for a JSON Lines file of conversations, by its size."""

import json
import multiprocessing
import os
import random
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics

import psutil
from tables import choose, print_table

SIZES = {"20000": 20_000, "200000": 200_000}
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def write_conversations(path: Path, count: int) -> None:
    """Conversations of one or two exchanges. A turn is 5 to 20 consecutive words of Python's own documentation."""
    words = " ".join(topics.values()).split()
    rng = random.Random(0)

    def turn(role: str) -> dict[str, str]:
        start = rng.randrange(len(words) - 20)
        return {"role": role, "content": " ".join(words[start : start + rng.randint(5, 20)])}

    with path.open("w", encoding="utf-8") as file:
        for _ in range(count):
            messages = [turn(role) for role in ("user", "assistant") * rng.randint(1, 2)]
            file.write(json.dumps({"messages": messages}) + "\n")


def own_bytes() -> int:
    """The resident memory, without the pages of mapped files, which the system can take back. Linux tells those."""
    memory = psutil.Process().memory_info()
    return memory.rss - getattr(memory, "shared", 0)


def measure(path: Path) -> tuple[float, int]:
    """CPU seconds, and the most memory that was added. It runs in a fresh process."""
    from datasets import disable_progress_bars
    from transformers import AutoTokenizer

    from blurr_mp.all import HFDataLoaders

    disable_progress_bars()
    hf_tokenizer = AutoTokenizer.from_pretrained(MODEL)
    readings = [own_bytes()]
    done = threading.Event()

    def watch() -> None:
        while not done.wait(0.02):
            readings.append(own_bytes())

    threading.Thread(target=watch, daemon=True).start()
    start = time.process_time()
    dls = HFDataLoaders.from_file(path, hf_tokenizer, "chat", seed=0, device="cpu")
    dls.one_batch()
    done.set()
    return time.process_time() - start, max(*readings, own_bytes()) - readings[0]


def rows(counts: list[int]) -> Iterator[dict[str, str]]:
    for count in counts:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["HF_DATASETS_CACHE"] = folder
            path = Path(folder, "chats.jsonl")
            write_conversations(path, count)
            row = {"Conversations": f"{count:,}", "File": f"{path.stat().st_size / 2**20:.0f} MiB"}
            for run in ("First run", "Second run"):
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                    seconds, n_bytes = pool.submit(measure, path).result()
                row[run] = f"{seconds:.1f} s, {n_bytes / 2**20:.0f} MiB"
            cached = sum(file.stat().st_size for file in Path(folder).rglob("*.arrow"))
            row["Cache on disk"] = f"{cached / 2**20:.0f} MiB"
            yield row


if __name__ == "__main__":
    print_table("CPU time and added peak memory, to the first batch", rows(list(choose(SIZES, sys.argv[1:]).values())))

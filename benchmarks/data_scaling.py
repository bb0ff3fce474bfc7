"""Time and peak memory of `HFDataLoaders.from_csv` by file size: `python benchmarks/data_scaling.py [ROWS ...]`."""

import csv
import multiprocessing
import random
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics


def write_csv(path: Path, n_rows: int) -> None:
    """Rows of 5 to 80 consecutive words from Python's own documentation."""
    words, rng = " ".join(topics.values()).split(), random.Random(0)
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["text", "label"])
        for _ in range(n_rows):
            start = rng.randrange(len(words) - 80)
            writer.writerow([" ".join(words[start : start + rng.randint(5, 80)]), rng.choice(["neg", "pos"])])


def peak_mib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def measure(path: Path) -> str:
    """Runs in a fresh process, because a process's peak memory never falls."""
    from datasets import disable_progress_bars
    from transformers import AutoTokenizer

    from blurr_mp.all import HFDataLoaders

    disable_progress_bars()
    hf_tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    baseline, start = peak_mib(), time.perf_counter()
    dls = HFDataLoaders.from_csv(path, hf_tokenizer, "classification", bs=16, seed=0, device="cpu")
    loaded = time.perf_counter()
    real = total = 0
    for inputs, _ in dls.train:
        real += int(inputs["attention_mask"].sum())
        total += inputs["attention_mask"].numel()
    epoch = time.perf_counter() - loaded
    return f"{loaded - start:.1f} s | {epoch:.1f} s | {peak_mib() - baseline:.0f} MiB | {1 - real / total:.1%}"


def main() -> None:
    print("| Rows | File | Read and tokenize | One epoch's batches | Added peak memory | Padding |")
    print("| --- " * 6 + "|")
    for n_rows in map(int, sys.argv[1:] or ["20000", "200000"]):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "rows.csv"
            write_csv(path, n_rows)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                result = pool.submit(measure, path).result()
            print(f"| {n_rows:,} | {path.stat().st_size / 2**20:.0f} MiB | {result} |", flush=True)


if __name__ == "__main__":
    main()

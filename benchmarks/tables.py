"""Choose jobs by name, and print their results as Markdown."""

import os
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import TypeVar

T = TypeVar("T")


def choose(jobs: Mapping[str, T], patterns: Sequence[str]) -> dict[str, T]:
    """The jobs whose names match any of the shell `patterns`; all of them if there is no pattern."""
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in jobs):
            raise SystemExit(f"No name matches {pattern!r}. The names are:\n  " + "\n  ".join(jobs))
    patterns = patterns or ["*"]
    return {name: job for name, job in jobs.items() if any(fnmatchcase(name, pattern) for pattern in patterns)}


def print_table(title: str, rows: Iterable[Mapping[str, str]]) -> None:
    """Print each row as it arrives. The first row's keys are the header. Of several ranks, only the first prints."""
    _print(f"\n{title}\n")
    for index, row in enumerate(rows):
        if index == 0:
            _print_cells(row.keys())
            _print_cells(["---"] * len(row))
        _print_cells(row.values())


def _print_cells(cells: Iterable[str]) -> None:
    _print("| " + " | ".join(cells) + " |")


def _print(text: str) -> None:
    if os.environ.get("RANK", "0") == "0":
        print(text, flush=True)

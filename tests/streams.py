"""Streams of numbered rows, and loaders that read them in small pools."""

import io
from contextlib import contextmanager
from itertools import count, islice
from unittest.mock import patch

import torch
from texts import word_tokenizer

from blurr_mp.all import HFDataLoaders


def numbered_row(number):
    """Its first two words spell its number, and it has up to eight more."""
    words = [4 + number // 90 % 90, 4 + number % 90, *(4 + (number + at * at) % 90 for at in range(number * 5 % 9))]
    return {"text": " ".join(f"w{word}" for word in words)}


def numbers_in(batches):
    return [
        (first - 4) * 90 + second - 4 for inputs, _ in batches for first, second in inputs["input_ids"][:, :2].tolist()
    ]


class Rows(torch.utils.data.IterableDataset):
    """The given rows, or numbered ones without end. It counts how many were read."""

    def __init__(self, rows=None):
        self.rows, self.n_read = rows, 0

    def __iter__(self):
        for row in map(numbered_row, count()) if self.rows is None else self.rows:
            self.n_read += 1
            yield row


def numbered_rows(n_rows):
    return list(islice(Rows(), n_rows))


@contextmanager
def small_pools(n_rows):
    with (
        patch("blurr_mp.data.streams.FIRST_ROWS", n_rows),
        patch.multiple("blurr_mp.tasks.streaming", _LEAST_POOL_ROWS=n_rows, _BATCHES_PER_POOL=0),
    ):
        yield


def stream_loaders(data, task="causal_lm", tokenizer=None, pool=20, **options):
    options = {"bs": 3, "max_steps": 5, "max_length": 12, "seed": 0, "device": "cpu"} | options
    with small_pools(pool):
        return HFDataLoaders.from_dataset(data, tokenizer or word_tokenizer(), task, **options)


def as_lists(batches):
    return [({name: value.tolist() for name, value in inputs.items()}, targets.tolist()) for inputs, targets in batches]


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)

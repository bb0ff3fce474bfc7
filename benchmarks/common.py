"""What the benchmarks share: a row of the table, and two ways to take the same training steps."""

import statistics
import sys
import time
import warnings
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).parents[1] / "tools"))
warnings.simplefilter("ignore", FutureWarning)

import torch
from fastai.callback.core import Callback
from fastai.callback.progress import ProgressCallback
from fastai.data.core import DataLoaders
from fastai.learner import Learner

from blurr_mp.all import FusedAdamW, LMLoss, ModelParallelCallback, hf_splitter


class Row(NamedTuple):
    job: str
    peer: str
    theirs: str
    ours: str
    ratio: str
    limit: str
    kind: str


def learner(model, batches, device_map=None, **options):
    cbs = [ModelParallelCallback(device_map, **options)]
    dls = DataLoaders(batches, [])
    learn = Learner(dls, model, LMLoss(), opt_func=FusedAdamW, lr=1e-4, splitter=hf_splitter, cbs=cbs)
    learn.logger = lambda _: None
    return learn.remove_cb(ProgressCallback)


def fused_adamw(params):
    return torch.optim.AdamW(params, 1e-4, fused=True)


def plain_step(model, optimizer, batch, parts=1):
    """transformers' own loss, with the gradients of `parts` runs of rows added up."""
    inputs, labels = batch
    device = next(model.parameters()).device
    for rows in torch.arange(len(labels)).chunk(parts):
        arguments = {name: value[rows].to(device) for name, value in (inputs | {"labels": labels}).items()}
        loss = model(**arguments, use_cache=False).loss
        (loss / parts).backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


def fit_stamps(learn):
    stamps = []
    learn.fit(1, cbs=[Callback(after_batch=lambda _: stamps.append(time.perf_counter()))])
    return stamps


def loop_stamps(step, batches):
    return [(step(batch), time.perf_counter())[1] for batch in batches]


def in_alternation(*runs, rounds=5):
    """Each run's median seconds a step over `rounds`. The first round, and each round's first step, warm up."""
    means = [[statistics.mean(b - a for a, b in pairwise(run())) for run in runs] for _ in range(rounds + 1)]
    return [statistics.median(column) for column in zip(*means[1:], strict=True)]


def full_rows(vocab, rows, length, count):
    every = torch.randint(2, vocab, (count, rows, length), generator=torch.Generator().manual_seed(0))
    return [({"input_ids": ids, "attention_mask": torch.ones_like(ids)}, ids) for ids in every]

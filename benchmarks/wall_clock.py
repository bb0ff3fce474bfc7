"""What the wall-clock benchmarks share: two ways to take the same training steps, and their timing."""

import statistics
import time
from itertools import pairwise

import torch
from fastai.callback.core import Callback
from fastai.callback.progress import ProgressCallback
from fastai.data.core import DataLoaders
from fastai.learner import Learner

from blurr_mp.all import FusedAdamW, LMLoss, ModelParallelCallback, hf_splitter


def row(job, peer, theirs, ours, *, unit="{:.3f} s", note=""):
    return {
        "Job": job,
        "Peer": peer,
        "The peer's": unit.format(theirs),
        "blurr_mp": unit.format(ours),
        "Ratio": f"{theirs / ours:.2f}",
        "Note": note,
    }


def learner(model, batches, device_map=None, **options):
    cbs = [ModelParallelCallback(device_map, **options)]
    dls = DataLoaders(batches, [])
    learn = Learner(dls, model, LMLoss(), opt_func=FusedAdamW, lr=1e-4, splitter=hf_splitter, cbs=cbs)
    learn.logger = lambda _: None
    return learn.remove_cb(ProgressCallback)


def fused_adamw(params):
    return torch.optim.AdamW(params, 1e-4, fused=True)


def plain_step(model, optimizer, batch):
    """With transformers' own loss."""
    inputs, labels = batch
    device = next(model.parameters()).device
    arguments = {name: value.to(device) for name, value in (inputs | {"labels": labels}).items()}
    loss = model(**arguments, use_cache=False).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


def fit_stamps(learn):
    stamps = []
    stopwatch = Callback(after_batch=lambda _: stamps.append(time.perf_counter()))
    stopwatch.needs_logits = False  # Or the weights would be copied before each step, in case it read them.
    learn.fit(1, cbs=[stopwatch])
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

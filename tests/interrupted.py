"""A fit that is interrupted and started again, beside one that is not."""

from contextlib import suppress
from pathlib import Path

import torch
from fastai.callback.core import Callback
from fastai.callback.progress import CSVLogger
from fastai.callback.tracker import SaveModelCallback
from fastai.callback.training import GradientAccumulation
from oracle import SLOW
from texts import FRAME, task_model, word_tokenizer

from blurr_mp.all import HFDataLoaders, ModelParallelCallback, ResumeCallback, ValidateEveryCallback, hf_learner
from blurr_mp.learner.resuming.sequence import FITS


class Interruption(Exception):
    pass


class Interrupt(Callback):
    """Raises before the training batch with this number, counted from 0 over the whole fit."""

    needs_logits, run_valid = False, False

    def __init__(self, at):
        self.at = at

    def before_batch(self):
        if self.train_iter == self.at:
            raise Interruption(f"Interrupted before batch {self.at}")


class Seen(Callback):
    """The input of each training batch."""

    needs_logits, run_valid = False, False

    def __init__(self):
        self.inputs = []

    def before_batch(self):
        (inputs,) = self.xb
        self.inputs.append((inputs if isinstance(inputs, torch.Tensor) else inputs["input_ids"]).tolist())


def start_again():
    """What a new process would not know."""
    FITS.clear()


def long_run(folder, device_map=None, *, every=2, dropout=0.1, bs=3, seed=0, frame=FRAME, model=None, cbs=(), **kwargs):
    """Six shuffled batches an epoch, the last of one row. `options` are those of `ModelParallelCallback`."""
    Path(folder).mkdir(exist_ok=True)
    task, options = kwargs.pop("task", "causal_lm"), {"speeds": SLOW, "verify": False} | kwargs.pop("options", {})
    dls = kwargs.pop("dls", None)
    dls = dls or HFDataLoaders.from_df(frame, word_tokenizer(), task, valid_pct=0.34, bs=bs, seed=seed)
    model = model or task_model(task, dropout=dropout, num_hidden_layers=2)
    cbs = [ModelParallelCallback(device_map, **options), Seen(), *([ResumeCallback(every)] if every else []), *cbs]
    learn = hf_learner(dls, model, cbs=cbs, path=folder, lr=0.01, **kwargs)
    learn.logger = lambda _: None
    if hasattr(learn, "progress"):
        learn.remove_cb(learn.progress)
    return learn


def busy_callbacks():
    """Callbacks with state of every kind. The accumulation's windows of two batches cross the epochs' ends."""
    return [GradientAccumulation(6), CSVLogger(), SaveModelCallback(), ValidateEveryCallback(2)]


def interrupt(learn, at, fit):
    with suppress(Interruption), learn.added_cbs(Interrupt(at)):
        fit(learn)
        raise AssertionError("The fit ended before it was interrupted.")
    start_again()


def outcome(learn):
    """What must be the same after a resumed fit. All processes call it."""
    recorder, log = learn.recorder, Path(learn.path, "history.csv")
    found = {
        "weights": torch.load(learn.save("outcome", with_opt=False), map_location="cpu")["model"],
        "losses": [float(loss) for loss in recorder.losses],
        "lrs": [float(rate) for rate in recorder.lrs],
        "values": [list(row) for row in recorder.values],
        "iters": list(recorder.iters),
        "counters": [learn.epoch, learn.train_iter],
    }
    if hasattr(learn, "validate_every"):
        found |= {"validations": learn.validate_every.results, "best": learn.save_model.best}
        rows = [line.split(",") for line in log.read_text().splitlines()[1:]]
        found["log"] = {row[0]: [float(cell) for cell in row[1:-1]] for row in rows} | {"rows": len(rows)}
    return found


def assert_identical(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)

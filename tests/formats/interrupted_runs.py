"""The files that `ResumeCallback` leaves of an interrupted fit, and the fit that wrote them.

To write a folder of them, run this from an empty folder, in one process or under torchrun with two:

    python path/to/interrupted_runs.py NAME
"""

import os
import sys
from pathlib import Path

import torch

HERE = Path(__file__).resolve().parent


def learner(folder, **options):
    from fastai.callback.progress import CSVLogger
    from fastai.callback.tracker import EarlyStoppingCallback
    from formats import jobs

    from blurr_mp.all import HFDataLoaders, ModelParallelCallback, ResumeCallback, ValidateEveryCallback, hf_learner

    dls = HFDataLoaders.from_df(jobs.ROWS, jobs.tokenizer(), "causal_lm", valid_pct=0.3, bs=3, seed=0)
    cbs = [ModelParallelCallback(**options), ResumeCallback(2), ValidateEveryCallback(1), CSVLogger()]
    torch.manual_seed(0)
    model = jobs.model("gpt2")
    return hf_learner(dls, model, cbs=[*cbs, EarlyStoppingCallback(patience=99)], path=folder, model_dir=".")


def fit(learn):
    """Gives what the whole run has logged."""
    with learn.no_bar():
        learn.fit_one_cycle(3, 0.05)
    validations = {str(step): row for step, row in learn.validate_every.results.items()}
    return {"values": [list(row) for row in learn.recorder.values], "validations": validations}


def write(name):
    from formats.make import write_json
    from interrupted import interrupt

    options = {"dp": 2, "shard": True} if "RANK" in os.environ else {}
    for folder in ("unbroken", name):
        Path(folder).mkdir(exist_ok=True)
    expected = fit(learner("unbroken", **options))
    interrupt(learner(name, **options), 5, fit)
    if os.environ.get("RANK", "0") == "0":
        Path(name, "history.csv").unlink()
        write_json(Path(name, "recorded.json"), expected)


if __name__ == "__main__":
    sys.path[:0] = [str(HERE.parent)]
    write(sys.argv[1])

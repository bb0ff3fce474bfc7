"""A long run, in one process or as a rank, that sends itself a real signal at the moment on the command line.

The moment is so many seconds after the first batch, so many file operations into the saves, or before a batch.
"""

import json
import os
import sys
import threading
from itertools import count

import torch
from fastai.callback.core import Callback
from interrupted import busy_callbacks, long_run, outcome

job = json.loads(sys.argv[1])
rank = int(os.environ["RANK"])
os.setpgid(0, 0)
FILE_EVENTS = {"open", "os.mkdir", "os.rename", "os.link", "os.remove", "os.rmdir"}


def strike():
    os.killpg(0, job["signal"])  # As `torchrun` does


def count_file_operations(event, arguments, counter=count(1)):  # noqa: B008
    if event in FILE_EVENTS and "resume" in str(arguments[0]) and next(counter) == job["operation"]:
        strike()


class Strike(Callback):
    needs_logits, run_valid, is_armed = False, False, False

    def before_batch(self):
        if self.train_iter == job.get("batch"):
            strike()

    def after_batch(self):
        if not self.is_armed and "seconds" in job:
            timer = threading.Timer(job["seconds"], strike)
            timer.daemon = True
            timer.start()
        if not self.is_armed and "operation" in job:
            sys.addaudithook(count_file_operations)
        self.is_armed = True


cbs = [*busy_callbacks(), *([Strike()] if rank == job.get("victim") else [])]
learn = long_run(".", every=job["every"], cbs=cbs, options=job["options"])
learn.dls.train.fake_l.num_workers = job.get("workers", 0)
learn.fit_one_cycle(3)
found = outcome(learn)
if rank == 0:
    torch.save(found | {"best": float(found["best"])}, "outcome.pt")

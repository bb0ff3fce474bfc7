"""Train on several ranks until the last one meets with the mishap on the command line, or the first one stops."""

import json
import os
import signal
import sys
import time
from pathlib import Path

import torch
from oracle import learner
from zoo import batches, tiny

mishap, layout = sys.argv[1], json.loads(sys.argv[2])
rank, last = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]) - 1
model = tiny("gpt2")
learn = learner(model, batches(model), callback={"timeout": 120} | layout)
learn.fit(1)
learn.save("last")


def others_have_ended():
    return all(Path(f"ended{other}").exists() for other in range(last))


def linger():
    """Stay alive, with every connection that the library did not close, until the others have ended."""
    deadline = time.monotonic() + 100
    while not others_have_ended() and time.monotonic() < deadline:
        time.sleep(0.1)
    print("outlived the others" if others_have_ended() else "gave up")


def strike(*_):
    if mishap == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if mishap == "stall":
        linger()
        os._exit(0)
    raise KeyError("a row without a label")


def stop(*_, **__):
    os.kill(os.getpid(), signal.SIGSTOP)


if rank == 0 and mishap == "stop":
    model.transformer.h[0].mlp.register_forward_hook(stop)
if rank == 0 and mishap == "stop_in_save":
    torch.save = stop
if rank == last and not mishap.startswith("stop"):
    model.transformer.h[3].mlp.register_forward_hook(strike)
try:
    learn.fit(1)
    learn.save("later")
except KeyError:
    if mishap != "swallow":
        raise
    linger()
finally:
    Path(f"ended{rank}").touch()

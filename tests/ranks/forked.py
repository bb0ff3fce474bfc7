"""Runs scripts as several ranks, which all share one import of the libraries.

Each line of input is a job in JSON, and is answered with a line that has the ranks' statuses. Unlike `torchrun`, this
leaves the others alone when a rank fails. Each writes to `rank<N>.log`. A rank that has stopped itself is killed once
the others have ended.
"""

import gc
import json
import os
import runpy
import signal
import sys
from importlib import import_module


def be_rank(rank, job):
    os.chdir(job["folder"])
    os.environ.update(job["address"], WORLD_SIZE=str(job["ranks"]), RANK=str(rank), LOCAL_RANK=str(rank))
    with open(f"rank{rank}.log", "w") as log:
        os.dup2(log.fileno(), sys.stdout.fileno())
        os.dup2(log.fileno(), sys.stderr.fileno())
    sys.argv = job["arguments"]
    runpy.run_path(sys.argv[0], run_name="__main__")
    sys.exit()


def run(job):
    children = []
    for rank in range(job["ranks"]):
        if (child := os.fork()) == 0:
            be_rank(rank, job)
        children.append(child)
    statuses = [os.waitpid(child, os.WUNTRACED)[1] for child in children]
    for child, status in zip(children, statuses, strict=True):
        if os.WIFSTOPPED(status):
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
    return ["stopped" if os.WIFSTOPPED(status) else os.waitstatus_to_exitcode(status) for status in statuses]


for name in ("oracle", "zoo", "blurr_mp.engines.ranks.engine", "transformers.models.gpt2.modeling_gpt2"):
    import_module(name)
gc.freeze()
for line in sys.stdin:
    print(json.dumps(run(json.loads(line))))

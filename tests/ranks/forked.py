"""`forked.py RANKS SCRIPT ...` runs a script as so many ranks, which share one import of the libraries.

Unlike `torchrun`, it leaves the others alone when a rank fails. Each writes to `rank<N>.log`, and the statuses are
printed. A rank that has stopped itself is killed once the others have ended.
"""

import gc
import json
import os
import runpy
import signal
import sys
from importlib import import_module

for name in ("oracle", "zoo", "blurr_mp.engines.ranks.engine", "transformers.models.gpt2.modeling_gpt2"):
    import_module(name)
gc.freeze()

ranks, sys.argv = int(sys.argv[1]), sys.argv[2:]
children = []
for rank in range(ranks):
    if (child := os.fork()) == 0:
        os.environ.update(WORLD_SIZE=str(ranks), RANK=str(rank), LOCAL_RANK=str(rank))
        with open(f"rank{rank}.log", "w") as log:
            os.dup2(log.fileno(), sys.stdout.fileno())
            os.dup2(log.fileno(), sys.stderr.fileno())
        runpy.run_path(sys.argv[0], run_name="__main__")
        sys.exit()
    children.append(child)

statuses = [os.waitpid(child, os.WUNTRACED)[1] for child in children]
for child, status in zip(children, statuses, strict=True):
    if os.WIFSTOPPED(status):
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
print(json.dumps(["stopped" if os.WIFSTOPPED(status) else os.waitstatus_to_exitcode(status) for status in statuses]))

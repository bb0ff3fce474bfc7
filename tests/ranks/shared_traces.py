"""Every rank plans for itself, mostly with the same dry runs. In a pool, the first to need one makes it for all."""

import fcntl
import hashlib
import pickle

from blurr_mp.model.structure import fingerprint
from blurr_mp.planning.costs import job_costs
from blurr_mp.step import transforms


def share_traces(folder):
    """Extend the planner's own cache, under the same key, to all processes that use `folder`."""
    trace = job_costs.trace

    def shared_trace(core, structure, *args, **kwargs):
        try:
            key = pickle.dumps((fingerprint(core), args, kwargs, tuple(transforms.BLOCK_TRANSFORMS)))
        except (pickle.PicklingError, AttributeError, TypeError):  # It has a class that a test made.
            return trace(core, structure, *args, **kwargs)
        with open(folder / hashlib.sha256(key).hexdigest(), "a+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            file.seek(0)
            if saved := file.read():
                return pickle.loads(saved)
            costs = trace(core, structure, *args, **kwargs)
            file.write(pickle.dumps(costs))
            return costs

    job_costs.trace = shared_trace

"""What a notebook does: start the ranks with accelerate's launcher, from a function."""

import os
import sys

from accelerate import notebook_launcher
from oracle import assert_same, learner, plain_run, weights
from zoo import batches, tiny


def train():
    model = tiny("gpt2")
    data = batches(model)
    _, trained = plain_run(model, data)
    learn = learner(model, data, callback={"dp": 2, "timeout": 120})
    learn.fit(1)
    assert_same(weights(model), weights(trained))
    print(f"rank {os.environ['RANK']} matches")


notebook_launcher(train, num_processes=2, use_port=sys.argv[1])

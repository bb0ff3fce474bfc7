"""A stream trains under ranks as it does on one device."""

import pytest
from chats import quiet_learner
from fastai.optimizer import SGD
from oracle import assert_same, own_loss, plain_run
from spreading import DP, PP, CheckPlan, StepLosses, assert_weights, layouts
from streams import Rows, numbered_rows, stream_loaders
from zoo import tiny

from blurr_mp.all import ModelParallelCallback

pytestmark = pytest.mark.on_ranks


@layouts(PP, DP)
def test_a_stream_equals_plain_pytorch(layout):
    twin, dls = (stream_loaders(Rows(numbered_rows(15)), pool=7, max_steps=3) for _ in range(2))
    model = tiny("llama")
    steps, trained = plain_run(model, [*twin.train, *twin.train], loss=own_loss)
    cbs = [ModelParallelCallback(timeout=60, **layout), CheckPlan(layout), StepLosses]
    learn = quiet_learner(dls, model, cbs=cbs, opt_func=SGD, lr=0.1)
    learn.fit(2)
    assert_same(learn.step_losses.seen, [loss for loss, _ in steps])
    assert_weights(learn, trained, atol=1e-5)

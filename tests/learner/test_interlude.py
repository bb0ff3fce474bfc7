"""A validation from a callback changes nothing in the fit around it."""

import pytest
import torch
from fastai.callback.core import Callback
from fastai.callback.progress import CSVLogger
from fastai.callback.training import GradientAccumulation
from hardware import use_devices
from oracle import assert_same, learner, plain_loss, plain_run, weights
from zoo import batches, tiny

from blurr_mp.all import TokenAccuracy


def calling(method, event, found):
    def handler(cb):
        if cb.training:
            found.append(getattr(cb.learn, method)(dl=cb.dls.valid))

    return Callback(**{event: handler})


@pytest.mark.thinned(2)
@pytest.mark.parametrize("event", ["before_batch", "after_loss", "after_batch"])
@pytest.mark.parametrize("method", ["validate", "get_preds"])
def test_the_fit_goes_on_as_if_nothing_had_happened(method, event):
    def run(cbs):
        model = tiny("gpt2", dropout=0.2)
        data = batches(model)
        cbs = [GradientAccumulation(7), CSVLogger(), Callback(after_loss=lambda cb: None), *cbs]
        learn = learner(model, data, use_devices(2), cbs=cbs, valid=data[:1], metrics=[TokenAccuracy()])
        learn.recorder.train_metrics = True
        torch.manual_seed(0)
        learn.to_fp16().fit_one_cycle(2, 0.1)
        log = learn.csv_logger.read_log().drop(columns="time").to_numpy().tolist()
        return weights(model), learn.recorder.lrs, learn.recorder.losses, log

    found = []
    assert_same(run([calling(method, event, found)]), run([]), rtol=0, atol=0)
    assert len(found) == 6


def test_it_gives_the_loss_of_the_model_as_it_is_then():
    model, found = tiny("gpt2"), []
    data = batches(model)
    expected = [plain_loss(plain_run(model, data[:steps])[1], *data[0]).item() for steps in (1, 2, 3)]
    learner(model, data, use_devices(2), cbs=[calling("validate", "after_batch", found)], valid=data[:1]).fit(1)
    assert_same([record[0] for record in found], expected)

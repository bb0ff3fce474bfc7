"""Validating in the middle of an epoch, and stopping a fit whose loss is no longer a number."""

import math
from pathlib import Path

import pytest
import torch
from fastai.callback.core import Callback, CancelStepException
from fastai.callback.tracker import EarlyStoppingCallback, SaveModelCallback, TerminateOnNaNCallback
from fastai.callback.training import GradientAccumulation
from hardware import use_devices
from interrupted import assert_identical, long_run, outcome, start_again
from oracle import assert_same, joined, learner, plain_loss, plain_run, weights
from zoo import batches, tiny

from blurr_mp.all import ValidateEveryCallback


def test_validating_does_not_change_the_training():
    def trained(*cbs):
        learn = long_run(".", use_devices(2), every=None, cbs=[GradientAccumulation(6)]).to_fp16(growth_interval=2)
        learn.fit_one_cycle(2, cbs=cbs)
        return outcome(learn)

    assert_identical(trained(cb := ValidateEveryCallback(1)), trained())
    assert list(cb.results) == [1, 2, 3, 4, 5]


def test_each_result_is_plain_pytorchs_and_is_logged():
    model, rows = tiny("gpt2"), []
    data = batches(model)
    expected = {step: plain_loss(plain_run(model, (data * 2)[:step])[1], *joined(data)).item() for step in (2, 4)}
    learn = learner(model, data, valid=[joined(data)], cbs=[ValidateEveryCallback(2)])
    learn.logger = rows.append
    learn.fit(2)
    assert_same({step: row[1] for step, row in learn.validate_every.results.items()}, expected)
    assert [row[0] for row in rows] == ["step 2", 0, "step 4", 1]
    assert {len(row) for row in rows} == {len(learn.recorder.metric_names)}
    assert len(learn.recorder.values) == 2
    learn.validate()
    assert list(learn.validate_every.results) == [2, 4]


class Ruin(Callback):
    """Multiplies the weights after an optimizer step."""

    needs_logits = False

    def __init__(self, step, factor):
        self.at, self.factor = step, factor

    def after_step(self):
        if self.train_iter + 1 == self.at:
            with torch.no_grad():
                for param in self.model.parameters():
                    param.mul_(self.factor)


def test_early_stopping_and_the_best_model_act_within_an_epoch():
    model = tiny("gpt2")
    data = batches(model)[:1] * 20
    _, best = plain_run(model, data[:4])
    cbs = [ValidateEveryCallback(2), Ruin(5, -20), SaveModelCallback(), EarlyStoppingCallback(patience=2)]
    learn = learner(model, data, valid=data[:1], cbs=cbs)
    learn.fit(1)
    assert learn.train_iter == 8
    assert_same(weights(model), weights(best))


def test_without_validation_data_it_is_refused():
    model = tiny("gpt2")
    with pytest.raises(ValueError, match="no validation data"):
        learner(model, batches(model), valid=[], cbs=[ValidateEveryCallback(2)]).fit(1)


def test_a_diverged_fit_stops_with_the_step_and_the_cause():
    learn = long_run(".", every=None, cbs=[Ruin(3, math.nan)])
    with pytest.raises(FloatingPointError, match=r"at step 4,.*last finite loss.*learning rate \(it was 0\.01\)"):
        learn.fit(2)
    with pytest.raises(FloatingPointError, match=r"at step 1,.*No weight had been updated"):
        learn.fit(1)


class Spoil(Callback):
    """Gives the batches `among` a loss that is NaN."""

    def __init__(self, among):
        self.among = among

    def after_pred(self):
        if self.training and self.train_iter in self.among:
            self.learn.pred = self.pred * math.nan


def test_fp16_may_skip_some_batches_but_not_all():
    (learn := long_run("some", every=1).to_fp16()).fit(2, cbs=Spoil({1, 2, 3, 7}))
    assert all(weight.isfinite().all() for weight in weights(learn.model.hf_model).values())
    with pytest.raises(FloatingPointError, match=r"at step 3, and has stayed so for 10 batches.*fp16.*to_bf16"):
        long_run("all", every=1).to_fp16().fit(3, cbs=Spoil(range(2, 100)))
    assert torch.load("all/models/resume.pth")["run"]["n_steps"] <= 2


@pytest.mark.parametrize("factor", [math.nan, 1e30])
def test_the_step_that_ruins_the_model_replaces_no_checkpoint(factor):
    """With 1e30 the weights are still finite when they are saved."""
    with pytest.raises(FloatingPointError, match=r"last good checkpoint is .*resume\.pth"):
        long_run("broken", every=2).fit(2, cbs=Ruin(4, factor))
    assert torch.load("broken/models/resume.pth")["run"]["n_steps"] == 2
    assert [path.name for path in Path("broken/models").iterdir()] == ["resume.pth"]
    start_again()
    (resumed := long_run("broken")).fit(2)
    (unbroken := long_run("unbroken")).fit(2)
    assert_identical(outcome(resumed), outcome(unbroken))


@pytest.mark.parametrize("step", [3, 6])
def test_a_fit_that_ends_diverged_keeps_its_last_good_checkpoint(step):
    """fp16 skips the steps that follow, so the weights stay finite."""
    stops = pytest.raises(FloatingPointError, match="until the end")
    with stops if step == 3 else pytest.warns(UserWarning, match="final state was not saved"):
        long_run(".").to_fp16(init_scale=1.0).fit(1, cbs=Ruin(step, 1e4))
    run = torch.load("models/resume.pth")["run"]
    assert not run["is_finished"] and run["n_steps"] < step


def test_weights_that_are_nan_replace_no_saved_model():
    learn = long_run(".", every=None)
    saved = learn.save("model").read_bytes()
    with pytest.raises(FloatingPointError, match=r"After step 6.*not saved"):
        learn.fit(1, cbs=[Ruin(6, math.nan), SaveModelCallback(every_epoch=False, monitor="train_loss")])
    assert Path("models/model.pth").read_bytes() == saved


def test_the_last_step_replaces_no_saved_model_at_the_end():
    learn = long_run(".", every=None)
    saved = learn.save("model").read_bytes()
    with pytest.raises(FloatingPointError, match=r"After step 6.*not saved"):
        learn.fit(1, cbs=[Ruin(6, math.nan), SaveModelCallback(at_end=True)])
    assert Path("models/model.pth").read_bytes() == saved


def test_callbacks_that_deal_with_nan_themselves_go_first():
    class SkipStep(Callback):
        def before_step(self):
            if self.loss.isnan():
                raise CancelStepException

    (learn := long_run(".", every=None)).fit(1, cbs=[Spoil({2}), SkipStep()])
    assert learn.train_iter == 6
    learn.fit(1, cbs=[Ruin(3, math.nan), TerminateOnNaNCallback()])
    assert learn.train_iter == 4

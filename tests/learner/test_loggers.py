"""fastai's callbacks for TensorBoard and for Weights & Biases, read back from their files."""

import random
import subprocess
import sys

import pytest
import torch
from fastai.callback.core import Callback
from fastai.callback.tensorboard import TensorBoardCallback
from fastai.callback.tracker import SaveModelCallback
from fastai.callback.wandb import WandbCallback
from fastai.learner import load_learner
from logs import logged_learner, offline_run, tensorboard_log, wandb_log
from oracle import assert_same, learner, weights
from zoo import batches, tiny


class TrainingLogits(Callback):
    """Notes for each training batch whether its logits were built, and whether it ran in pieces."""

    needs_logits = False

    def before_fit(self):
        self.seen = set()

    def after_batch(self):
        if self.training:
            self.seen.add(("pred" in vars(self.learn), self.learn.batch_statistics is not None))


def fitted(task, cbs):
    random.seed(0)
    learn = logged_learner(task, cbs=[TrainingLogits, SaveModelCallback, *cbs])
    learn.fit_one_cycle(2, 1e-2)
    return learn


@pytest.mark.thinned(2)
@pytest.mark.parametrize("task", ["classification", "causal_lm", "chat", "seq2seq"])
def test_both_work_with_their_defaults_and_change_nothing(task, tmp_path, capsys):
    plain = fitted(task, [])
    with offline_run() as run:
        learn = fitted(task, [TensorBoardCallback(), WandbCallback()])
        config = dict(run.config)
    assert_same(weights(learn.model.hf_model), weights(plain.model.hf_model), rtol=0, atol=0)
    assert learn.training_logits.seen == plain.training_logits.seen == {(task == "classification", True)}
    assert "not" not in capsys.readouterr().out
    assert config["model parameters"] == learn.model.hf_model.num_parameters()

    (folder,) = (tmp_path / "runs").iterdir()
    board, texts, nodes = tensorboard_log(folder)
    curves, tables, _ = wandb_log()
    recorder, n = learn.recorder, len(learn.dls.train)
    for found in (board, curves):
        assert found["train_loss"] == pytest.approx(dict(enumerate(map(float, recorder.losses), start=1)))
        assert found[f"lr_{len(learn.opt.hypers) - 1}"] == pytest.approx(dict(enumerate(recorder.lrs, start=1)))
        for column, name in enumerate(recorder.metric_names[2:-1], start=1):
            assert found[name] == pytest.approx({n: recorder.values[0][column], 2 * n: recorder.values[1][column]})
    assert curves["epoch"] == pytest.approx({step: step / n for step in range(1, 2 * n + 1)}, abs=1e-5)
    assert len(nodes) > 5 and nodes[-1] in ("lm_head", "score")

    n_rows = len(learn.dls.valid_ds)
    assert {step: len(text.splitlines()) - 2 for step, text in texts["Sample results"].items()} == {
        n: n_rows,
        2 * n: n_rows,
    }
    assert tables[2 * n]["columns"] == ["Text", "Target", "Prediction"]
    assert len({text for text, _, _ in tables[2 * n]["data"]}) == n_rows


def test_the_logged_predictions_are_the_models():
    learn = logged_learner("classification")
    with offline_run():
        learn.fit(1, 1e-2, cbs=[WandbCallback(n_preds=5, log_preds_every_epoch=True), TensorBoardCallback("board")])
    (table,) = wandb_log()[1].values()
    (markdown,) = tensorboard_log("board")[1]["Sample results"].values()
    labels = dict(learn.dls.valid_ds.items[["text", "label"]].to_numpy())
    assert len(table["data"]) == 5
    for text, target, prediction in table["data"]:
        assert (target, prediction) == (labels[text], learn.predict(text)[0])
        assert f"| {text} | {target} | {prediction} |" in markdown


class Resumed(Callback):
    """Puts the fit where a resumed one would be: after its first epoch of three batches."""

    order = 100

    def before_fit(self):
        self.learn.train_iter = 3


class ValidatesOnce(Callback):
    order, run_valid = 100, False

    def after_batch(self):
        if self.train_iter == 4:
            self.found = self.learn.validate()
            self.learn.validate(ds_idx=0)
            self.learn.get_preds()


def test_the_curves_follow_the_fit():
    """It resumes, validates in mid-epoch, and is followed by a search for the rate, a validation and another fit."""
    board, mid_epoch = TensorBoardCallback("board", log_preds=False), ValidatesOnce()
    with offline_run():
        learn = logged_learner("causal_lm", cbs=[board, WandbCallback(log_preds=False, log_model=True)]).to_bf16()
        learn.fit(2, start_epoch=1, cbs=[Resumed, mid_epoch])
        valid_loss = {4: mid_epoch.found[0], 6: learn.final_record[1]}
        curves = tensorboard_log("board")[0]
        learn.lr_find(num_it=3, suggest_funcs=(), show_plot=False)
        learn.validate()
        assert tensorboard_log("board")[0] == curves
        learn.fit(1)
    assert list(curves["train_loss"]) == [4, 5, 6]
    assert curves["valid_loss"] == pytest.approx(valid_loss)
    curves, _, artifacts = wandb_log()
    assert curves["epoch"] == pytest.approx({step: step / 3 for step in range(4, 10)}, abs=1e-5)
    assert curves["valid_loss"] == pytest.approx(valid_loss | {9: learn.final_record[1]})
    assert "model" in artifacts

    learn.export("export.pkl")
    assert load_learner("export.pkl").predict("w5 w6")[0] == learn.predict("w5 w6")[0]


def test_a_subclass_keeps_its_own_methods():
    class WithSize(TensorBoardCallback):
        def after_batch(self):
            super().after_batch()
            self.writer.add_scalar("logits", self.pred.numel(), self.train_iter)

    learn = logged_learner("causal_lm")
    learn.fit(1, cbs=[WithSize("board", log_preds=False), logits := TrainingLogits()])
    assert {"logits", "train_loss"} <= tensorboard_log("board")[0].keys()
    assert logits.seen == {(True, True)}


def test_a_run_goes_on_without_predictions(monkeypatch):
    model = tiny("gpt2")
    with pytest.warns(UserWarning, match="cannot turn its batches back into texts"):
        learner(model, batches(model)).fit(1, cbs=TensorBoardCallback("lists"))

    def run_out(*args, **kwargs):
        raise torch.OutOfMemoryError

    learn = logged_learner("causal_lm")
    monkeypatch.setattr(learn, "get_preds", run_out)
    with pytest.warns(UserWarning, match="no room for the logits"):
        learn.fit(2, cbs=TensorBoardCallback("full"))
    assert len(tensorboard_log("lists")[0]["valid_loss"]) == 1 and len(tensorboard_log("full")[0]["valid_loss"]) == 2


def test_the_projector_is_refused():
    with pytest.raises(ValueError, match="projector=True"):
        logged_learner("classification").fit(1, cbs=TensorBoardCallback(projector=True))


@pytest.mark.sweep
def test_neither_package_is_imported():
    script = "import sys, blurr_mp.all; assert not {'wandb', 'tensorboard'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", script], check=True)

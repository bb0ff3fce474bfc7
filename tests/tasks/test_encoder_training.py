"""Masked language models, pairs, several labels and numbers: training against plain PyTorch, and what is saved."""

import copy
import warnings
from pathlib import Path

import pytest
import torch
import transformers as hf
from chats import quiet_learner
from encoders import (
    FRAME,
    KINDS,
    MOODS,
    bert_tokenizer,
    encoder_loaders,
    encoder_model,
    plain_answer,
    plain_encoder_run,
)
from fastai.interpret import Interpretation
from fastai.learner import load_learner
from fastai.optimizer import SGD
from hardware import use_devices
from oracle import SLOW, Record, assert_same, devices_of, weights
from sklearn.metrics import f1_score
from zoo import tiny

from blurr_mp.all import LMLoss, ModelParallelCallback
from blurr_mp.cli.main import main

CONFIGS = {
    "masked_lm": (None, None),
    "pairs": (None, ["neg", "odd", "pos"]),
    "multi_label": ("multi_label_classification", MOODS),
    "regression": ("regression", ["stars"]),
}


@pytest.mark.thinned
@pytest.mark.filterwarnings("ignore:load_learner")
@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_training_and_its_results_equal_plain_pytorch(kind, lora):
    model, devices = encoder_model(kind, lora=lora), use_devices(2)
    expected, trained = plain_encoder_run(model, kind)
    callback = ModelParallelCallback(devices, micro_batches=3, speeds=SLOW, verify=not lora)
    learn = quiet_learner(encoder_loaders(kind), model, cbs=[callback, Record], opt_func=SGD, lr=0.1)
    learn.fit(1)
    assert_same(learn.record.steps, expected)
    assert_same(weights(model), weights(trained))
    assert devices_of(model) == set(devices) and callback.plan.micro_batches > 1

    item, answer = plain_answer(trained, kind)
    learn.export()
    assert_same(load_learner("export.pkl").predict(item)[2].as_subclass(torch.Tensor), answer, atol=1e-5)
    if not lora:
        learn.save_pretrained("saved")
        saved = type(model).from_pretrained("saved")
        assert_same(plain_answer(saved, kind)[1], answer, atol=1e-5)
        problem, names = CONFIGS[kind]
        assert saved.config.problem_type == problem
        assert names is None or saved.config.id2label == dict(enumerate(names))


def test_a_masked_models_head_sees_only_the_targets():
    model = encoder_model("masked_lm", "roberta")
    plain = copy.deepcopy(model).eval()
    learn = quiet_learner(encoder_loaders("masked_lm", bs=3), model, cbs=[ModelParallelCallback(verify=False)])
    with torch.no_grad():
        found = [(plain(**{k: v.cpu() for k, v in x.items()}).logits, y.cpu()) for x, y in learn.dls.valid]
    logits = torch.cat([logits[targets != -100] for logits, targets in found])
    targets = torch.cat([targets[targets != -100] for _, targets in found])
    perplexity = torch.nn.functional.cross_entropy(logits, targets).exp()
    assert_same(list(learn.validate()[1:]), [(logits.argmax(-1) == targets).float().mean().item(), perplexity.item()])
    learn.fit(1)
    job = learn.model_parallel._driver.engine.job
    assert job.objective.can_fuse and not job.keeps_logits


def valid_logits(model, dls):
    rows = dls.valid.items
    texts = [list(rows[name]) for name in ("text", "second") if name in rows]
    with torch.no_grad():
        return copy.deepcopy(model).eval()(**bert_tokenizer()(*texts, padding=True, return_tensors="pt")).logits


def test_multi_label_metrics_and_answers_follow_the_models_order(capsys):
    order = ["sad", "spare", "funny", "odd"]
    model = tiny("bert", labels=4, initializer_range=0.5, id2label=dict(enumerate(order)))
    dls = encoder_loaders("multi_label", bs=3)
    predicted = valid_logits(model, dls) > 0
    true = torch.tensor([[name in moods for name in order] for moods in dls.valid.items.moods])
    with pytest.warns(UserWarning, match="more classes than the data"):
        learn = quiet_learner(dls, model)
    expected = [(predicted == true).float().mean().item(), f1_score(true, predicted, average="micro")]
    assert 0 < expected[1] < 1 and list(learn.validate()[1:]) == pytest.approx(expected)
    names = [name for name, is_on in zip(order, predicted[0], strict=True) if is_on]
    assert learn.predict(dls.valid.items.iloc[0])[0] == names

    labelled = dls.test_dl([(dls.valid.items.text.iloc[0], ["odd", "sad"])], with_labels=True)
    learn.show_results(dl=labelled)
    assert capsys.readouterr().out.split()[-2:] == ["sad;odd", ";".join(names)]
    Interpretation.from_learner(learn).plot_top_losses(2)


def test_regression_metrics_and_answers(capsys):
    model, dls = encoder_model("regression", initializer_range=0.5), encoder_loaders("regression", bs=3)
    outputs = valid_logits(model, dls)[:, 0]
    errors = outputs - torch.tensor(dls.valid.items.stars.astype(float).tolist())
    learn = quiet_learner(dls, model, loss_func=torch.nn.MSELoss())  # It would broadcast a target of another shape.
    assert [metric.name for metric in learn.metrics] == ["rmse", "mae"]
    expected = [errors.square().mean(), errors.square().mean().sqrt(), errors.abs().mean()]
    assert_same(list(learn.validate()), [value.item() for value in expected])
    assert learn.predict(dict(dls.valid.items.iloc[0]))[0] == pytest.approx(outputs[0].item(), abs=1e-5)
    learn.show_results(dl=dls.test_dl([(("w5", "w6 w7"), 3.6)], with_labels=True))
    assert "w5 | w6 w7    3.6" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("kind", "model", "options", "message"),
    [
        ("masked_lm", lambda: tiny("gpt2"), {}, "causal model.*AutoModelForMaskedLM"),
        ("masked_lm", lambda: tiny("bert", is_decoder=True), {}, "causal model"),
        ("masked_lm", lambda: tiny("bart"), {}, "encoder-decoder"),
        ("masked_lm", lambda: tiny("bert", labels=2), {}, "AutoModelForMaskedLM"),
        ("masked_lm", lambda: tiny("bert"), {"loss_func": LMLoss(shift=True)}, "shift=False"),
        ("masked_lm", lambda: tiny("bert", vocab_size=96), {}, "token id 96"),  # No row has it, but a random token may.
        ("multi_label", lambda: tiny("bert", labels=2), {}, "'num_labels': 3"),
        ("multi_label", lambda: tiny("bert"), {}, "AutoModelForSequenceClassification"),
        ("regression", lambda: tiny("bert", labels=2), {}, "num_labels=1"),
        ("regression", lambda: tiny("gpt2"), {}, "AutoModelForSequenceClassification"),
    ],
)
def test_a_model_that_does_not_suit_is_refused_before_it_moves(kind, model, options, message):
    model = model()
    with pytest.raises(ValueError, match=message):
        quiet_learner(encoder_loaders(kind), model, **options)
    assert devices_of(model) == {"cpu"}


def test_a_token_type_without_an_embedding_is_refused():
    learn = quiet_learner(encoder_loaders("pairs"), encoder_model("pairs", type_vocab_size=1))
    with pytest.raises(ValueError, match="token type 1"):
        learn.validate()


@pytest.mark.parametrize(
    ("flags", "said", "problem"),
    [
        ("--data book.txt", "task masked_lm", None),
        ("--data rows.jsonl --task classification --label-col moods", "micro_f1", "multi_label_classification"),
        (
            "--data rows.jsonl --task regression --text-col text,second --label-col stars --lora-rank 2 --merge",
            "rmse",
            "regression",
        ),
    ],
)
def test_the_command_line(flags, said, problem, capsys):
    Path("book.txt").write_text("\n\n".join(FRAME.text))
    FRAME.to_json("rows.jsonl", orient="records", lines=True)
    tiny("bert", num_hidden_layers=2).save_pretrained("bert")
    bert_tokenizer().save_pretrained("bert")
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert main(f"train --model bert --bs 24 --out trained {flags}".split()) == 0
    assert said in capsys.readouterr().out
    assert hf.AutoConfig.from_pretrained("trained").problem_type == problem

"""A task that the library has never heard of works everywhere, once it is registered."""

from dataclasses import dataclass

import pandas as pd
import pytest
import torch
import transformers as hf
from fastai.learner import load_learner
from fastai.losses import MSELossFlat
from fastai.metrics import mae
from folders import save_tiny
from oracle import assert_same
from texts import FRAME, TEXTS, task_model, word_tokenizer
from zoo import tiny

from blurr_mp.all import HFDataLoaders, hf_learner
from blurr_mp.cli.main import main
from blurr_mp.tasks import registry
from blurr_mp.tasks.task import Task

SCORES = pd.DataFrame({"text": TEXTS, "score": [len(text) / 10 for text in TEXTS]})


@pytest.fixture(autouse=True)
def own_tasks(monkeypatch):
    monkeypatch.setattr(registry, "_TASKS", dict(registry._TASKS))

    @registry.register_task
    class Regression(Task):
        name = "regression"
        default_columns = ("text", "score")
        fields = {"ids": "int32", "target": "float32"}  # noqa: RUF012
        model_class = hf.AutoModelForSequenceClassification
        model_configs = hf.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING

        def parse_label(self, cell):
            return float(cell) if super().parse_label(cell) else None

        def encode(self, part):
            ids, truncated = self.encoder.encode(part.inputs)
            return {"ids": ids, "target": [[y] for y in part.labels or [0] * len(ids)], "truncated": truncated}

        @classmethod
        def loss(cls):
            return MSELossFlat()

        def metrics(self, loss):
            return [mae]

        def config_changes(self):
            return {"num_labels": 1}

    @registry.register_task
    @dataclass
    class Windows(registry.task_class("causal_lm")):
        """Several samples from one row, and an option."""

        width: int = 4
        name = "windows"

        def encode(self, part):
            rows, _ = self.encoder.encode(part.inputs)
            found = [
                (at, ids[i : i + self.width]) for at, ids in enumerate(rows) for i in range(0, len(ids), self.width)
            ]
            origins, windows = map(list, zip(*found, strict=True))
            return {"row": origins, "ids": windows, "truncated": [False] * len(found)}


@pytest.mark.parametrize("name", registry.task_names())
def test_a_task_is_registered_under_its_own_name(name):
    assert registry.task_class(name).name == name


def test_training_predicting_and_exporting():
    tokenizer, model = word_tokenizer(), tiny("bert", labels=1)
    dls = HFDataLoaders.from_df(SCORES, tokenizer, "regression", seed=0)
    rows = dls.valid.items
    with torch.no_grad():
        plain = model.eval()(**tokenizer(list(rows.text), padding=True, return_tensors="pt")).logits[:, 0]
    errors = plain - torch.tensor(rows.score.astype(float).tolist())
    learn = hf_learner(dls, model)
    assert dls.task == "regression"
    assert_same(list(learn.validate()), [errors.square().mean().item(), errors.abs().mean().item()])
    learn.export()
    assert_same(load_learner("export.pkl").predict(rows.text.iloc[0])[0], plain[:1].tolist())


def test_a_mistake_is_named_by_its_split_and_row():
    splits = {"train": SCORES, "validation": SCORES[:2].assign(score=["1", "high"])}
    with pytest.raises(ValueError, match=r"validation split: Row 2: .*'high'"):
        HFDataLoaders.from_dataset(splits, word_tokenizer(), "regression")


def test_the_samples_of_one_row_stay_in_one_split(capsys):
    dls = HFDataLoaders.from_df(FRAME, word_tokenizer(), "windows", valid_pct=0.5, seed=0, width=2)
    train, valid = (set(loader.items.index) for loader in dls.loaders)
    assert (len(train), len(valid), train & valid) == (12, 12, set())
    assert len(dls.train_ds) + len(dls.valid_ds) == sum((len(text.split()) + 1) // 2 for text in TEXTS)
    assert "Dropped" not in capsys.readouterr().out


def test_an_option_that_the_task_lacks_is_refused():
    with pytest.raises(ValueError, match="width"):
        HFDataLoaders.from_df(FRAME, word_tokenizer(), "causal_lm", width=2)


def test_the_command_line(capsys):
    SCORES.to_csv("scores.csv", index=False)
    model = save_tiny("bert", "bert", TEXTS)
    assert main(f"train --task regression --model {model} --data scores.csv --out trained".split()) == 0
    assert "mae" in capsys.readouterr().out
    assert hf.AutoConfig.from_pretrained("trained").num_labels == 1


def test_a_language_model_is_no_classifier():
    dls = HFDataLoaders.from_df(FRAME, word_tokenizer(), "classification")
    with pytest.raises(ValueError, match="AutoModelForSequenceClassification"):
        hf_learner(dls, task_model("causal_lm"))

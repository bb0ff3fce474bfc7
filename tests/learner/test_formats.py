"""Files that earlier versions wrote still open, and predict what they did then."""

import json
from pathlib import Path

import pytest
from fastai.learner import load_learner
from formats.make import probabilities, small_learner
from oracle import assert_same

from blurr_mp.learner import callback

FOLDER = Path(__file__).parents[1] / "formats"
RECORDED = json.loads((FOLDER / "recorded_1.json").read_text())


def test_checkpoint_format_1():
    learn = small_learner(seed=1).load(FOLDER / "checkpoint_1")
    assert_same(probabilities(learn), RECORDED["saved"])
    learn.fit(1)
    assert_same(probabilities(learn), RECORDED["resumed"])


def test_export_format_1():
    assert_same(probabilities(load_learner(FOLDER / "learner_1.pkl")), RECORDED["saved"])


def test_a_newer_export_is_refused(monkeypatch):
    with monkeypatch.context() as newer:
        newer.setattr(callback, "EXPORT_FORMAT", 99)
        small_learner(0).export()
    with pytest.raises(ValueError, match=r"format 99.*Upgrade"):
        load_learner("export.pkl")

"""Importing the library leaves fastai as it was."""

import fastai.text.all as text
import pytest
import torch
from fastai.test_utils import synth_learner
from oracle import learner
from zoo import batches, tiny

import blurr_mp.all
from blurr_mp.learner.fastai_internals import OVERRIDES


def test_the_star_import_shadows_nothing():
    assert not set(blurr_mp.all.__all__) & set(vars(text))


def test_only_the_documented_methods_are_added():
    ours = {
        name
        for name, value in vars(text.Learner).items()
        if "blurr_mp" in getattr(value, "__globals__", {}).get("__name__", "")
    }
    assert ours == {"save_pretrained", "generate", "bs_find"}


def test_a_learner_without_the_callback_is_stock():
    learner(model := tiny("gpt2"), batches(model), cbs=[text.GradientClip()]).to_bf16().fit(1)
    stock = synth_learner(cbs=[text.GradientClip()])
    stock.model.generate, stock.model.save_pretrained = (lambda x, n: x * n), (lambda folder: folder)
    stock.fit(1)
    assert not OVERRIDES.keys() & vars(stock).keys()
    assert type(stock.gradient_clip) is text.GradientClip
    assert (stock.generate(2, n=3), stock.save_pretrained("folder")) == (6, "folder")
    assert torch.load(stock.save("stock"), weights_only=False).keys() == {"model", "opt"}
    with pytest.raises(ValueError, match="needs the callback"):
        stock.bs_find()

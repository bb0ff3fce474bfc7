"""Token classification under each layout of ranks gives what one device gives."""

import copy

import pytest
import transformers as hf
from fastai.optimizer import SGD
from oracle import assert_same
from spreading import BASIC, PP, CheckPlan, StepLosses, assert_weights, layouts
from tagging import FRAME, TAGS, plain_probabilities, plain_tagging_run, tagger, tagging_learner, with_lora

from blurr_mp.all import ModelParallelCallback
from blurr_mp.data.entities import find_entities

pytestmark = pytest.mark.on_ranks


def spread_tagger(model, layout, **kwargs):
    cbs = [ModelParallelCallback(timeout=60, **layout), CheckPlan(layout), StepLosses]
    return tagging_learner(model, cbs=cbs, opt_func=SGD, lr=0.1, **kwargs)


@pytest.mark.thinned(2)
@layouts(*BASIC)
@pytest.mark.parametrize("lora", [False, True])
def test_training_equals_plain_pytorch(lora, layout):
    family = "llama" if lora or "tp" in layout else "bert"  # transformers has no tensor-parallel plan for BERT.
    model = with_lora(tagger(family)) if lora else tagger(family)
    untrained = copy.deepcopy(model)
    learn = spread_tagger(model, layout)
    steps, trained = plain_tagging_run(untrained, learn.dls)
    learn.fit(1)
    assert_same(learn.step_losses.seen, [loss for loss, _ in steps])
    if not lora:
        assert_weights(learn, trained, atol=1e-5)
    assert_same(learn.predict(FRAME.tokens[6])[2], plain_probabilities(trained, FRAME.tokens[6]), atol=1e-5)


@layouts(*BASIC)
def test_metrics_count_every_sentence_once(layout):
    model = tagger("llama", initializer_range=0.5)
    plain = copy.deepcopy(model)
    learn = spread_tagger(model, layout, valid_pct=0.92)
    true, predicted = set(), set()
    for row, (words, tags) in enumerate(learn.dls.valid.items.to_numpy()):
        guesses = [TAGS[index] for index in plain_probabilities(plain, words).argmax(-1)]
        true |= {(row, entity) for entity in find_entities(tags)}
        predicted |= {(row, entity) for entity in find_entities(guesses)}
    n_right = len(true & predicted)
    assert n_right > 0
    assert list(learn.validate()[1:3]) == pytest.approx([n_right / len(predicted), n_right / len(true)])
    learn.show_results()


@layouts(PP)
def test_saving(layout):
    learn = spread_tagger(tagger("bert"), layout)
    learn.fit(1)
    words = FRAME.tokens[6]
    expected = learn.predict(words)[2]
    learn.save_pretrained("tagger")
    saved = hf.AutoModelForTokenClassification.from_pretrained("tagger")
    assert saved.config.id2label == dict(enumerate(TAGS))
    assert_same(plain_probabilities(saved, words), expected, atol=1e-5)

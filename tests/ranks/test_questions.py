"""Question answering under each layout of ranks gives what one device gives."""

import copy
from statistics import fmean

import pytest
from fastai.optimizer import SGD
from oracle import assert_same
from questions import FRAME, answerer, plain_answer, plain_question_run, question_learner, with_lora
from spreading import BASIC, CheckPlan, StepLosses, assert_weights, layouts

from blurr_mp.all import ModelParallelCallback
from blurr_mp.tasks.answer_metrics import answer_f1

pytestmark = pytest.mark.on_ranks


@pytest.mark.thinned(2)
@layouts(*BASIC)
def test_training_and_answers_equal_plain_pytorch(layout):
    lora = layout.get("shard", False)
    model = answerer("llama" if "tp" in layout else "bert")  # transformers has no tensor-parallel plan for BERT.
    model = with_lora(model) if lora else model
    untrained = copy.deepcopy(model)
    cbs = [ModelParallelCallback(timeout=60, **layout), CheckPlan(layout), StepLosses]
    learn = question_learner(model, cbs=cbs, opt_func=SGD, lr=0.1)
    steps, trained = plain_question_run(untrained, learn.dls)
    learn.fit(1)
    assert_same(learn.step_losses.seen, [loss for loss, _ in steps])
    if not lora:
        assert_weights(learn, trained, atol=1e-5)

    guesses = [plain_answer(trained, question, context) for question, context, _ in FRAME.to_numpy()]
    f1 = fmean(answer_f1(guess, answers["text"]) for guess, answers in zip(guesses, FRAME.answers, strict=True))
    assert f1 > 0 and learn.final_record[-1] == pytest.approx(f1)
    assert learn.predict(FRAME.iloc[10])[0] == guesses[10]

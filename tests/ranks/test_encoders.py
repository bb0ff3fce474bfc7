"""Masked language models, pairs, several labels, numbers, ROUGE and BLEU under ranks give what one device gives."""

import pytest
import torch
from answering import NEW_TOKENS, TOKENIZER, answer_batches, plain_answers, plain_scores, references_near, writer
from chats import quiet_learner
from encoders import encoder_loaders, encoder_model, plain_answer, plain_encoder_run
from fastai.optimizer import SGD
from oracle import assert_same
from spreading import DP, PP, SHARD, TP, CheckPlan, StepLosses, assert_weights, layout_name, layouts, spread

from blurr_mp.all import Bleu, ModelParallelCallback, Rouge

pytestmark = pytest.mark.on_ranks


@pytest.mark.thinned(3)
@pytest.mark.parametrize(
    ("kind", "layout"),
    [("masked_lm", DP), ("masked_lm", PP), ("pairs", PP), ("multi_label", TP), ("regression", SHARD)],
    ids=lambda value: value if isinstance(value, str) else layout_name(value),
)
def test_training_equals_plain_pytorch(kind, layout):
    model = encoder_model(kind, "llama" if "tp" in layout else "bert")  # BERT has no tensor-parallel plan.
    steps, trained = plain_encoder_run(model, kind)
    cbs = [ModelParallelCallback(timeout=60, **layout), CheckPlan(layout), StepLosses]
    learn = quiet_learner(encoder_loaders(kind), model, cbs=cbs, opt_func=SGD, lr=0.1)
    learn.fit(1)
    assert_same(learn.step_losses.seen, [loss for loss, _ in steps])
    assert_weights(learn, trained, atol=1e-5)
    item, answer = plain_answer(trained, kind)
    assert_same(learn.predict(item)[2].as_subclass(torch.Tensor), answer, atol=1e-5)


@pytest.mark.thinned(2)
@layouts(SHARD, TP, PP)
def test_rouge_and_bleu(layout):
    model = writer("llama" if "tp" in layout else "t5")
    answers = plain_answers(model)
    references = references_near(answers)
    metrics = [Rouge(hf_tokenizer=TOKENIZER), Rouge("rouge2"), Bleu(max_new_tokens=NEW_TOKENS)]
    learn = spread(model, answer_batches(model, references), layout, metrics=metrics, lr=0.0)
    learn.fit(1)
    assert list(learn.final_record[2:]) == pytest.approx(plain_scores(answers, references))

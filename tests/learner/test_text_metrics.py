"""`Rouge` and `Bleu` against the libraries, called by hand on what plain `generate` gives for each row alone."""

import pickle
import sys
from itertools import chain
from pathlib import Path
from unittest import mock

import pytest
import torch
from answering import (
    NEW_TOKENS,
    PROMPTS,
    TOKENIZER,
    answer_batches,
    causal_rows,
    plain_answers,
    plain_scores,
    references_near,
    writer,
)
from chats import CHATS, chat_loaders, chat_model, quiet_learner
from fastai.callback.tracker import SaveModelCallback
from hardware import use_devices
from oracle import assert_same, devices_of, learner, weights
from texts import text_learner
from zoo import tiny

from blurr_mp.all import Bleu, Rouge
from blurr_mp.compat import Seq2SeqMetricsCallback
from blurr_mp.tasks.text_scores import RougeScore


def metrics(**options):
    return [Rouge(hf_tokenizer=TOKENIZER), Rouge("rouge2"), Bleu(**{"max_new_tokens": NEW_TOKENS} | options)]


@pytest.mark.parametrize(("family", "options"), [("t5", {"num_beams": 2}), ("gpt2", {}), ("llama", {})])
def test_scores_equal_the_libraries_own(family, options):
    model = writer(family)
    answers = plain_answers(model, **options)
    references = references_near(answers)
    model.generation_config.do_sample = True
    learn = learner(model, answer_batches(model, references), use_devices(2), metrics=metrics(**options))
    with mock.patch.object(learn.model, "generate", wraps=learn.model.generate) as generate:
        assert list(learn.validate()[1:]) == pytest.approx(plain_scores(answers, references))
        assert generate.call_count == 2 and learn.batch_statistics is not None  # The loss was fused.
        learn.get_preds(dl=learn.dls.valid)
        assert generate.call_count == 2
    assert len(devices_of(model)) == 2


def test_a_packed_batch_is_taken_apart():
    model = writer("llama")
    answers = plain_answers(model)
    references = references_near(answers)
    ids, labels = causal_rows(references)
    positions = [range(len(row)) for row in ids]
    ids, positions, labels = (torch.tensor([list(chain(*rows))]) for rows in (ids, positions, labels))
    learn = learner(model, [({"input_ids": ids, "position_ids": positions}, labels)], metrics=metrics())
    assert list(learn.validate()[1:]) == pytest.approx(plain_scores(answers, references))


IN_WORDS = (
    "{% for m in messages %}{{ m.role + ': ' + m.content + ' END\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


@pytest.mark.parametrize("options", [{"pack": True, "max_length": 200}, {"chat_template": IN_WORDS}])
def test_a_chats_last_reply_is_generated_and_scored(options):
    rouge, chats = Rouge(max_new_tokens=4), CHATS[:4]
    dls = chat_loaders(chats, valid_pct=0.9, **options)
    learn = quiet_learner(dls, chat_model(lora=True, num_hidden_layers=2), metrics=rouge)
    learn.validate()
    replies = learn.generate([chat[:-1] for chat in chats], max_new_tokens=4)
    expected = {(reply, chat[-1]["content"]) for reply, chat in zip(replies, chats, strict=True)}
    assert len(rouge.predictions) == 3 and set(zip(rouge.predictions, rouge.references, strict=True)) <= expected


def test_an_answer_ends_at_the_last_position_whatever_its_batch():
    model = writer("gpt2", max_position_embeddings=12)
    answers = [plain_answers(model, [prompt], max_new_tokens=12 - len(prompt))[0] for prompt in PROMPTS]
    rouge = Rouge(hf_tokenizer=TOKENIZER)
    learner(model, answer_batches(model, [[9]] * len(PROMPTS)), metrics=rouge).validate()
    assert rouge.predictions == TOKENIZER.batch_decode(answers, skip_special_tokens=True)


def test_answers_may_be_as_long_as_the_longest_reference():
    model, rouge = tiny("llama", num_hidden_layers=1), Rouge(hf_tokenizer=TOKENIZER, suppress_tokens=[0, 1, 2, 3])
    learner(model, answer_batches(model, [[9]] * 6 + [[9] * 52]), ["cpu"], metrics=rouge).validate()
    assert [len(text.split()) for text in rouge.predictions] == [52] * 7


def test_bare_classes_serve_a_tracker_and_are_exported_without_the_data():
    learn = text_learner("seq2seq", writer("t5", num_layers=1), metrics=[Rouge, Bleu(max_new_tokens=3)])
    learn.fit(1, 1e-3, cbs=SaveModelCallback(monitor="rougeL"))
    assert list(learn.recorder.metric_names[3:5]) == ["rougeL", "bleu"] and Path("models/model.pth").exists()
    assert sorted(learn.metrics[1].references) == sorted(learn.dls.valid.items.target)
    assert learn.metrics[1].references[0].encode() not in pickle.dumps(list(learn.metrics))


@pytest.mark.parametrize(
    ("task", "message"), [("causal_lm", "no prompt to answer.*'chat'"), ("classification", "writes none")]
)
def test_a_job_that_cannot_be_scored_is_refused_before_its_first_step(task, message):
    learn = text_learner(task, metrics=Bleu)
    before = weights(learn.model.hf_model)
    with pytest.raises(ValueError, match=message):
        learn.fit(1)
    assert_same(weights(learn.model.hf_model), before, rtol=0, atol=0)


def test_old_blurrs_callback_needs_only_the_two_libraries(monkeypatch):
    monkeypatch.setattr("blurr_mp.legacy.callbacks.find_spec", lambda name: None)
    specs = {"rouge": {"returns": ["rougeL", "rouge2"]}, "sacrebleu": {"returns": "score"}}
    model = writer("t5", num_layers=1)
    answers = plain_answers(model)
    references = references_near(answers)
    learn = learner(model, answer_batches(model, references), ["cpu"])
    learn.dls.hf_tokenizer = TOKENIZER
    learn.fit(1, 0.0, cbs=Seq2SeqMetricsCallback(specs, text_gen_kwargs={"max_new_tokens": NEW_TOKENS}))
    assert list(learn.final_record[2:]) == pytest.approx(plain_scores(answers, references))


def test_other_refusals(monkeypatch):
    model = tiny("gpt2")
    data = answer_batches(model, [[9]] * len(PROMPTS))
    with pytest.raises(ValueError, match="hf_tokenizer="):
        learner(model, data, metrics=Rouge).validate()
    with pytest.raises(ValueError, match="num_beams=2 and another num_beams=3"):
        learner(model, data, metrics=[Rouge(num_beams=2), Bleu(num_beams=3)]).validate()
    with pytest.raises(ValueError, match="'num_beam' is no option"):
        Bleu(num_beam=2)
    with pytest.raises(ValueError, match="'rouge1' to"):
        Rouge("rouge-l")
    with pytest.warns(UserWarning, match="ignores all letters but a to z"):
        assert RougeScore("rouge1")(["дом"], ["дом"]) == 0
    monkeypatch.setitem(sys.modules, "sacrebleu", None)
    with pytest.raises(ValueError, match="pip install sacrebleu"):
        Bleu()

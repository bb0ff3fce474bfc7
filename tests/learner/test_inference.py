"""What users do between fits, on real `HFDataLoaders`."""

import copy

import pytest
import torch
import torch.nn.functional as F
from fastai.callback.all import LRFinder  # noqa: F401  Adds `lr_find` and `summary` to `Learner`.
from fastai.interpret import ClassificationInterpretation, Interpretation
from oracle import assert_same, devices_of, learner, plain_logits, plain_loss, weights
from texts import TEXTS, task_model, text_learner, word_tokenizer
from zoo import batch, batches, tiny

from blurr_mp.all import parallelize

TASKS = ["classification", "causal_lm", "seq2seq"]


@pytest.mark.parametrize("task", TASKS)
def test_get_preds_keeps_the_order_of_the_rows(task):
    learn, plain = text_learner(task), task_model(task).eval()
    inputs, preds, targets, decoded, losses = learn.get_preds(with_input=True, with_decoded=True, with_loss=True)
    rows = list(learn.dls.valid.new(bs=1, by_length=False, device="cpu"))
    assert len(rows) == len(preds) == 8
    for row, (x, y) in enumerate(rows):
        x, y = (
            {key: value.cpu().as_subclass(torch.Tensor) for key, value in x.items()},
            y.cpu().as_subclass(torch.Tensor),
        )
        expected = plain_logits(plain, x, y)[0].softmax(-1)
        own = slice(len(expected))
        assert inputs["input_ids"][row][inputs["attention_mask"][row] == 1].tolist() == x["input_ids"][0].tolist()
        assert targets[row].flatten()[: y.numel()].tolist() == y.flatten().tolist()
        assert_same(preds[row][own].as_subclass(torch.Tensor), expected)
        assert decoded[row].flatten()[own].tolist() == expected.argmax(-1).flatten().tolist()
        assert_same(losses[row].item(), plain_loss(plain, x, y).item())


@pytest.mark.parametrize("task", TASKS)
def test_tables(task, capsys):
    learn = text_learner(task)
    for show, column in ((learn.dls.show_batch, "text"), (learn.show_results, "predicted")):
        show()
        assert column in capsys.readouterr().out
    Interpretation.from_learner(learn).plot_top_losses(3)
    assert "loss" in capsys.readouterr().out
    assert "Total trainable params" in learn.summary()
    assert len(devices_of(learn.model)) == 2


def test_predict_and_the_confusion_matrix():
    learn, plain = text_learner("classification"), task_model("classification").eval()
    expected = plain(**word_tokenizer()(TEXTS[1], return_tensors="pt")).logits[0].softmax(-1)
    label, _, probabilities = learn.predict(TEXTS[1])
    assert label == learn.dls.vocab[expected.argmax()]
    assert_same(probabilities.as_subclass(torch.Tensor), expected)
    preds, targets = learn.get_preds()
    counts = F.one_hot(targets, 3).T @ F.one_hot(preds.argmax(1), 3)
    assert ClassificationInterpretation.from_learner(learn).confusion_matrix().tolist() == counts.tolist()


def test_predict_on_seq2seq_generates():
    learn = text_learner("seq2seq")
    learn.fit(4, 1e-2)
    text, tokens, probabilities = learn.predict(TEXTS[1])
    assert len(tokens) > 1
    assert text == word_tokenizer().decode(tokens, skip_special_tokens=True)
    assert probabilities.argmax(-1).tolist() == tokens.tolist()
    assert learn.predict(TEXTS[1], with_input=True)[:2] == (TEXTS[1], text)


def test_predict_on_a_causal_model_gives_each_next_token():
    expected = task_model("causal_lm").eval()(**word_tokenizer()(TEXTS[1], return_tensors="pt")).logits[0].argmax(-1)
    assert text_learner("causal_lm").predict(TEXTS[1])[1][: len(expected)].tolist() == expected.tolist()


@pytest.mark.thinned(2)
@pytest.mark.parametrize("task", TASKS)
def test_lr_find_between_fits_leaves_no_trace(task):
    def run(searches):
        learn = text_learner(task)
        learn.fit(1)
        if searches:
            shuffle = learn.dls.train.rng.getstate()
            assert learn.lr_find(num_it=12, show_plot=False, suggest_funcs=None) is None
            learn.dls.train.rng.setstate(shuffle)
        learn.fit(1)
        return weights(learn.model.hf_model)

    assert_same(run(True), run(False))


@pytest.mark.parametrize("family", ["gpt2", "llama", "gpt_neox", "t5", "gemma2", "bart"])
@pytest.mark.parametrize("beams", [1, 3])
def test_generation_gives_the_unsplit_tokens(family, beams):
    model = tiny(family, initializer_range=0.5).eval()
    inputs, options = (
        batch(model, left=not model.config.is_encoder_decoder)[0],
        {"num_beams": beams, "max_new_tokens": 6},
    )
    expected = model.generate(**inputs, **options).tolist()
    assert parallelize(copy.deepcopy(model)).generate(**inputs, **options).tolist() == expected
    assert learner(model, batches(model)).model.generate(**inputs, **options).tolist() == expected


@pytest.mark.parametrize("task", TASKS[1:])
def test_generate_texts_in_padded_batches(task):
    plain, tokenizer = task_model(task, initializer_range=0.5).eval(), word_tokenizer()
    learn = text_learner(task, copy.deepcopy(plain).train())
    rows = [plain.generate(**tokenizer(text, return_tensors="pt"), max_new_tokens=4)[0] for text in TEXTS[:7]]
    assert learn.generate(TEXTS[:7], max_new_tokens=4) == tokenizer.batch_decode(rows, skip_special_tokens=True)
    with pytest.raises(ValueError, match="does not generate"):
        text_learner("classification").generate("w5")

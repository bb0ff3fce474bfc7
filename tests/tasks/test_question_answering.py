"""Question answering against transformers' own loss, and against a search through every span."""

import copy
from pathlib import Path
from statistics import fmean

import pandas as pd
import peft
import pytest
import torch
import transformers as hf
from datasets import Dataset
from fastai.interpret import Interpretation
from fastai.learner import load_learner
from fastai.optimizer import SGD
from folders import save_tiny
from hardware import use_devices
from oracle import SLOW, Record, assert_same, assert_trains_like_plain, devices_of, learner, weights
from questions import (
    FRAME,
    TASK,
    answerer,
    make_row,
    own_loss,
    pieces_tokenizer,
    plain_answer,
    plain_question_run,
    question_learner,
    with_lora,
)
from zoo import tiny

from blurr_mp.all import HFDataLoaders, ModelParallelCallback, get_hf_objects, hf_learner, plan_training
from blurr_mp.cli.main import main
from blurr_mp.objectives.span_loss import SpanLoss
from blurr_mp.tasks.answer_metrics import answer_f1, exact_match

ON_THE_HOST = {"device_map": ["cpu"], "verify": False}

# Training


@pytest.mark.thinned(4)
@pytest.mark.parametrize(
    ("family", "lora"),
    [*((family, False) for family in ("bert", "distilbert", "gpt2", "t5", "bart")), ("roberta", True), ("llama", True)],
)
def test_every_loss_and_gradient_equals_transformers_own(family, lora):
    model = with_lora(answerer(family), "QUESTION_ANS") if lora else answerer(family)
    untrained, devices = copy.deepcopy(model), use_devices(2)
    callback = ModelParallelCallback(devices, micro_batches=3, speeds=SLOW, verify=family == "bert")
    learn = question_learner(model, cbs=[callback, Record], opt_func=SGD, lr=0.1)
    expected, trained = plain_question_run(untrained, learn.dls)
    learn.fit(1)
    assert_same(learn.record.steps, expected, atol=1e-5)
    assert_same(weights(model), weights(trained), atol=1e-5)
    assert devices_of(model) == set(devices)


def own_batch(positions):
    mask = (torch.arange(20) < torch.tensor([20, 6, 15])[:, None]).long()
    return {"input_ids": torch.randint(3, 90, (3, 20)) * mask, "attention_mask": mask}, torch.tensor(positions)


@pytest.mark.parametrize("loss", [SpanLoss(), torch.nn.CrossEntropyLoss()])
def test_batches_of_ones_own(loss):
    batches = [own_batch([[17, 19], [0, 0], [13, 14]])]
    callback = {"micro_batches": 3, "verify": True}
    assert_trains_like_plain(answerer("bert"), batches, own_loss, loss_func=loss, callback=callback)


def test_pefts_wrapper_for_questions_drops_token_types():
    model = with_lora(answerer("bert"), "QUESTION_ANS")
    inputs, targets = own_batch([[17, 19], [0, 0], [13, 14]])
    with_types = inputs | {"token_type_ids": inputs["attention_mask"]}
    assert own_loss(model, with_types, targets) == own_loss(model, inputs, targets)
    assert_trains_like_plain(model, [(with_types, targets)], own_loss, loss_func=SpanLoss())
    with pytest.warns(UserWarning, match="modules_to_save"):
        assert "token_type_ids" not in question_learner(model).dls.one_batch()[0]


def test_a_position_beyond_the_row_is_refused():
    with pytest.raises(ValueError, match="position 20, and rows of 20 tokens"):
        learner(answerer("bert"), [own_batch([[17, 20], [0, 0], [1, 2]])], loss_func=SpanLoss()).fit(1)


def test_a_model_that_does_not_suit_is_refused():
    with pytest.raises(ValueError, match=r"BertForSequenceClassification .* AutoModelForQuestionAnswering"):
        question_learner(tiny("bert", labels=2))
    tagged = pd.DataFrame({"tokens": [["saw", "oslo"]] * 2, "ner_tags": [["O", "B-LOC"]] * 2})
    for task, columns in [("token_classification", ()), ("classification", ("context", "question"))]:
        dls = HFDataLoaders.from_df(FRAME if columns else tagged, pieces_tokenizer(), task, *columns)
        with pytest.raises(ValueError, match=r"AutoModelFor(Token|Sequence)Classification"):
            hf_learner(dls, answerer("bert"))


def test_a_classifiers_number_of_labels_is_not_taken_over():
    tiny("bert", labels=3).save_pretrained("classifier")
    pieces_tokenizer().save_pretrained("classifier")
    assert get_hf_objects("classifier", hf.AutoModelForQuestionAnswering)[-1].qa_outputs.out_features == 2
    with pytest.raises(ValueError, match=r"has num_labels=3.* Load it with num_labels=2"):
        question_learner(hf.AutoModelForQuestionAnswering.from_pretrained("classifier"))


@pytest.mark.parametrize(
    "columns",
    [
        {"answers.text": [["too"], []], "answers.answer_start": [[8], []]},
        {"answers": [["too"], []], "answer_start": [[8], []]},
        {"answer_text": ["too", None], "answer_start": [8, None], "is_impossible": [False, True]},
        {"answer": ["too", "saw"], "answer_start": [8, 4], "Is_Impossible": [0, 1]},
    ],
)
def test_columns_beside_the_answers(columns):
    rows = pd.DataFrame({"question": "why", "context": "too saw too"} | columns)
    rows.to_csv("rows.csv")
    rows.to_json("rows.jsonl", orient="records", lines=True)
    for data in (rows, Dataset.from_pandas(rows), "rows.csv", "rows.jsonl"):
        load = HFDataLoaders.from_file if isinstance(data, str) else HFDataLoaders.from_dataset
        dls = load(data, pieces_tokenizer(), TASK, valid_pct=0)
        assert [target.tolist() for _, target in dls.train_ds] == [[5, 5], [0, 0]]


def test_token_types_go_to_the_models_that_have_them():
    dls = HFDataLoaders.from_df(FRAME, pieces_tokenizer(), TASK)
    for family, has_types in [("distilbert", False), ("bert", True)]:
        dls.row_format.check_model(answerer(family), dls.loss_func)
        assert ("token_type_ids" in dls.one_batch()[0]) == has_types


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_language_models_weights_are_found_and_saved(family):
    *_, model = get_hf_objects(save_tiny(family, "base", ["oslo"]), hf.AutoModelForQuestionAnswering)
    model.save_pretrained("saved")
    saved = hf.AutoModelForQuestionAnswering.from_pretrained("saved")
    assert_same(weights(saved.base_model), weights(hf.AutoModel.from_pretrained("base")))


def test_planning():
    assert plan_training(answerer("t5"), "2x1GiB", batch_size=4, seq_len=32).fits


# Metrics


@pytest.mark.parametrize(
    ("predicted", "answers", "scores"),
    [
        ("The  Broncos!", ["Panthers", "broncos"], (1, 1)),
        ("cat cat dog", ["cat cat cat cat", "bird"], (0, 4 / 7)),
        ("theory", ["ory"], (0, 0)),
        ("", [], (1, 1)),
        ("Oslo", [], (0, 0)),
        ("", ["the", "Oslo"], (0, 0)),
    ],
)
def test_squads_definition(predicted, answers, scores):
    assert (exact_match(predicted, answers), answer_f1(predicted, answers)) == pytest.approx(scores)


@pytest.mark.parametrize("bs", [2, 50])
def test_metrics_are_for_each_questions_best_span(bs):
    model = answerer("bert", initializer_range=0.5)
    guesses = [plain_answer(model, question, context) for question, context, _ in FRAME.to_numpy()]
    frame = FRAME.copy()
    for row in (0, 4, 9):  # A second answer, which is the model's own
        frame.at[row, "answers"] = [*frame.answers[row]["text"], guesses[row]]
    frame.at[1, "answers"] = ["Oslo", f"{guesses[1]} and more"]
    frame = pd.concat([frame, frame[:1]])  # A question that comes twice counts twice.
    given = [answers if isinstance(answers, list) else answers["text"] for answers in frame.answers]
    expected = [fmean(map(score, [*guesses, guesses[0]], given)) for score in (exact_match, answer_f1)]
    assert 0 < expected[0] < expected[1] < 1

    learn = question_learner(model, frame, bs, cbs=[ModelParallelCallback(verify=False)])
    assert [metric.name for metric in learn.metrics] == ["exact_match", "f1"]
    assert list(learn.validate()[1:]) == pytest.approx(expected)
    assert list(learn.validate(dl=learn.dls.test_dl(frame, with_labels=True))[1:]) == pytest.approx(expected)
    assert [learn.predict(FRAME.iloc[row])[0] for row in (2, 5, 8)] == guesses[2:9:3]


def test_probabilities_are_each_batchs_own():
    model = answerer("bert")
    learn = question_learner(model, cbs=[ModelParallelCallback(**ON_THE_HOST)], bs=2)
    probabilities, _ = learn.get_preds(reorder=False)
    *_, (inputs, targets) = learn.dls.valid
    expected = model.eval()(**inputs).start_logits.softmax(-1)
    assert expected.shape[1] < probabilities.shape[1]
    assert_same(probabilities[-len(targets) :, : expected.shape[1], 0], expected)


# A trained model


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    model = answerer("bert", num_hidden_layers=1)
    learn = question_learner(model, pd.DataFrame(map(make_row, range(45))), 40, cbs=[ModelParallelCallback(["cpu"])])
    learn.dls.valid = learn.dls.test_dl(FRAME, with_labels=True)
    learn.fit(25, 1e-2)
    assert list(learn.final_record[-2:]) == [1, 1]
    learn.export(file := tmp_path_factory.mktemp("answerer") / "export.pkl")
    assert FRAME.context[11].encode() not in file.read_bytes()
    return file


@pytest.fixture
def trained(exported):
    return load_learner(exported)


def test_predicting(trained):
    for seed, expected in [(300, "Annika  Bergson"), (301, "Oslo"), (302, "")]:
        row = make_row(seed, n_words=150)
        text, (start, end), probability = trained.predict(row)
        assert text == row["context"][start:end] == expected and 0.5 < probability <= 1
    assert trained.predict({"Context": "saw OSLO", "Question": "where?"})[0] == "OSLO"
    assert trained.predict(("where?", ""))[0] == ""
    with pytest.raises(ValueError, match="one question with its context"):
        trained.predict("where?")
    with pytest.raises(ValueError, match="no column 'context'"):
        trained.predict({"question": "where?"})


def test_showing(trained, capsys):
    learn = question_learner(trained.model.hf_model, cbs=[ModelParallelCallback(**ON_THE_HOST)])
    row = {"question": "where?", "context": "saw " * 20 + "Oslo", "answers": "Oslo"}
    labelled = learn.dls.test_dl([row], with_labels=True)
    assert len(labelled.dataset) == 3
    for show, count in [
        (labelled.show_batch, 2),
        (lambda: learn.show_results(dl=labelled), 3),
        (lambda: learn.show_results(dl=learn.dls.test_dl([row])), 2),
        (lambda: Interpretation.from_learner(learn, dl=labelled).show_results([2]), 3),
    ]:
        capsys.readouterr()
        show()
        assert capsys.readouterr().out.count("oslo") == count


def test_lora_is_saved_with_its_head_and_exported():
    base = answerer("bert", initializer_range=0.5)
    learn = question_learner(with_lora(copy.deepcopy(base)), cbs=[ModelParallelCallback(verify=False)])
    learn.fit(1, 1e-1)
    learn.save_pretrained("adapter")
    learn.export()
    items = [(question, context) for question, context, _ in FRAME[:4].to_numpy()]
    before = [plain_answer(base, *item) for item in items]
    saved, loaded = peft.PeftModel.from_pretrained(base, "adapter", torch_device="cpu"), load_learner("export.pkl")
    assert [loaded.predict(item)[0] for item in items] == [plain_answer(saved, *item) for item in items] != before


def test_the_command_line(capsys):
    Path("rows.jsonl").write_text(FRAME.to_json(orient="records", lines=True))
    tiny("bert", labels=3).save_pretrained("bert")
    pieces_tokenizer().save_pretrained("bert")
    capsys.readouterr()
    assert main(f"train --task {TASK} --model bert --data rows.jsonl --max-length 16 --out answerer".split()) == 0
    out, err = capsys.readouterr()
    assert "10 questions in" in out and "exact_match" in out and "Sample:" in out and err == ""
    assert hf.AutoConfig.from_pretrained("answerer").architectures == ["BertForQuestionAnswering"]

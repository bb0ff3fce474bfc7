"""Token classification against the tokenizers' own alignment, plain PyTorch, and counts made from known entities."""

import copy
import random
from itertools import product
from pathlib import Path

import pandas as pd
import peft
import pytest
import torch
import transformers as hf
from datasets import ClassLabel, Dataset, List
from fastai.interpret import Interpretation
from fastai.learner import load_learner
from fastai.optimizer import SGD
from folders import save_tiny
from hardware import use_devices
from oracle import Record, assert_same, devices_of, weights
from tagging import (
    FRAME,
    TAGS,
    TASK,
    pieces_tokenizer,
    plain_probabilities,
    plain_tagging_run,
    tagger,
    tagging_learner,
    with_lora,
)
from zoo import tiny

from blurr_mp.all import HFDataLoaders, ModelParallelCallback, hf_learner
from blurr_mp.cli.main import main
from blurr_mp.data.entities import find_entities

WORDS = ["Zoë", "Quixley-Brandt", "doesn't", "like", "#", '"', "Oslo"]
CONLL = "\n".join("".join(f"{word}\t{tag}\n" for word, tag in zip(*row, strict=True)) for row in FRAME.to_numpy())
WORD_TAGS = ["B-PER", "I-PER", "O", "O", "O", "O", "B-LOC"]


def loaders(data, tokenizer=None, **kwargs):
    options = {"valid_pct": 0, "seed": 0, "device": "cpu"} | kwargs
    load = HFDataLoaders.from_file if isinstance(data, str) else HFDataLoaders.from_dataset
    return load(data, tokenizer or pieces_tokenizer(), TASK, **options)


def frame(*rows):
    return pd.DataFrame(rows, columns=["tokens", "ner_tags"])


# Rows


@pytest.mark.thinned
@pytest.mark.parametrize(
    "name", ["google-bert/bert-base-cased", "FacebookAI/roberta-base", "distilbert/distilgpt2", "google-t5/t5-small"]
)
@pytest.mark.parametrize("max_length", [None, 6])
def test_rows_equal_the_tokenizers_own_alignment(name, max_length, capsys):
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    before = tokenizer("Oslo").input_ids
    dls = loaders(frame((WORDS, WORD_TAGS)), tokenizer, max_length=max_length)
    inputs, targets = dls.one_batch()

    spaced = hf.AutoTokenizer.from_pretrained(name, add_prefix_space=True)
    expected = spaced(WORDS, is_split_into_words=True, truncation=True, max_length=max_length)
    labels = [-100] * len(expected.input_ids)
    for word in set(expected.word_ids()) - {None}:
        labels[expected.word_to_tokens(word).start] = dls.vocab.o2i[WORD_TAGS[word]]
    assert inputs["input_ids"].tolist() == [expected.input_ids]
    assert targets.tolist() == [labels]
    assert tokenizer("Oslo").input_ids == before
    assert ("Truncated 1 of 1 rows" in capsys.readouterr().out) == (max_length is not None)


@pytest.mark.parametrize("nothing", ["", " ", "\N{ZERO WIDTH SPACE}"])
def test_a_word_without_tokens_keeps_its_tag(nothing):
    bert = hf.AutoTokenizer.from_pretrained("google-bert/bert-base-cased")
    inputs, targets = loaders(frame(([nothing, "Oslo"], ["O", "B-LOC"])), bert).one_batch()
    assert bert.convert_ids_to_tokens(inputs["input_ids"][0]) == ["[CLS]", "[UNK]", "Oslo", "[SEP]"]
    assert targets.tolist() == [[-100, 0, 1, -100]]


def samples(dls):
    return [
        (ids.tolist(), [dls.vocab[tag] if tag >= 0 else None for tag in tags.tolist()]) for ids, tags in dls.train_ds
    ]


def numbered(rows, names):
    return Dataset.from_dict({"tokens": rows[0], "ner_tags": rows[1]}).cast_column(
        "ner_tags", List(ClassLabel(names=names))
    )


def test_every_source_gives_the_same_samples():
    expected, names = samples(loaders(FRAME)), TAGS[::-1]
    with_ids = numbered((list(FRAME.tokens), [[names.index(tag) for tag in tags] for tags in FRAME.ner_tags]), names)
    with_ids.to_parquet("rows.parquet")
    with_ids.save_to_disk("rows")
    FRAME.to_json("rows.jsonl", orient="records", lines=True)
    FRAME.map(" ".join).to_csv("rows.csv", index=False)
    FRAME.map(" ".join).to_csv("rows.tsv", index=False, sep="\t")
    arrays = Dataset.from_pandas(FRAME).to_pandas()
    for source in (
        with_ids,
        Dataset.load_from_disk("rows"),
        arrays,
        "rows.parquet",
        "rows.jsonl",
        "rows.csv",
        "rows.tsv",
    ):
        assert samples(loaders(source)) == expected
    assert list(loaders("rows.parquet").vocab) == names and list(loaders(FRAME).vocab) == TAGS
    assert samples(loaders(FRAME.set_axis(["text", "label"], axis=1), text_col="text", label_col="label")) == expected


GOOD = (["a", "b"], ["B-X", "O"])


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ((["a", "b"], ["O"]), "2 words and 1 tags"),
        (([], []), "no words"),
        ((None, ["O"]), "no words"),
        ((["a"], None), "no tags"),
        ((["a", None], ["O", "O"]), "Word 2 is missing"),
        ((["a", "b"], ["O", None]), "'b' has no tag"),
        ((["a", "b"], ["O", " "]), "'b' has no tag"),
    ],
)
@pytest.mark.parametrize("as_dataset", [False, True])
def test_a_bad_row_is_named(row, message, as_dataset):
    data = frame(GOOD, GOOD, row)
    with pytest.raises(ValueError, match=f"Row 3: .*{message}"):
        loaders(Dataset.from_pandas(data) if as_dataset else data)


def test_other_refusals():
    with pytest.raises(ValueError, match="Row 2: The tag '-1' is not among the 2 tags 'O', 'B-X'"):
        loaders(numbered(([["a"], ["b"]], [[1], [-1]]), ["O", "B-X"]))
    with pytest.raises(ValueError, match=r"numbers .*ClassLabel"):
        loaders(frame((["a", "b"], [0, 1])))
    with pytest.raises(ValueError, match="Every word has the tag 'O'"):
        loaders(frame((["a"], ["O"])))
    frame(GOOD).to_csv("lists.csv")
    with pytest.raises(ValueError, match=r"lists\.csv: Row 1: .*written as text"):
        loaders("lists.csv")


def test_doubtful_tags_are_reported(capsys):
    loaders(frame((list("abcd"), ["B-X", "b-x", "0", "O"])))
    out = capsys.readouterr().out
    assert "'0' have no prefix" in out and "differ only in letter case" in out


@pytest.mark.parametrize("name", ["data.conll", "train.txt", "data.tsv"])
def test_a_conll_file(name):
    Path(name).write_bytes(("\ufeff" + CONLL.replace("\n", "\r\n")).encode())
    assert samples(loaders(name)) == samples(loaders(FRAME))


def test_a_conll_file_with_its_tags_first():
    Path("data.conll").write_text("B-X an\nO too\n")
    with pytest.raises(ValueError, match=r"data\.conll: Column 0 holds tags"):
        loaders("data.conll")
    assert samples(loaders("data.conll", text_col=1, label_col="0")) == samples(loaders(frame(("an too", "B-X O"))))


def test_a_table_with_a_word_in_each_row_is_reported(capsys):
    FRAME.explode(["tokens", "ner_tags"]).to_csv("words.csv")
    loaders("words.csv")
    assert "Every row has one word" in capsys.readouterr().out


# Training


# The gradients of a tiny T5's adapters are too large for these tolerances in fp32.
@pytest.mark.thinned(3)
@pytest.mark.parametrize(
    ("family", "lora"), [*product(["bert", "roberta", "gpt2", "llama"], [False, True]), ("t5", False)]
)
@pytest.mark.parametrize("micro_batches", [1, 3])
def test_every_loss_and_gradient_equals_plain_pytorch(family, micro_batches, lora):
    model = with_lora(tagger(family)) if lora else tagger(family)
    untrained, devices = copy.deepcopy(model), use_devices(2)
    callback = ModelParallelCallback(devices, micro_batches=micro_batches)
    learn = tagging_learner(model, cbs=[callback, Record], opt_func=SGD, lr=0.1)
    expected, trained = plain_tagging_run(untrained, learn.dls)
    learn.fit(1)
    assert_same(learn.record.steps, expected)
    assert_same(weights(model), weights(trained))
    assert devices_of(model) == set(devices)


def test_metrics_and_predictions_equal_those_of_each_sentence_alone():
    model = tagger("bert", initializer_range=0.5)
    plain = copy.deepcopy(model)
    learn = tagging_learner(model, valid_pct=0.9)
    alone = [plain_probabilities(plain, words) for words in learn.dls.valid.items.tokens]
    true, predicted = set(), set()
    for row, (tags, found) in enumerate(zip(learn.dls.valid.items.ner_tags, alone, strict=True)):
        true |= {(row, entity) for entity in find_entities(tags)}
        predicted |= {(row, entity) for entity in find_entities(TAGS[index] for index in found.argmax(-1))}
    precision, recall = len(true & predicted) / len(predicted), len(true & predicted) / len(true)
    assert 0 < precision != recall < 1
    assert [metric.name for metric in learn.metrics] == ["entity_precision", "entity_recall", "entity_f1"]
    assert list(learn.validate()[1:]) == pytest.approx([precision, recall, 2 / (1 / precision + 1 / recall)])

    probabilities, targets = learn.get_preds()
    assert_same(probabilities[targets != -100], torch.cat(alone), atol=1e-5)
    assert_same(learn.predict(learn.dls.valid.items.iloc[0])[2], alone[0], atol=1e-5)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda: tagger("bert", num_labels=2), "2 labels, and the data has 4 tags"),
        (lambda: tagger("bert", num_labels=9), "9 labels, and the data has 4 tags"),
        (lambda: tiny("bert", labels=4), "AutoModelForTokenClassification"),
        (lambda: tiny("gpt2", num_labels=4), "AutoModelForTokenClassification"),
    ],
)
def test_a_model_that_does_not_suit_is_refused_before_it_moves(model, message):
    model = model()
    with pytest.raises(ValueError, match=message):
        hf_learner(loaders(FRAME), model)
    assert devices_of(model) == {"cpu"}


def test_no_scores_without_validation_rows():
    learn = tagging_learner(tagger("bert"), valid_pct=0)
    assert [metric.value for metric in learn.metrics] == [None] * 3


def test_a_model_with_the_tags_in_another_order():
    with pytest.warns(UserWarning, match="another order"):
        hf_learner(loaders(FRAME), tagger("bert", id2label=dict(enumerate(TAGS[::-1]))))


# A trained model


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    torch.manual_seed(0)
    learn = tagging_learner(tagger("bert", num_hidden_layers=2), max_length=16, cbs=[ModelParallelCallback(["cpu"])])
    learn.fit(20, 3e-3)
    assert learn.final_record[-1] == 1
    learn.export(file := tmp_path_factory.mktemp("tagger") / "export.pkl")
    return file


@pytest.fixture
def trained(exported):
    return load_learner(exported)


def places(spans):
    return [(span["label"], span["start"], span["end"], span["text"]) for span in spans]


def test_spans_of_a_text_and_of_words(trained):
    spans, tag_ids, probabilities = trained.predict("  annika\n bergson saw oslo, too")
    assert places(spans) == [("PER", 2, 17, "annika\n bergson"), ("LOC", 22, 26, "oslo")]
    assert [TAGS[index] for index in tag_ids] == ["B-PER", "I-PER", "O", "B-LOC", "O", "O"]
    assert spans[0]["score"] == pytest.approx((probabilities[0, 2] + probabilities[1, 3]).item() / 2)
    text, spans, *_ = trained.predict(["saw", "annika", "bergson"], with_input=True)
    assert (text, places(spans)) == ("saw annika bergson", [("PER", 4, 18, "annika bergson")])
    assert [trained.predict(nothing)[0] for nothing in ("", " ", [])] == [[], [], []]
    with pytest.raises(ValueError, match="no column 'tokens'"):
        trained.predict({"text": "oslo"})


def test_a_text_far_longer_than_a_row(trained):
    phrases = random.Random(0).choices(["annika bergson", "saw", "oslo", "too"], k=150)
    text = " ".join(phrases)
    spans = trained.predict(text)[0]
    assert [span["text"] for span in spans] == [phrase for phrase in phrases if phrase not in ("saw", "too")]
    assert all(text[span["start"] : span["end"]] == span["text"] for span in spans)


def test_showing(trained, capsys):
    learn = tagging_learner(trained.model.hf_model)
    expected = "PER: annika bergson; LOC: oslo"
    words, tags = ["annika", "bergson", "saw", "oslo"], ["B-PER", "I-PER", "O", "B-LOC"]
    labelled = learn.dls.test_dl([(words, tags), (["too"], ["O"])], with_labels=True)
    for show, count in [
        (labelled.show_batch, 1),
        (lambda: learn.show_results(dl=labelled), 2),
        (lambda: learn.show_results(dl=learn.dls.test_dl([words, "annika bergson saw oslo,", ""])), 2),
        (lambda: Interpretation.from_learner(learn, dl=labelled).plot_top_losses(2), 2),
    ]:
        capsys.readouterr()
        show()
        assert capsys.readouterr().out.count(expected) == count


def test_a_saved_model_serves_transformers_own_pipeline(trained):
    trained.save_pretrained("tagger")
    pipeline = hf.pipeline("token-classification", "tagger", aggregation_strategy="first", device="cpu")
    assert pipeline.model.config.id2label == dict(enumerate(TAGS))
    text = "annika bergson saw oslo"
    expected = [(found["entity_group"], found["start"], found["end"]) for found in pipeline(text)]
    assert [place[:3] for place in places(trained.predict(text)[0])] == expected == [("PER", 0, 14), ("LOC", 19, 23)]


def test_lora_is_saved_with_its_head_and_exported():
    base = tagger("bert")
    learn = tagging_learner(with_lora(copy.deepcopy(base)))
    learn.fit(1, 1e-2)
    found = learn.predict(FRAME.tokens[6])[2]
    assert not torch.allclose(found, plain_probabilities(base, FRAME.tokens[6]), atol=1e-3)
    learn.save_pretrained("adapter")
    learn.export()
    saved = peft.PeftModel.from_pretrained(base, "adapter", torch_device="cpu")
    assert_same(plain_probabilities(saved, FRAME.tokens[6]), found, atol=1e-5)
    assert_same(load_learner("export.pkl").predict(FRAME.tokens[6])[2], found, atol=1e-5)


def test_the_command_line(capsys):
    Path("rows.conll").write_text(CONLL)
    model = save_tiny("bert", "bert", FRAME.tokens.map(" ".join))
    capsys.readouterr()
    line = f"train --task {TASK} --model {model} --data rows.conll --epochs 3 --lr 3e-3 --out tagger"
    assert main(line.split()) == 0
    out, err = capsys.readouterr()
    assert "with 4 tags" in out and "entity_f1" in out and "Sample:" in out and err == ""
    assert hf.AutoModelForTokenClassification.from_pretrained("tagger").config.id2label == dict(enumerate(TAGS))

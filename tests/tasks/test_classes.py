"""The data's classes and the model's outputs mean the same, or the user is told before the first step."""

import copy
import pickle

import pandas as pd
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from datasets import ClassLabel, Dataset
from fastai.data.all import CategoryBlock, ColReader, DataBlock, IndexSplitter, MultiCategoryBlock, RegressionBlock
from fastai.data.core import DataLoaders
from fastai.learner import Learner
from fastai.losses import BCEWithLogitsLossFlat, MSELossFlat
from fastai.optimizer import SGD
from oracle import assert_same, devices_of, weights
from peft import LoraConfig, get_peft_model
from texts import TEXTS, word_tokenizer
from zoo import tiny, tiny_config

from blurr_mp.all import HFDataLoaders, HFTextBlock, ModelParallelCallback, hf_learner
from blurr_mp.cli.main import main
from blurr_mp.learner.agreement import make_agree

NAMES = ["pos", "neg", "mid"]
TOKENIZER = word_tokenizer()


def classifier(names=NAMES):
    """A model with these classes, or with so many and no names."""
    if isinstance(names, int):
        return tiny("gpt2", labels=names, num_hidden_layers=2)
    return tiny("gpt2", labels=len(names), num_hidden_layers=2, id2label=dict(enumerate(names)))


def frame(labels):
    return pd.DataFrame({"text": TEXTS[:6], "label": (labels * 6)[:6]})


def from_df(labels):
    return HFDataLoaders.from_df(frame(labels), TOKENIZER, "classification", valid_pct=0, seed=0, device="cpu")


def from_block(labels, target=CategoryBlock):
    getters = {"get_x": ColReader("text"), "get_y": ColReader("label")}
    block = DataBlock((HFTextBlock(TOKENIZER), target), splitter=IndexSplitter([]), **getters)
    return block.dataloaders(frame(labels), device="cpu")


def plain_learner(dls, model, **kwargs):
    return Learner(dls, model, cbs=[ModelParallelCallback], **kwargs)


def names_of(model):
    assert model.config.label2id == {name: index for index, name in model.config.id2label.items()}
    return list(model.config.id2label.values())


def targets(dls):
    return [sample[1].tolist() for sample in dls.train_ds]


@pytest.mark.parametrize("labels", [["mid", "pos", "neg"], ["mid", "neg"]])
@pytest.mark.parametrize(
    ("load", "make"), [(from_df, hf_learner), (from_df, plain_learner), (from_block, plain_learner)]
)
def test_a_trained_classifier_keeps_its_numbers(load, make, labels):
    model, plain, dls = classifier(), classifier(), load(labels)
    with pytest.warns(UserWarning, match="dls.vocab is now 'pos', 'neg', 'mid'"):
        learn = make(dls, model, opt_func=SGD)
    with learn.no_bar(), learn.no_logging():
        learn.fit(1, 0.1)

    indices = torch.tensor([NAMES.index(label) for label in frame(labels).label])
    F.cross_entropy(plain(**TOKENIZER(TEXTS[:6], padding=True, return_tensors="pt")).logits, indices).backward()
    torch.optim.SGD(plain.parameters(), 0.1).step()
    assert_same(weights(model), weights(plain))
    assert learn.predict(TEXTS[0])[0] == NAMES[plain(**TOKENIZER(TEXTS[0], return_tensors="pt")).logits.argmax()]
    learn.save_pretrained("saved")
    assert list(hf.AutoConfig.from_pretrained("saved").id2label.values()) == NAMES == list(dls.vocab) and dls.c == 3


@pytest.mark.parametrize("load", [from_df, from_block])
@pytest.mark.parametrize(
    ("labels", "outputs", "vocab", "expected", "message"),
    [
        (["neg", "pos"], ["POS", "NEG"], ["pos", "neg"], [1, 0], "another order"),
        (["bad", "pos"], ["pos", "neg"], ["pos", "bad"], [1, 0], "'neg' becomes 'bad'"),
        (["no", "yes"], ["pos", "neg"], ["no", "yes"], [0, 1], "'pos' becomes 'no'"),
        ([0, 2], 3, ["0", "1", "2"], [0, 2], "more classes"),
        (["no", "yes"], 3, ["no", "yes", "LABEL_2"], [0, 1], "more classes"),
    ],
)
def test_other_names_are_told(load, labels, outputs, vocab, expected, message):
    model, dls = classifier(outputs), load(labels)
    with pytest.warns(UserWarning) as told:
        make_agree(dls, model, dls.loss_func)
    assert message in " ".join(str(warning.message) for warning in told)
    assert names_of(model) == vocab == list(map(str, dls.vocab)) and targets(dls) == expected * 3


@pytest.mark.filterwarnings("ignore:The model has")
@pytest.mark.parametrize("load", [from_df, from_block])
def test_loaders_serve_one_model_after_another(load):
    dls, trained, fresh = load(["neg", "pos"]), classifier(["mid", "pos", "neg"]), classifier(2)
    earlier = dls.test_dl(frame(["neg"]), with_labels=True)
    make_agree(dls, trained, dls.loss_func)
    later = dls.test_dl(frame(["mid"]), with_labels=True)
    assert [int(loader.dataset[0][1]) for loader in (earlier, later)] == [2, 0]
    assert list(earlier.vocab) == list(pickle.loads(pickle.dumps(dls.new_empty())).vocab) == names_of(trained)
    make_agree(dls, fresh, dls.loss_func)
    assert names_of(fresh) == ["neg", "pos"] and targets(dls) == [0, 1] * 3


def test_a_class_label_column_follows_the_model():
    data = Dataset.from_pandas(frame([0, 1])).cast_column("label", ClassLabel(names=["neg", "pos"]))
    dls = HFDataLoaders.from_dataset(data, TOKENIZER, "classification", valid_pct=0)
    with pytest.warns(UserWarning, match="more classes"):
        make_agree(dls, classifier(), dls.loss_func)
    assert targets(dls) == [1, 0] * 3


def test_tags_follow_the_model():
    tags = ["B-PER", "I-PER", "O", "B-LOC"]
    rows = pd.DataFrame({"tokens": ["w5 w6 w7", "w8"], "ner_tags": ["B-LOC O B-PER", "O"]})
    dls = HFDataLoaders.from_df(rows, TOKENIZER, "token_classification", valid_pct=0)
    config = tiny_config("bert", num_hidden_layers=2, id2label=dict(enumerate(tags)))
    with pytest.warns(UserWarning, match="more classes"):
        learn = hf_learner(dls, hf.AutoModelForTokenClassification.from_config(config))
    assert targets(dls) == [[3, 2, 0], [2]] and learn.metrics[0].tags == tags
    assert dls.train_ds.decode(dls.train_ds[0])[1] == "LOC: w5; PER: w7"


def test_an_exported_learner_is_believed_over_its_config():
    model = classifier()  # As a release left it, after training on the loaders' numbers
    dls = from_df(NAMES).new_empty()
    make_agree(dls, model, dls.loss_func)
    assert names_of(model) == list(dls.vocab) == ["mid", "neg", "pos"]


def test_loaders_of_ones_own_name_the_outputs_and_are_not_renumbered():
    dls, model = DataLoaders([], []), classifier(2)
    dls.vocab = [["some", "tokens"], ["no", "yes"]]  # As fastai's text loaders have it
    make_agree(dls, model, F.cross_entropy)
    assert names_of(model) == ["LABEL_0", "LABEL_1"]
    dls.vocab = ["no", "yes"]
    make_agree(dls, model, F.cross_entropy)
    assert names_of(model) == ["no", "yes"]
    dls.vocab = ["yes", "no"]
    with pytest.raises(ValueError, match="in the model's order"):
        make_agree(dls, model, F.cross_entropy)


@pytest.mark.filterwarnings("error::UserWarning")
def test_an_adapted_classifier_is_named_before_training():
    adapters = LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True, task_type="SEQ_CLS")
    model = get_peft_model(classifier(3), adapters)
    plain_learner(from_df(NAMES), model)
    assert names_of(model) == ["mid", "neg", "pos"]


def test_several_labels_a_row():
    model, dls = classifier(), from_block([["neg"], ["neg", "pos"]], MultiCategoryBlock)
    with pytest.warns(UserWarning, match="more classes"):
        plain_learner(dls, model).save_pretrained("saved")
    assert targets(dls)[:2] == [[0, 1, 0], [1, 1, 0]]
    assert hf.AutoConfig.from_pretrained("saved").problem_type == "multi_label_classification"
    with pytest.warns(UserWarning, match="more classes"):
        make_agree(single := from_df(["neg", "pos"]), model, single.loss_func)
    assert model.config.problem_type is None


def test_regression_says_so_in_the_config():
    model, dls = classifier(2), from_block([[0.5, 1.0]], RegressionBlock)
    make_agree(dls, model, dls.loss_func)
    assert model.config.problem_type == "regression"


@pytest.mark.filterwarnings("error::UserWarning")
def test_two_classes_may_share_one_output():
    model, dls = classifier(1), from_df(["no", "yes"])
    make_agree(dls, model, BCEWithLogitsLossFlat())
    assert model.config.num_labels == 1 and list(dls.vocab) == ["no", "yes"]


def test_a_regression_on_class_indices_is_told():
    with pytest.warns(UserWarning, match="RegressionBlock"):
        make_agree(from_df([1, 5]), classifier(1), MSELossFlat())


ENCODED = MultiCategoryBlock(encoded=True, vocab=["neg", "pos"])


@pytest.mark.parametrize("make", [hf_learner, plain_learner])
@pytest.mark.parametrize(
    ("load", "outputs", "message"),
    [
        (lambda: from_df(NAMES), 2, "2 labels, and the data has 3 classes.*'num_labels': 3"),
        (lambda: from_df(["a", "b"]), 1, "'num_labels': 2"),
        (lambda: from_block([0.5, 1.5], RegressionBlock), 2, "regression on this data needs num_labels=1"),
        (lambda: from_block([["a"], ["b"]], MultiCategoryBlock), 3, "'num_labels': 2"),
        (lambda: from_block([[0, 1]], copy.deepcopy(ENCODED)), ["pos", "neg"], "in the model's order"),
    ],
)
def test_a_head_that_does_not_fit_is_refused(make, load, outputs, message):
    model = classifier(outputs)
    with pytest.raises(ValueError, match=message):
        make(load(), model)
    assert make is plain_learner or devices_of(model) == {"cpu"}


def test_the_command_line_keeps_a_trained_head():
    model = classifier()
    model.save_pretrained("trained")
    TOKENIZER.save_pretrained("trained")
    frame(["neg", "mid"]).to_csv("two.csv")
    line = "train --model trained --data two.csv --label-col label --lr 1e-12 --out again"
    with pytest.warns(UserWarning, match="more classes"):
        assert main(line.split()) == 0
    again = hf.AutoModelForSequenceClassification.from_pretrained("again")
    assert names_of(again) == NAMES
    assert_same(weights(again), weights(model))

"""What fastai does with data, through a stock `Learner`."""

import pickle

import pandas as pd
import pytest
import torch
from fastai.text.all import (
    CategoryBlock,
    ClassificationInterpretation,
    ColReader,
    CrossEntropyLossFlat,
    DataBlock,
    DataLoaders,
    IndexSplitter,
    Interpretation,
    Learner,
    MultiCategoryBlock,
    RegressionBlock,
)
from torch import nn

from blurr_mp.all import HFDataLoaders
from blurr_mp.data.batches import find_tokenizer
from blurr_mp.data.block import HFTextBlock

DF = pd.DataFrame(
    {
        "text": [f"{'secret ' * (i * 7 % 11)}{['bad', 'good'][i % 2]} {i}" for i in range(30)],
        "label": ["neg", "pos"] * 15,
        "tags": [["a"], ["a", "b"]] * 15,
        "score": [0.5, 1.5] * 15,
    }
)


class MaskedSum(nn.Module):
    def __init__(self, n_out):
        super().__init__()
        self.embedding = nn.Embedding(50257, n_out)

    def forward(self, inputs):
        return (self.embedding(inputs["input_ids"]) * inputs["attention_mask"][..., None]).sum(1) / 10


class InputLearner(Learner):
    """Stock `get_preds` cannot reorder a dict of inputs."""

    def get_preds(self, *args, **kwargs):
        return super().get_preds(*args, **{"reorder": not kwargs.get("with_input"), **kwargs})


def from_block(tokenizer, target=CategoryBlock, column="label", **kwargs):
    blocks = HFTextBlock(tokenizer, **kwargs), target
    block = DataBlock(blocks, get_x=ColReader("text"), get_y=ColReader(column), splitter=IndexSplitter(range(9)))
    return block.dataloaders(DF, bs=4, device="cpu")


@pytest.fixture(params=["loaders", "block"])
def dls(request, gpt2):
    if request.param == "block":
        return from_block(gpt2)
    return HFDataLoaders.from_df(DF, gpt2, "classification", valid_pct=0.3, bs=4, seed=0, device="cpu")


def test_fit_and_predictions_in_dataset_order(dls, gpt2):
    learn = InputLearner(dls, MaskedSum(dls.c))
    learn.fit(8, 0.3)
    rows = dls.valid.items
    alone = torch.cat([learn.model(gpt2([text], return_tensors="pt")) for text in rows.text]).softmax(-1)
    assert dls.valid.get_idxs() != list(range(9))
    preds, targets = learn.get_preds()
    torch.testing.assert_close(torch.Tensor(preds).as_subclass(torch.Tensor), alone)
    assert [dls.vocab[i] for i in targets] == list(rows.label)
    for items in list(rows.text), rows:
        assert torch.allclose(learn.get_preds(dl=dls.test_dl(items), reorder=False)[0], alone, atol=1e-6)
    assert learn.predict("good", with_input=True)[:2] == ("good", "pos")
    assert learn.predict("")[0] in dls.vocab


def test_showing(dls, capsys):
    learn = InputLearner(dls, MaskedSum(2))
    for show in dls.show_batch, learn.show_results:
        capsys.readouterr()
        show()
        out = capsys.readouterr().out
        assert "secret" in out and "target" in out and "endoftext" not in out
    assert "predicted" in out
    dls.test_dl(["unseen words"]).show_batch()
    assert "unseen words" in capsys.readouterr().out
    assert set(dls.decode_batch(dls.one_batch())) <= set(zip(DF.text, DF.label, strict=True))


def test_interpretation(dls, capsys):
    interp = ClassificationInterpretation.from_learner(Learner(dls, MaskedSum(2)))
    assert interp.confusion_matrix().sum() == 9
    _, _, worst = interp.top_losses(6, items=True)
    capsys.readouterr()
    interp.plot_top_losses(6)
    lines = capsys.readouterr().out.splitlines()[-6:]
    for line, text, label in zip(lines, worst.text, worst.label, strict=True):
        assert line.split()[1:-3] == [*text.split(), label]
    interp.show_results([0, 3])
    assert dls.valid.items.text.iloc[3] in capsys.readouterr().out


def test_export_holds_no_rows(dls, gpt2):
    dls.one_batch()
    data = pickle.dumps(dls.new_empty())
    assert b"secret secret" not in data
    empty = pickle.loads(data)
    assert len(empty.train_ds) == 0 and empty.train.longest == (0, 0)
    assert (empty.bs, empty.task, list(empty.vocab)) == (4, "classification", ["neg", "pos"])
    assert find_tokenizer(empty)("a b").input_ids == gpt2("a b").input_ids
    model = MaskedSum(2)
    assert torch.equal(*(InputLearner(d, model).predict("good")[2] for d in (dls, empty)))


def test_batches(dls, gpt2):
    assert find_tokenizer(dls) is gpt2 and dls.train.fake_l.num_workers == 0
    state = dls.train.rng.getstate()
    first, second = ([x["input_ids"].tolist() for x, _ in dls.train] for _ in range(2))
    dls.train.rng.setstate(state)
    assert [x["input_ids"].tolist() for x, _ in dls.train] == first != second
    assert [len(rows) for rows in first] == [4, 4, 4, 4, 4, 1]
    assert dls.train.longest == (max(len(rows[0]) for rows in first), 0)
    inputs, _ = dls.one_batch()
    assert [(k, type(v)) for k, v in inputs.items()] == [("input_ids", torch.Tensor), ("attention_mask", torch.Tensor)]


def test_other_loaders_have_no_tokenizer():
    assert find_tokenizer(DataLoaders.from_dsets([(1, 2)], [(1, 2)], bs=1, device="cpu")) is None


@pytest.mark.parametrize(
    ("target", "column", "n_out", "shown"),
    [(MultiCategoryBlock, "tags", 2, "a;b"), (RegressionBlock, "score", 1, "1.5")],
)
def test_other_targets(gpt2, capsys, target, column, n_out, shown):
    dls = from_block(gpt2, target, column)
    learn = InputLearner(dls, MaskedSum(n_out))
    before = learn.validate()[0]
    learn.fit(4, 0.2)
    assert learn.validate()[0] < before
    assert len(learn.predict("good")[2]) == n_out
    learn.show_results()
    capsys.readouterr()
    Interpretation.from_learner(learn).plot_top_losses(9)
    assert shown in capsys.readouterr().out


def test_block_options_and_text_targets(t5, capsys):
    dls = from_block(t5, HFTextBlock(t5), "label", max_length=5, tok_kwargs={"add_special_tokens": False})
    assert "rows to 5 tokens" in capsys.readouterr().out
    inputs, targets = dls.valid.one_batch()
    assert t5.eos_token_id not in inputs["input_ids"] and type(targets) is torch.Tensor
    assert dls.task == "seq2seq" and dls.valid.longest == (5, max(map(len, t5(["neg", "pos"]).input_ids)))
    assert {y for _, y in dls.decode_batch((inputs, targets))} == {"neg", "pos"}


class Echo(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, inputs):
        ids = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, 0)  # Token 0 is "!".
        return nn.functional.one_hot(ids, 50257) * self.scale


def test_token_predictions_are_shown_without_padding(gpt2, capsys):
    dls = HFDataLoaders.from_df(DF, gpt2, "causal_lm", seed=0, device="cpu")
    learn = InputLearner(dls, Echo(), loss_func=CrossEntropyLossFlat())
    learn.show_results()
    out = capsys.readouterr().out
    assert "predicted" in out and "secret" in out and "!" not in out[out.index("predicted") :]
    assert learn.predict("So it goes")[0] == "So it goes"

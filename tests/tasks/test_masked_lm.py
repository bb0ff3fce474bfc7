"""Which tokens are masked and when, and filling in masks against transformers' own pipeline."""

import random
from pathlib import Path

import pandas as pd
import pytest
import transformers as hf
from chats import quiet_learner
from datasets import Dataset
from encoders import FRAME, TEXTS, bert_tokenizer, encoder_loaders
from oracle import assert_same
from texts import word_tokenizer
from zoo import tiny

from blurr_mp.all import HFDataLoaders
from blurr_mp.tasks.masked_lm import with_masks_filled

MASK = 4


def loaders(data=FRAME, **options):
    return encoder_loaders("masked_lm", data, **options)


def epoch(loader):
    """Each row's input and targets, without padding, in a fixed order."""
    return sorted(
        (ids[mask.bool()].tolist(), targets[mask.bool()].tolist())
        for inputs, batch_targets in loader
        for ids, mask, targets in zip(inputs["input_ids"], inputs["attention_mask"], batch_targets, strict=True)
    )


def unmasked(rows):
    return sorted([token if target < 0 else target for token, target in zip(*row, strict=True)] for row in rows)


def test_the_shares_are_berts_and_special_tokens_are_left_alone():
    rng = random.Random(0)
    words = [*(f"w{index}" for index in range(5, 97)), "unknown", "[SEP]"]
    texts = [" ".join(rng.choices(words, k=rng.choice([3, 10, 50]))) for _ in range(1500)]
    dls = HFDataLoaders.from_df(pd.DataFrame({"text": texts}), bert_tokenizer(), "masked_lm", valid_pct=0, bs=1500)
    batch, targets = dls.one_batch()
    inputs, targets = batch["input_ids"].cpu(), targets.cpu()
    chosen = targets != -100
    assert (targets[chosen] > MASK).all() and (inputs[chosen] >= MASK).all() and MASK not in inputs[~chosen]
    assert chosen.sum() / (chosen | (inputs > MASK)).sum() == pytest.approx(0.15, abs=0.003)
    assert (inputs[chosen] == MASK).float().mean() == pytest.approx(0.8, abs=0.025)
    assert (inputs == targets)[chosen].float().mean() == pytest.approx(0.1, abs=0.02)


def test_training_masks_are_fresh_and_follow_the_seed():
    splits = {"train": FRAME, "validation": FRAME}
    dls = loaders(splits)
    first, second = epoch(dls.train), epoch(dls.train)
    assert first != second and unmasked(first) == unmasked(second) == sorted(bert_tokenizer()(TEXTS).input_ids)
    assert epoch(loaders(splits, seed=1).train) != first
    assert epoch(loaders(splits, bs=5, num_workers=1).train) == first
    dls.train.shuffle = False
    assert epoch(dls.train) != epoch(dls.train)


def test_validation_masks_never_change():
    dls = loaders(mask_pct=0.01)
    rows = epoch(dls.valid)
    assert all(sum(target != -100 for target in targets) == 1 for _, targets in rows)
    assert rows == epoch(dls.valid) == epoch(dls.valid.new(bs=3, shuffle=True))
    assert rows == epoch(dls.test_dl(dls.valid.items, with_labels=True))
    assert MASK not in dls.test_dl(TEXTS, bs=24).one_batch()[0]["input_ids"]


def test_a_long_text_goes_on_in_further_rows(capsys):
    dls = loaders(pd.DataFrame({"text": [" ".join(TEXTS), "w5"]}), max_length=12, valid_pct=0)
    *pieces, _ = (ids.tolist() for ids, _ in dls.train_ds)
    assert all(len(ids) <= 12 and (ids[0], ids[-1]) == (2, 3) for ids in pieces)
    assert [token for ids in pieces for token in ids[1:-1]] == [int(word[1:]) for word in " ".join(TEXTS).split()]
    assert "Cut 1 of 2 rows into several" in capsys.readouterr().out


def test_every_source_gives_the_same_rows():
    Path("book.txt").write_bytes(("\ufeff" + "\r\n\r\n\r\n".join(TEXTS)).encode())
    FRAME.rename(columns={"text": "TEXT"}).to_csv("rows.csv", index=False)
    for source in ("book.txt", "rows.csv", Dataset.from_pandas(FRAME)):
        assert epoch(loaders(source).train) == epoch(loaders().train)


def test_refusals():
    with pytest.raises(ValueError, match=r"no mask token.*'causal_lm'"):
        HFDataLoaders.from_df(FRAME, word_tokenizer(), "masked_lm")
    for share in (0, 15, "0.1"):
        with pytest.raises(ValueError, match="mask_pct is"):
            loaders(mask_pct=share)
    with pytest.raises(ValueError, match="takes one column"):
        loaders(text_col=("text", "second"))


def test_filling_in_masks(capsys):
    model = tiny("bert", initializer_range=0.5)
    text = "w7  [MASK] w9 [MASK]"
    best = [found[0] for found in hf.pipeline("fill-mask", model, tokenizer=bert_tokenizer(), device="cpu")(text)]
    first, second = (found["token_str"] for found in best)
    learn = quiet_learner(loaders(max_length=8), model)
    filled, token_ids, probabilities = learn.predict({"Text": text})
    assert filled == f"w7  {first} w9 {second}" and token_ids.tolist() == [found["token"] for found in best]
    assert_same(probabilities.max(-1).values.tolist(), [found["score"] for found in best])
    with pytest.raises(ValueError, match="no mask to fill in"):
        learn.predict("w7 w8")
    with pytest.raises(ValueError, match="loses a mask"):
        learn.predict("w7 " * 9 + "[MASK]")

    capsys.readouterr()
    learn.show_results(dl=learn.dls.test_dl([text, "w5"]))
    assert f"w7 [MASK] w9 [MASK]  w7 [{first}] w9 [{second}]" in capsys.readouterr().out
    learn.show_results(dl=learn.dls.test_dl(["w7"], with_labels=True))
    assert "[w7]" in capsys.readouterr().out


def test_a_token_takes_the_masks_place_with_the_right_spaces():
    roberta = hf.AutoTokenizer.from_pretrained("FacebookAI/roberta-base")
    token_ids = roberta("Two cats sleep.", add_special_tokens=False).input_ids
    assert with_masks_filled("<mask> <mask> <mask> <mask>", token_ids, roberta) == "Two cats sleep."

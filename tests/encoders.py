"""Rows for masked language models, pairs, several labels and numbers, and the plain way to train on each."""

import copy

import pandas as pd
import peft
import torch
import transformers as hf
from oracle import plain_run
from zoo import VOCAB, tiny

from blurr_mp.all import HFDataLoaders

TEXTS = [" ".join(f"w{5 + (row * 7 + at * 3) % 90}" for at in range(3 + row * 5 % 11)) for row in range(24)]
MOODS = ["funny", "odd", "sad"]
FRAME = pd.DataFrame(
    {
        "text": TEXTS,
        "second": TEXTS[5:] + TEXTS[:5],
        "label": ["neg", "pos", "odd"] * 8,
        "moods": [[mood for bit, mood in enumerate(MOODS) if row >> bit & 1] for row in range(24)],
        "stars": [1 + row % 9 / 2 for row in range(24)],
    }
)
# For each kind of data: the task, the loaders' options and the model's outputs.
KINDS = {
    "masked_lm": ("masked_lm", {"mask_pct": 0.3}, None),
    "pairs": ("classification", {"text_col": ("text", "second")}, 3),
    "multi_label": ("multi_label", {"label_col": "moods"}, 3),
    "regression": ("regression", {"text_col": ("text", "second"), "label_col": "stars"}, 1),
}


def bert_tokenizer():
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *(f"w{index}" for index in range(5, VOCAB))]
    return hf.BertTokenizer({word: index for index, word in enumerate(words)}, model_max_length=60)


def encoder_loaders(kind, data=FRAME, **changes):
    """16 training rows in batches of 7."""
    task, options, _ = KINDS[kind]
    options = {"valid_pct": 0.34, "bs": 7, "seed": 0, "device": "cpu"} | options | changes
    load = HFDataLoaders.from_file if isinstance(data, str) else HFDataLoaders.from_dataset
    return load(data, bert_tokenizer(), task, **options)


def encoder_model(kind, family="bert", lora=False, **changes):
    model = tiny(family, labels=KINDS[kind][2], **changes)
    if not lora:
        return model
    task_type = None if kind == "masked_lm" else "SEQ_CLS"
    return peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False, task_type=task_type))


def plain_encoder_run(model, kind):
    """`plain_run` with transformers' own loss, on the first epoch of fresh loaders."""
    data = [(inputs, targets.as_subclass(torch.Tensor)) for inputs, targets in encoder_loaders(kind).train]
    assert [len(targets) for _, targets in data] == [7, 7, 2]
    untrained = copy.deepcopy(model)  # transformers notes the problem's type in the config.
    return plain_run(untrained, data, loss=lambda model, inputs, targets: model(**inputs, labels=targets).loss)


def plain_answer(model, kind):
    """An item for `predict`, and the probabilities or numbers that the bare model gives for it."""
    texts = ["w9 [MASK] w11"] if kind == "masked_lm" else TEXTS[: 1 if kind == "multi_label" else 2]
    with torch.no_grad():
        logits = model.eval()(**bert_tokenizer()(*texts, return_tensors="pt")).logits[0]
    if kind == "masked_lm":
        return texts[0], logits[2:3].softmax(-1)
    if kind == "multi_label":
        return texts[0], logits.sigmoid()
    return tuple(texts), logits.softmax(-1) if kind == "pairs" else logits

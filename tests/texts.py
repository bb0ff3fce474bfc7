"""A tokenizer for the zoo's vocabulary, and `HFDataLoaders` with a model for each task."""

import pandas as pd
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from zoo import VOCAB, tiny

from blurr_mp.all import HFDataLoaders, hf_learner

TEXTS = [" ".join(f"w{4 + (row * 7 + at * 3) % 90}" for at in range(2 + row * 5 % 9)) for row in range(24)]
FRAME = pd.DataFrame({"text": TEXTS, "label": ["neg", "pos", "odd"] * 8, "target": TEXTS[::-1]})


def word_tokenizer():
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    words = [*special.values(), *(f"w{index}" for index in range(4, VOCAB))]
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=backend, model_max_length=32, **special)


def task_model(task, **changes):
    return tiny("t5" if task == "seq2seq" else "gpt2", labels=3 if task == "classification" else None, **changes)


def text_learner(task, model=None, **kwargs):
    """A quiet `hf_learner` with 16 training rows and 8 for validation."""
    columns = {"label_col": "target"} if task == "seq2seq" else {}
    dls = HFDataLoaders.from_df(FRAME, word_tokenizer(), task, valid_pct=0.34, bs=6, seed=0, **columns)
    learn = hf_learner(dls, model or task_model(task), **kwargs)
    learn.logger = lambda _: None
    if hasattr(learn, "progress"):
        learn.remove_cb(learn.progress)
    return learn

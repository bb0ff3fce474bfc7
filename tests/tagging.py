"""Sentences with entities, a tokenizer that splits their words, and tiny models that tag them."""

import random

import pandas as pd
import peft
import torch
import transformers as hf
from oracle import plain_run
from zoo import tiny_config

from blurr_mp.all import HFDataLoaders, hf_learner

TASK = "token_classification"
TAGS = ["O", "B-LOC", "B-PER", "I-PER"]
_PHRASES = {"annika bergson": ["B-PER", "I-PER"], "oslo": ["B-LOC"], "saw": ["O"], "too": ["O"], ",": ["O"]}


def _sentence(seed):
    phrases = random.Random(seed).choices(list(_PHRASES), k=1 + seed % 7)
    return " ".join(phrases).split(), [tag for phrase in phrases for tag in _PHRASES[phrase]]


FRAME = pd.DataFrame(map(_sentence, range(24)), columns=["tokens", "ner_tags"])


def pieces_tokenizer():
    pieces = "[PAD] [UNK] [CLS] [SEP] [MASK] an ##ni ##ka berg ##son os ##lo saw too ,"
    return hf.BertTokenizer({piece: index for index, piece in enumerate(pieces.split())}, model_max_length=60)


def tagger(family, **changes):
    config = tiny_config(family, **{"num_labels": len(TAGS), "classifier_dropout": 0.0} | changes)
    torch.manual_seed(0)
    return hf.AutoModelForTokenClassification.from_config(config)


def tagging_learner(model, valid_pct=0.34, max_length=None, **kwargs):
    """A quiet `hf_learner` with 16 training rows in batches of 7."""
    options = {"valid_pct": valid_pct, "bs": 7, "max_length": max_length, "seed": 0}
    learn = hf_learner(HFDataLoaders.from_df(FRAME, pieces_tokenizer(), TASK, **options), model, **kwargs)
    learn.logger = lambda _: None
    if hasattr(learn, "progress"):
        learn.remove_cb(learn.progress)
    return learn


def with_lora(model):
    options = {"r": 2, "init_lora_weights": False, "task_type": "TOKEN_CLS"}
    return peft.get_peft_model(model, peft.LoraConfig(**options))


def plain_probabilities(model, words):
    """For each word, from the tokenizer's own alignment."""
    encoded = pieces_tokenizer()(list(words), is_split_into_words=True, return_tensors="pt")
    firsts = [encoded.word_to_tokens(word).start for word in range(len(words))]
    with torch.no_grad():
        return model.eval()(**encoded).logits[0, firsts].softmax(-1)


def plain_tagging_run(model, dls):
    """`plain_run` with transformers' own loss, on the batches that `dls.train` gives from now on."""
    dls.train.shuffle = False
    data = [({name: value.cpu() for name, value in inputs.items()}, targets.cpu()) for inputs, targets in dls.train]
    assert [len(targets) for _, targets in data] == [7, 7, 2]
    return plain_run(model, data, loss=lambda model, inputs, targets: model(**inputs, labels=targets).loss)

"""Questions about long contexts, tiny models that answer them, and transformers' own recipe to compare with."""

import random

import pandas as pd
import peft
import torch
import transformers as hf
from oracle import plain_run
from zoo import tiny_config

from blurr_mp.all import HFDataLoaders, hf_learner

TASK = "question_answering"
WINDOWS = {"max_length": 16, "stride": 5}
ANSWERS = {"who": "Annika  Bergson", "where": "Oslo", "why": None}


def make_row(seed, n_words=None):
    rng = random.Random(seed)
    question, text = list(ANSWERS.items())[seed % 3]
    words = rng.choices(["saw", "too", "left"], k=n_words or 1 + seed * 5 % 14)
    words.insert(rng.randint(0, len(words)), text or "too")
    context = " ".join(words)
    answers = {"text": [text], "answer_start": [context.index(text)]} if text else {"text": [], "answer_start": []}
    return {"question": f"{question}?", "context": context, "answers": answers}


FRAME = pd.DataFrame(map(make_row, range(12)))


def pieces_tokenizer(**options):
    pieces = "[PAD] [UNK] [CLS] [SEP] [MASK] an ##ni ##ka berg ##son os ##lo saw too left who where why ?"
    vocab = {piece: index for index, piece in enumerate(pieces.split())}
    return hf.BertTokenizer(vocab, model_max_length=60, **options)


def tokenizer_for(family):
    return (
        pieces_tokenizer() if family == "bert" else pieces_tokenizer(model_input_names=["input_ids", "attention_mask"])
    )


def answerer(family, **changes):
    torch.manual_seed(0)
    return hf.AutoModelForQuestionAnswering.from_config(tiny_config(family, **changes))


def with_lora(model, task_type=None):
    head = {"task_type": task_type} if task_type else {"modules_to_save": ["qa_outputs"]}
    return peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False, **head))


def question_learner(model, frame=FRAME, bs=7, **kwargs):
    """A quiet `hf_learner` that trains and validates on the same rows."""
    splits, tokenizer = {"train": frame, "validation": frame}, tokenizer_for(model.config.model_type)
    learn = hf_learner(HFDataLoaders.from_dataset(splits, tokenizer, TASK, bs=bs, seed=0, **WINDOWS), model, **kwargs)
    learn.logger = lambda _: None
    if hasattr(learn, "progress"):
        learn.remove_cb(learn.progress)
    return learn


def own_loss(model, inputs, targets):
    return model(**inputs, start_positions=targets[:, 0], end_positions=targets[:, 1]).loss


def plain_question_run(model, dls):
    """`plain_run` with transformers' own loss, on the batches that `dls.train` gives from now on."""
    dls.train.shuffle = False
    data = [({name: value.cpu() for name, value in inputs.items()}, targets.cpu()) for inputs, targets in dls.train]
    assert len(data[-1][1]) < len(data[0][1]) and not data[0][0]["attention_mask"].all()
    return plain_run(model, data, loss=own_loss)


def own_windows(tokenizer, question, context, **windows):
    options = {"truncation": "only_second", "return_overflowing_tokens": True, "return_offsets_mapping": True}
    return tokenizer(question, context, **options, **WINDOWS | windows)


def plain_answer(model, question, context, allow_no_answer=True):
    """The best of all spans in the tokenizer's own windows, each of which is run by itself."""
    tokenizer = tokenizer_for(model.config.model_type)
    encoded, spans, nulls = own_windows(tokenizer, question, context), [], []
    for window, offsets in enumerate(encoded.offset_mapping):
        with torch.no_grad():
            output = model.eval()(
                **{name: torch.tensor([encoded[name][window]]) for name in tokenizer.model_input_names}
            )
        starts, ends = output.start_logits[0].tolist(), output.end_logits[0].tolist()
        tokens = [at for at, part in enumerate(encoded.sequence_ids(window)) if part == 1]
        spans += [
            (starts[a] + ends[b], context[offsets[a][0] : offsets[b][1]]) for a in tokens for b in tokens if a <= b
        ]
        nulls.append(starts[0] + ends[0])
    score, text = max(spans)
    return "" if allow_no_answer and min(nulls) > score else text

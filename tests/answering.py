"""Rows with a prompt and an answer, and their scores from plain `generate` and the libraries themselves."""

import copy
from statistics import fmean

import sacrebleu
import torch
from rouge_score.rouge_scorer import RougeScorer
from texts import word_tokenizer
from torch.nn.utils.rnn import pad_sequence
from zoo import tiny

TOKENIZER = word_tokenizer()
NEW_TOKENS = 6
PROMPTS = [[5 + (row * 7 + at * 3) % 90 for at in range(2 + row * 5 % 7)] for row in range(7)]


def writer(family, **changes):
    """A random model whose answers differ from prompt to prompt."""
    wild = {"initializer_factor": 3.0} if family == "t5" else {"initializer_range": 0.3}
    return tiny(family, **wild | changes)


def plain_answers(model, prompts=PROMPTS, **options):
    """Each prompt by itself."""
    model, answers = copy.deepcopy(model).eval(), []
    for prompt in prompts:
        ids = model.generate(torch.tensor([prompt]), **{"max_new_tokens": NEW_TOKENS} | options)[0].tolist()
        answers.append(ids[1 if model.config.is_encoder_decoder else len(prompt) :])
    return answers


def references_near(answers):
    """Partly the same, and of unequal lengths."""
    return [[*answer[: 2 + row % 5], *[90] * (row % 3), 2] for row, answer in enumerate(answers)]


def plain_scores(answers, references):
    """ROUGE-L, ROUGE-2 and BLEU."""
    predicted, true = (TOKENIZER.batch_decode(rows, skip_special_tokens=True) for rows in (answers, references))
    scores = list(map(RougeScorer(["rougeL", "rouge2"]).score, true, predicted))
    rouges = [fmean(score[name].fmeasure for score in scores) for name in ("rougeL", "rouge2")]
    bleu = sacrebleu.corpus_bleu(predicted, [true]).score
    assert 0 < rouges[1] < rouges[0] < 1 and 0 < bleu < 100
    return [*rouges, bleu]


def padded(rows, value):
    return pad_sequence(list(map(torch.tensor, rows)), batch_first=True, padding_value=value)


def causal_rows(references):
    """Ids and labels. The second token of each prompt is a target too, as an earlier reply would be."""
    ids = [prompt + reference for prompt, reference in zip(PROMPTS, references, strict=True)]
    earlier = [[token if at == 1 < len(prompt) - 1 else -100 for at, token in enumerate(prompt)] for prompt in PROMPTS]
    return ids, [labels + reference for labels, reference in zip(earlier, references, strict=True)]


def answer_batches(model, references):
    """Of four and of three rows."""
    ids, labels = (PROMPTS, references) if model.config.is_encoder_decoder else causal_rows(references)
    masks = [[1] * len(row) for row in ids]
    return [
        ({"input_ids": padded(ids[rows], 0), "attention_mask": padded(masks[rows], 0)}, padded(labels[rows], -100))
        for rows in (slice(4), slice(4, None))
    ]

"""Rows have the tokenizer's own markers, once, and the model pads, starts and stops as its rows do."""

import io
import json
from argparse import Namespace
from pathlib import Path

import pandas as pd
import pytest
import sentencepiece
import torch
import transformers as hf
from fastai.data.all import CategoryBlock, ColReader, DataBlock, IndexSplitter
from fastai.learner import Learner
from fastai.losses import CrossEntropyLossFlat
from fastcore.basics import noop
from oracle import assert_same
from texts import FRAME, TEXTS, word_tokenizer
from tokenizers.processors import TemplateProcessing
from zoo import FAMILIES, tiny

from blurr_mp.all import HFDataLoaders, HFTextBlock, LMLoss, ModelParallelCallback, hf_learner
from blurr_mp.cli.setup import _set_languages
from blurr_mp.compat import Seq2SeqTextBlock
from blurr_mp.learner.agreement import make_agree

PAIRS = pd.DataFrame({"text": ["a b", "b a c"], "target": ["c c a", "b"]})


def small(family, **changes):
    return tiny(family, **({} if family in ("t5", "bart") else {"num_hidden_layers": 2}), **changes)


def from_df(tokenizer, task, rows=FRAME, **kwargs):
    columns = {"label_col": "target"} if task == "seq2seq" else {}
    return HFDataLoaders.from_df(rows, tokenizer, task, valid_pct=0, seed=0, **columns, **kwargs)


def from_blocks(blocks, rows=FRAME, target="target"):
    block = DataBlock(blocks, get_x=ColReader("text"), get_y=ColReader(target), splitter=IndexSplitter([]))
    return block.dataloaders(rows, bs=6)


def plain_learner(dls, model, **kwargs):
    return Learner(dls, model, cbs=[ModelParallelCallback], **kwargs)


def column(dls, index):
    return [sample[index].tolist() for sample in dls.train_ds]


# Languages


def sentencepiece_files():
    model = io.BytesIO()
    sentences = iter(["a b c"] * 9)
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=sentences, model_writer=model, model_type="word", vocab_size=6, minloglevel=2
    )
    Path("spm.model").write_bytes(model.getvalue())
    pieces = ["<s>", "<pad>", "</s>", "<unk>", "▁a", "▁b", "▁c", ">>fra<<", ">>deu<<"]
    Path("vocab.json").write_text(json.dumps({piece: index for index, piece in enumerate(pieces)}))
    return "vocab.json", "spm.model"


def unigram(cls, **languages):
    pieces = ["<s>", "<pad>", "</s>", "<unk>", "▁", "▁a", "▁b", "▁c"]
    return cls(vocab=[(piece, -1.0) for piece in pieces], **languages)


def nllb(**options):
    pieces = ["<s>", "<pad>", "</s>", "<unk>", "▁", "a", "b", "c"]
    vocab = {piece: index for index, piece in enumerate(pieces)}
    return hf.NllbTokenizer(vocab=vocab, merges=[], src_lang="eng_Latn", tgt_lang="deu_Latn", **options)


# The tokenizer, the model's family, and the tokens with which a German answer must begin
TRANSLATORS = {
    "mbart": (lambda: unigram(hf.MBartTokenizer, src_lang="en_XX", tgt_lang="de_DE"), "mbart", ["de_DE"]),
    "mbart50": (lambda: unigram(hf.MBart50Tokenizer, src_lang="en_XX", tgt_lang="de_DE"), "mbart", ["</s>", "de_DE"]),
    "nllb": (nllb, "m2m_100", ["</s>", "deu_Latn"]),
    "m2m100": (lambda: hf.M2M100Tokenizer(*sentencepiece_files(), "en", "de"), "m2m_100", ["</s>", "__de__"]),
}
PAIR_LOADERS = {
    "loaders": lambda tokenizer: from_df(tokenizer, "seq2seq", PAIRS),
    "two blocks": lambda tokenizer: from_blocks((HFTextBlock(tokenizer), HFTextBlock(tokenizer)), PAIRS),
    "one block twice": lambda tokenizer: from_blocks([HFTextBlock(tokenizer)] * 2, PAIRS),
    "old block": lambda tokenizer: from_blocks((Seq2SeqTextBlock(hf_tokenizer=tokenizer), noop), PAIRS),
}


@pytest.mark.parametrize("load", PAIR_LOADERS)
@pytest.mark.parametrize("name", TRANSLATORS)
def test_pairs_are_tokenized_as_transformers_does(name, load):
    tokenizer = TRANSLATORS[name][0]()
    expected = tokenizer(list(PAIRS.text), text_target=list(PAIRS.target))
    dls = PAIR_LOADERS[load](tokenizer)
    assert (column(dls, 0), column(dls, 1)) == (expected["input_ids"], expected["labels"])
    assert dls.test_dl(PAIRS, with_labels=True).dataset[0][1].tolist() == expected["labels"][0]


def test_a_long_target_keeps_its_end_and_language():
    tokenizer = TRANSLATORS["mbart"][0]()
    dls = from_df(tokenizer, "seq2seq", PAIRS, max_length=3)
    assert tokenizer.convert_ids_to_tokens(column(dls, 1)[0]) == ["▁c", "</s>", "de_DE"]
    assert dls.train_ds.decode(dls.train_ds[0])[1] == "c"


@pytest.mark.parametrize("name", TRANSLATORS)
def test_a_saved_translator_answers_in_the_target_language(name):
    make_tokenizer, family, start = TRANSLATORS[name]
    tokenizer = make_tokenizer()
    sizes = FAMILIES["bart"] | {"encoder_layers": 1, "decoder_layers": 1, "decoder_start_token_id": 2}
    model = hf.AutoModelForSeq2SeqLM.from_config(hf.AutoConfig.for_model(family, vocab_size=256, **sizes))
    plain_learner(from_df(tokenizer, "seq2seq", PAIRS), model).save_pretrained("saved")
    saved = hf.AutoModelForSeq2SeqLM.from_pretrained("saved")
    answer = saved.generate(**tokenizer("a", return_tensors="pt"), max_new_tokens=3)[0]
    assert answer[: len(start)].tolist() == tokenizer.convert_tokens_to_ids(start)


@pytest.mark.parametrize("name", ["mbart", "m2m100"])
def test_a_missing_or_unknown_language_is_told(name):
    tokenizer = TRANSLATORS[name][0]()
    tokenizer.tgt_lang = None
    with pytest.warns(UserWarning, match="no tgt_lang, so the targets are marked as 'en"):
        from_df(tokenizer, "seq2seq", PAIRS)
    tokenizer.tgt_lang = "German"
    with pytest.raises(ValueError, match="does not know its tgt_lang, 'German'"):
        from_df(tokenizer, "seq2seq", PAIRS)


def test_the_command_line_sets_the_languages():
    tokenizer = TRANSLATORS["mbart"][0]()
    _set_languages(Namespace(src_lang="fr_XX", tgt_lang="ro_RO"), tokenizer)
    ((ids, target), _) = from_df(tokenizer, "seq2seq", PAIRS).train_ds
    assert tokenizer.convert_ids_to_tokens([int(ids[-1]), int(target[-1])]) == ["fr_XX", "ro_RO"]
    with pytest.raises(ValueError, match="Leave out --tgt-lang"):
        _set_languages(Namespace(src_lang=None, tgt_lang="de"), word_tokenizer())


def test_marian_needs_the_language_in_the_text(recwarn):
    vocab, model = sentencepiece_files()
    tokenizer = hf.MarianTokenizer(model, model, vocab)
    rows = PAIRS.assign(text=">>deu<< " + PAIRS.text)
    expected = tokenizer(list(rows.text), text_target=list(rows.target))
    dls = from_df(tokenizer, "seq2seq", rows)
    assert (column(dls, 0), column(dls, 1)) == (expected["input_ids"], expected["labels"])
    assert not any("several languages" in str(warning.message) for warning in recwarn)
    with pytest.warns(UserWarning, match="Begin each with one of '>>fra<<', '>>deu<<'"):
        from_df(tokenizer, "seq2seq", PAIRS)


# Start and end tokens


def marking(template):
    tokenizer = word_tokenizer()
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(template, special_tokens=[("<s>", 1), ("</s>", 2)])
    return tokenizer


@pytest.mark.parametrize("template", ["$A", "<s> $A", "<s> $A </s>"])
@pytest.mark.parametrize("text", ["<s> w5 </s> w6 </s>\n", "<s> w5 </s> w6</s>", "<s> w5 </s> w6"])
def test_a_rendered_text_gets_no_second_marker(template, text):
    assert column(from_df(marking(template), "causal_lm", pd.DataFrame({"text": [text]})), 0) == [[1, 5, 2, 6, 2]]


def test_a_line_break_may_follow_the_end_token():
    tokenizer = hf.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    text = f"Hello.{tokenizer.eos_token}\n"
    assert column(from_df(tokenizer, "causal_lm", pd.DataFrame({"text": [text]})), 0) == [tokenizer(text).input_ids]


def test_a_rendered_prompt_gets_no_second_start():
    learn = hf_learner(from_df(marking("<s> $A"), "causal_lm"), small("gpt2", initializer_range=0.5))
    assert learn.generate("<s> w5 w6", max_new_tokens=6) == learn.generate("w5 w6", max_new_tokens=6)


def test_a_target_block_ends_its_texts_only_for_a_decoder():
    tokenizer = word_tokenizer()
    dls = from_blocks((HFTextBlock(tokenizer), HFTextBlock(tokenizer)), target="text")
    bare = tokenizer(TEXTS).input_ids
    assert column(dls, 1) == [[*ids, 2] for ids in bare]
    make_agree(dls, small("gpt2"), LMLoss())
    assert column(dls, 0) == column(dls, 1) == bare and dls.train.longest == (10, 10)


@pytest.mark.parametrize("family", ["gpt2", "t5"])
def test_generation_stops_at_a_changed_end_token(family, capsys):
    model, tokenizer = small(family, initializer_range=0.5).eval(), word_tokenizer()
    model.generation_config.suppress_tokens = [0, 1, 2, 3]
    prompt = tokenizer("w5 w6", return_tensors="pt")
    unstopped = model.generate(**prompt, max_new_tokens=1)[0]
    tokenizer.eos_token = tokenizer.convert_ids_to_tokens(int(unstopped[-1]))
    learn = plain_learner(from_df(tokenizer, "seq2seq" if family == "t5" else "causal_lm"), model)
    assert "eos_token_id is now" in capsys.readouterr().out
    assert learn.model.generate(**prompt, max_new_tokens=9)[0].tolist() == unstopped.tolist()
    learn.save_pretrained("saved")
    assert hf.GenerationConfig.from_pretrained("saved").eos_token_id == [tokenizer.eos_token_id, 2]


def test_a_tokenizer_that_changed_after_the_loaders_is_told():
    tokenizer = word_tokenizer()
    dls = from_df(tokenizer, "causal_lm")
    tokenizer.eos_token = "w9"
    with pytest.warns(UserWarning, match="eos_token changed after the loaders were made"):
        make_agree(dls, small("gpt2"), LMLoss())


# Padding


@pytest.mark.parametrize(("model_pad", "tokenizer_pad"), [(None, "</s>"), (0, "</s>"), (3, None), (None, None)])
def test_a_prediction_does_not_depend_on_its_batch(model_pad, tokenizer_pad):
    model, tokenizer = small("gpt2", labels=3, pad_token_id=model_pad), word_tokenizer()
    with torch.no_grad():
        alone = torch.cat([model(**tokenizer(text, return_tensors="pt")).logits for text in TEXTS[:4]])
    learn = plain_learner(from_df(tokenizer, "classification"), model)
    tokenizer.pad_token = tokenizer_pad
    with learn.no_bar():
        together = learn.get_preds(dl=learn.dls.test_dl(TEXTS[:4]))[0]
    assert_same(together.as_subclass(torch.Tensor), alone.softmax(-1))


def test_an_encoder_keeps_the_padding_that_its_positions_count_from():
    model, tokenizer = small("roberta", labels=3), word_tokenizer()
    tokenizer.pad_token = "</s>"
    with pytest.warns(UserWarning, match="pads with token 2, and the model was made for token 0"):
        make_agree(from_df(tokenizer, "classification"), model, CrossEntropyLossFlat())
    assert model.config.pad_token_id == 0


@pytest.mark.parametrize("where", ["text", "target", "padding", "block"])
def test_a_token_without_an_embedding_is_refused_at_once(where):
    tokenizer, rows = word_tokenizer(), FRAME.copy()
    tokenizer.add_tokens(["<new>"])
    make_agree(from_df(tokenizer, "seq2seq"), small("t5"), LMLoss())  # It does no harm until it is used.
    if where == "padding":
        tokenizer.pad_token = "<new>"
    else:
        rows.loc[23, "text" if where == "block" else where] = "<new>"
    blocks = HFTextBlock(tokenizer), HFTextBlock(tokenizer)
    dls = from_blocks(blocks, rows) if where == "block" else from_df(tokenizer, "seq2seq", rows)
    with pytest.raises(ValueError, match=r"token id 97 \('<new>'\).*97 embeddings.*resize_token_embeddings"):
        hf_learner(dls, small("t5"))


# The kind of model


def bert_as_causal():
    return hf.AutoModelForCausalLM.from_config(small("bert").config)


def text_blocks(target):
    return from_blocks((HFTextBlock(word_tokenizer()), HFTextBlock(word_tokenizer())), target=target)


DATA = {
    "causal_lm": lambda: from_df(word_tokenizer(), "causal_lm"),
    "seq2seq": lambda: from_df(word_tokenizer(), "seq2seq"),
    "classification": lambda: from_df(word_tokenizer(), "classification"),
    "same texts": lambda: text_blocks("text"),
    "two texts": lambda: text_blocks("target"),
    "categories": lambda: from_blocks((HFTextBlock(word_tokenizer()), CategoryBlock), target="label"),
}


@pytest.mark.parametrize("make", [hf_learner, plain_learner])
@pytest.mark.parametrize(
    ("data", "model", "message"),
    [
        ("causal_lm", lambda: small("bert"), "BertForMaskedLM sees the tokens that it is to predict"),
        ("causal_lm", bert_as_causal, "BertLMHeadModel sees the tokens"),
        ("causal_lm", lambda: small("t5"), "only learn to copy"),
        ("causal_lm", lambda: small("gpt2", labels=3), "AutoModelForCausalLM"),
        ("same texts", lambda: small("bert"), "only learn to copy"),
        ("seq2seq", lambda: small("gpt2"), "GPT2LMHeadModel has no decoder"),
        ("seq2seq", lambda: small("bart", labels=3), "AutoModelForSeq2SeqLM"),
        ("two texts", lambda: small("gpt2"), "GPT2LMHeadModel has no decoder"),
        ("classification", lambda: small("t5"), "AutoModelForSequenceClassification"),
        ("categories", lambda: small("gpt2"), "AutoModelForSequenceClassification"),
    ],
)
def test_a_model_of_the_wrong_kind_is_refused(make, data, model, message):
    loss = {"loss_func": LMLoss()} if "texts" in data else {}
    with pytest.raises(ValueError, match=message):
        make(DATA[data](), model(), **loss)


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_masked_model_is_taken_with_a_loss_that_says_so():
    make_agree(DATA["causal_lm"](), small("bert"), LMLoss(shift=False))  # It neither raises nor warns.


def test_a_loss_that_does_not_shift_is_told():
    with pytest.warns(UserWarning, match="CrossEntropyLossFlat does not shift"):
        plain_learner(DATA["causal_lm"](), small("gpt2"), loss_func=CrossEntropyLossFlat())


def test_a_label_that_is_not_read_is_told():
    with pytest.warns(UserWarning, match="the model will never see 'target'"):
        from_df(word_tokenizer(), "causal_lm", label_col="target")

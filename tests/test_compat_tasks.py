"""Old blurr's notebooks for token classification, for questions, and for scores of generated text."""

from functools import partial
from statistics import fmean

import pandas as pd
import pytest
import questions
import tagging
from datasets import ClassLabel, Dataset, List
from fastai.data.block import CategoryBlock, DataBlock
from fastai.data.transforms import ColReader, ColSplitter, ItemGetter
from fastai.learner import Learner, load_learner
from fastai.optimizer import SGD
from oracle import assert_same, plain_run, weights
from texts import word_tokenizer
from zoo import tiny

from blurr_mp import compat
from blurr_mp.all import HFDataLoaders, hf_learner
from blurr_mp.tasks.answer_metrics import answer_f1, exact_match


def old_learner(dls, model, callback=compat.BaseModelCallback, **kwargs):
    cbs = [callback(verify=False)]
    learn = Learner(dls, compat.BaseModelWrapper(model), cbs=cbs, splitter=compat.hf_splitter, opt_func=SGD, **kwargs)
    learn.logger = lambda _: None
    learn.remove_cb(learn.progress)
    return learn


def saved(model, tokenizer):
    model.save_pretrained("model")
    tokenizer.save_pretrained("model")
    return "model"


# Tags

LABELS = tagging.TAGS[::-1]
TAGGED = tagging.FRAME.assign(is_valid=lambda df: df.index >= 16)


def tag_loaders(get_y, transform=compat.TokenClassBatchTokenizeTransform, vocab=LABELS, df=TAGGED, **settings):
    tfm = transform("bert", None, tagging.pieces_tokenizer(), None, **settings)
    text_block = compat.TextBlock(batch_tokenize_tfm=tfm, input_return_type=compat.TokenClassTextInput)
    blocks = text_block, compat.TokenCategoryBlock(vocab=vocab)
    return DataBlock(blocks, get_x=ColReader("tokens"), get_y=get_y, splitter=ColSplitter()).dataloaders(df, bs=7)


def test_a_notebook_for_tags(capsys):
    dls = tag_loaders(lambda row: [LABELS.index(tag) for tag in row.ner_tags])
    model = tagging.tagger("bert", initializer_range=0.5)
    _, expected = tagging.plain_tagging_run(model, dls)
    learn = old_learner(dls, model, loss_func=compat.PreCalculatedCrossEntropyLoss())
    learn.fit(1, 0.1, cbs=[compat.TokenClassMetricsCallback()])
    assert_same(weights(model), weights(expected), atol=1e-4)
    assert list(dls.vocab) == list(model.config.id2label.values()) == LABELS

    expected.config.id2label = model.config.id2label
    splits = {"train": TAGGED, "validation": TAGGED[16:]}
    with pytest.warns(UserWarning, match="another order"):
        new = hf_learner(HFDataLoaders.from_dataset(splits, dls.hf_tokenizer, tagging.TASK), expected)
    assert learn.recorder.metric_names[3:7] == ["accuracy", "precision", "recall", "f1"]
    assert list(learn.final_record[3:]) == pytest.approx(list(new.validate()[1:])) and learn.final_record[-1] > 0
    assert "micro avg" in learn.token_classification_report

    dls.show_batch(dataloaders=dls, max_n=2)
    learn.show_results(learner=learn, max_n=2)
    assert "predicted" in capsys.readouterr().out
    assert len(learn.get_preds(dl=dls.test_dl(TAGGED[:3]))[0]) == 3
    learn.export()
    text = "annika bergson saw oslo"
    (found,) = load_learner("export.pkl").blurr_predict_tokens(text)
    spans = [(span["label"], span["text"], pytest.approx(span["score"], abs=1e-3)) for span in new.predict(text)[0]]
    assert found and [(entity["entity_group"], entity["word"], entity["score"]) for entity in found] == spans


def test_the_older_notebook_for_tags():
    options = {"is_split_into_words": True, "tok_kwargs": {"return_special_tokens_mask": True}}
    transform = compat.HF_TokenClassBeforeBatchTransform
    dls = tag_loaders(lambda row: [(tag, 1) for tag in row.ner_tags], transform, vocab=None, **options)
    model, words = tagging.tagger("bert"), ["annika", "saw", "oslo"]
    expected = tagging.plain_probabilities(model, words)
    ((given, tags, _, probabilities),) = old_learner(dls, model, compat.HF_BaseModelCallback).blurr_predict_tokens(
        words
    )
    assert (given, list(tags)) == (words, [tagging.TAGS[index] for index in expected.argmax(-1)])
    assert_same(probabilities, expected)


@pytest.mark.parametrize(
    ("strategy", "expected"),
    [(compat.SameLabelLabelingStrategy, [2, 2, 2, 0, 1, 1]), (compat.BILabelingStrategy, [2, 3, 3, 0, 1, 0])],
)
def test_labelling_strategies(strategy, expected):
    df = pd.DataFrame({"tokens": [["annika", "saw", "oslo"]], "tags": [[2, 0, 1]], "is_valid": False})
    dls = tag_loaders(ColReader("tags"), vocab=tagging.TAGS, df=df, labeling_strategy_cls=strategy)
    assert dls.one_batch()[1].tolist() == [[-100, *expected, -100]]
    with pytest.raises(ValueError, match="Row 1: It has the tag 2, and vocab has 2 names"):
        tag_loaders(ColReader("tags"), vocab=tagging.TAGS[:2], df=df)


def test_the_learner_for_tags():
    folder = saved(tagging.tagger("bert"), tagging.pieces_tokenizer())
    learn = compat.BlearnerForTokenClassification.from_data(TAGGED, folder, token_labels_attr="ner_tags")
    assert len(learn.validate(cbs=learn.get_metrics_cb())) == 5 and list(learn.dls.vocab) == tagging.TAGS


# Questions

SQUAD = questions.FRAME.assign(
    id=lambda df: df.index.map("q{}".format), answer_text=lambda df: ["".join(own["text"]) for own in df.answers]
)
CHUNKS = {"return_overflowing_tokens": True, **questions.WINDOWS}


def question_loaders(df, tokenizer, get_x, columns):
    tfm = compat.QABatchTokenizeTransform("bert", None, tokenizer, None, max_length=32, truncation="only_second")
    positions = CategoryBlock(vocab=list(range(32)))
    blocks = compat.TextBlock(batch_tokenize_tfm=tfm, input_return_type=compat.QATextInput), positions, positions
    block = DataBlock(blocks, get_x=get_x, get_y=list(map(ItemGetter, columns)), splitter=ColSplitter(), n_inp=1)
    return block.dataloaders(df, bs=7)


def test_a_notebook_for_questions():
    tokenizer, model = questions.pieces_tokenizer(), questions.answerer("bert", initializer_range=0.3)
    df = compat.QAPreprocessor(tokenizer, id_attr="id", tok_kwargs=CHUNKS).process_df(SQUAD, SQUAD)
    for row in df[df.is_answerable].itertuples():
        tokens = tokenizer(row.proc_question, row.proc_context).tokens()
        assert tokens[row.ans_start_token_idx : row.ans_end_token_idx] == tokenizer.tokenize(row.answer_text)

    def get_x(item):
        return {"text": (item.proc_question, item.proc_context), "id": item.id}

    dls = question_loaders(df, tokenizer, get_x, ["ans_start_token_idx", "ans_end_token_idx"])
    assert len(dls.train_ds) == len(df) // 2 > len(SQUAD)
    _, expected = questions.plain_question_run(model, dls)
    learn = old_learner(dls, model, compat.QAModelCallback)
    learn.loss_func = compat.PreCalculatedQALoss()
    validation_ds = df[df.is_valid].to_dict(orient="records")
    learn.fit(1, 0.1, cbs=[compat.QAMetricsCallback(compat.compute_qa_metrics, validation_ds)])
    assert_same(weights(model), weights(expected), atol=1e-4)

    guesses = [questions.plain_answer(expected, row.question, row.context) for row in SQUAD.itertuples()]
    given = [answers["text"] for answers in SQUAD.answers]
    scores = [100 * fmean(map(score, guesses, given)) for score in (exact_match, answer_f1)]
    assert list(learn.final_record[2:]) == pytest.approx(scores) and scores[1] > 0
    learn.show_results(learner=learn, skip_special_tokens=True, max_n=2, trunc_at=500)
    learn.export()
    (found,) = load_learner("export.pkl").blurr_predict_answers(SQUAD.iloc[1].to_dict())
    assert (found["answer"] or "") == guesses[1] == SQUAD.context[1][found["start"] : found["end"]]


def test_the_older_notebook_for_questions():
    tokenizer, model = questions.pieces_tokenizer(), questions.answerer("bert")
    df = SQUAD.apply(partial(compat.pre_process_squad, hf_arch="bert", hf_tokenizer=tokenizer), axis=1)
    options = {"dblock_splitter": lambda df: (df.index, df.index), "dl_kwargs": {"bs": 12}}
    learn = compat.BlearnerForQuestionAnswering.from_dataframe(df, saved(model, tokenizer), **options)
    inputs, targets = learn.dls.train_ds.collate(list(learn.dls.train_ds))
    assert targets.tolist() == [[start, max(0, end - 1)] for start, end in df.iloc[:, -2:].to_numpy()]

    learn.dls.train.shuffle = False
    learn.unfreeze()
    learn.opt = SGD(list(learn.model.parameters()), 0.1)
    _, expected = plain_run(model, [(inputs, targets)], loss=lambda *args: 2 * questions.own_loss(*args))
    learn.fit(1, 0.1)
    assert_same(weights(learn.model.hf_model), weights(expected), atol=1e-5)

    learn.dls.row_format.allow_no_answer = False
    ((_, (start, end), _),) = learn.blurr_predict(df.iloc[1])
    text = learn.predict(df.iloc[1])[0]
    assert text.lower().replace(" ", "") == "".join(df.tokenized_input[1][start:end]).replace("#", "") != ""


def test_positions_from_another_tokenizer_are_refused():
    df = SQUAD.assign(start=1, end=6, is_valid=False)
    with pytest.raises(ValueError, match="Row 1: The tokens from 1 to before 6 are not within one text"):
        question_loaders(df, questions.pieces_tokenizer(), lambda row: (row.question, row.context), ["start", "end"])


# Learners


def test_a_taggers_learner_takes_a_datasets_own_tags():
    name = saved(tagging.tagger("bert"), tagging.pieces_tokenizer())
    numbered = TAGGED.assign(ner_tags=[list(map(LABELS.index, tags)) for tags in TAGGED.ner_tags])
    rows = Dataset.from_pandas(numbered).cast_column("ner_tags", List(ClassLabel(names=LABELS)))
    learn = compat.BlearnerForTokenClassification.from_data(rows, name, token_labels_attr="ner_tags")
    assert learn.dls.vocab == LABELS
    with pytest.raises(ValueError, match="Use blurr_predict_tokens"):
        learn.blurr_predict("oslo")
    with pytest.raises(ValueError, match=r"no column 'token_labels'.* token_labels_attr"):
        compat.BlearnerForTokenClassification.from_data(rows, name)


def test_questions_without_positions_are_refused():
    name = saved(questions.answerer("bert"), questions.pieces_tokenizer())
    with pytest.raises(ValueError, match="QAPreprocessor adds it"):
        compat.BlearnerForQuestionAnswering.from_data(questions.FRAME, name)
    with pytest.raises(ValueError, match="pre_process_squad adds it"):
        compat.BlearnerForQuestionAnswering.from_dataframe(questions.FRAME, name)


def test_learners_that_write_have_their_scores_and_methods():
    rows = [{"text": "w5 w6", "summary": "w7", "is_valid": is_valid} for is_valid in (False, True)]
    name = saved(tiny("t5"), word_tokenizer())
    options = {"text_gen_kwargs": {"max_new_tokens": 2}, "dl_kwargs": {"bs": 1}}
    learn = compat.BlearnerForSummarization.from_data(rows, name, **options)
    learn.fit(1, cbs=[learn.get_metrics_cb(), compat.BlearnerForTranslation.get_metrics_cb()])
    assert learn.recorder.metric_names[3:-1] == ["rouge1", "rouge2", "rougeL", "rougeLsum", "sacrebleu"]
    (text,) = learn.generate("w5", max_new_tokens=2)
    assert learn.blurr_summarize("w5") == [{"summary_texts": text}]
    assert learn.blurr_translate("w5") == [{"translation_texts": text}]

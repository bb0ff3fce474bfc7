"""Notebooks written for old blurr and for transformers' `parallelize`."""

import copy
import gc
import pickle
import weakref
from functools import partial

import pandas as pd
import pytest
import torch
import transformers as hf
from encoders import FRAME, MOODS, bert_tokenizer, plain_answer
from fastai.callback import fp16, schedule  # noqa: F401
from fastai.data.block import CategoryBlock, DataBlock, MultiCategoryBlock
from fastai.data.transforms import ColReader, ColSplitter
from fastai.learner import Learner, load_learner
from fastai.losses import CrossEntropyLossFlat
from fastai.metrics import accuracy
from fastai.optimizer import SGD, Adam
from fastcore.basics import noop
from folders import save_tiny
from hardware import use_devices, vgpu
from oracle import assert_same, devices_of, own_loss, plain_loss, plain_run, weights
from zoo import tiny

from blurr_mp import compat
from blurr_mp.all import ModelParallelCallback, parallelize
from blurr_mp.compat import BLURR, HF_BaseModelCallback, HF_BaseModelWrapper, HF_TextBlock, hf_splitter

CLASSIFIER = hf.AutoModelForSequenceClassification
WORDS = {"pos": ["good", "great", "wonderful", "lovely"], "neg": ["bad", "awful", "terrible", "dull"]}
REVIEWS = pd.DataFrame(
    {"text": f"{subject} was {word}", "label": label, "is_valid": subject == "it"}
    for label, words in WORDS.items()
    for word in words
    for subject in ("the film", "the book", "this long play", "it")
)


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    return save_tiny("gpt2", tmp_path_factory.mktemp("gpt2"), REVIEWS.text)


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    return save_tiny("t5", tmp_path_factory.mktemp("t5"), [*REVIEWS.text, *WORDS])


def loaders(blocks, target="label", bs=8, df=REVIEWS):
    block = DataBlock(blocks, get_x=ColReader("text"), get_y=ColReader(target), splitter=ColSplitter())
    return block.dataloaders(df, bs=bs)


def classifier(folder, cbs=(HF_BaseModelCallback,), device_map=None, **kwargs):
    objects = BLURR.get_hf_objects(folder, model_cls=CLASSIFIER)
    if device_map:
        objects[-1].transformer.parallelize(device_map)
    dls = loaders((HF_TextBlock(*objects), CategoryBlock), bs=24)
    return Learner(dls, HF_BaseModelWrapper(objects[-1]), cbs=list(cbs), splitter=hf_splitter, **kwargs)


@pytest.mark.virtual
def test_the_original_request_on_devices_too_small_for_the_weights():
    config = hf.AutoConfig.from_pretrained("distilbert/distilgpt2")
    config.num_labels = 2
    hf_arch, hf_config, hf_tokenizer, hf_model = BLURR.get_hf_objects(
        "distilbert/distilgpt2", model_cls=CLASSIFIER, config=config, tokenizer_kwargs={"pad_token": "[PAD]"}
    )
    hf_config.pad_token_id = hf_tokenizer.pad_token_id
    vgpu.set_capacity(int(0.9 * sum(param.nbytes for param in hf_model.parameters())))
    device_map = {0: [0], 1: [1, 2, 3, 4, 5]}
    hf_model.transformer.parallelize(device_map)
    few = REVIEWS.iloc[[0, 3, 4, 16, 20]]  # The CPU behind the virtual devices is slow in fp16.
    dls = loaders((HF_TextBlock(hf_arch, hf_config, hf_tokenizer, hf_model), CategoryBlock), bs=2, df=few)
    learn = Learner(
        dls,
        HF_BaseModelWrapper(hf_model),
        opt_func=partial(Adam, decouple_wd=True),
        loss_func=CrossEntropyLossFlat(),
        metrics=[accuracy],
        cbs=[HF_BaseModelCallback],
        splitter=hf_splitter,
    ).to_fp16(init_scale=16.0)
    learn.freeze()
    before = learn.validate(0)[0]
    learn.fit_one_cycle(2, lr_max=1e-4)
    assert learn.validate(0)[0] < before
    assert hf_model.transformer.model_parallel and hf_model.transformer.device_map == device_map
    assert devices_of(hf_model) == {"vgpu:0", "vgpu:1"}
    assert learn.blurr_predict("it was great")[0][0] in (("pos",), ("neg",))


def test_a_2021_classifier_trains_like_plain_pytorch(gpt2):
    learn = classifier(gpt2, device_map={0: [0], 1: [1, 2, 3]}, loss_func=compat.HF_PreCalculatedLoss(), opt_func=SGD)
    plain = CLASSIFIER.from_pretrained(gpt2)
    plain.load_state_dict(weights(learn.model.hf_model))
    inputs, targets = learn.dls.one_batch()
    batch = {name: tensor.cpu() for name, tensor in inputs.items()}, targets.as_subclass(torch.Tensor).cpu()
    _, trained = plain_run(plain, [batch])
    learn.fit(1, 0.1)
    assert_same(weights(learn.model.hf_model), weights(trained))


def test_the_attributes_follow_the_model(gpt2):
    first, second = use_devices(2)
    model = BLURR.get_hf_objects(gpt2, task=compat.HF_TASKS_AUTO.CausalLM)[-1]
    parts = model, model.transformer
    assert [(part.model_parallel, part.device_map) for part in parts] == [(False, None)] * 2
    given = {second: range(3), first: [3]}
    assert model.transformer.parallelize(given) is None
    assert [(part.model_parallel, part.device_map) for part in parts] == [(True, given)] * 2
    assert (model.transformer.first_device, model.transformer.last_device) == (second, first)
    with pytest.raises(ValueError, match="missing blocks"):
        model.parallelize({0: [0], 1: [1]})
    assert model.device_map == given
    parallelize(model, {0: [0, 1], 1: [2, 3]})
    assert model.transformer.device_map == {0: [0, 1], 1: [2, 3]}
    model.transformer.deparallelize()
    assert [(part.model_parallel, part.device_map) for part in parts] == [(False, None)] * 2
    assert devices_of(model) == {"cpu"}
    model.parallelize()
    assert devices_of(model) == {first, second} and list(model.device_map) == [0, 1]


def test_one_map_serves_both_of_t5s_stacks(t5):
    model = BLURR.get_hf_objects(t5)[-1]
    model.parallelize({0: [0], 1: [1]})
    assert model.device_map == {0: [0], 1: [1]}
    assert devices_of(model.decoder.block[1]) == {use_devices(2)[1]}


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_a_model_of_its_own(gpt2, clone):
    model = BLURR.get_hf_objects(gpt2, CLASSIFIER)[-1]
    twin = clone(model)
    twin.transformer.parallelize({0: [0, 1], 1: [2, 3]})
    assert devices_of(twin) == set(use_devices(2)) and twin.model_parallel
    assert devices_of(model) == {"cpu"} and not model.transformer.model_parallel
    assert clone(twin).transformer.device_map == {0: [0, 1], 1: [2, 3]}
    weight = weakref.ref(twin.score.weight)
    del twin
    gc.collect()
    assert weight() is None


def test_export_and_both_forms_of_prediction(gpt2):
    learn = classifier(gpt2, device_map={0: [0], 1: [1, 2, 3]})
    learn.fit(1)
    texts = ["it was good", "this long play was dull"]
    found = learn.blurr_predict(texts)
    for text, ((label,), (index,), (probs,)) in zip(texts, found, strict=True):
        ids = learn.dls.hf_tokenizer(text, return_tensors="pt").input_ids
        assert_same(probs, learn.model.hf_model(ids).logits[0].softmax(0).cpu())
        assert label == learn.dls.vocab[int(index)] == learn.dls.vocab[int(probs.argmax())]
    learn.export("old.pkl")
    loaded = load_learner("old.pkl")
    assert_same(loaded.blurr_predict(texts)[1][2][0], found[1][2][0])
    assert not loaded.model.hf_model.transformer.model_parallel
    learn.add_cb(compat.BaseModelCallback)
    (label,), _, (probs,) = found[0]
    result = learn.blurr_predict(texts[0])[0]
    assert (result["label"], result["score"]) == (label, pytest.approx(float(probs.max()), abs=1e-5))
    learn.save_pretrained("plain")
    assert hf.AutoConfig.from_pretrained("plain").architectures == ["GPT2ForSequenceClassification"]


@pytest.mark.parametrize("step", [1, -1])
def test_an_explicit_callback_wins_in_either_order(gpt2, step):
    explicit = ModelParallelCallback({1: [0], 0: [1, 2, 3]})
    learn = classifier(gpt2, [HF_BaseModelCallback, explicit][::step])
    assert [cb for cb in learn.cbs if isinstance(cb, ModelParallelCallback)] == [explicit]
    assert learn.model.hf_model.device_map == {1: [0], 0: [1, 2, 3]}


def test_a_seq2seq_notebook(t5):
    objects = BLURR.get_hf_objects(t5, model_cls=hf.AutoModelForSeq2SeqLM)
    settings = compat.HF_Seq2SeqBeforeBatchTransform(*objects, max_target_length=3, text_gen_kwargs={"max_length": 4})
    dls = loaders((compat.HF_Seq2SeqBlock(before_batch_tfm=settings), noop), target="text")
    plain, (inputs, targets) = copy.deepcopy(objects[-1]), dls.valid.one_batch()
    assert targets.shape == (8, 3)
    splitter = partial(compat.seq2seq_splitter, arch=objects[0])
    learn = Learner(dls, HF_BaseModelWrapper(objects[-1]), compat.HF_PreCalculatedLoss(), splitter=splitter)
    seen = []

    def compute(predictions, references):
        seen.extend(predictions)
        return {"score": len(references)}

    learn.add_cb(HF_BaseModelCallback)
    learn.fit(1, 0.0, cbs=compat.HF_Seq2SeqMetricsCallback({"rows": {"compute": compute, "returns": "score"}}))
    expected = plain_loss(plain, {name: tensor.cpu() for name, tensor in inputs.items()}, targets.cpu())
    assert learn.recorder.values[0][1:] == [pytest.approx(expected.item(), rel=1e-4), 8]
    assert not learn.metrics
    assert learn.blurr_generate(REVIEWS.text[REVIEWS.is_valid].tolist()) == seen
    learn.export("pairs.pkl")
    assert load_learner("pairs.pkl").blurr_generate("it was good") == seen[:1]


@pytest.mark.parametrize("kind", ["classes", "several classes", "lm", "translation"])
def test_blearners_start_frozen_and_learn(gpt2, t5, kind):
    options = {"dl_kwargs": {"bs": 12}}
    if kind == "classes":
        learn = compat.BlearnerForSequenceClassification.from_dataframe(REVIEWS, gpt2, **options)
    elif kind == "several classes":
        df = REVIEWS.assign(a=1, b=0)
        learn = compat.BlearnerForSequenceClassification.from_data(df, gpt2, label_attr=["a", "b"], **options)
    elif kind == "lm":
        learn = compat.BlearnerForLM.from_data(REVIEWS, gpt2, **options)
    else:
        learn = compat.BlearnerForTranslation.from_data(REVIEWS, t5, "English", "text", "German", "label", **options)
    assert {param.requires_grad for param in learn.model.parameters()} == {True, False}
    assert devices_of(learn.model) == set(use_devices(2))
    learn.unfreeze()
    before = learn.validate(0)[0]
    learn.fit(2, 1e-3)
    assert learn.validate(0)[0] < before
    if kind == "several classes":
        assert learn.blurr_predict("it was good")[0]["label"] == ["a"]


def test_what_is_not_supported_is_refused(gpt2):
    objects = BLURR.get_hf_objects(gpt2)
    with pytest.raises(ValueError, match="Call the model itself"):
        HF_BaseModelWrapper(objects[-1], output_hidden_states=True)
    with pytest.raises(ValueError, match="is_split_into_words"):
        HF_TextBlock(*objects, is_split_into_words=True)
    assert devices_of(objects[-1]) == {"cpu"}


def test_other_learners_and_models_are_left_alone(gpt2):
    classifier(gpt2)
    assert not hasattr(Learner, "blurr_predict")
    assert not hasattr(CLASSIFIER.from_pretrained(gpt2).transformer, "parallelize")


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    tiny("bert", num_hidden_layers=2).save_pretrained(folder)
    bert_tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("strategy", [compat.BertMLMStrategy, compat.CausalLMStrategy])
def test_a_language_models_notebook_trains_like_plain_pytorch(bert, strategy):
    is_masked = strategy.get_lm_type() == compat.LMType.MASKED
    model = tiny("bert" if is_masked else "gpt2", num_hidden_layers=2)
    one_word = {"max_new_tokens": 1, "suppress_tokens": [0, 1, 2, 3, 4]}
    tfm = compat.LMBatchTokenizeTransform(
        "any", model.config, bert_tokenizer(), model, lm_strategy_cls=strategy, text_gen_kwargs=one_word
    )
    blocks = compat.TextBlock(batch_tokenize_tfm=tfm, input_return_type=compat.MLMTextInput), noop
    block = DataBlock(blocks, get_x=ColReader("text"), splitter=ColSplitter())
    dls = block.dataloaders(FRAME.assign(is_valid=FRAME.index >= 16), bs=7, device="cpu")
    assert (len(dls.train_ds), len(dls.valid_ds)) == (16, 8)
    assert torch.equal(dls.valid.one_batch()[1], dls.valid.one_batch()[1])
    shuffler = dls.train.rng.getstate()
    data = list(dls.train)
    assert all((inputs["input_ids"] == 4).any() == is_masked for inputs, _ in data[:2])
    dls.train.rng.setstate(shuffler)
    _, trained = plain_run(model, data, loss=own_loss)

    cbs = [compat.BaseModelCallback]
    learn = Learner(dls, compat.BaseModelWrapper(model), compat.PreCalculatedCrossEntropyLoss(), SGD, cbs=cbs)
    learn.fit(1, 0.1, cbs=compat.LMMetricsCallback())
    assert_same(weights(model), weights(trained))
    assert "lm_accuracy" in learn.recorder.metric_names
    learn.export()
    loaded = load_learner("export.pkl")
    if is_masked:
        text, probabilities = plain_answer(trained, "masked_lm")
        best = probabilities[0].topk(2).indices.tolist()
        assert loaded.blurr_fill_mask(text, n_preds=2) == [f"w9 w{index} w11" for index in best]
    else:
        assert len(loaded.blurr_generate("w5 w6")[0]["generated_texts"].split()) == 3


def test_blearners_for_masks_pairs_and_numbers(bert):
    learn = compat.BlearnerForLM.from_dataframe(FRAME, bert, lm_strategy_cls=compat.BertMLMStrategy)
    assert learn.dls.task == "masked_lm" and len(learn.blurr_fill_mask("w5 [MASK]", 3)) == 3
    with pytest.raises(ValueError, match="must be CausalLMStrategy or BertMLMStrategy"):
        compat.BlearnerForLM.from_data(FRAME, bert, type("Own", (compat.BertMLMStrategy,), {}))

    learn = compat.BlearnerForSequenceClassification.from_data(FRAME, bert, ["text", "second"], "stars", n_labels=1)
    learn.fit(1, 0.01)
    learn.save_pretrained("stars")
    pair, expected = plain_answer(CLASSIFIER.from_pretrained("stars"), "regression")
    for items in (pair, [pair], FRAME[:1].assign(second=pair[1])):
        (found,) = learn.blurr_predict(items)
        assert found["score"] == pytest.approx(expected.tolist(), abs=1e-5)


def test_the_models_own_loss_follows_the_targets(bert):
    objects = BLURR.get_hf_objects(bert, CLASSIFIER, config_kwargs={"num_labels": 3})
    dls = loaders((compat.TextBlock(*objects), MultiCategoryBlock), "moods", df=FRAME.assign(is_valid=FRAME.index > 20))
    inputs, targets = dls.valid.one_batch()
    plain = copy.deepcopy(objects[-1]).eval()
    expected = own_loss(plain, {name: value.cpu() for name, value in inputs.items()}, torch.tensor(targets.tolist()))
    learn = Learner(dls, objects[-1], compat.PreCalculatedLoss(), cbs=[compat.BaseModelCallback])
    assert learn.validate()[0] == pytest.approx(expected.item(), rel=1e-4)
    (found,) = learn.blurr_predict("w5")
    assert found["labels"] == [name for name, is_on in zip(MOODS, found["class_indices"], strict=True) if is_on]

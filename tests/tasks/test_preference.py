"""`DPOLoss` gives what two plain models give, with one model and without its logits."""

import math

import pandas as pd
import peft
import pytest
import torch
from chats import (
    PAIRS,
    VOCAB,
    batches_in_order,
    chat_loaders,
    chat_model,
    chat_tokenizer,
    plain_dpo_loss,
    plain_margins,
    quiet_learner,
    reference_of,
    says,
)
from datasets import Dataset
from fastai.callback.core import Callback
from fastai.callback.training import GradientAccumulation
from fastai.interpret import Interpretation
from fastai.learner import load_learner
from fastai.optimizer import SGD
from hardware import vgpu
from oracle import SLOW, Record, assert_same, devices_of, joined, learner, plain_run, weights
from torch.overrides import TorchFunctionMode

from blurr_mp.all import DPOLoss, HFDataLoaders, LMLoss, ModelParallelCallback


def pair_loaders(rows=PAIRS, **options):
    return chat_loaders(rows, task="preference", **{"bs": 3} | options)


def dpo_learner(model, dls=None, cbs=(), **options):
    cbs = [ModelParallelCallback(**{"micro_batches": 2, "speeds": SLOW} | options), Record, *cbs]
    return quiet_learner(dls or pair_loaders(), model, cbs=cbs, opt_func=SGD, lr=0.1)


def learnt(dls):
    ((inputs, labels),) = batches_in_order(dls)
    texts = [ids[mask == 1] for ids, mask in zip(inputs["input_ids"], inputs["attention_mask"], strict=True)]
    return dls.hf_tokenizer.decode(texts), dls.hf_tokenizer.decode([row[row != -100] for row in labels])


def test_every_layout_of_a_pair_gives_the_same_rows(tmp_path):
    prompt, chosen, rejected = says("a", "old", "b"), says("a", "old", "b", "yes"), says("a", "old", "b", "no")
    layouts = [
        {"prompt": prompt, "chosen": "yes", "rejected": "no"},
        {"Prompt": prompt, "Chosen": chosen[-1:], "Rejected": rejected[-1:]},
        {"prompt": "b", "chosen": chosen, "rejected": rejected},
        {"chosen": chosen, "rejected": rejected},
        {"prompt": prompt, "chosen": chosen[-1], "rejected": rejected[-1]},
        {"prompt": prompt[:2], "chosen": chosen[2:], "rejected": rejected[2:]},
    ]
    texts = [chat_tokenizer().apply_chat_template(messages, tokenize=False) for messages in (chosen, rejected)]
    for row in layouts:
        pd.DataFrame([row] * 2).to_json(tmp_path / "pairs.jsonl", orient="records", lines=True)
        from_file = HFDataLoaders.from_file("pairs.jsonl", chat_tokenizer(), "preference", valid_pct=0.5)
        for dls in (pair_loaders(pd.DataFrame([row])), pair_loaders(Dataset.from_list([row])), from_file):
            assert learnt(dls) == (texts, ["yes<|im_end|>", "no<|im_end|>"]), row


def test_plain_texts_are_joined_and_may_repeat_their_prompt():
    rows = [
        {"prompt": "the cat", "chosen": " sat", "rejected": " saw"},
        {"chosen": "the cat sat", "rejected": "the cat saw"},
    ]
    for row in rows:
        expected = ["<s>the cat sat</s>", "<s>the cat saw</s>"], [" sat</s>", " saw</s>"]
        assert learnt(pair_loaders(pd.DataFrame([row]))) == expected


def test_answers_to_different_questions_are_refused():
    row = {"chosen": says("a", "yes", system="s"), "rejected": says("b", "no", system="s")}
    with pytest.raises(ValueError, match="Row 1: Its answers do not begin with the same prompt"):
        pair_loaders(pd.DataFrame([row]))


def test_both_answers_keep_the_same_end_of_a_long_prompt():
    tokenizer = chat_tokenizer()
    tokenizer.truncation_side = "left"
    rows = pd.DataFrame([{"prompt": "the cat sat on a mat", "chosen": " yes", "rejected": " no dog saw"}])
    dls = HFDataLoaders.from_df(rows, tokenizer, "preference", max_length=7)
    assert learnt(dls)[0] == ["<s> a mat yes</s>", "<s> a mat no dog saw</s>"]


def test_a_loss_for_other_rows_is_not_taken_in_silence():
    with pytest.raises(ValueError, match="the task 'chat' has no pairs"):
        quiet_learner(chat_loaders(), chat_model(), loss_func=DPOLoss())
    with pytest.warns(UserWarning, match="learns the rejected answers"):
        quiet_learner(pair_loaders(), chat_model(), loss_func=LMLoss())
    with pytest.raises(ValueError, match="Add ModelParallelCallback"):
        DPOLoss()(torch.zeros(2, 3, 5), torch.zeros(2, 3, dtype=torch.long))


def test_pairs_that_teach_nothing_are_dropped_and_counted(capsys):
    rows = [("a", " yes", " no"), ("a", " yes", " yes"), ("a", " no" * 9, " no" * 8), ("a", " yes", "")]
    dls = pair_loaders(pd.DataFrame(rows, columns=PAIRS.columns), max_length=8, valid_pct=0)
    assert len(dls.train_ds) == 1
    out = capsys.readouterr().out
    assert "1 of 4 rows with an empty" in out and "1 of 4 rows whose answers are the same" in out
    assert "1 of 4 rows whose answers do not differ within 8 tokens" in out


class StepsIn(Callback):
    def after_loss(self):
        """Any callback with this event puts the step on the whole batch's logits."""


@pytest.mark.thinned(2)
@pytest.mark.parametrize(
    ("family", "lora", "cbs", "options"),
    [
        ("llama", True, [], {}),
        ("gpt2", False, [], {"checkpointing": True}),  # A head that trains, and is tied
        ("gemma2", False, [], {}),  # A head that cannot be fused
        ("llama", True, [StepsIn], {}),
    ],
)
def test_training_equals_two_plain_models(family, lora, cbs, options):
    model, dls = chat_model(family, lora), pair_loaders()
    batches, reference = batches_in_order(dls), reference_of(model)
    assert [len(labels) for _, labels in batches] == [6, 6, 2]
    expected, trained = plain_run(model, batches * 2, loss=plain_dpo_loss(reference))
    learn = dpo_learner(model, dls, cbs, **options)
    learn.fit(2)
    assert len(devices_of(model)) == 2
    assert_same(learn.record.steps, expected, atol=1e-5)

    margins = plain_margins(trained, reference, *dls.valid.new(device="cpu").one_batch()).detach()
    plain = [-torch.nn.functional.logsigmoid(margins).mean(), margins.mean(), (margins > 0).float().mean()]
    assert_same(list(learn.final_record[1:]), list(map(float, plain)), atol=1e-5)
    assert list(learn.recorder.metric_names[3:5]) == ["reward_margin", "reward_accuracy"]


class LargestLogits(TorchFunctionMode):
    most_tokens = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not result.is_meta and result.dim() == 3 and result.shape[-1] == VOCAB:
            self.most_tokens = max(self.most_tokens, result.shape[:-1].numel())
        return result


@pytest.mark.parametrize(("cbs", "builds_logits"), [([], False), ([StepsIn], True)])
def test_no_logits_are_built(cbs, builds_logits):
    learn = dpo_learner(chat_model(), cbs=cbs, verify=False)
    with LargestLogits() as logits:
        learn.fit(1)
    assert (logits.most_tokens > 0) == builds_logits


def test_the_reference_has_no_dropout_and_leaves_frozen_adapters_frozen():
    model = peft.get_peft_model(chat_model("gpt2", dropout=0.5), peft.LoraConfig(r=2, fan_in_fan_out=True))
    learn = dpo_learner(model)
    learn.freeze_to(-3)
    trainable = [param.requires_grad for param in model.parameters()]
    assert learn.validate()[0] == pytest.approx(math.log(2))
    learn.fit(1)
    assert [param.requires_grad for param in model.parameters()] == trainable
    assert not learn.loss_func.reference.log_probs


def test_an_adapter_whose_base_trains_too_keeps_its_first_reference():
    model = peft.get_peft_model(chat_model("gpt2"), peft.LoraConfig(r=2, bias="all", fan_in_fan_out=True))
    dls = pair_loaders()
    expected, _ = plain_run(model, batches_in_order(dls), loss=plain_dpo_loss(reference_of(model)))
    learn = dpo_learner(model, dls)
    with pytest.warns(UserWarning, match="bias"):
        learn.fit(1)
    assert_same(learn.record.steps, expected, atol=1e-5)


def test_accumulation_counts_pairs():
    model, dls = chat_model(), pair_loaders(valid_pct=0.2, bs=2)
    batches = batches_in_order(dls)
    _, trained = plain_run(model, [joined(batches[:2]), joined(batches[2:])], loss=plain_dpo_loss(reference_of(model)))
    accumulation = GradientAccumulation(4)
    dpo_learner(model, dls, [accumulation]).fit(1)
    assert_same(weights(model), weights(trained), atol=1e-5)
    assert accumulation.n_acc == 4


def test_the_reference_survives_saving():
    first = dpo_learner(chat_model())
    first.save("untrained")
    first.fit(1)
    first.save("trained")
    resumed = dpo_learner(chat_model(seed=1)).load("trained")
    assert list(resumed.validate()) == pytest.approx(list(first.validate()))
    assert abs(first.validate()[1]) > 0.01
    assert resumed.load("untrained").validate()[0] == pytest.approx(math.log(2))

    with pytest.raises(ValueError, match=r"no reference for a row.*LoRA"):
        first.validate(dl=first.dls.test_dl([("new", " yes", " no")], with_labels=True))


def test_batches_of_ones_own_may_bring_their_reference():
    model, batches = chat_model(), batches_in_order(pair_loaders())
    expected, _ = plain_run(model, batches, loss=plain_dpo_loss(reference_of(model), beta=0.5))
    learn = learner(model, batches, loss_func=DPOLoss(beta=0.5), cbs=[Record])
    learn.fit(1)
    assert_same(learn.record.steps, expected, atol=1e-5)

    (inputs, labels), given = batches[-1], torch.tensor([-3.0, -5.0])
    own = learner(chat_model(), [(inputs, labels, given)], loss_func=DPOLoss())
    own.dls.n_inp = 1
    assert own.validate()[0] == pytest.approx(DPOLoss()(chat_model()(**inputs).logits, labels, given).item())

    odd = learner(
        chat_model(), [({name: value[:1] for name, value in inputs.items()}, labels[:1])], loss_func=DPOLoss()
    )
    with pytest.raises(ValueError, match="batches of pairs of rows"):
        odd.fit(1)


def test_predictions_are_each_pairs_rewards(capsys):
    model = chat_model(lora=True)
    dls = pair_loaders(valid_pct=0.5, bs=2)
    in_order = dls.valid.new(by_length=False, bs=9).one_batch()
    margins = plain_margins(model, reference_of(model), *in_order).detach()
    learn = dpo_learner(model, dls)
    inputs, rewards, labels, losses = learn.get_preds(with_input=True, with_loss=True)
    assert_same(rewards[:, 0] - rewards[:, 1], margins, atol=1e-5)
    assert_same(losses, -torch.nn.functional.logsigmoid(margins), atol=1e-5)
    assert torch.equal(labels.flatten(0, 1), in_order[1])
    assert torch.equal(inputs["input_ids"].flatten(0, 1), in_order[0]["input_ids"])

    dls.show_batch()
    learn.show_results()
    batch_titles, *_, result_titles, first_result, _ = capsys.readouterr().out.splitlines()
    assert batch_titles.split() == ["prompt", "chosen", "rejected"] == result_titles.split()[:3]
    assert any(first_result.endswith(f"{'chosen' if m > 0 else 'rejected'}, by {abs(m):.3f}") for m in margins)
    Interpretation.from_learner(learn).plot_top_losses(1)
    assert f"rejected, by {-margins.min():.3f}" in capsys.readouterr().out
    assert learn.bs_find(max_bs=3) == 3

    (reply,) = learn.generate(["the cat"])
    learn.export("pairs.pkl")
    with pytest.warns(UserWarning, match="pickle"):
        assert load_learner("pairs.pkl").predict(dict(PAIRS.iloc[0]) | {"prompt": "the cat"})[0] == reply


@pytest.mark.virtual
def test_the_host_waits_for_no_micro_batch():
    def waits(micro_batches):
        batches = batches_in_order(pair_loaders())[:1]
        options = {"micro_batches": micro_batches}
        learn = learner(chat_model(lora=True), batches, loss_func=DPOLoss(), callback=options, valid=[])
        learn.fit(1)
        with vgpu.measure() as run:
            learn.fit(1)
        return sum(run.host_syncs)

    assert waits(3) == waits(1)

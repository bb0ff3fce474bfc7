"""Each rule keeps a shortcut from changing the result."""

import copy
from functools import partial, wraps

import peft
import pytest
import torch
import transformers as hf
from fastai.callback.core import Callback
from hardware import use_devices
from hypothesis import given
from hypothesis import strategies as st
from oracle import (
    VERIFIED,
    Record,
    assert_same,
    assert_trains_like_plain,
    learner,
    plain_logits,
    plain_loss,
    plain_run,
    weights,
)
from room import leave_room
from torch.nn.utils import parametrizations, prune
from zoo import PAD, VOCAB, batch, batches, tiny, tiny_config, with_shared_keys

from blurr_mp.planning.choices import Choices
from blurr_mp.planning.schedules.policy import SchedulePolicy
from blurr_mp.step.batches import Batch
from blurr_mp.step.cutting import RowLength
from blurr_mp.step.masks import mirrored
from blurr_mp.step.padding import ready_to_trim


def trains_like_plain(model, data, **options):
    return assert_trains_like_plain(model, data, device_map=use_devices(2), callback=options, valid=[])


def trains_like_a_twin(make, data_for=batches, policy=None, **options):
    """For a model that cannot be copied: `make` builds it twice."""
    plain, model, steps = make(), make(), []
    data, optimizer = data_for(model), torch.optim.SGD(plain.parameters(), 0.1)
    for inputs, targets in data:
        steps.append(loss := plain_loss(plain, inputs, targets))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    learn = learner(model, data, use_devices(2), cbs=[Record], callback=options, valid=[])
    if policy:
        learn.model_parallel._driver.engine.choices = Choices(micro_batches=6, policy=policy)
    learn.fit(1)
    assert_same([loss for loss, _ in learn.record.steps], [loss.item() for loss in steps])
    assert_same(weights(model), weights(plain))
    return learn


def forbid(logits):
    return logits.index_fill(-1, torch.arange(3, 30, device=logits.device), -30.0)


class ForbidsInPlace(hf.LlamaForCausalLM):
    def forward(self, *args, **kwargs):
        output = super().forward(*args, **kwargs)
        if self.training:
            output.logits[..., 3:30] = -30
        return output


def forbid_in_output(module, args, output):
    output.logits = forbid(output.logits)


def subclassed():
    torch.manual_seed(0)
    return ForbidsInPlace(tiny_config("llama"))


def with_patched_head():
    model = tiny("llama")
    model.lm_head.forward = wraps(torch.nn.Linear.forward)(lambda x, call=model.lm_head.forward: forbid(call(x)))
    return model


def with_hook_on_model():
    model = tiny("llama")
    model.register_forward_hook(forbid_in_output)
    return model


def with_hook_around_head():
    model = tiny("bert")
    model.cls.register_forward_hook(lambda module, args, output: forbid(output))
    return model


def with_pruned_head():
    model = tiny("llama")
    prune.l1_unstructured(model.lm_head, "weight", 0.5)
    return model


def lora(family="llama", **settings):
    torch.manual_seed(0)
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False, **settings
    )
    return peft.get_peft_model(tiny(family), config)


def with_hook_on_peft():
    model = lora()
    model.register_forward_hook(forbid_in_output)
    return model


@pytest.mark.parametrize(
    "make",
    [subclassed, with_patched_head, with_hook_on_model, with_hook_around_head, with_pruned_head, with_hook_on_peft],
)
def test_the_head_runs_for_whatever_reads_its_logits(make):
    plan = trains_like_a_twin(make).model_parallel.plan
    assert plan.micro_batches > 1 and "Fusing the head with the loss is off, because" in str(plan)


def test_a_hook_on_the_learners_model_sees_the_whole_batch():
    model = tiny("llama")
    data = batches(model)
    expected, _ = plain_run(with_hook_on_model(), data)
    learn = learner(model, data, use_devices(2), cbs=[Record], valid=[])
    learn.model.register_forward_hook(lambda module, args, logits: forbid(logits))
    learn.fit(1)
    assert_same(learn.record.steps, expected)


@pytest.mark.parametrize(
    "change",
    [partial(prune.l1_unstructured, name="weight", amount=0.5), parametrizations.weight_norm],
    ids=["pruned", "parametrized"],
)
def test_a_computed_weight_gets_its_gradient_when_others_are_deferred(change):
    def make():
        model = tiny("llama")
        change(model.model.layers[3].mlp.down_proj)
        model(torch.ones(1, 2, dtype=torch.long))
        return model

    trains_like_a_twin(make, policy=SchedulePolicy(backlog=4))


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_hook_on_a_weight_sees_the_whole_batchs_gradient(family):
    def make():
        model = tiny(family)
        for param in model.parameters():
            param.register_hook(lambda grad: grad.clamp(-1e-3, 1e-3))
        return model

    assert trains_like_a_twin(make).model_parallel.plan.micro_batches > 1


def invoked(model):
    data = batches(model)
    for inputs, targets in data:
        inputs["input_ids"][:, 1] = targets[:, 1] = 7
    return data


def test_activated_lora_trains():
    make = partial(lora, alora_invocation_tokens=[7])
    learn = trains_like_a_twin(make, invoked)
    assert not torch.equal(
        *(torch.cat([w.flatten() for w in weights(m).values()]) for m in (learn.model.hf_model, make()))
    )
    with pytest.raises(
        ValueError, match=r"checkpointing=True.*cannot be recomputed.*peft sets these adapters up again"
    ):
        trains_like_a_twin(make, invoked, checkpointing=True)


def test_dynamic_rotary_positions_follow_the_whole_batch():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    model = tiny("llama", rope_parameters=rope, max_position_embeddings=4, initializer_range=0.3)
    inputs, targets = batch(model, (3, 14, 4, 9))
    inputs["position_ids"] = (inputs["attention_mask"].cumsum(1) - 1).clamp(min=0)
    trains_like_plain(copy.deepcopy(model), [(inputs, targets)])
    with pytest.raises(ValueError, match=r"micro_batches=2.*cannot be split.*rotary"):
        trains_like_plain(model, [(inputs, targets)], micro_batches=2)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_padding_on_both_sides(family):
    model = tiny(family, attn_implementation="eager")
    inputs, targets = batch(model, (9, 4, 14, 3))
    for row in (0, 1, 3):
        for tensor in (*inputs.values(), targets):
            tensor[row] = tensor[row].roll(2)
    trains_like_plain(model, [(inputs, targets)])


@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("mobilebert", {"embedding_size": 16, "intra_bottleneck_size": 16, "num_feedforward_networks": 1}),
        ("convbert", {"embedding_size": 32}),
        ("nystromformer", {"num_landmarks": 64, "segment_means_seq_len": 64}),
    ],
)
def test_an_encoder_that_feels_its_padding(family, sizes):
    common = {"vocab_size": VOCAB, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    quiet = {
        "hidden_dropout_prob": 0.0,
        "attention_probs_dropout_prob": 0.0,
        "intermediate_size": 16,
        "pad_token_id": PAD,
    }
    model = hf.AutoModelForMaskedLM.from_config(hf.AutoConfig.for_model(family, **common, **quiet, **sizes))
    torch.nn.init.normal_(model.get_input_embeddings().weight[PAD])
    trains_like_plain(model, batches(model)[:1])


def test_a_classifier_without_a_pad_id_is_refused_however_it_is_cut():
    model = tiny("gpt2", labels=3, pad_token_id=None)
    with pytest.raises(ValueError, match=r"GPT2ForSequenceClassification.*Set hf_model.config.pad_token_id"):
        learner(model, batches(model), use_devices(2), callback={"micro_batches": 6}).fit(1)


def llava():
    vision = hf.CLIPVisionConfig(
        hidden_size=16, intermediate_size=16, num_hidden_layers=2, num_attention_heads=2, image_size=4, patch_size=4
    )
    torch.manual_seed(0)
    config = hf.LlavaConfig(vision_config=vision, text_config=tiny_config("llama"), image_token_index=1)
    config.vocab_size = VOCAB
    return hf.LlavaForConditionalGeneration(config)


@pytest.mark.parametrize("counts", [(2, 0, 1, 1), (1, 0, 0, 1), (1, 1, 1, 1)], ids=str)
def test_images_stay_with_their_rows(counts):
    model = llava()
    inputs, targets = batch(model, (9, 4, 12, 7))
    for row, count in enumerate(counts):
        inputs["input_ids"][row, 1 : 1 + count] = 1
    inputs["pixel_values"] = torch.randn(sum(counts), 3, 4, 4)
    learn = assert_trains_like_plain(model, [(inputs, targets)], device_map=use_devices(2), valid=[], callback=VERIFIED)
    assert (learn.model_parallel.plan.micro_batches > 1) == (set(counts) == {1})


class TakesOffsets(hf.LlamaForCausalLM):
    def forward(self, offsets=None, **kwargs):
        output = super().forward(**kwargs)
        if offsets is not None:
            output.logits = output.logits * offsets[:, None, None].to(output.logits.device)
        return output


@pytest.mark.parametrize(("options", "is_cut"), [({}, False), ({"micro_batches": 2}, True)])
def test_an_unknown_input_is_cut_only_on_request(options, is_cut):
    model = TakesOffsets(tiny_config("llama"))
    inputs, targets = batch(model)
    learn = trains_like_plain(model, [(inputs | {"offsets": torch.rand(6)}, targets)], **options)
    assert (learn.model_parallel.plan.micro_batches > 1) == is_cut


@pytest.mark.virtual
def test_a_job_that_does_not_fit_says_which_shortcuts_it_lacked():
    model = with_hook_on_model()
    learn = learner(model, [batch(model, [60] * 8)], use_devices(2), callback={"micro_batches": 1})
    leave_room(100_000)
    with pytest.raises(
        torch.OutOfMemoryError, match="Fusing the head with the loss is off, because the model has a hook"
    ):
        learn.fit(1)


def test_mean_pooling_finds_the_mask_on_another_device():
    config = hf.ModernBertConfig(
        vocab_size=VOCAB, hidden_size=32, intermediate_size=16, num_hidden_layers=2, num_attention_heads=2,
        pad_token_id=PAD, classifier_pooling="mean", num_labels=3,
    )  # fmt: skip
    model = hf.ModernBertForSequenceClassification(config)
    data, (first, second) = batches(model)[:1], use_devices(2)
    learn = assert_trains_like_plain(model, data, device_map={first: [0], second: [1]})
    logits = learn.model(data[0][0]).cpu()
    assert_same(logits, plain_logits(model.cpu(), *data[0]))


@pytest.mark.parametrize("checkpointing", [False, True])
def test_keys_and_values_that_blocks_share_cross_devices(checkpointing):
    model, (first, second) = with_shared_keys(), use_devices(2)
    options = {"checkpointing": checkpointing, "micro_batches": 3}
    assert_trains_like_plain(model, batches(model)[:1], device_map={first: [0, 1], second: [2, 3]}, callback=options)


def test_a_thawed_base_weight_trains_beside_lora():
    model = lora()
    model.get_base_model().model.norm.weight.requires_grad_()
    trains_like_plain(model, batches(model))


def test_a_weight_that_is_thawed_too_late_is_named():
    model = lora()
    learn = learner(model, batches(model), use_devices(2), valid=[])
    learn.create_opt()
    model.get_base_model().model.norm.weight.requires_grad_()
    with pytest.warns(UserWarning, match=r"model\.norm\.weight, so they will not train\. Call learn\.create_opt"):
        learn.fit(1)


def test_a_hook_that_is_added_during_a_fit_is_heeded():
    model, plain = tiny("llama"), tiny("llama")
    data = batches(model)[:2]
    first, trained = plain_run(plain, data[:1])
    trained.register_forward_hook(forbid_in_output)
    second, _ = plain_run(trained, data[1:])
    add = Callback(after_step=lambda cb: cb.iter or model.register_forward_hook(forbid_in_output))
    learn = learner(model, data, use_devices(2), cbs=[Record, add], valid=[])
    learn.fit(1)
    assert_same(learn.record.steps, first + second)


@pytest.mark.parametrize("write", [lambda mask: mask.fill_(1), lambda mask: mask.unsqueeze(0).fill_(1)])
def test_a_mask_that_is_written_to_answers_for_itself(write):
    host = torch.tensor([[1, 0]])
    mask = mirrored(host.to(use_devices(1)[0]), host)
    view = mask.view(-1)
    write(mask)
    assert mask.all() and view.tolist() == [1, 1]


@given(
    st.lists(st.lists(st.booleans(), min_size=20, max_size=20), min_size=1, max_size=5),
    st.booleans(),
    st.integers(0, 40),
)
def test_trimming_and_widening_touch_only_the_padding_after_a_row(masks, is_sorted, widest):
    mask = torch.tensor([sorted(row, reverse=True) if is_sorted else row for row in masks])
    ids = torch.arange(1, 21) * mask
    whole = Batch(
        {"input_ids": ids, "attention_mask": mask.long()}, (ids.masked_fill(~mask, -100),), tuple(range(len(ids))), True
    )
    ready = ready_to_trim(whole, 0, RowLength(widest))
    for row, tokens in enumerate(mask.tolist()):
        piece = ready.take([row])
        assert piece.inputs["input_ids"].sum() == ids[row].sum() and piece.inputs["attention_mask"].sum() == sum(tokens)
        assert (piece.targets[0] != -100).sum() == sum(tokens)
        if tokens != sorted(tokens, reverse=True) or not any(tokens):
            assert piece.sizes.length == 20
        else:
            assert sum(tokens) <= piece.sizes.length <= min(max(widest, 20), sum(tokens) * 9 / 8)


def test_an_embedding_that_scales_its_gradient_by_frequency():
    model = tiny("llama")
    model.get_input_embeddings().scale_grad_by_freq = True
    trains_like_plain(model, batches(model))

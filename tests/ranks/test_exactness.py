"""The auxiliary loss, accumulation, the shortcuts' rules and `verify`, in every kind of layout."""

import warnings
from unittest import mock

import peft
import pytest
import torch.distributed as dist
from fastai.callback.core import Callback
from fastai.callback.training import GradientAccumulation
from mixtures import ROUTERS_LOSS, adapted, mixture
from oracle import VERIFIED, assert_same, joined, learner, own_loss, plain_loss, plain_run
from spreading import (
    BASIC,
    DP,
    INTERLEAVED,
    OVERLAP,
    PP,
    SHARD,
    TP,
    StepLosses,
    assert_weights,
    layout_name,
    layouts,
    spread,
)
from zoo import batch, batches, tiny, with_router_loss, with_shared_keys

from blurr_mp.engines.ranks.partition import Partition
from blurr_mp.engines.ranks.stages import Stage

pytestmark = pytest.mark.on_ranks


def assert_trains_exactly(model, make_learner, data=None, loss=plain_loss, cbs=()):
    data = data or batches(model)
    steps, trained = plain_run(model, data, loss=loss)
    learn = make_learner(model, data, cbs=[StepLosses, *cbs], valid=data[:1])
    learn.fit(1)
    assert_same(learn.step_losses.seen, [value for value, _ in steps])
    assert_same(learn.final_record[1], loss(trained.eval(), *data[0]).item())
    assert_weights(learn, trained, atol=1e-5)
    return learn


def in_layout(layout):
    return lambda model, data, **kwargs: spread(model, data, layout, **kwargs)


def with_options(**options):
    return lambda model, data, **kwargs: learner(model, data, callback={"timeout": 60} | VERIFIED | options, **kwargs)


@pytest.mark.thinned(3)
@layouts(DP, SHARD, PP, INTERLEAVED | {"checkpointing": True}, SHARD | PP)
def test_the_routers_loss_is_the_whole_batchs(layout):
    assert_trains_exactly(with_router_loss(), in_layout(layout), loss=own_loss)


@pytest.mark.thinned
@pytest.mark.virtual_too
@layouts(OVERLAP)
def test_the_routers_loss_with_sliced_attention(layout):
    assert_trains_exactly(with_router_loss(), in_layout(layout | VERIFIED), loss=own_loss)


@pytest.mark.parametrize(
    "layout",
    [SHARD, *(pytest.param(layout, marks=pytest.mark.sweep) for layout in (DP, PP | {"checkpointing": True}, TP))],
    ids=layout_name,
)
def test_lora_on_the_routers_and_the_experts(layout):
    model = adapted(mixture("qwen3_moe", **ROUTERS_LOSS), "all-linear")
    assert_trains_exactly(model, in_layout(layout), loss=own_loss)


@layouts(DP, PP)
def test_the_routers_loss_with_a_callback_between_the_passes(layout):
    def halve(cb):
        cb.learn.loss_grad = cb.loss_grad / 2

    model = with_router_loss()
    data = batches(model)
    _, trained = plain_run(model, data, lr=0.05, loss=own_loss)
    learn = spread(model, data, layout, cbs=[Callback(after_loss=halve)], valid=[])
    learn.fit(1)
    assert_weights(learn, trained, atol=1e-5)


@pytest.mark.thinned(2)
@layouts(*BASIC)
def test_accumulated_batches_count_by_their_targets(layout):
    model = tiny("gpt2")
    data = [
        batch(model, lengths, seed) for seed, lengths in enumerate([(3, 5), (40, 31), (2, 2), (9, 22, 4), (30, 4, 6)])
    ]
    _, trained = plain_run(model, [joined(data[:3]), joined(data[3:])])
    learn = spread(model, data, layout, cbs=[GradientAccumulation(6)], valid=[])
    learn.fit(1)
    assert_weights(learn, trained, atol=1e-5)


@layouts(DP, PP)
def test_activated_lora(layout):
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"], alora_invocation_tokens=[7])
    model = peft.get_peft_model(tiny("llama"), config)
    data = batches(model)
    for inputs, targets in data:
        inputs["input_ids"][:, 1] = targets[:, 1] = 7
    assert_trains_exactly(model, in_layout(layout), data)


def with_dynamic_positions():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    model = tiny("llama", rope_parameters=rope, max_position_embeddings=4, initializer_range=0.3)
    inputs, targets = batch(model, (3, 14, 4, 9))
    return model, [(inputs | {"position_ids": (inputs["attention_mask"].cumsum(1) - 1).clamp(min=0)}, targets)]


@pytest.mark.on_ranks(2)
def test_a_batch_that_cannot_be_cut_gets_a_layout_without_replicas():
    model, data = with_dynamic_positions()
    plan = assert_trains_exactly(model, with_options(), data).model_parallel.plan
    assert plan.layout["dp"] == plan.micro_batches == 1
    with pytest.raises(ValueError, match=r"dp=2, but the batch cannot be split.*rotary"):
        with_options(dp=2)(*with_dynamic_positions()).fit(1)


def hooked(hook):
    model = tiny("llama")
    model.model.layers[1].register_forward_hook(lambda module, args, output: hook(output))
    return model


@pytest.mark.thinned(1)
@pytest.mark.virtual_too
@layouts(SHARD, OVERLAP)
def test_verify_turns_a_faulty_shortcut_off_on_all_ranks(layout):
    model = hooked(lambda output: output * output.shape[1] ** 0.5)
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert_trains_exactly(model, in_layout(layout | VERIFIED))
    said = [str(warning.message) for warning in caught if " is off," in str(warning.message)]
    assert [message.partition(" is off")[0] for message in said] == (
        ["Trimming padding"] if dist.get_rank() == 0 else []
    )


@layouts(PP)
def test_verify_tries_training_mode_when_a_validation_comes_first(layout):
    model = tiny("llama")
    model.model.layers[1].register_forward_hook(lambda block, _, out: out * out.shape[1] if block.training else out)
    learn = spread(model, batches(model), layout | VERIFIED)
    with warnings.catch_warnings(action="ignore"):
        learn.validate()
    assert [bar.shortcut.name for bar in learn.model_parallel._driver.verifier.faults] == ["TRIMMING"]


@pytest.mark.on_ranks(2)
def test_verify_leaves_a_pipeline_one_micro_batch_and_refuses_replicas():
    def mixing():
        return hooked(lambda output: output * len(output) ** 0.5)

    with warnings.catch_warnings(action="ignore"):
        assert assert_trains_exactly(mixing(), with_options(pp=2)).model_parallel.plan.micro_batches == 1
    model = mixing()
    with pytest.raises(ValueError, match=r"dp=2, but the batch cannot be split, because in a trial"):
        with_options(dp=2)(model, batches(model)).fit(1)


@pytest.mark.on_ranks(2)
def test_verify_refuses_a_stage_that_differs_from_the_unsplit_model():
    received = Stage._received
    model = tiny("gpt2")
    with (
        mock.patch.object(Stage, "_received", lambda *args, **kwargs: 1.1 * received(*args, **kwargs)),
        pytest.raises(ValueError, match=r"GPT2LMHeadModel cannot be run exactly as .*pp=2.*changed the"),
    ):
        spread(model, batches(model), PP | VERIFIED).fit(1)


@pytest.mark.on_ranks(2)
def test_verify_notices_copies_of_a_weight_that_would_drift_apart():
    model = tiny("gpt2")
    learn = spread(model, batches(model), PP | VERIFIED, valid=[])
    learn.fit(1)
    learn.freeze()  # This is verified anew, and now no unsplit model is left to compare with.
    with (
        mock.patch.object(Partition, "summing_groups", lambda *_: []),
        pytest.raises(ValueError, match=r"gradient of transformer\.wte\.weight from one rank to another"),
    ):
        learn.fit(1)


@pytest.mark.on_ranks(2)
def test_blocks_that_read_more_than_the_block_before_are_not_made_stages():
    model = with_shared_keys()
    with pytest.raises(ValueError, match=r"Gemma4ForCausalLM cannot be run with pp=2: its blocks read"):
        with_options(pp=2, verify=False)(model, batches(model)).fit(1)


@layouts(PP, TP)
def test_verify_leaves_dropout_as_it_was(layout):
    def losses(verify):
        model = tiny("gpt2", dropout=0.3)
        learn = spread(model, batches(model), layout | {"verify": verify}, cbs=[StepLosses], valid=[])
        learn.fit(1)
        return learn.step_losses.seen

    assert losses(True) == losses(False)


@layouts(SHARD, PP)
def test_validating_from_a_callback(layout):
    validate = Callback(after_step=lambda cb: cb.learn.validate())
    assert_trains_exactly(tiny("gpt2"), in_layout(layout), cbs=[validate])


@pytest.mark.thinned(1)
@layouts(PP, SHARD | PP)
def test_a_trial_in_the_middle_of_an_accumulation_keeps_its_gradients(layout):
    model = tiny("gpt2")
    data = [batch(model, (6,)), batch(model, (9, 4, 12, 7))]  # Only the second batch can be cut.
    _, trained = plain_run(model, [joined(data)])
    learn = learner(model, data, cbs=[GradientAccumulation(5)], callback=layout | VERIFIED, valid=[])
    learn.fit(1)
    assert_weights(learn, trained, atol=1e-5)

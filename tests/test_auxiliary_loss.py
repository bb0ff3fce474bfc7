"""`LMLoss` is transformers' own loss on the whole batch, auxiliary term included."""

import copy

import pytest
import torch
import transformers as hf
from fastai.callback.core import Callback
from hardware import use_devices
from oracle import VERIFIED, assert_same, assert_trains_like_plain, learner, own_loss, plain_loss
from zoo import PAD, VOCAB, batches, tiny, with_router_loss

from blurr_mp.all import LMLoss, TokenPerplexity


def trains_like_transformers(model, options=None, count=3, **kwargs):
    kwargs = {"device_map": use_devices(2), "callback": options} | kwargs
    return assert_trains_like_plain(model, batches(model)[:count], loss=own_loss, **kwargs)


@pytest.mark.parametrize("options", [{}, {"micro_batches": 1}, {"checkpointing": True}], ids=str)
def test_the_routers_loss_is_the_whole_batchs(options):
    model = with_router_loss()
    inputs, targets = batches(model)[0]
    assert own_loss(model, inputs, targets) - plain_loss(model, inputs, targets) > 0.5
    learn = trains_like_transformers(model, options)
    assert (learn.model_parallel.plan.micro_batches > 1) == ("micro_batches" not in options)


def test_under_transformers_own_checkpointing():
    model = with_router_loss()
    model.gradient_checkpointing_enable()
    trains_like_transformers(model)


def test_with_a_callback_between_the_passes():
    trains_like_transformers(with_router_loss(), cbs=[Callback(after_loss=lambda cb: None)])


def test_asked_for_by_the_batch():
    model = tiny("mixtral", router_aux_loss_coef=0.5)
    data = [(inputs | {"output_router_logits": True}, targets) for inputs, targets in batches(model)]
    assert_trains_like_plain(model, data, loss=own_loss, device_map=use_devices(2), callback=VERIFIED)


def test_validation_includes_it_and_perplexity_does_not():
    model = with_router_loss().eval()
    data = batches(model)[:1]
    expected = [own_loss(model, *data[0]).item(), plain_loss(model, *data[0]).exp().item()]
    assert_same(list(learner(model, data, use_devices(2), metrics=[TokenPerplexity()]).validate()), expected)


def test_another_loss_goes_without_it():
    model = with_router_loss()

    def loss(logits, labels):
        return LMLoss(shift=True)(logits, labels)

    assert_trains_like_plain(model, batches(model), device_map=use_devices(2), loss_func=loss)


def test_a_hook_on_the_model_finds_it_in_the_output():
    model, seen = with_router_loss(), []
    model.register_forward_hook(lambda module, args, output: seen.append(output.aux_loss.item()))
    trains_like_transformers(model, valid=[])
    assert_same(seen[3:], seen[:3])  # The first three calls are the plain copy's.


def switch():
    sizes = {"d_model": 16, "d_kv": 4, "d_ff": 16, "num_layers": 2, "num_decoder_layers": 2, "num_heads": 2}
    experts = {"num_experts": 2, "num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1}
    routers = {"router_jitter_noise": 0.0, "router_aux_loss_coef": 0.5, "output_router_logits": True}
    tokens = {"vocab_size": VOCAB, "decoder_start_token_id": PAD}
    config = hf.SwitchTransformersConfig(dropout_rate=0.0, **sizes, **experts, **routers, **tokens)
    return hf.SwitchTransformersForConditionalGeneration(config)


def bamba():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2}
    layers = {"num_hidden_layers": 2, "attn_layer_indices": [0, 1], "mamba_n_heads": 2}
    return hf.BambaForCausalLM(hf.BambaConfig(vocab_size=VOCAB, z_loss_coefficient=0.1, **sizes, **layers))


@pytest.mark.parametrize("make", [switch, bamba])
def test_an_auxiliary_loss_of_another_kind_comes_from_the_model(make):
    torch.manual_seed(0)
    model = make()
    plan = trains_like_transformers(copy.deepcopy(model), count=2).model_parallel.plan
    assert plan.micro_batches == 1 and "auxiliary loss of its own kind" in str(plan)
    with pytest.raises(ValueError, match=f"micro_batches=2.*{type(model).__name__} has an auxiliary loss"):
        trains_like_transformers(model, {"micro_batches": 2})

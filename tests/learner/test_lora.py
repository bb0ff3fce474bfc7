"""LoRA through peft."""

import pytest
import torch
from oracle import (
    Record,
    assert_same,
    assert_trains_like_plain,
    devices_of,
    learner,
    plain_logits,
    plain_loss,
    plain_run,
    weights,
)
from zoo import batches, tiny

from blurr_mp.all import FusedAdamW, deparallelize

peft = pytest.importorskip("peft")


def adapted(base, **options):
    return peft.get_peft_model(base, peft.LoraConfig(r=2, init_lora_weights=False, **options))


def trainable(model):
    return {name for name, param in model.named_parameters() if param.requires_grad}


@pytest.mark.thinned(2)
@pytest.mark.parametrize("family", ["gpt2", "llama", "t5"])
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_gradients_also_under_transformers_checkpointing(family, reentrant):
    model = adapted(tiny(family))
    data = batches(model)
    expected, trained = plain_run(model, data)
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    learn = learner(model, data, callback={"micro_batches": 3}, cbs=[Record])
    learn.fit(1)
    assert learn.model_parallel.plan.micro_batches == 3
    assert_same(learn.record.steps, expected, atol=1e-5)
    assert_same(weights(model), weights(trained))
    assert all(len(devices_of(module)) == 1 for module in model.modules() if hasattr(module, "lora_A"))


@pytest.mark.parametrize("labels", [None, 3])
def test_the_base_never_thaws_and_adapters_open_in_plain_peft(labels):
    model = adapted(tiny("gpt2", labels), task_type="SEQ_CLS" if labels else "CAUSAL_LM")
    data, adapters = batches(model), trainable(model)
    learn = assert_trains_like_plain(model, data)
    learn.freeze()
    assert set() < trainable(model) < adapters
    learn.unfreeze()
    assert trainable(model) == adapters
    learn.load(learn.save("lora").stem).save_pretrained("adapters")
    reloaded = peft.PeftModel.from_pretrained(tiny("gpt2", labels), "adapters", torch_device="cpu")
    assert_same(plain_logits(reloaded, *data[0]), plain_logits(deparallelize(model).eval(), *data[0]))


@pytest.mark.parametrize("autocasts", [False, True])
def test_a_frozen_bf16_base_stays_bf16(autocasts):
    model = adapted(tiny("llama").bfloat16())
    data, before = batches(model), weights(model)
    expected = plain_loss(model, *data[0]).item()
    learn = learner(model, data, opt_func=FusedAdamW, lr=1e-5)
    (learn.to_bf16() if autocasts else learn).fit(1)
    assert learn.recorder.losses[0].item() == pytest.approx(expected, rel=0.01)
    for name, weight in weights(model).items():
        assert weight.dtype == (torch.float32 if "lora" in name else torch.bfloat16)
        assert torch.equal(weight, before[name]) == ("lora" not in name)
    assert learn.model.generate(data[2][0]["input_ids"], max_new_tokens=2).shape == (1, 8)

"""Adapters are merged under every layout, and training goes on."""

import pytest
from oracle import assert_same, plain_logits, plain_run
from spreading import DP, PP, SHARD, TP, assert_weights, layouts, spread
from zoo import batches, tiny

peft = pytest.importorskip("peft")


@pytest.mark.on_ranks
@layouts(DP, SHARD, PP, TP)
def test_the_merged_model_has_the_logits_of_plain_training(layout):
    targets = ["c_attn", "c_proj", "c_fc", "wte"]
    config = peft.LoraConfig(r=2, target_modules=targets, modules_to_save=["ln_f"], init_lora_weights=False)
    model = peft.get_peft_model(tiny("gpt2"), config)
    data = batches(model)[:1]
    _, once = plain_run(model, data)
    _, twice = plain_run(once, data)
    learn = spread(model, data, layout)
    learn.fit(1)
    merged = type(model.get_base_model()).from_pretrained(learn.save_pretrained("merged", merge=True))
    assert_same(plain_logits(merged, *data[0]), plain_logits(once.eval(), *data[0]), atol=2e-5)
    learn.fit(1)
    assert_weights(learn, twice)

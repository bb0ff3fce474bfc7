"""A model that is spread over ranks is called, generates, and serves a second `Learner`."""

import pytest
import torch
from oracle import assert_same, plain_logits, plain_run
from spreading import DP, PP, SHARD, TP, assert_weights, layouts, spread
from zoo import batch, batches, tiny

pytestmark = pytest.mark.on_ranks


@pytest.mark.thinned
@layouts(DP, SHARD, TP)
@pytest.mark.parametrize("family", ["gpt2", "t5"])
def test_generate(family, layout):
    model = tiny(family)
    data, prompts = batches(model), batch(model, left=family != "t5")[0]
    _, trained = plain_run(model, data)
    learn = spread(model, data, layout)
    learn.fit(1)
    for options in ({"max_new_tokens": 5}, {"max_new_tokens": 4, "num_beams": 2}):
        found = learn.model.eval().generate(**prompts, **options)
        assert torch.equal(found.cpu(), trained.eval().generate(**prompts, **options))


@pytest.mark.thinned
@layouts(PP)
@pytest.mark.parametrize("family", ["gpt2", "t5"])
def test_a_pipeline_refuses_to_generate(family, layout):
    model = tiny(family)
    learn = spread(model, batches(model), layout)
    learn.fit(1)
    with pytest.raises(ValueError, match="save_pretrained"):
        learn.model.eval().generate(**batch(model)[0])


@pytest.mark.thinned
@layouts(SHARD, PP, TP)
@pytest.mark.virtual_too
def test_the_spread_model_is_used_again(layout):
    model = tiny("t5")
    data = batches(model)
    inputs, targets = data[0]
    expected = plain_logits(model.eval(), inputs, targets)
    _, trained = plain_run(model, data)
    first = spread(model, [], layout, valid=data)
    first.validate()
    assert_same(first.model(inputs | {"labels": targets}).cpu(), expected, atol=1e-5)
    with pytest.raises(ValueError, match="only a part"):
        model.save_pretrained("broken")
    second = spread(model, data, layout)
    second.fit(1)
    assert_weights(second, trained, atol=1e-5)

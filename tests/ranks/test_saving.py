"""A checkpoint of one layout resumes in any other, and a failure to save or load reaches every rank."""

from pathlib import Path
from unittest import mock

import pytest
from fastai.optimizer import Adam
from hardware import use_devices
from oracle import assert_same, learner, weights
from spreading import DP, PP, SHARD, TP, assert_weights, layouts, spread, whole_weights, world_size
from zoo import batches, tiny

from blurr_mp.all import FusedAdamW


def resume_in_turn(family, turns, options):
    """Train an epoch in each layout, from the checkpoint of the one before, and compare with an unbroken run."""
    data = batches(tiny(family))
    unbroken = spread(tiny(family), data, turns[0], **options)
    unbroken.fit(len(turns))
    for epoch, layout in enumerate(turns):
        learn = spread(tiny(family, seed=epoch), data, layout, **options)
        if epoch:
            learn.load("resumed")
        learn.fit(1)
        learn.save("resumed")
    assert_same(whole_weights(learn), whole_weights(unbroken), atol=3e-4)
    loaded = type(tiny(family)).from_pretrained(learn.save_pretrained("folder"))
    assert_weights(learn, loaded, rtol=0, atol=0)


@pytest.mark.thinned(1)
@pytest.mark.parametrize(
    ("family", "turns", "opt_func"),
    [
        pytest.param("gpt2", [TP, PP, SHARD, DP, TP], FusedAdamW, id="gpt2"),
        pytest.param("gpt_neox", [PP, SHARD, TP], Adam, id="gpt_neox", marks=pytest.mark.sweep),
        pytest.param("t5", [SHARD | TP, DP | PP, PP | TP], FusedAdamW, id="t5"),
    ],
)
def test_other_layouts_and_then_one_process_resume(pool, family, turns, opt_func):
    data, options = batches(tiny(family)), {"opt_func": opt_func, "lr": 0.01}
    pool.run(world_size(turns[0]), resume_in_turn, family=family, turns=turns, options=options)
    unbroken = learner(tiny(family), data, ["cpu"], **options)
    unbroken.fit(len(turns) + 1)
    resumed = learner(tiny(family, seed=9), data, use_devices(2), **options)
    resumed.load("resumed").fit(1)
    assert_same(weights(resumed.model.hf_model), weights(unbroken.model.hf_model), atol=2e-3)


@pytest.mark.on_ranks
@layouts(PP)
def test_failures_to_save_and_load_are_shared(layout):
    model = tiny("gpt2")
    learn = spread(model, batches(model), layout)
    learn.fit(1)
    earlier = learn.save("kept").read_bytes()
    learn.fit(1)
    full_disk = mock.patch("torch.save", side_effect=OSError("No space left on device"))
    with full_disk, pytest.raises(OSError, match="space"):
        learn.save("kept")
    assert Path("models/kept.pth").read_bytes() == earlier
    with pytest.raises(ValueError, match="does not match"):
        spread(tiny("llama"), batches(model), layout).load("kept")
    learn.fit(1)

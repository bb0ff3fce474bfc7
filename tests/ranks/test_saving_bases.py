"""A base has the same fingerprints in every layout, and a quantized one is saved and merged from ranks."""

import pytest
import torch
import torch.distributed as dist
import transformers as hf
from oracle import assert_same, learner, plain_run
from spreading import DP, PP, SHARD, TP, spread
from zoo import batches

peft = pytest.importorskip("peft")
from bases import adapted, by_transformers, load_base, logits, save_base  # noqa: E402


def save_in_turn(turns):
    """Each layout takes over from the one before, and the first from one process."""
    data = batches(load_base())[:1]
    for seed, layout in enumerate(turns):
        learn = spread(adapted(load_base(), seed + 1), data, layout)
        learn.load("small", with_opt=False).fit(1)
        learn.save("small", with_base=False)
    other = load_base()
    other.model.layers[1].mlp.down_proj.weight.data[-1, -1] += 1e-6
    with pytest.raises(ValueError, match=r"1 of the 21 weights differ: model.layers.1.mlp.down_proj"):
        spread(adapted(other), data, turns[-1]).load("small")


def test_a_checkpoint_without_its_base_goes_from_layout_to_layout(pool):
    model, turns = adapted(load_base(folder=save_base())), [SHARD, PP, TP]
    data = batches(model)[:1]
    _, trained = plain_run(model, data * len(turns))
    learn = learner(model, data, ["cpu"])
    learn.save("small", with_base=False)
    pool.run(2, save_in_turn, turns=turns)
    assert_same(logits(learn.load("small", with_opt=False).model, data), logits(trained, data), atol=2e-5)


@pytest.mark.thinned(1)
@pytest.mark.on_ranks
@pytest.mark.parametrize(
    ("layout", "kind"),
    [(PP, "nf4"), (DP, "fp4"), pytest.param(PP, "int8", marks=pytest.mark.sweep)],
    ids=["pp2-nf4", "dp2-fp4", "pp2-int8"],
)
def test_a_quantized_model_is_saved_loaded_and_merged(layout, kind):
    pytest.importorskip("bitsandbytes")
    if dist.get_rank() == 0:
        save_base()
        save_base("other", seed=1)
    dist.barrier()

    data, error = batches(plain := adapted(by_transformers(kind)))[:1], 2e-2 if kind == "int8" else 2e-5
    _, once = plain_run(plain, data)
    learn = spread(adapted(load_base(kind)), data, layout)
    learn.save("untrained")
    learn.fit(1)
    assert all("lora_" in name for name in torch.load(learn.save("small"))["model"])
    learn.save("whole", with_base=True)
    merged = hf.AutoModelForCausalLM.from_pretrained(learn.save_pretrained("merged", merge=True))
    tuned = learn.save_pretrained("tuned")
    reopened = peft.PeftModel.from_pretrained(by_transformers(kind), tuned, torch_device="cpu")
    other = spread(adapted(load_base(kind, "other"), 1), data, layout)
    with pytest.raises(ValueError, match="has a different base"):
        other.load("small")
    for model in (merged, reopened, other.load("whole").model):
        assert_same(logits(model, data), logits(once, data), atol=error)
    learn.load("untrained", with_opt=False).fit(1)
    assert_same(logits(learn.model, data), logits(once, data), atol=error)

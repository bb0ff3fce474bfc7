"""Every layout gives the losses, weights and metrics of plain PyTorch on the whole model."""

import warnings

import adapted
import pytest
import torch.distributed as dist
from fastai.distributed import DistributedTrainer
from fastai.metrics import accuracy
from oracle import VERIFIED, assert_same, is_classifier, plain_logits, plain_loss, plain_run
from spreading import BASIC, DP, INTERLEAVED, OVERLAP, PP, SHARD, TP, StepLosses, assert_weights, layouts, spread
from zoo import FAMILIES, batch, batches, tiny

from blurr_mp.all import TokenAccuracy, TokenPerplexity

pytestmark = pytest.mark.on_ranks
MAIN = ("gpt2", "t5", "llama", "gpt_neox")
TWO_AXES = [
    DP | PP,
    SHARD | PP,
    DP | TP,
    SHARD | TP,
    PP | OVERLAP,
    DP | INTERLEAVED,
    SHARD | INTERLEAVED,
    SHARD | OVERLAP,
]


def assert_matches(model, layout):
    """With SGD a step's change of a weight is its gradient, so equal weights mean equal gradients."""
    data, classifies = batches(model), is_classifier(model)
    inputs, targets = data[1]
    if not classifies:
        targets[0, 1] = model.config.vocab_size - 1  # The last token lies at the edge of a rank's slice.
    steps, trained = plain_run(model, data, lr=0.5)
    metrics = [accuracy] if classifies else [TokenAccuracy(), TokenPerplexity()]
    options = layout | VERIFIED if model.config.model_type in ("gpt2", "t5") else layout  # It must raise no alarm.
    learn = spread(model, data, options, cbs=[StepLosses], lr=0.5, valid=[data[1]], metrics=metrics)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".* is off, because|verify could not|.*FSDPRoot")
        learn.fit(1)
    assert_same(learn.step_losses.seen, [loss for loss, _ in steps])
    assert_weights(learn, trained, atol=3e-5)

    loss = plain_loss(trained.eval(), inputs, targets)
    guesses = plain_logits(trained, inputs, targets).argmax(-1)
    if trained.can_generate() and not trained.config.is_encoder_decoder:
        guesses, targets = guesses[:, :-1], targets[:, 1:]
    expected = [loss, (guesses == targets).sum() / (targets != -100).sum(), loss.exp()]
    assert_same(list(learn.final_record[1:]), [value.item() for value in expected[: 1 + len(metrics)]])


@pytest.mark.thinned
@layouts(*BASIC, OVERLAP, INTERLEAVED)
@pytest.mark.parametrize("family", MAIN)
def test_one_axis(family, layout):
    assert_matches(tiny(family), layout)


@pytest.mark.thinned(4)
@layouts(*TWO_AXES)
@pytest.mark.parametrize("family", ["gpt2", "t5"])
def test_two_axes(family, layout):
    assert_matches(tiny(family), layout)


@pytest.mark.thinned(7)
@pytest.mark.virtual
@layouts(*BASIC, OVERLAP, INTERLEAVED, *TWO_AXES)
def test_every_layout_under_nccls_rules(layout):
    assert_matches(tiny("gpt2" if "dp" in layout else "t5"), layout)


@pytest.mark.thinned
@layouts(PP | {"pp": 3}, PP | {"pp": 4}, SHARD | {"dp": 3})
@pytest.mark.parametrize("family", ["gpt2", "t5"])
def test_a_long_axis(family, layout):
    assert_matches(tiny(family), layout)


@pytest.mark.thinned(9)
@layouts(PP)
@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - set(MAIN)))
def test_other_families_in_a_pipeline(family, layout):
    assert_matches(tiny(family), layout)


@layouts(TP)
@pytest.mark.parametrize("family", ["qwen3", "gemma2", "phi", "phi3", "mistral"])
def test_other_families_with_split_tensors(family, layout):
    assert_matches(tiny(family), layout)


@pytest.mark.on_ranks(2)
def test_the_planners_own_layout():
    assert_matches(tiny("gpt2"), {})


@layouts(*BASIC, OVERLAP)
def test_a_classifier(layout):
    assert_matches(tiny("gpt2", labels=3), layout)


@pytest.mark.thinned
@layouts(SHARD, PP, OVERLAP)
@pytest.mark.virtual_too
def test_checkpointing(layout):
    assert_matches(tiny("llama"), layout | {"checkpointing": True})


@layouts(TP, TP | {"tp": 3})
def test_a_vocabulary_that_does_not_divide(layout):
    assert_matches(tiny("gpt2", vocab_size=50257, hidden_size=24, num_attention_heads=6), layout)


def with_lora(model):
    from peft import LoraConfig, get_peft_model

    transposed = model.config.model_type == "gpt2"
    config = LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False, fan_in_fan_out=transposed)
    return get_peft_model(model, config)


@layouts(TP, PP, SHARD)
def test_lora(layout):
    assert_matches(with_lora(tiny("gpt2")), layout)


@layouts(OVERLAP, SHARD | {"checkpointing": True})
def test_lora_over_norms_and_a_gated_mlp_that_are_fused(layout):
    assert_matches(adapted.with_lora(tiny("llama")), layout)


@layouts(TP)
def test_lora_opens_in_peft(layout):
    from peft import PeftModel

    model = with_lora(tiny("llama"))
    data = batches(model)
    _, trained = plain_run(model, data)
    learn = spread(model, data, layout)
    learn.fit(1)
    loaded = PeftModel.from_pretrained(tiny("llama"), learn.save_pretrained("adapter"), torch_device="cpu")
    assert_same(plain_logits(loaded.eval(), *data[0]), plain_logits(trained.eval(), *data[0]), atol=1e-4)


@layouts(PP | {"pp": 3})
def test_only_the_targets_change_length(layout):
    model = tiny("t5", num_layers=3, num_decoder_layers=3)
    inputs, targets = batch(model, [7] * 6)
    data = [(inputs, targets), (inputs, targets[:, :1]), (inputs, targets)]
    _, trained = plain_run(model, data)
    learn = spread(model, data, layout)
    learn.fit(1)
    assert_weights(learn, trained, atol=1e-5)


@layouts(PP)
def test_the_schedule_is_drawn(layout):
    learn = spread(tiny("gpt2"), batches(tiny("gpt2")), layout)
    labels = [label.get_text() for label in learn.model_parallel.plot_schedule().get_yticklabels()]
    assert len(labels) == dist.get_world_size()
    assert all("idle" in label for label in labels)


@pytest.mark.on_ranks(3)
@pytest.mark.parametrize(
    ("family", "layout", "message"),
    [
        pytest.param("gpt2", {"dp": 2}, "needs 2 ranks, and there are 3", id="too_few_ranks"),
        pytest.param("gpt2", {"tp": 3}, r"would work: \[1, 2, 4\]", id="heads_that_do_not_divide"),
        pytest.param("bloom", {"tp": 3}, "BloomForCausalLM cannot be run with tp", id="unsupported_family"),
        pytest.param("gpt2", {"pp": 3, "interleave": 2}, "6 stages for 4 blocks", id="too_many_stages"),
    ],
)
def test_a_layout_is_refused(family, layout, message):
    with pytest.raises(ValueError, match=message):
        spread(tiny(family), [], layout)


@layouts({"dp": 3})
def test_fastais_distributed_trainer_is_refused(layout):
    learn = spread(tiny("gpt2"), batches(tiny("gpt2")), layout)
    with pytest.raises(ValueError, match="distrib_ctx"):
        learn.fit(1, cbs=[DistributedTrainer.__new__(DistributedTrainer)])

"""What a step asks of the host on a real GPU: it seldom waits for a device, and attention meets few new shapes."""

import math
import random

import pytest
from hardware import use_devices, vgpu
from oracle import assert_trains_like_plain, learner
from releases import needs
from zoo import FAMILIES, batch, tiny

from blurr_mp.step.batches import make_batch

PARTS, BLOCKS, EXPERTS = 4, 4, 4
IN_ANY_STEP = 7  # fastai sends the batch's three tensors to the devices, they come back, and the loss is read.
DYNAMIC = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100.0}}
# Each case is a family, changes to its configuration, and the waits that it may have in each micro-batch.
BUDGETS = {family: (family, {}, 0) for family in FAMILIES} | {
    "mixtral": ("mixtral", {}, BLOCKS * (5 * EXPERTS + 1)),  # transformers' loop asks about each expert.
    "grouped experts": ("mixtral", {"experts_implementation": "grouped_mm"}, BLOCKS * 6),  # In fp32, each product does.
    "dynamic rotary": ("llama", DYNAMIC, 2),  # transformers compares the largest position with two limits.
}
# In older releases, these families' own code waits for the device.
IMPROVED = dict.fromkeys(["bloom", "falcon", "gptj"], needs(transformers="5.27.1"))


def waits_in_a_step(model, lengths):
    options = {"micro_batches": PARTS}
    learn = learner(model, [batch(model, lengths)], use_devices(2), callback=options, valid=[])
    learn.fit(1)
    with vgpu.measure() as run:
        learn.fit(1)
    return sum(run.host_syncs), learn.model_parallel.plan


@pytest.mark.thinned(11)
@pytest.mark.virtual
@pytest.mark.parametrize("case", [pytest.param(case, marks=IMPROVED.get(case, ())) for case in BUDGETS])
def test_each_family_keeps_to_its_budget_of_waits(case):
    family, changes, in_a_micro_batch = BUDGETS[case]
    waits, plan = waits_in_a_step(tiny(family, **changes), range(3, 11))
    assert 0 < waits <= IN_ANY_STEP + PARTS * in_a_micro_batch
    assert ("stalls the pipeline" in str(plan)) == (case == "mixtral")


@pytest.mark.virtual
@pytest.mark.parametrize("family", ["gpt2", "llama", "t5"])
def test_full_rows_have_the_same_budget(family):
    waits, _ = waits_in_a_step(tiny(family), [8] * 8)
    assert 0 < waits <= IN_ANY_STEP


def test_an_epoch_has_few_attention_shapes():
    model, draw = tiny("llama", num_hidden_layers=2, max_position_embeddings=2048), random.Random(0)
    epoch = [[min(max(int(draw.lognormvariate(math.log(300), 0.8)), 2), 2048) for _ in range(16)] for _ in range(200)]
    data = [batch(model, lengths) for lengths in epoch]
    learn = learner(model, data, use_devices(2), callback={"micro_batches": 8})
    driver = learn.model_parallel._driver
    driver.preparation.plan_ahead()

    shapes, computed = set(), 0
    for inputs, targets in data:
        whole = make_batch(model, driver.engine.structure, inputs, [targets])
        with driver.preparation.as_in_training():
            scoring, _ = driver.preparation.scoring(whole, scale=1.0)
        sizes = [micro_batch.sizes for micro_batch in driver.engine._micro_batches(whole, scoring)]
        shapes.update(sizes)
        computed += sum(size.rows * size.length for size in sizes)
    assert len(shapes) <= 125  # Trimmed to the token, they would be over a thousand.
    assert computed <= 1.12 * sum(map(sum, epoch))


@pytest.mark.thinned(2)
@pytest.mark.parametrize("family", ["gpt2", "roberta", "t5", "bart"])
def test_a_batch_that_is_padded_to_a_common_length_gives_the_same_result(family):
    model, widths = tiny(family), []
    data = [batch(model, (60, 9, 21)), batch(model, (37, 5, 19), seed=1)]
    embeddings = (model.get_encoder() if model.config.is_encoder_decoder else model).get_input_embeddings()
    embeddings.register_forward_hook(lambda module, args, output: widths.append(output.shape[1]))
    assert_trains_like_plain(model, data, device_map=use_devices(2), callback={"micro_batches": 3}, valid=[])
    assert 40 in widths and 20 in widths

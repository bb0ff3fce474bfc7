"""A transform that is in the list applies in the engine and in the planner, with no other change."""

import pytest
from hardware import use_devices
from oracle import VERIFIED, Record, assert_same, learner, plain_run
from transforms import bent, with_transform
from zoo import batches, tiny

from blurr_mp.model.structure import read_structure
from blurr_mp.model.units import Sizes
from blurr_mp.planning.costs.tracing import trace
from blurr_mp.planning.job import Job
from blurr_mp.planning.speeds import Speeds


@pytest.mark.parametrize("checkpointing", [False, True])
def test_the_engine_applies_it_for_the_step_alone(checkpointing):
    model = tiny("gpt2")
    data = batches(model)
    expected, _ = plain_run(bent(tiny("gpt2")), data)
    learn = learner(model, data, use_devices(2), cbs=[Record], callback={"checkpointing": checkpointing})
    with with_transform():
        learn.fit(1)
    assert_same(learn.record.steps, expected)
    assert not any("forward" in vars(module) for module in model.modules())


def test_verify_refuses_a_transform_that_changes_the_result():
    model = tiny("gpt2")
    with with_transform(), pytest.raises(ValueError, match="cannot be trained exactly"):
        learner(model, batches(model), use_devices(2), callback=VERIFIED).fit(1)


def test_the_planner_counts_it():
    model = tiny("gpt2")
    structure = read_structure(model)
    job = Job.typical(model, structure, Sizes(4, 16))

    def second_block():
        return trace(model, structure, job, Speeds())[structure.block_positions[1]]

    plain = second_block()
    with with_transform():
        transformed = second_block()
    assert transformed.forward.launches == plain.forward.launches + 1
    assert transformed.saved == plain.saved + 4 * 16 * structure.width * 4

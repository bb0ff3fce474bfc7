"""Long passes that are issued in legs. Here the limit is so low that each block is a leg."""

import pytest
from adapted import with_lora
from hardware import use_devices, vgpu
from hypothesis import given
from hypothesis import strategies as st
from oracle import assert_trains_like_plain, learner
from room import allocated, leave_room
from zoo import FAMILIES, batch, batches, tiny

from blurr_mp.engines.one_process import legs
from blurr_mp.engines.one_process.pipeline import Call, Route


@pytest.fixture
def short_legs(monkeypatch):
    monkeypatch.setattr(legs, "_MOST_LAUNCHES", 1)


@pytest.mark.thinned(10)
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("checkpointing", [False, True])
def test_the_result_is_plain_pytorchs(short_legs, family, checkpointing):
    model, options = tiny(family), {"micro_batches": 3, "checkpointing": checkpointing}
    assert_trains_like_plain(model, batches(model), device_map=use_devices(2), callback=options)


@pytest.mark.parametrize(("family", "sizes"), [("gpt2", {"num_hidden_layers": 8}), ("t5", {"num_layers": 4})])
def test_a_map_that_returns_to_its_first_device(short_legs, family, sizes):
    model, (first, second) = tiny(family, **sizes), use_devices(2)
    device_map = {first: [0, 1, 5, 6, 7], second: [2, 3, 4]}
    assert_trains_like_plain(model, batches(model), device_map=device_map, callback={"micro_batches": 3})


@pytest.mark.sweep
@pytest.mark.virtual
def test_weights_and_inputs_that_wait_on_the_host_stay_there(short_legs):
    model = with_lora(tiny("llama", num_hidden_layers=16, max_position_embeddings=1024), r=2, lora_alpha=0.5)
    devices, data, before = use_devices(2), [batch(model, [1024] * 3)] * 2, allocated()
    leave_room(int(3.6 * 2**20))
    options = {"offload_weights": True, "micro_batches": 3}
    learn = assert_trains_like_plain(model, data, device_map=devices, callback=options, valid=[])
    with vgpu.measure(autograd_threads=True) as run:
        learn.fit(1)
    plan = learn.model_parallel.plan
    assert plan.to_dict()["offloaded_inputs"]
    assert all(
        peak - held <= 1.05 * planned
        for peak, held, planned in zip(run.peak_bytes, before, plan.peak_bytes, strict=True)
    )


@pytest.mark.virtual
def test_devices_with_short_queues_stay_busy(monkeypatch):
    model = tiny("llama", num_hidden_layers=16)
    learn = learner(model, [batch(model, [12] * 8)], use_devices(2), callback={"checkpointing": True}, valid=[])
    learn.fit(1)

    def busy_share(most_launches):
        monkeypatch.setattr(legs, "_MOST_LAUNCHES", most_launches)
        with vgpu.measure(vgpu.Hardware(5e8, 5e9, 1.3e9, 2e7, launch_seconds=0, queue_depth=128)) as run:
            learn.fit(1)
        return min(run.busy_share)

    assert busy_share(10**6) < 0.65 and busy_share(100) > 0.8


@given(runs=st.lists(st.tuples(st.lists(st.booleans(), min_size=1, max_size=9), st.integers(1, 12)), min_size=1))
def test_each_leg_has_calls_that_follow_each_other_on_one_device(runs):
    kinds = [(number % 2, is_block) for number, (blocks, _) in enumerate(runs) for is_block in blocks]
    calls = [Call(position, *kind) for position, kind in enumerate(kinds)]
    route = Route.through(calls, [wanted for _, wanted in runs])
    order = [route.segments_of[call.module][0] for call in calls]
    assert order == sorted(order) and set(order) == set(range(len(route.devices)))
    assert [route.devices[leg] for leg in order] == [call.device for call in calls]
    assert list(map(len, route.legs_of)) == [min(wanted, max(sum(blocks), 1)) for blocks, wanted in runs]

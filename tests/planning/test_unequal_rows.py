"""Plans for rows by their real lengths."""

import pytest
import torch
from fastai.callback.core import Callback
from hardware import use_devices, vgpu
from hypothesis import given
from hypothesis import strategies as st
from oracle import assert_trains_like_plain, learner
from room import allocated, leave_room
from zoo import batch, tiny

from blurr_mp.model.structure import read_structure
from blurr_mp.planning.workload import RowsToCut, Shape
from blurr_mp.step.batches import make_batch
from blurr_mp.step.padding import ready_to_trim

pytestmark = pytest.mark.virtual

MOSTLY_SHORT = (20, 256, 31, 12, 64, 40, 9, 25)
ALL_LONG = (250, 256, 240, 256, 230, 256, 256, 244)


def long_llama():
    return tiny("llama", max_position_embeddings=256, intermediate_size=128)


def peaks_of(learn, before):
    with vgpu.measure(autograd_threads=True) as run:
        learn.fit(1)
    return [peak - held for peak, held in zip(run.peak_bytes, before, strict=True)]


@pytest.mark.parametrize("count", [1, 2])
def test_the_plan_is_for_the_heaviest_batch_and_not_for_full_rows(count):
    model, devices = long_llama(), use_devices(count)
    data, before = [batch(model, (30, 17, 22, 90, 8, 14, 40, 11)), batch(model, MOSTLY_SHORT, seed=1)], allocated()
    options = {"micro_batches": 4, "checkpointing": False}
    learn = assert_trains_like_plain(model, data, device_map=devices, callback=options, valid=[])
    plan = learn.model_parallel.plan
    assert "real lengths" in str(plan)
    assert plan.peak_bytes == pytest.approx(peaks_of(learn, before), rel=0.05)

    full = learner(long_llama(), [batch(model, [256] * 8)], devices, callback=options, valid=[])
    full.fit(1)
    assert sum(plan.peak_bytes) < 0.7 * sum(full.model_parallel.plan.peak_bytes)


class Untold:
    """A loader that tells nothing of its batches beforehand."""

    def __init__(self, data):
        self.data = data

    def __iter__(self):
        return iter(self.data)

    def __len__(self):
        return len(self.data)


class Peaks(Callback):
    needs_logits = False

    def before_fit(self):
        self.planned = []

    def after_batch(self):
        self.planned.append(max(self.learn.model_parallel.plan.peak_bytes))


@pytest.mark.parametrize("heavier", [ALL_LONG, (120, 256, 100, 12, 64, 40, 9, 25)], ids=["much", "a little"])
def test_a_batch_that_is_heavier_than_any_before_still_fits(heavier):
    model, devices = long_llama(), use_devices(2)
    data = Untold([batch(model, MOSTLY_SHORT), batch(model, heavier, seed=1), batch(model, (5, 7), seed=2)])
    leave_room(3 * 2**20)
    learn = assert_trains_like_plain(model, data, device_map=devices, cbs=[Peaks], valid=[])
    assert max(learn.peaks.planned) <= 3 * 2**20


@pytest.fixture(scope="module")
def llama():
    model = tiny("llama")
    return model, read_structure(model)


@given(
    lengths=st.lists(st.integers(2, 40), min_size=1, max_size=9),
    count=st.integers(1, 9),
    overhead=st.none() | st.integers(0, 30),
)
def test_the_planner_foresees_each_cut(llama, lengths, count, overhead):
    model, structure = llama
    inputs, targets = batch(model, lengths)
    ready = ready_to_trim(make_batch(model, structure, inputs, (targets,)), model.config.pad_token_id)
    (micro_batches,) = ready.cut(count, 1, overhead)
    assert RowsToCut.of(ready, overhead).cut(count) == tuple(map(Shape.of, micro_batches))
    assert torch.cat([torch.as_tensor(part.rows) for part in micro_batches]).sort().values.tolist() == list(
        range(len(lengths))
    )

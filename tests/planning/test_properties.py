"""What holds for every division, schedule and plan."""

import gc
from collections import Counter
from dataclasses import replace
from itertools import combinations_with_replacement, pairwise

import pytest
import torch
from fastai.data.core import DataLoaders
from fastai.learner import Learner
from hardware import use_devices, vgpu
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import SLOW
from room import allocated
from zoo import batch, tiny, tiny_config

from blurr_mp.all import FusedAdamW, LMLoss, plan_training
from blurr_mp.model.structure import read_structure
from blurr_mp.model.units import Sizes
from blurr_mp.planning.balance import Division, folded_counts
from blurr_mp.planning.choices import Choices
from blurr_mp.planning.costs.job_costs import Costs
from blurr_mp.planning.costs.segments import DeferredWork, Segment
from blurr_mp.planning.fitting import Hardware
from blurr_mp.planning.job import Job
from blurr_mp.planning.layout import Layout
from blurr_mp.planning.one_process import OneProcessSearch
from blurr_mp.planning.plan import execution_of, following
from blurr_mp.planning.ranks import RanksSearch
from blurr_mp.planning.schedules.all_forward import forward_only
from blurr_mp.planning.schedules.policy import SchedulePolicy
from blurr_mp.planning.schedules.timeline import Kind
from blurr_mp.planning.schedules.zero_bubble import most_held
from blurr_mp.planning.speeds import Speeds


@given(
    blocks=st.lists(st.tuples(st.integers(1, 9), st.integers(1, 4)), min_size=1, max_size=7),
    stages=st.lists(st.tuples(st.integers(0, 12), st.integers(0, 16)), min_size=1, max_size=4),
)
@settings(max_examples=200)
def test_division_is_as_good_as_the_best_of_all(blocks, stages):
    (work, sizes), (extra, room) = zip(*blocks, strict=True), zip(*stages, strict=True)

    def busiest(cuts):
        runs = [slice(*pair) for pair in pairwise([0, *cuts, len(work)])]
        fits = all(sum(sizes[run]) <= free for run, free in zip(runs, room, strict=True))
        return max(sum(work[run]) + more for run, more in zip(runs, extra, strict=True)) if fits else None

    possible = [*filter(None, map(busiest, combinations_with_replacement(range(len(work) + 1), len(room) - 1)))]
    counts = Division(work, sizes, extra, room).counts()
    if not possible:
        assert counts is None
    else:
        assert sum(counts) == len(work)
        assert busiest([sum(counts[:stage]) for stage in range(1, len(room))]) == min(possible)


@st.composite
def pipelines(draw):
    stages, seconds = list(range(draw(st.integers(1, 4)))), st.integers(1, 5)
    if len(stages) > 1:  # The way may end there, lead back to a tied head, be folded, or go round again.
        stages += draw(st.sampled_from([[], [0], stages[-2::-1], stages]))
    backlog = draw(st.integers(0, 3))
    segments = [
        Segment(stage, draw(seconds), draw(seconds), received=10**9, returned=10**9, held=draw(seconds))
        for stage in stages
    ]
    if backlog:
        for segment in segments:
            segment.deferred = [DeferredWork(1.0, 1, 1, 1)] * draw(st.integers(0, 2))
    policy = SchedulePolicy(
        backlog=backlog,
        in_flight=draw(st.none() | st.integers(1, 4)),
        forward_first=draw(st.booleans()),
        budgets=draw(st.just(()) | st.tuples(*[st.integers(0, 20)] * 4)),
    )
    return segments, draw(st.integers(1, 9)), policy


@given(pipelines())
@settings(max_examples=200)
def test_a_device_stays_within_a_budget_that_one_micro_batch_fits(pipeline):
    segments, n_parts, policy = pipeline
    for segment in segments:
        segment.held += len(segment.deferred)  # A backward pass frees at least what it leaves for later.
    one = [sum(segment.held for segment in segments if segment.stage == stage) for stage in range(4)]
    budgets = tuple(map(max, policy.budgets or one, one))
    actions = replace(policy, backlog=policy.backlog + 1, budgets=budgets).schedule(segments, n_parts, Speeds())
    assert all(held <= budgets[stage] for stage, held in most_held(actions, segments).items())
    assert sum(action.kind is Kind.BACKWARD for action in actions) == n_parts * len(segments)


@given(n_stages=st.integers(2, 4), rows=st.sampled_from([1, 4]))
def test_a_folded_map_has_every_block_and_no_empty_stop(costs, n_stages, rows):
    counts = folded_counts(costs, n_stages, rows=rows)
    assert len(counts) == 2 * n_stages - 1 and sum(counts) == 8 and min(counts) >= 1


@given(pipelines())
@settings(max_examples=200)
def test_a_schedule_has_every_pass_once_and_in_order(pipeline):
    segments, n_parts, policy = pipeline
    actions = policy.schedule(segments, n_parts, Speeds())
    way = [(kind, index) for index in range(len(segments)) for kind in (Kind.SEND, Kind.FORWARD)][1:]
    way += [({Kind.SEND: Kind.RETURN, Kind.FORWARD: Kind.BACKWARD}[kind], index) for kind, index in reversed(way)]
    for part in range(n_parts):
        own = [action for action in actions if action.micro_batch == part and action.kind is not Kind.WEIGHTS]
        assert [action[:2] for action in own] == way
        assert all(earlier.end <= later.start for earlier, later in pairwise(own))
    owed, in_flight = Counter(), 0
    for kind, index, *_ in actions:
        owed[segments[index].stage] += {Kind.BACKWARD: len(segments[index].deferred), Kind.WEIGHTS: -1}.get(kind, 0)
        in_flight += {Kind.FORWARD: 1, Kind.BACKWARD: -1}.get(kind, 0) * (index == 0)
        assert min(owed.values()) >= 0
        assert in_flight <= (policy.in_flight or n_parts)
    assert not any(owed.values())


@given(pipelines())
def test_a_forward_schedule_takes_every_part_through_every_segment(pipeline):
    segments, n_parts, _ = pipeline
    actions = forward_only(segments, n_parts, Speeds())
    for part in range(n_parts):
        passes = [action.segment for action in actions if action.micro_batch == part and action.kind is Kind.FORWARD]
        assert passes == list(range(len(segments)))


@given(
    family=st.sampled_from(["gpt2", "llama", "t5"]),
    capacities=st.lists(st.integers(150, 1500).map(lambda kib: kib * 1024), min_size=1, max_size=4),
    rows=st.sampled_from([1, 3, 4]),
    headroom=st.sampled_from([0, 0.08, 0.3]),
)
@settings(max_examples=25)
def test_a_plan_has_every_block_once_and_is_repeatable(family, capacities, rows, headroom):
    plan, again = (
        plan_training(tiny_config(family), capacities, batch_size=rows, seq_len=32, headroom=headroom) for _ in range(2)
    )
    assert sorted(block for blocks in plan.device_map.values() for block in blocks) == [0, 1, 2, 3]
    assert 1 <= plan.micro_batches <= rows
    for name in ("device_map", "peak_bytes", "micro_batches", "checkpointed_blocks", "offload_optimizer"):
        assert getattr(plan, name) == getattr(again, name)


def measured_peaks(family, callback):
    """The most that each device holds in two steps on four rows of 32 tokens."""
    gc.collect()
    held, model = allocated(), tiny(family)
    dls = DataLoaders([batch(model, [32] * 4)] * 2, [])
    with vgpu.measure() as run:
        Learner(dls, model, LMLoss(), opt_func=FusedAdamW, cbs=[callback]).fit(1)
    return [peak - before for peak, before in zip(run.peak_bytes, held, strict=False)]


@pytest.mark.thinned
@pytest.mark.virtual
@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize("headroom", [0, 0.3])
def test_a_plan_fits_when_the_devices_have_room_for_the_measured_peaks(family, headroom):
    def plan(rooms):
        capacities = [int(room / (1 - headroom)) for room in rooms]
        fixed = {"micro_batches": 2, "checkpointing": False, "offload_optimizer": False}
        return plan_training(tiny_config(family), capacities, batch_size=4, seq_len=32, headroom=headroom, **fixed)

    # One device leaves the planner no choice, so the peak is the same at any capacity.
    use_devices(1)
    (peak,) = measured_peaks(family, plan([2**30]).callback())
    assert plan([1.1 * peak]).fits
    assert not plan([0.9 * peak]).fits

    # On two it may move blocks. Whichever plan it says fits must then stay within the room.
    use_devices(2)
    peaks = measured_peaks(family, plan([2**30] * 2).callback())
    verdicts = set()
    for shares in ((1.2, 1.2), (0.8, 1.5), (1.5, 0.8), (0.1, 1.2), (0.6, 0.6)):
        rooms = [share * peak for share, peak in zip(shares, peaks, strict=True)]
        found = plan(rooms)
        verdicts.add(found.fits)
        if found.fits:
            for peak, room in zip(measured_peaks(family, found.callback()), rooms, strict=True):
                assert peak < 1.05 * room
    assert verdicts == {True, False}


@pytest.fixture(scope="module")
def costs():
    with torch.device("meta"):
        model = tiny("gpt2", num_hidden_layers=8)
    return Costs(model, Job.typical(model, read_structure(model), Sizes(4, 64)), Speeds(**SLOW))


@pytest.mark.parametrize("search", [OneProcessSearch, RanksSearch])
@given(share=st.floats(0.05, 0.95), n_stages=st.integers(1, 2))
@settings(max_examples=15)
def test_no_recomputing_could_be_spared(costs, search, share, n_stages):
    def best(room, choices, checkpointed, **in_part):
        hardware = Hardware.alike(n_stages, int(room), headroom=0, ranks_per_node=n_stages)
        return search(costs, hardware, replace(choices, checkpointed=checkpointed, **in_part)).best()

    asked = Choices(micro_batches=2, offload=False, policy=SchedulePolicy(), axes=Layout(pp=n_stages), interleave=1)
    every = best(2**30, asked, frozenset(range(8)))
    same_map = replace(following(every), stages=execution_of(every).stages)
    low, high = max(every.peak_bytes), max(best(2**30, same_map, frozenset()).peak_bytes)

    plan = best(room := low + share * (high - low), same_map, None)
    savings = execution_of(plan).savings
    assert savings.recomputes and plan.fits
    chosen = {name: getattr(savings, name) for name in ("checkpointed", "mlps", "cheap_layers")}
    for name, blocks in chosen.items():
        for block in blocks:
            assert not best(room, same_map, **chosen | {name: blocks - {block}}).fits


@given(dp=st.integers(1, 4), pp=st.integers(1, 4), tp=st.integers(1, 4))
def test_a_layouts_groups_are_the_lines_of_a_grid(dp, pp, tp):
    layout, grid = Layout(dp=dp, pp=pp, tp=tp), torch.arange(dp * pp * tp).view(pp, dp, tp)
    assert [layout.rank_at(position) for position in layout.positions()] == list(range(layout.ranks))
    for dim, axis in enumerate(("pp", "dp", "tp")):
        assert layout.groups(axis) == grid.movedim(dim, -1).flatten(0, 1).tolist()

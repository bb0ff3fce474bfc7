"""Each option stands once, shows wherever it can be given, and is never silently ignored."""

import inspect
import pydoc
import warnings

import pytest
from fastai.callback import fp16
from fastai.callback.training import GradientClip
from hardware import use_devices
from oracle import SLOW, Record, assert_same, learner, plain_run
from zoo import batches, tiny, tiny_config

from blurr_mp.all import ModelParallelCallback, plan_training
from blurr_mp.cli.main import make_parser
from blurr_mp.planning.options import Options

FOR_RANKS = {"shard": True, "overlap": False, "interleave": 2, "grad_allreduce_chunk_size_mb": 25, "timeout": 5}


@pytest.mark.parametrize("taker", [ModelParallelCallback, plan_training])
def test_options_show_in_the_signature_and_in_help(taker):
    parameters, text = inspect.signature(taker).parameters, pydoc.render_doc(taker, renderer=pydoc.plaintext)
    assert all(parameter.kind is not parameter.VAR_KEYWORD for parameter in parameters.values())
    for name, option in Options.described().items():
        assert parameters[name].default == option.default
        assert f"`{name}`: {option.summary}" in text


def test_the_command_lines_flags_give_the_options():
    flags = "--micro-batches 3 --checkpointing on --offload-optimizer off --headroom 0.2 --dp 2 --shard on"
    given = vars(make_parser().parse_args(["train", *flags.split()]))
    options = {name: given[name] for name in Options.described() if given.get(name) is not None}
    assert Options.parse(options) == Options(
        micro_batches=3, checkpointing=True, offload_optimizer=False, headroom=0.2, dp=2, shard=True
    )


@pytest.mark.parametrize("name", [*FOR_RANKS, "dp"])
def test_an_option_for_ranks_warns_in_one_process(name):
    model, value = tiny("gpt2"), FOR_RANKS.get(name, 1)
    with pytest.warns(UserWarning, match=f"{name}={value} has no effect in one process.*torchrun"):
        learner(model, batches(model), callback={name: value})


def test_the_planner_warns_too_unless_it_plans_for_ranks():
    arguments = {"model": tiny_config("gpt2"), "devices": "2x1GiB", "batch_size": 4, "seq_len": 8, "interleave": 2}
    with pytest.warns(UserWarning, match="interleave=2 has no effect.*nodes=1"):
        plan_training(**arguments)
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert plan_training(**arguments, pp=2).layout["interleave"] == 2


def test_other_options_do_not_warn():
    model = tiny("gpt2")
    with warnings.catch_warnings(action="error", category=UserWarning):
        learner(model, batches(model), callback={"micro_batches": 2, "headroom": 0.2, "shard": "auto"})


@pytest.mark.parametrize(
    "speeds", [3, {"flops": 1e12}, {"half_flops": 0}, {"link_bytes": "fast"}, {"fp32_flops": True}]
)
def test_bad_speeds_are_refused(speeds):
    with pytest.raises(ValueError, match=r"Got speeds=.*half_flops"):
        ModelParallelCallback(speeds=speeds)


@pytest.mark.parametrize("width", [32, 256, 512])
def test_speeds_and_not_the_models_width_decide_on_pipelining(width):
    def micro_batches(**options):
        config = tiny_config("gpt2", hidden_size=width)
        return plan_training(config, "2x1GiB", batch_size=8, seq_len=16, **options).micro_batches

    assert micro_batches() == 1 < micro_batches(speeds=SLOW)


def test_the_callback_plans_with_its_speeds():
    counts = []
    for speeds in (None, SLOW):
        model = tiny("gpt2")
        learn = learner(model, batches(model)[:1], use_devices(2), callback={"speeds": speeds})
        learn.fit(1)
        counts.append(learn.model_parallel.plan.micro_batches)
    assert counts[0] == 1 < counts[1]


def test_gradients_that_a_callback_unscales_are_not_unscaled_again():
    model = tiny("gpt2")
    data = batches(model)[:1]
    expected, _ = plain_run(model, data)
    unscale = fp16.Callback(before_step=lambda cb: cb.scaler.unscale_(cb.mixed_precision))
    learn = learner(model, data, use_devices(2), cbs=[unscale, Record]).to_fp16(init_scale=128)
    learn.fit(1)
    assert_same(learn.record.steps, expected, rtol=0.05, atol=2e-3)


def test_the_users_callbacks_keep_their_classes_and_get_what_was_recorded():
    model, clip = tiny("gpt2"), GradientClip(1.0)
    learn = learner(model, batches(model), use_devices(2), cbs=[clip]).to_fp16()
    scales = []
    learn.add_cb(fp16.Callback(after_train=lambda cb: scales.extend(cb.mixed_precision.scales)))
    learn.fit(1)
    assert type(clip) is GradientClip and type(learn.mixed_precision) is fp16.MixedPrecision
    assert scales

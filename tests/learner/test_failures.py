"""Exceptions, Ctrl-C and running out of memory leave nothing behind. `bs_find` runs out of memory on purpose."""

import gc
import signal
import traceback

import pytest
import torch
from fastai.callback.all import Callback, CSVLogger, GradientAccumulation
from fastai.optimizer import Adam
from hardware import KIND
from oracle import assert_same, learner, weights
from room import allocated, leave_room
from texts import task_model, text_learner
from zoo import batch, batches, tiny

from blurr_mp.all import FusedAdamW


@pytest.mark.thinned(2)
@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
@pytest.mark.parametrize("where", ["forward", "backward", "after_pred", "before_step"])
def test_the_next_fit_is_as_if_the_step_had_not_begun(where, error):
    def make():
        model = tiny("gpt2")
        return model, learner(model, batches(model), opt_func=Adam, lr=1e-3, cbs=[GradientAccumulation(12)]).to_fp16()

    def fail(*_):
        calls.append(None)
        if len(calls) >= 2 or where == "before_step":
            raise error("on purpose")

    (model, learn), (plain, twin), calls = make(), make(), []
    block, cbs, hook = model.transformer.h[2], [CSVLogger()], None
    if where == "forward":
        hook = block.register_forward_hook(lambda _, __, out: None if block.ln_1.weight.is_meta else fail())
    elif where == "backward":
        hook = block.ln_1.weight.register_hook(fail)
    else:
        cbs.append(Callback(**{where: fail}))
    with pytest.raises(error):
        learn.fit(1, cbs=cbs)
    if hook:
        hook.remove()
    assert not torch.is_autocast_enabled(KIND)
    assert torch.is_grad_enabled()
    assert all(param.grad is None for param in model.parameters())
    assert not any("forward" in vars(module) for module in model.modules())
    learn.fit(1)
    twin.fit(1)
    assert_same(weights(model), weights(plain), 0, 0)


def test_ctrl_c_during_the_optimizer_step_waits_for_its_end():
    def interrupted(*args, **kwargs):
        opt = Adam(*args, **kwargs)
        opt.cbs.append(lambda *_, **__: signal.raise_signal(signal.SIGINT))
        return opt

    model, plain = tiny("gpt2"), tiny("gpt2")
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts without one.
    try:
        with pytest.raises(KeyboardInterrupt):
            learner(model, batches(model)[:1], opt_func=interrupted).fit(1)
    finally:
        signal.signal(signal.SIGINT, earlier)
    learner(plain, batches(model)[:1], opt_func=Adam).fit(1)
    assert_same(weights(model), weights(plain), 0, 0)


@pytest.mark.virtual
def test_running_out_of_memory_names_the_stage_and_frees_the_step():
    def squeeze(_):
        leave_room(2048, [1])

    model = tiny("llama")
    learn = learner(model, batches(model), {0: [0], 1: [1, 2, 3]})
    held = allocated()
    with pytest.raises(
        torch.OutOfMemoryError, match=r"vgpu:1 ran out.*stage 1 .* holds blocks 1.3.*checkpointing"
    ) as kept:
        learn.fit(1, cbs=Callback(before_batch=lambda cb: cb.iter and squeeze(cb)))
    gc.collect()
    assert kept.value
    assert allocated() == pytest.approx(held, abs=4096)


@pytest.mark.virtual
@pytest.mark.parametrize("checkpointing", [False, True])
def test_an_error_that_is_kept_holds_no_activation_of_a_late_block(checkpointing):
    def run_out(module, args, output):
        if not output.is_meta:
            raise torch.OutOfMemoryError("vgpu:1 is full")

    model = tiny("llama")
    learn = learner(model, batches(model), {0: [0], 1: [1, 2, 3]}, callback={"checkpointing": checkpointing})
    model.model.layers[3].mlp.register_forward_hook(run_out)
    held = allocated()
    with pytest.raises(torch.OutOfMemoryError, match="stage 1") as kept:
        learn.fit(1)
    gc.collect()
    assert allocated() == pytest.approx(held, abs=4096)
    assert "in run_out" in "".join(traceback.format_exception(kept.value))


@pytest.mark.virtual
def test_a_job_that_cannot_fit_is_refused_before_its_first_step():
    model = tiny("llama")
    before, learn = weights(model), learner(model, [batch(model, (60,) * 4)], opt_func=Adam)
    leave_room(30_000)
    with pytest.raises(torch.OutOfMemoryError, match=r"(?s)cannot fit.*vgpu:0.*vgpu:1"):
        learn.fit(1)
    assert_same(weights(model), before, 0, 0)


@pytest.mark.virtual
@pytest.mark.parametrize("task", ["classification", "seq2seq"])
def test_deleting_the_learner_frees_the_devices(task):
    before = allocated()
    learn = text_learner(task).to_bf16()
    learn.fit(1)
    learn.get_preds()
    learn.export()
    del learn
    gc.collect()
    assert allocated() == before


@pytest.mark.parametrize("task", ["classification", "causal_lm", "seq2seq"])
def test_bs_find_leaves_no_trace(task):
    def run(searches):
        learn = text_learner(task, task_model(task, dropout=0.2))
        for _ in range(2):
            assert not searches or learn.bs_find(max_bs=3) == 3
            learn.fit(1)
        return weights(learn.model.hf_model)

    assert_same(run(True), run(False))


@pytest.mark.virtual
def test_bs_find_gives_the_largest_size_that_fits():
    def make(rows):
        model, options = tiny("llama"), {"micro_batches": 1, "checkpointing": False, "offload_optimizer": False}
        data = [batch(model, (5,)), *[batch(model, (40,) * rows)] * 2]
        return learner(model, data, {0: [0, 1], 1: [2, 3]}, opt_func=FusedAdamW, callback=options, valid=[])

    leave_room(1_500_000)
    found = make(1).bs_find()
    gc.collect()
    make(found).fit(1)
    gc.collect()
    with pytest.raises(torch.OutOfMemoryError):
        make(found + 1).fit(1)


@pytest.mark.virtual
def test_bs_find_says_when_no_row_fits():
    learn = text_learner("causal_lm")
    leave_room(10_000)
    with pytest.raises(torch.OutOfMemoryError, match="Not even one row"):
        learn.bs_find()
    with pytest.raises(ValueError, match="max_bs=0"):
        learn.bs_find(0)


def test_an_interrupted_lr_find_puts_the_weights_back():
    def interrupt(cb):
        if cb.train_iter == 2:
            raise KeyboardInterrupt

    learn = text_learner("causal_lm", cbs=Callback(before_batch=interrupt))
    before = weights(learn.model.hf_model)
    with pytest.raises(KeyboardInterrupt):
        learn.lr_find(start_lr=0.1, show_plot=False)
    assert_same(weights(learn.model.hf_model), before, 0, 0)

"""What every rank does. Each case compares a layout with plain PyTorch in the same process."""

import copy
import os
import re
from contextlib import contextmanager, redirect_stdout
from functools import partial
from io import StringIO
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers as hf
from fastai.callback.core import Callback, CancelBatchException
from fastai.callback.progress import CSVLogger, ProgressCallback
from fastai.callback.tracker import EarlyStoppingCallback, SaveModelCallback
from fastai.callback.training import GradientAccumulation, GradientClip
from fastai.data.core import DataLoaders
from fastai.data.load import DataLoader
from fastai.learner import Learner
from fastai.losses import CrossEntropyLossFlat
from fastai.metrics import accuracy
from fastai.optimizer import SGD, Adam, Lamb, OptimWrapper
from folders import save_tiny
from oracle import assert_same, learner, plain_logits, plain_loss, plain_run, weights
from torch.distributed.tensor import DTensor
from zoo import FAMILIES, batch, batches, tiny

from blurr_mp.all import (
    FusedAdamW,
    LMLoss,
    ModelParallelCallback,
    TokenAccuracy,
    TokenPerplexity,
    get_hf_objects,
    hf_splitter,
)


def rank():
    return int(os.environ["RANK"])


def spread(model, data, layout, **kwargs):
    return learner(model, data, callback={"timeout": 60} | layout, **kwargs)


def whole_weights(learn):
    return torch.load(learn.save("weights", with_opt=False), weights_only=True)["model"]


def assert_weights(learn, expected, **tolerances):
    found, wanted = whole_weights(learn), weights(expected)
    assert_same({name: found[name] for name in wanted}, wanted, **tolerances)


class StepLosses(Callback):
    def before_fit(self):
        self.seen = []

    def after_batch(self):
        if self.training:
            self.seen.append(self.loss.item())


def matches(family, labels=None, changes=None, prepare=None, **layout):
    """With SGD a step's change of a weight is its gradient, so equal weights mean equal gradients."""
    model = tiny(family, labels, **(changes or {}))
    model = prepare(model) if prepare else model
    data = batches(model)
    if not labels:
        data[1][1][0, 1] = model.config.vocab_size - 1
    steps, trained = plain_run(model, data, lr=0.5)
    metrics = [accuracy] if labels else [TokenAccuracy(), TokenPerplexity()]
    learn = spread(model, data, layout, cbs=[StepLosses], lr=0.5, valid=data[1:2], metrics=metrics)
    learn.fit(1)
    assert_same(learn.step_losses.seen, [loss for loss, _ in steps])
    assert_weights(learn, trained, atol=3e-5)
    loss, guesses, wanted = plain_loss(trained.eval(), *data[1]), plain_logits(trained, *data[1]).argmax(-1), data[1][1]
    if trained.can_generate() and not trained.config.is_encoder_decoder:
        guesses, wanted = guesses[:, :-1], wanted[:, 1:]
    expected = [loss, (guesses == wanted).sum() / (wanted != -100).sum(), loss.exp()]
    assert_same(list(learn.final_record[1:]), [value.item() for value in expected[: 1 + len(metrics)]])


def with_lora(model):
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(
        r=2, target_modules="all-linear", init_lora_weights=False, fan_in_fan_out="gpt2" in model.config.model_type
    )
    return get_peft_model(model, config)


def lora_opens_in_peft(**layout):
    from peft import PeftModel

    model = with_lora(tiny("llama"))
    data = batches(model)
    _, trained = plain_run(model, data)
    learn = spread(model, data, layout)
    learn.fit(1)
    loaded = PeftModel.from_pretrained(tiny("llama"), learn.save_pretrained("adapter"))
    assert_same(plain_logits(loaded.eval(), *data[0]), plain_logits(trained.eval(), *data[0]), atol=1e-4)


class Unwrapped(torch.nn.Module):
    def __init__(self, hf_model):
        super().__init__()
        self.hf_model = hf_model

    def forward(self, inputs):
        return self.hf_model(**inputs).logits


def like_stock_fastai(script, family="gpt2", labels=None, cbs=list, loss_func=None, opt_func=SGD, atol=1e-5, **layout):
    """Run `script` on a spread `Learner` and on a stock one over the whole model."""
    model = tiny(family, labels)
    data, whole = batches(model), copy.deepcopy(model)
    loss_func = loss_func or (CrossEntropyLossFlat() if labels else LMLoss(shift=True))
    options = {"loss_func": loss_func, "opt_func": opt_func, "lr": 0.01}
    learn = spread(model, data, layout, cbs=cbs(), **options)
    stock = Learner(DataLoaders(data, data), Unwrapped(whole), splitter=hf_splitter, cbs=cbs(), **options)
    stock.remove_cb(ProgressCallback)
    for each in (learn, stock):
        with each.no_logging():
            script(each)
    assert_weights(learn, whole, atol=atol)


def fit_twice(learn):
    learn.fit(2)


def freeze_then_unfreeze(learn):
    learn.train_bn = False
    learn.freeze_to(-2)
    learn.fit_one_cycle(1, 0.01)
    learn.unfreeze()
    learn.fit_one_cycle(1, slice(0.001, 0.01))


class StepEveryOther(Callback):
    def before_step(self):
        if self.iter == 0:
            raise CancelBatchException


class Penalty(Callback):
    def after_loss(self):
        self.learn.loss_grad = self.loss_grad + 0.1 * self.pred.std()


def coupled(logits, targets):
    return LMLoss(shift=True)(logits, targets) + logits.mean(0).square().mean()


@contextmanager
def watching(name="all_reduce"):
    """The tensors of each call of a collective."""
    calls, real = [], getattr(dist, name)

    def record(tensor, *args, **kwargs):
        calls.append(tensor)
        return real(tensor, *args, **kwargs)

    with mock.patch.object(dist, name, record):
        yield calls


def chunks_leave_during_backward(family):
    counts = {}
    for size, accumulate in ((125, False), (0.02, False), (0.02, True)):
        model = tiny(family)
        data = [batch(model, [8] * 8, seed) for seed in range(2)]
        layout = {"dp": 2, "micro_batches": 2, "grad_allreduce_chunk_size_mb": size}
        learn = spread(model, data, layout, cbs=[GradientAccumulation(16)] * accumulate, valid=[])
        first_block = next(p for name, p in model.named_parameters() if re.search(r"\.0\.", name))
        sent_by_then = []
        with watching() as calls:
            first_block.register_hook(
                lambda _, calls=calls, seen=sent_by_then: seen.append(sum(len(t) > 3 for t in calls))
            )
            learn.fit(1)
        counts[size, accumulate] = sum(len(tensor) > 3 for tensor in calls)
        if size < 1 and not accumulate:
            assert sent_by_then[0] == 0 < sent_by_then[1] < counts[size, accumulate] / 2
    assert counts[125, False] == 2 and counts[0.02, False] >= 10 and counts[0.02, True] * 2 == counts[0.02, False]


def held_bytes(tensors):
    return sum((t.to_local() if isinstance(t, DTensor) else t).nbytes for t in tensors if torch.is_tensor(t))


def each_share_falls(**layout):
    model = tiny("llama")
    total, seen = held_bytes(model.parameters()), []
    watch = Callback(before_step=lambda cb: seen.append(held_bytes(p.grad for p in model.parameters())))
    learn = spread(model, batches(model), layout, opt_func=FusedAdamW, cbs=[watch])
    learn.fit(1)
    state = held_bytes(value for state in learn.opt.state.values() for value in state.values())
    assert (
        0.4 < held_bytes(model.parameters()) / total < 0.6 and 0.4 < seen[0] / total < 0.6 and 0.8 < state / total < 1.2
    )


def sums_per_block(family):
    counts = []
    for depth in (2, 4):
        model = tiny(family, num_hidden_layers=depth)
        learn = spread(model, [batch(model)], {"tp": 2}, valid=[])
        with watching() as calls:
            learn.fit(1)
        counts.append(len(calls))
    assert counts[1] - counts[0] == 2 * 4


def no_whole_logits(family, tp):
    from torch.overrides import TorchFunctionMode

    model, widths = tiny(family, vocab_size=50257), set()

    class Widths(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if torch.is_tensor(result) and result.dim() > 1 and not result.is_meta:
                widths.add(result.shape[-1])
            return result

    learn = spread(model, batches(model)[:1], {"tp": tp}, metrics=[TokenAccuracy()])
    with Widths():
        learn.fit(1)
    assert 25128 <= max(widths) <= 25129


def half_precision(family, **layout):
    model = tiny(family)
    data, dtypes = batches(model), set()

    def autocast_loss(*args):
        with torch.autocast("cpu", torch.bfloat16):
            return plain_loss(*args)

    steps, trained = plain_run(model, data, loss=autocast_loss)
    for module in model.modules():
        if type(module).__name__ in ("Linear", "Conv1D") and module is not model.lm_head:
            module.register_forward_hook(lambda _, __, output: dtypes.add(output.dtype))
    learn = spread(model, data, layout, cbs=[StepLosses]).to_bf16()
    learn.fit(1)
    assert dtypes == {torch.bfloat16}
    assert_same(learn.step_losses.seen, [loss for loss, _ in steps], rtol=0.01)
    assert_weights(learn, trained, atol=5e-3)


def overflow_is_one_decision(**layout):
    model = tiny("gpt2")
    data = batches(model)[:2]
    _, trained = plain_run(model, data[1:])

    def poison(cb):
        if cb.iter == 0 and rank() == 1:
            grad = next(p.grad for p in model.parameters() if p.grad is not None)
            (grad.to_local() if isinstance(grad, DTensor) else grad).fill_(torch.inf)

    learn = spread(model, data, layout, cbs=[Callback(after_backward=poison)]).to_fp16(init_scale=64.0)
    learn.fit(1)
    assert_weights(learn, trained, atol=2e-3)


def dropout_keeps_copies_equal(loss_func=None, **layout):
    torch.manual_seed(rank())
    model = tiny("gpt2", dropout=0.3, seed=rank())
    learn = spread(model, batches(model), layout, loss_func=loss_func)
    learn.fit(1)
    everyones = [None] * dist.get_world_size()
    shared = model.lm_head.weight if "pp" in layout else model.transformer.h[1].ln_2.weight
    dist.all_gather_object(everyones, shared.detach())
    assert all(torch.equal(everyones[0], other) for other in everyones)


def two_passes_drop_out_alike(**layout):
    results = []
    for loss_func in (CrossEntropyLossFlat(), lambda logits, y: torch.nn.functional.cross_entropy(logits, y)):
        model = tiny("gpt2", labels=3, dropout=0.3)
        learn = spread(model, batches(model), layout, loss_func=loss_func)
        torch.manual_seed(5)
        learn.fit(1)
        results.append(whole_weights(learn))
    assert_same(*results)


def shuffled_predictions(**layout):
    model = tiny("gpt2", labels=3, seed=rank())  # Nobody seeds the ranks alike.
    inputs, targets = batch(model, range(2, 13))
    rows = [({key: value[i] for key, value in inputs.items()}, targets[i]) for i in range(11)]
    dls = DataLoaders(DataLoader(rows, bs=4, shuffle=True), DataLoader(rows, bs=5))
    dls.train.rng.seed(rank())
    seen = []
    watch = Callback(before_batch=lambda cb: seen.extend(cb.x["attention_mask"].sum(1).tolist() * cb.training))
    cbs = [ModelParallelCallback(timeout=60, **layout), watch]
    learn = Learner(dls, model, CrossEntropyLossFlat(), cbs=cbs, metrics=accuracy)
    learn.fit(1)
    everyones = [None] * dist.get_world_size()
    dist.all_gather_object(everyones, seen)
    assert sorted(seen) == list(range(2, 13)) != seen and all(other == seen for other in everyones)
    plain = hf.AutoModelForSequenceClassification.from_pretrained(learn.save_pretrained("folder"))
    predictions, found = learn.get_preds()
    assert_same(predictions, plain(**inputs).logits.softmax(-1))
    assert found.tolist() == targets.tolist()


def one_log_and_one_decision(**layout):
    model = tiny("gpt2")
    data = batches(model)
    cbs = [ProgressCallback(), CSVLogger(), EarlyStoppingCallback(min_delta=100), SaveModelCallback()]
    learn = spread(model, data, layout)
    learn.logger = print
    with redirect_stdout(printed := StringIO()):
        learn.fit(5, cbs=cbs)
    assert len(learn.recorder.values) == 2
    assert bool(printed.getvalue()) == (rank() == 0)
    dist.barrier()
    assert len(Path("history.csv").read_text().splitlines()) == 3
    before = whole_weights(learn)
    learn.lr_find(num_it=12, show_plot=False, suggest_funcs=())
    assert_same(whole_weights(learn), before, rtol=0, atol=0)


def resumes(family, *layouts, opt_func=FusedAdamW):
    """Each epoch in another layout, against one unbroken run. The last file is for one process to resume."""
    data = batches(tiny(family))
    unbroken = spread(tiny(family), data, layouts[0], opt_func=opt_func, lr=0.01)
    unbroken.fit(len(layouts))
    for epoch, layout in enumerate(layouts):
        learn = spread(tiny(family, seed=epoch), data, layout, opt_func=opt_func, lr=0.01)
        if epoch:
            learn.load(f"{family}-resumed")
        learn.fit(1)
        learn.save(f"{family}-resumed")
    assert_same(whole_weights(learn), whole_weights(unbroken), atol=3e-4)
    loaded = type(tiny(family)).from_pretrained(learn.save_pretrained(f"{family}-folder"))
    assert_weights(learn, loaded, rtol=0, atol=0)


def failures_to_save_and_load_are_shared(**layout):
    model = tiny("gpt2")
    learn = spread(model, batches(model), layout)
    learn.fit(1)
    earlier = learn.save("kept").read_bytes()
    learn.fit(1)
    with (
        mock.patch("torch.save", side_effect=OSError("No space left on device")),
        pytest.raises(OSError, match="space"),
    ):
        learn.save("kept")
    assert Path("models/kept.pth").read_bytes() == earlier
    with pytest.raises(ValueError, match="does not match"):
        spread(tiny("llama"), batches(model), layout).load("kept")
    learn.fit(1)


def generates(family, **layout):
    model = tiny(family)
    data = batches(model)
    _, trained = plain_run(model, data)
    learn, prompts = spread(model, data, layout), batch(model, left=family != "t5")[0]
    learn.fit(1)
    learn.model.eval()
    if layout.get("pp"):
        with pytest.raises(ValueError, match="save_pretrained"):
            learn.model.generate(**prompts)
        return
    for options in ({"max_new_tokens": 5}, {"max_new_tokens": 4, "num_beams": 2}):
        assert torch.equal(learn.model.generate(**prompts, **options), trained.eval().generate(**prompts, **options))


def finds_batch_size(when, **layout):
    model = tiny("gpt2")
    data = batches(model)
    _, trained = plain_run(model, data + data)
    learn = spread(model, data, layout | {"micro_batches": 1}, opt_func=SGD)
    learn.fit(1)

    def run_out(*_):
        raise torch.OutOfMemoryError("Out of memory on one rank only")

    def limit(module, args, output):
        if rank() == 1 and len(output) > 7:
            run_out() if when == "forward" else output.register_hook(run_out)

    model.transformer.h[3].mlp.register_forward_hook(limit)
    largest = (
        15 if layout.get("dp") and not layout.get("tp") else 14 if layout.get("dp") else 7
    )  # Rank 0 takes an odd row.
    assert [learn.bs_find(max_bs=40) for _ in range(2)] == [largest] * 2
    learn.fit(1)
    assert_weights(learn, trained, atol=1e-5)


def refusals():
    from fastai.distributed import DistributedTrainer

    for layout, family, message in (
        ({"dp": 2}, "gpt2", "needs 2 ranks, and there are 3"),
        ({"tp": 3}, "gpt2", r"would work: \[1, 2, 4\]"),
        ({"tp": 3}, "bloom", "BloomForCausalLM cannot be run with tp"),
        ({"pp": 3, "interleave": 2}, "gpt2", "6 stages for 4 blocks"),
    ):
        with pytest.raises(ValueError, match=message):
            spread(tiny(family), [], layout)
    learn = spread(tiny("gpt2"), batches(tiny("gpt2")), {"dp": 3})
    with pytest.raises(ValueError, match="distrib_ctx"):
        learn.fit(1, cbs=[DistributedTrainer.__new__(DistributedTrainer)])


def callbacks_and_data_that_differ_by_rank(**layout):
    """Only the first rank's batches count, whatever the others hold or do to theirs."""
    model = tiny("gpt2")
    data = batches(model)
    _, trained = plain_run(model, data)
    own = [data[0], data[0], data[2]] if rank() else data  # Without the longest rows
    shift = Callback(before_batch=lambda cb: cb.x["input_ids"].clamp_(max=96 - 50 * rank()))
    learn = spread(model, own, layout, cbs=[shift])
    learn.fit(1)
    assert_weights(learn, trained)


def only_the_targets_change_length(**layout):
    model = tiny("t5", num_layers=3, num_decoder_layers=3)
    inputs, targets = batch(model, [7] * 6)
    data = [(inputs, targets), (inputs, targets[:, :1]), (inputs, targets)]
    _, trained = plain_run(model, data)
    learn = spread(model, data, layout)
    learn.fit(1)
    assert_weights(learn, trained, atol=1e-5)


def the_spread_model_is_used_again(**layout):
    model = tiny("t5")
    data = batches(model)
    expected, (_, trained) = plain_logits(model.eval(), *data[0]), plain_run(model, data)
    first = spread(model, [], layout, valid=data)
    first.validate()
    assert_same(first.model(data[0][0] | {"labels": data[0][1]}), expected, atol=1e-5)
    with pytest.raises(ValueError, match="only a part"):
        model.save_pretrained("broken")
    second = spread(model, data, layout)
    second.fit(1)
    assert_weights(second, trained, atol=1e-5)


def a_half_file_trains_in_fp32(**layout):
    if rank() == 0:
        save_tiny("llama", "half", [" ".join(f"w{n}" for n in range(94))])
        tiny("llama").bfloat16().save_pretrained("half")
    dist.barrier()
    model = get_hf_objects("half", hf.AutoModelForCausalLM)[3]
    assert model.dtype == torch.bfloat16  # No rank has made a converted copy.
    data = batches(model)
    _, trained = plain_run(hf.AutoModelForCausalLM.from_pretrained("half", dtype=torch.float32), data)
    learn = spread(model, data, layout)
    learn.fit(1)
    assert_weights(learn, trained)


class OwnClip(GradientClip):
    pass


def draws_its_schedule(**layout):
    learn = spread(tiny("gpt2"), batches(tiny("gpt2")), layout)
    labels = [label.get_text() for label in learn.model_parallel.plot_schedule().get_yticklabels()]
    assert len(labels) == 2 and all("idle" in label for label in labels)


DP, PP, TP, SHARD = {"dp": 2, "shard": False}, {"pp": 2}, {"tp": 2}, {"dp": 2, "shard": True}
OVERLAP, WOVEN = {"tp": 2, "overlap": True}, {"pp": 2, "interleave": 2}
BASIC, MAIN = (DP, SHARD, PP, TP), ("gpt2", "t5", "llama", "gpt_neox")
FOUR = (DP | PP, SHARD | PP, DP | TP, SHARD | TP, PP | OVERLAP, DP | WOVEN, SHARD | WOVEN, SHARD | OVERLAP, {"pp": 4})
WIDE = {"vocab_size": 50257, "hidden_size": 24, "num_attention_heads": 6}
CASES = {2: {}, 3: {}, 4: {}}


def add(case, layouts, *args, note="", **kwargs):
    for layout in layouts:
        ranks = layout.get("dp", 1) * layout.get("pp", 1) * layout.get("tp", 1) if layout else 2
        words = [case.__name__, *(getattr(arg, "__name__", arg) for arg in args), note]
        name = "-".join([*filter(None, words), *(f"{key}={value}" for key, value in layout.items())])
        assert name not in CASES[ranks], name
        CASES[ranks][name] = partial(case, *args, **kwargs, **layout)


for family in MAIN:
    add(matches, [*BASIC, OVERLAP, WOVEN], family)
for family in sorted(FAMILIES.keys() - set(MAIN)):
    add(matches, [PP], family)
for family in ("qwen3", "gemma2", "phi", "phi3", "mistral"):
    add(matches, [TP], family)
for family in ("gpt2", "t5"):
    add(matches, [*FOUR, {"pp": 3}, {"dp": 3, "shard": True}], family)
    add(half_precision, [DP, TP, DP | PP], family)
    add(chunks_leave_during_backward, [{}], family)
    add(generates, BASIC, family)
add(matches, [{}], "gpt2", note="planned")
add(matches, [*BASIC, OVERLAP], "gpt2", labels=3, note="classifier")
add(matches, [layout | {"checkpointing": True} for layout in (SHARD, PP, OVERLAP)], "llama")
add(matches, [TP, {"tp": 3}], "gpt2", changes=WIDE, note="50257")
add(matches, [TP, PP, SHARD], "gpt2", prepare=with_lora, note="lora")
add(lora_opens_in_peft, [TP])
add(like_stock_fastai, [*BASIC, DP | PP], freeze_then_unfreeze)
add(
    like_stock_fastai,
    [*BASIC, SHARD | TP, DP | PP],
    fit_twice,
    note="clipped",
    cbs=lambda: [GradientAccumulation(12), GradientClip(0.1)],
)
add(like_stock_fastai, [DP | PP], fit_twice, note="put-off", cbs=lambda: [StepEveryOther()])
add(like_stock_fastai, BASIC, fit_twice, note="coupled", loss_func=coupled, cbs=lambda: [Penalty()])
add(like_stock_fastai, [TP], fit_twice, note="smoothed", loss_func=LMLoss(0.2, shift=True))
add(
    like_stock_fastai,
    [DP],
    fit_twice,
    note="weighted",
    labels=3,
    loss_func=CrossEntropyLossFlat(weight=torch.tensor([1.0, 5, 2])),
)
for name, opt_func in {
    "adam": Adam,
    "lamb": Lamb,
    "torch": partial(OptimWrapper, opt=torch.optim.AdamW, eps=1e-5),
}.items():
    add(like_stock_fastai, [SHARD, TP], fit_twice, "llama", note=name, opt_func=opt_func, atol=2e-4)
add(like_stock_fastai, [SHARD | {"offload_optimizer": True}], fit_twice, "llama", opt_func=FusedAdamW, atol=2e-4)
add(each_share_falls, [SHARD, PP, TP])
add(overflow_is_one_decision, BASIC)
add(dropout_keeps_copies_equal, [DP, PP, TP, OVERLAP])
add(two_passes_drop_out_alike, [DP, PP])
add(shuffled_predictions, [{"dp": 3}, {"pp": 3}, TP])
add(one_log_and_one_decision, [SHARD, PP])
add(failures_to_save_and_load_are_shared, [PP])
add(draws_its_schedule, [PP])
add(callbacks_and_data_that_differ_by_rank, [DP, PP])
add(only_the_targets_change_length, [{"pp": 3}])
add(the_spread_model_is_used_again, [SHARD, PP, TP])
add(a_half_file_trains_in_fp32, [SHARD, PP])
add(like_stock_fastai, [PP], fit_twice, note="own-clip", cbs=lambda: [OwnClip(0.1)])
for when in ("forward", "backward"):
    add(finds_batch_size, BASIC, when)
add(finds_batch_size, [DP | TP], "backward")
for family in ("gpt2", "llama", "gpt_neox"):
    add(sums_per_block, [{}], family)
for family in ("gpt2", "gemma2"):
    CASES[2][f"no_whole_logits-{family}"] = partial(no_whole_logits, family, 2)
CASES[2]["resumes-gpt2"] = partial(resumes, "gpt2", TP, PP, SHARD, DP, TP)
CASES[2]["resumes-gpt_neox"] = partial(resumes, "gpt_neox", PP, SHARD, TP, opt_func=Adam)
CASES[4]["resumes-t5"] = partial(resumes, "t5", SHARD | TP, DP | PP, PP | TP)
CASES[3]["refusals"] = refusals

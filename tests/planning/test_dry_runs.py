"""A forward pass that dislikes the `meta` device is planned all the same, and growing rows are planned seldom."""

import pytest
import torch
from hardware import use_devices
from oracle import Record, assert_same, assert_trains_like_plain, learner, plain_run
from peft import LoraConfig, get_peft_model
from room import leave_room
from torch import nn
from zoo import batch, tiny

from blurr_mp.all import plan_training
from blurr_mp.engines.one_process.engine import OneProcessEngine


@torch.library.custom_op("dry_runs::signs", mutates_args=())
def signs(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.sign()


def without_autocast(x):
    with torch.autocast(x.device.type, enabled=False):
        return x @ torch.eye(x.shape[-1], device=x.device)


def by_counts(x):
    counts = (x[..., 0] > 0).flatten().long().bincount(minlength=2).tolist()
    return torch.cat(x.flatten(0, 1).split(counts)).view_as(x)


def by_nonzero(x):
    rows, columns = torch.where(x[..., 0] > 0)
    return x.index_put((rows, columns), 2 * x[rows, columns])


ODDITIES = {
    "autocast turned off": without_autocast,
    "autocast asked for": lambda x: x.to(torch.get_autocast_dtype(x.device.type)) if is_autocast(x) else x,
    "tolist": lambda x: x * len(x[0, 0].tolist()),
    "numpy": lambda x: x * x.detach().cpu().numpy().ndim,
    "counts": by_counts,
    "nonzero": by_nonzero,
    "masked_select": lambda x: x + 0 * x.masked_select(x > 0).sum(),
    "unique": lambda x: x + 0 * x.argmax(-1).unique().sum(),
    "repeats": lambda x: x.repeat_interleave(x.new_ones(len(x), dtype=torch.long), dim=0),
    "an op of its own": lambda x: x * signs(x.detach()),
}


def is_autocast(x):
    return torch.is_autocast_enabled(x.device.type)


def with_oddity(model, oddity):
    """A class of its own for each, so that no structure is remembered from another."""
    odd = type("Odd", (nn.Module,), {"forward": lambda self, x: oddity(x)})
    for block in model.transformer.h:
        block.mlp.dropout = odd()
    return model


@pytest.mark.parametrize("name", ODDITIES)
def test_it_trains_like_plain_pytorch(name):
    model = with_oddity(tiny("gpt2", num_hidden_layers=2), ODDITIES[name])
    assert_trains_like_plain(model, [batch(model)], callback={"micro_batches": 2}, valid=[])


def test_a_product_outside_autocast_is_counted_in_fp32():
    def peak(oddity):
        model = with_oddity(tiny("gpt2"), oddity)
        return plan_training(model, "1GiB", batch_size=1, seq_len=64, precision="bf16").usage[0].activations

    def squared(x):
        return (x.float() @ x.float().mT)[..., :1] * x

    def squared_in_fp32(x):
        with torch.autocast(x.device.type, enabled=False):
            return squared(x)

    assert peak(squared_in_fp32) > peak(squared)


def test_lora_on_a_mixture_of_experts():
    model = get_peft_model(tiny("mixtral"), LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False))
    assert any("experts" in name for name, param in model.named_parameters() if param.requires_grad)
    assert_trains_like_plain(model, [batch(model)], callback={"micro_batches": 2}, valid=[])


class Stream:
    """A loader that does not tell its longest row."""

    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return iter(self.batches)

    def __len__(self):
        return len(self.batches)


@pytest.fixture
def planned_lengths(monkeypatch):
    lengths, prepare = [], OneProcessEngine.prepare

    def noting(engine, request):
        prepare(engine, request)
        lengths.append(request.job.sizes.length)

    monkeypatch.setattr(OneProcessEngine, "prepare", noting)
    return lengths


def test_growing_rows_are_planned_ahead_up_to_the_models_last_position(planned_lengths):
    model = tiny("gpt2", num_hidden_layers=2)
    data = [batch(model, (length, length)) for length in range(40, 65, 2)]
    expected, _ = plain_run(model, data)
    learn = learner(model, Stream(data), cbs=[Record], valid=[], callback={"micro_batches": 2})
    learn.fit(1)
    assert planned_lengths == [40, 53, 64]
    assert_same(learn.record.steps, expected)


@pytest.mark.virtual
@pytest.mark.filterwarnings("error")
def test_planning_ahead_takes_no_last_resort(planned_lengths):
    model, options = tiny("gpt2", num_hidden_layers=2), {"micro_batches": 1, "checkpointing": False}
    (peak,) = plan_training(model, "1GiB", batch_size=8, seq_len=46, optimizer="sgd", **options).peak_bytes
    leave_room(int(peak / 0.92))
    data = [batch(model, [length] * 8) for length in (40, 42, 44)]
    learn = learner(model, Stream(data), use_devices(1), valid=[], callback=options)
    learn.fit(1)
    assert planned_lengths == [40, 45]

"""All ranks write their own pieces, and any layout goes on from them."""

import math
import os
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from fastai.callback.core import Callback
from fastai.callback.tracker import EarlyStoppingCallback
from hardware import use_bitsandbytes
from interrupted import assert_identical, busy_callbacks, interrupt, long_run, outcome
from oracle import assert_same
from spreading import BASIC, DP, PP, SHARD, TP, layouts, world_size
from streams import Rows, stream_loaders
from texts import task_model

from blurr_mp.all import CompactAdamW, ValidateEveryCallback

QUIET = {"timeout": 60}


def two_cycles(learn):
    learn.fit_one_cycle(2)


@pytest.mark.on_ranks
@pytest.mark.virtual_too
@pytest.mark.thinned(3)
@layouts(*BASIC, SHARD | TP)
def test_the_same_layout_goes_on_exactly(layout):
    def make(folder):
        return long_run(folder, options=QUIET | layout, cbs=busy_callbacks())

    two_cycles(unbroken := make("unbroken"))
    interrupt(make("broken"), 9, two_cycles)
    with mock.patch("blurr_mp.engines.volumes._VOLUME_BYTES", 2**16):
        two_cycles(resumed := make("broken"))
    assert_identical(outcome(resumed), outcome(unbroken))
    assert resumed.seen.inputs == unbroken.seen.inputs[9:]

    written = [file for file in Path("broken/models").glob("resume.parts/*/*/*.distcp") if file.stat().st_size]
    assert {file.stem.split("_")[2] for file in written} == set(map(str, range(dist.get_world_size())))
    assert len({file.parent for file in written}) > 1
    assert not torch.load("broken/models/resume.pth")["model"]


@pytest.mark.on_ranks
@layouts(PP)
def test_a_stream_goes_on(layout):
    def make(folder):
        return long_run(folder, options=QUIET | layout, dls=stream_loaders(Rows(), pool=8))

    two_cycles(unbroken := make("unbroken"))
    interrupt(make("broken"), 9, two_cycles)
    two_cycles(resumed := make("broken"))
    assert_identical(outcome(resumed), outcome(unbroken))


def plain(folder, layout=None, **kwargs):
    return long_run(folder, dropout=0.0, options=QUIET | layout if layout else {}, **kwargs)


def until(at, layout):
    interrupt(plain("broken", layout), at, two_cycles)


def test_a_run_moves_from_layout_to_layout(pool):
    two_cycles(unbroken := plain("unbroken"))
    interrupt(plain("broken"), 3, two_cycles)
    for at, layout in {5: TP, 7: SHARD, 9: PP, 11: SHARD | TP}.items():
        pool.run(world_size(layout), until, at=at, layout=layout)
    two_cycles(resumed := plain("broken"))
    assert len(resumed.seen.inputs) == 2
    assert_same(outcome(resumed), outcome(unbroken), atol=1e-4)
    assert not Path("broken/models/resume.parts").exists()


@pytest.mark.on_ranks(2)
def test_eight_bit_state():
    use_bitsandbytes()

    def make(folder, layout):
        model = task_model("causal_lm", num_hidden_layers=2).bfloat16()
        return plain(folder, layout, model=model, opt_func=CompactAdamW)

    two_cycles(unbroken := make("unbroken", SHARD))
    interrupt(make("broken", SHARD), 9, two_cycles)
    two_cycles(resumed := make("broken", SHARD))
    assert_identical(outcome(resumed), outcome(unbroken))

    # On another layout, the pieces give what the single file gives.
    unbroken.save("single")
    from_pieces, from_single = (make("unbroken", TP).load(name) for name in ("resume", "single"))
    states = [torch.load(learn.save("again"))["opt"]["state"] for learn in (from_pieces, from_single)]
    assert_identical(*states)


def finish(layout):
    plain(".", layout).fit(1)


@pytest.mark.parametrize("fault", ["damaged", "missing"])
def test_a_bad_piece_is_refused_and_nothing_is_loaded(pool, fault):
    pool.run(2, finish, layout=DP)
    file = next(Path("models").glob("resume.parts/*/0/__1_0.distcp"))
    if fault == "missing":
        file.unlink()
    else:
        file.write_bytes(file.read_bytes()[:2000] + bytes(64) + file.read_bytes()[2064:])
    with pytest.raises(ValueError, match=f"distcp is {fault}.*Nothing was loaded"):
        plain(".").load("resume")


@pytest.mark.on_ranks(2)
def test_a_disk_that_fails_on_one_rank_leaves_the_checkpoint():
    class FillDisk(Callback):
        needs_logits = False

        def after_batch(self):
            if self.train_iter == 4 and dist.get_rank() == 1:
                failing.start()

    failing = mock.patch("os.fsync", side_effect=OSError(28, "No space left on device"))
    with pytest.raises(OSError, match=r"Rank 1 could not write.*No space left"):
        plain(".", SHARD).fit(1, cbs=FillDisk())
    mock.patch.stopall()
    dist.barrier()
    assert torch.load("models/resume.pth")["run"]["n_steps"] == 2
    assert len(os.listdir("models/resume.parts")) == 1


@pytest.mark.on_ranks(2)
def test_all_ranks_stop_together():
    class Ruin(Callback):
        needs_logits = False

        def after_step(self):
            if self.train_iter == 3 and dist.get_rank() == 1:
                next(param for param in self.model.parameters() if param.numel()).data.fill_(math.nan)

    with pytest.raises(FloatingPointError, match=r"After step 4.*last good checkpoint"):
        plain(".", PP).fit(1, cbs=Ruin())
    assert torch.load("models/resume.pth")["run"]["n_steps"] == 2

    learn = plain(".", PP, every=None, cbs=[ValidateEveryCallback(2), EarlyStoppingCallback(min_delta=100)])
    learn.fit(1)
    assert learn.train_iter == 4

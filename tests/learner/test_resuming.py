"""A fit that goes on from `ResumeCallback`'s file ends as an unbroken one does."""

import random
import re
import signal
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from fastai.callback.core import Callback, CancelFitException
from fastai.callback.progress import CSVLogger, ProgressCallback
from fastai.callback.tracker import EarlyStoppingCallback, ReduceLROnPlateau, SaveModelCallback
from fastai.callback.training import GradientAccumulation
from fastai.data.block import CategoryBlock, DataBlock
from fastai.data.core import DataLoaders
from fastai.data.load import DataLoader, SkipItemException
from fastai.data.transforms import ColReader, IndexSplitter
from fastai.learner import Learner, Metric, load_learner
from fastai.optimizer import Adam, ranger
from hardware import use_bitsandbytes, use_devices
from hypothesis import given
from hypothesis import strategies as st
from interrupted import assert_identical, busy_callbacks, interrupt, long_run, outcome, start_again
from oracle import assert_same, learner, plain_run, weights
from streams import Rows, stream_loaders
from texts import FRAME, task_model, word_tokenizer
from zoo import batches, tiny

from blurr_mp.all import CompactAdamW, HFTextBlock, LMLoss, ResumeCallback, ValidateEveryCallback
from blurr_mp.learner.resuming.digests import digest_of_loader
from blurr_mp.learner.resuming.positions import Position


def two_cycles(learn):
    learn.fit_one_cycle(2)


def resumed_and_unbroken(make, at, fit=two_cycles):
    """`make` takes a folder. The resumed run starts with other random numbers, as a new process may."""
    fit(unbroken := make("unbroken"))
    interrupt(make("broken"), at, fit)
    resumed = make("broken")
    torch.manual_seed(123)
    fit(resumed)
    return resumed, unbroken


def assert_resumes_exactly(make, at, fit=two_cycles):
    resumed, unbroken = resumed_and_unbroken(make, at, fit)
    assert_identical(outcome(resumed), outcome(unbroken))
    assert 0 < len(resumed.seen.inputs) < len(unbroken.seen.inputs)
    assert resumed.seen.inputs == unbroken.seen.inputs[-len(resumed.seen.inputs) :]
    return resumed, unbroken


@pytest.mark.thinned(2)
@pytest.mark.parametrize("at", [3, 5, 7, 11])
def test_everything_goes_on_as_it_was(at):
    def make(folder):
        return long_run(folder, use_devices(2), every=1, cbs=busy_callbacks(), options={"verify": at == 7})

    resumed, _ = assert_resumes_exactly(make, at)
    assert resumed.model_parallel.plan.micro_batches > 1
    assert [path.name for path in Path("broken/models").glob("resume*")] == ["resume.pth"]


def test_a_resumed_fit_is_plain_pytorchs():
    model = tiny("llama")
    data = batches(model)
    _, trained = plain_run(model, data * 2)
    interrupt(learner(model, data, cbs=[ResumeCallback(2)]), 5, lambda learn: learn.fit(2))
    learner(model := tiny("llama", seed=1), data, use_devices(2), cbs=[ResumeCallback(2)]).fit(2)
    assert_same(weights(model), weights(trained))


def test_a_save_at_the_end_of_an_epoch_is_followed_by_its_validation():
    resumed, _ = assert_resumes_exactly(partial(long_run, every=6), at=8)
    assert len(resumed.seen.inputs) == 6


def test_a_later_epoch_with_the_progress_bar(capsys):
    def make(folder):
        learn = long_run(folder, cbs=[ValidateEveryCallback(5), SaveModelCallback(), CSVLogger()])
        learn.logger = print
        return learn.add_cb(ProgressCallback)

    assert_resumes_exactly(make, at=9)
    assert re.search(r"[\r\n]step 10 ", capsys.readouterr().out)


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux")
def test_the_replaced_file_leaves_the_disk():
    class ReadMaps(Callback):
        def after_train(self):
            self.text = Path("/proc/self/maps").read_text()

    interrupt(long_run("."), 3, two_cycles)
    two_cycles(learn := long_run(".", cbs=[ReadMaps()]))
    assert str(Path("models").resolve()) not in learn.read_maps.text


def test_saving_changes_nothing():
    def trained(every):
        two_cycles(learn := long_run(str(every), every=every))
        return outcome(learn)

    assert_identical(trained(1), trained(None))


def test_the_loss_scale_goes_on():
    class Scales(Callback):
        def after_epoch(self):
            self.values = list(self.mixed_precision.scales)

    def make(folder):
        return long_run(folder, use_devices(2), cbs=[Scales()]).to_fp16(init_scale=2.0**20, growth_interval=3)

    resumed, unbroken = assert_resumes_exactly(make, at=9)
    assert resumed.scales.values == unbroken.scales.values
    assert len(set(unbroken.scales.values)) > 1


@pytest.mark.thinned(1)
@pytest.mark.parametrize("opt_func", [Adam, ranger, CompactAdamW])
def test_other_optimizers(opt_func):
    if opt_func is CompactAdamW:
        use_bitsandbytes()

    def make(folder):
        model = task_model("causal_lm", dropout=0.1, num_hidden_layers=2)
        return long_run(folder, model=model.bfloat16() if opt_func is CompactAdamW else model, opt_func=opt_func)

    assert_resumes_exactly(make, at=5)


def test_lora_is_saved_without_its_base():
    peft = pytest.importorskip("peft")

    def make(folder):
        config = peft.LoraConfig(r=2, lora_dropout=0.2, target_modules=["q_proj"], task_type="CAUSAL_LM")
        return long_run(folder, model=peft.get_peft_model(tiny("llama", num_hidden_layers=2), config)).to_bf16()

    assert_resumes_exactly(make, at=9)
    assert all("lora_" in name for name in torch.load("broken/models/resume.pth")["model"])


def test_training_metrics_go_on_in_mid_count():
    def make(folder):
        learn = long_run(folder, task="classification")
        learn.recorder.train_metrics = True
        return learn

    assert_resumes_exactly(make, at=9)


def test_a_training_metric_that_cannot_be_saved_says_so():
    class ByWidth(Metric):
        value = 0.0

        def reset(self):
            self.counts = Counter()

        def accumulate(self, learn):
            self.counts[learn.y.shape[1]] += 1

    def make():
        learn = long_run(".", metrics=[ByWidth()])
        learn.recorder.train_metrics = True
        return learn

    interrupt(make(), 3, two_cycles)
    with pytest.warns(UserWarning, match="by_width cannot be saved in mid-count"):
        two_cycles(make())


class ThawLater(Callback):
    def before_epoch(self):
        if self.epoch == 1:
            self.learn.unfreeze()


@pytest.mark.thinned(1)
@pytest.mark.parametrize("at", [9, 15])
def test_weights_that_a_callback_thawed_stay_so(at):
    def make(folder):
        learn = long_run(folder, task="classification", cbs=[ThawLater()])
        learn.freeze()
        return learn

    assert_resumes_exactly(make, at, lambda learn: learn.fit(3))


def test_a_weight_that_later_batches_do_not_use_goes_on_decaying():
    class UseOnce(Callback):
        def after_loss(self):
            if self.train_iter == 0 and self.training:
                self.learn.loss_grad = self.loss_grad + self.model.hf_model.transformer.h[0].spare.sum()

    def make(folder):
        model = task_model("causal_lm", num_hidden_layers=2)
        model.transformer.h[0].spare = torch.nn.Parameter(torch.ones(3))
        return long_run(folder, ["cpu"], model=model, opt_func=Adam, cbs=[UseOnce()])

    assert_resumes_exactly(make, at=3)


def test_a_rate_that_a_callback_lowered_and_a_callbacks_own_state():
    class Count(Callback):
        def before_fit(self):
            self.total = 0

        def after_step(self):
            self.total += 1

        def state_dict(self):
            return {"total": self.total}

        def load_state_dict(self, state):
            self.total = state["total"]

    def make(folder):
        return long_run(folder, cbs=[Count(), ReduceLROnPlateau(min_delta=100)])

    resumed, _ = assert_resumes_exactly(make, 15, lambda learn: learn.fit(3))
    assert resumed.count.total == 18
    assert resumed.recorder.lrs[-1] == pytest.approx(0.001)


def test_other_devices(capsys):
    two_cycles(unbroken := long_run("unbroken", ["cpu"], dropout=0.0, cbs=busy_callbacks()))
    interrupt(long_run("broken", use_devices(2), dropout=0.0, cbs=busy_callbacks()), 7, two_cycles)
    two_cycles(resumed := long_run("broken", ["cpu"], dropout=0.0, cbs=busy_callbacks()))
    assert_same(outcome(resumed), outcome(unbroken), atol=1e-4)
    assert "dropout will draw other masks" in capsys.readouterr().out


def test_the_plan_is_the_one_that_earlier_batches_led_to(capsys):
    """Their lengths are unknown beforehand, so the plan grows with them."""

    class Unknown:
        def __init__(self, data):
            self.data = data

        def __len__(self):
            return len(self.data)

        def __iter__(self):
            return iter(self.data)

    def make(folder):
        model = tiny("gpt2", dropout=0.1, num_hidden_layers=2)
        short, long, single = batches(model)
        dls = DataLoaders(Unknown([single, long, short, single, short]), [short])
        return long_run(folder, use_devices(2), model=model, dls=dls)

    assert_resumes_exactly(make, at=3)
    assert "other masks" not in capsys.readouterr().out


# Loaders


def test_loaders_without_a_seed_get_their_split_back():
    seeds = iter([5, 5, 6])

    def make(folder):
        torch.manual_seed(next(seeds))
        return long_run(folder, seed=None)

    assert_resumes_exactly(make, at=9)


@pytest.mark.thinned(2)
@pytest.mark.parametrize(("source", "at"), [("stream", 3), ("stream", 6), ("stream", 9), ("table", 9)])
@pytest.mark.filterwarnings("ignore:This fit was not trained again")
def test_streams_and_a_given_number_of_steps(source, at):
    def make(folder):
        data = Rows() if source == "stream" else FRAME[:12]
        return long_run(folder, dls=stream_loaders(data, pool=8, max_steps=6))

    def two_fits(learn):
        learn.fit(1)
        learn.fit_one_cycle(2)

    assert_resumes_exactly(make, at, two_fits)


class Noisy:
    """Rows that draw from every global generator, and note each read."""

    def __init__(self, drops=False):
        self.read, self.drops = [], drops

    def __len__(self):
        return 11

    def __getitem__(self, index):
        self.read.append(index)
        if self.drops and index % 4 == 0:
            raise SkipItemException
        return torch.tensor([index, random.random(), np.random.rand(), torch.rand(())])


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, first=0):
        self.first = first

    def __iter__(self):
        return iter(torch.arange(self.first, self.first + 11))


LOADERS = {
    "fastai": lambda: DataLoader(Noisy(), bs=3, shuffle=True),
    "fastai_dropping": lambda: DataLoader(Noisy(drops=True), bs=3, shuffle=True),
    "torch": lambda: torch.utils.data.DataLoader(Noisy(), batch_size=3, shuffle=True),
    "torch_generator": lambda: torch.utils.data.DataLoader(
        Noisy(), batch_size=3, shuffle=True, generator=torch.Generator().manual_seed(random.getrandbits(30))
    ),
    "stream": lambda: DataLoader(Stream(), bs=3, n=11),
    "list": lambda: list(torch.arange(12).view(4, 3)),
}


def with_dropouts_draws(position, count=None):
    found = []
    for index, batch in position:
        found.append((index, batch.tolist(), float(torch.rand(()))))
        if len(found) == count:
            break
    return found


@given(kind=st.sampled_from(list(LOADERS)), stops=st.lists(st.integers(1, 2), min_size=1, max_size=3))
def test_a_loader_goes_on_from_anywhere(kind, stops):
    def seeded_loader(seed):
        for set_seed in (random.seed, np.random.seed, torch.default_generator.manual_seed):
            set_seed(seed)
        return LOADERS[kind]()

    dl = seeded_loader(0)
    expected = with_dropouts_draws(Position(dl, [])) + with_dropouts_draws(Position(dl, []))
    found, saved = [], None
    for seed, count in enumerate([*stops, None]):
        position = Position(dl := seeded_loader(seed), [], saved)
        found += with_dropouts_draws(position, count)
        saved = position.state()
    assert found + with_dropouts_draws(Position(dl, [])) == expected


@pytest.mark.parametrize("kind", ["fastai", "torch"])
def test_finished_rows_are_not_read_again(kind):
    with_dropouts_draws(position := Position(first := LOADERS[kind](), []), 2)
    with_dropouts_draws(Position(second := LOADERS[kind](), [], position.state()))
    assert sorted(first.dataset.read + second.dataset.read) == list(range(11))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_loader_with_workers_goes_on():
    def loader():
        return DataLoader(Noisy(), bs=3, shuffle=True, num_workers=2)

    remaining = iter(position := Position(loader(), []))
    next(remaining)
    saved = position.state()
    assert [batch.tolist() for _, batch in Position(loader(), [], saved)] == [batch.tolist() for _, batch in remaining]


def test_another_stream_is_refused():
    with_dropouts_draws(position := Position(LOADERS["stream"](), []), 2)
    with pytest.raises(ValueError, match="first batch is not the one"):
        with_dropouts_draws(Position(DataLoader(Stream(first=1), bs=3, n=11), [], position.state()))


# Other fits


def one_word_changed():
    return FRAME.assign(text=[text.replace("w11", "w12") for text in FRAME.text])


@pytest.mark.parametrize(
    ("changes", "epochs", "message"),
    [
        ({"frame": one_word_changed()}, 2, "the training data is different"),
        ({"seed": 1}, 2, "the training data is different"),
        ({"bs": 4}, 2, "the batch size was 3 and is now 4"),
        ({}, 3, "the number of epochs was 2 and is now 3"),
        ({"cbs": [GradientAccumulation(6)]}, 2, "n_acc was None and is now 6"),
        ({"dropout": 0.2}, 2, r"the model's resid_pdrop was 0\.1 and is now 0\.2"),
        ({"opt_func": Adam}, 2, "the optimizer was FusedAdamW"),
    ],
)
def test_another_fit_is_refused_with_the_difference(changes, epochs, message):
    interrupt(long_run("."), 3, two_cycles)
    file, learn = Path("models/resume.pth"), long_run(".", **changes)
    saved, before = file.read_bytes(), weights(learn.model.hf_model)
    with pytest.raises(ValueError, match=rf"step 2 of a fit.*{message}.*another fname"):
        learn.fit_one_cycle(epochs)
    assert file.read_bytes() == saved
    assert_identical(weights(learn.model.hf_model), before)


def test_another_model_of_the_same_shape_is_refused():
    def make(name):
        (model := task_model("causal_lm", num_hidden_layers=2)).name_or_path = name
        return long_run(".", model=model)

    interrupt(make("models/base"), 3, two_cycles)
    with pytest.raises(ValueError, match="the model was base and is now instruct"):
        two_cycles(make("models/instruct"))


def test_a_data_block_is_compared_row_by_row():
    def loader(frame):
        blocks = HFTextBlock(word_tokenizer()), CategoryBlock
        block = DataBlock(blocks, get_x=ColReader("text"), get_y=ColReader("label"), splitter=IndexSplitter([23]))
        return block.dataloaders(frame, bs=3).train

    changed = FRAME.assign(label=["neg", "odd", *FRAME.label[2:]])
    assert digest_of_loader(loader(FRAME)) == digest_of_loader(loader(FRAME)) != digest_of_loader(loader(changed))


def test_another_learning_rate_applies_from_there_on():
    interrupt(long_run("."), 3, lambda learn: learn.fit(1, 0.01))
    with pytest.warns(UserWarning, match="learning rate was 0.01 and is now 0.002"):
        (learn := long_run(".")).fit(1, 0.002)
    assert learn.recorder.lrs == [0.01] * 2 + [0.002] * 4


def test_a_finished_fit_says_that_it_is_not_trained_again():
    two_cycles(first := long_run(".", cbs=busy_callbacks()))
    expected = outcome(first)
    start_again()
    with pytest.warns(UserWarning, match="not trained again.*delete that file"):
        two_cycles(second := long_run(".", cbs=busy_callbacks()))
    assert not second.seen.inputs
    assert_identical(outcome(second), expected)

    start_again()
    with pytest.raises(ValueError, match=r"a finished fit.*learning rate was 0\.01 and is now 0\.02"):
        long_run(".", cbs=busy_callbacks()).fit_one_cycle(2, 0.02)


def test_the_same_fit_again_in_one_process_trains():
    learn = long_run(".")
    learn.fit(1)
    learn.fit(1)
    assert len(learn.seen.inputs) == 12


@pytest.mark.filterwarnings("ignore:This fit was not trained again")
def test_a_script_of_several_fits():
    between = []

    def script(learn):
        learn.freeze()
        learn.fit_one_cycle(1)
        between.append(weights(learn.model.hf_model))
        learn.unfreeze()
        learn.fit_one_cycle(2)

    assert_resumes_exactly(partial(long_run, task="classification"), 9, script)
    assert_identical(between[-1], between[0])

    start_again()
    Path("broken/models/resume.pth").unlink()
    with pytest.raises(ValueError, match=r"resume_2\.pth.*trained again since"):
        script(long_run("broken", task="classification"))


@pytest.mark.filterwarnings("ignore:This fit was not trained again")
def test_a_later_fits_best_model_is_not_taken_for_an_earlier_ones():
    """The second fit has replaced the best model's file, and has not yet saved a checkpoint of its own."""

    def script(learn):
        learn.fit(1)
        learn.fit(3)

    resumed, unbroken = resumed_and_unbroken(
        lambda folder: long_run(folder, every=500, cbs=[SaveModelCallback()]), 8, script
    )
    assert_identical(outcome(resumed), outcome(unbroken))


class OutOfTime(Callback):
    def before_batch(self):
        if self.train_iter == 3:
            raise CancelFitException


def test_a_cancelled_fit_does_not_leak_into_another():
    (learn := long_run(".")).fit(1, cbs=OutOfTime())
    with pytest.raises(ValueError, match=r"learning rate was 0\.01 and is now 0\.1"):
        long_run(".").fit(1, 0.1)
    learn.fit(2)
    assert len(learn.recorder.losses) == 12 and Path("models/resume_2.pth").exists()


def test_early_stopping_finishes_a_fit_and_another_cancelling_does_not():
    def make():
        return long_run(".", cbs=[EarlyStoppingCallback(min_delta=100)])

    make().fit(5, cbs=OutOfTime())
    (resumed := make()).fit(5)
    assert len(resumed.seen.inputs) == 10
    start_again()
    with pytest.warns(UserWarning, match="had finished, after 12 steps"):
        make().fit(5)


def test_validating_finding_a_rate_and_exporting_leave_the_file_alone():
    interrupt(long_run("."), 3, two_cycles)
    saved, learn = Path("models/resume.pth").read_bytes(), long_run(".", every=1)
    learn.validate()
    learn.lr_find(num_it=6, show_plot=False, suggest_funcs=None)
    learn.export()
    with pytest.warns(UserWarning, match="load_learner"):
        assert load_learner("export.pkl").resume.every == 1
    assert Path("models/resume.pth").read_bytes() == saved


def test_the_file_is_an_ordinary_checkpoint():
    (learn := long_run(".")).fit(1)
    assert_identical(weights(long_run(".").load("resume").model.hf_model), weights(learn.model.hf_model))


# SIGTERM


@pytest.mark.parametrize(("event", "at", "n_steps"), [("before_batch", 2, 2), ("after_validate", 12, 6)])
@pytest.mark.filterwarnings("ignore:This fit was not trained again")
def test_sigterm_saves_after_the_next_step_and_ends_the_process(event, at, n_steps):
    def send(cb):
        if cb.train_iter == at:
            signal.raise_signal(signal.SIGTERM)

    def make(folder):
        return long_run(folder, every=500, cbs=[GradientAccumulation(5)])

    heard = []
    earlier = signal.signal(signal.SIGTERM, handler := lambda number, _: heard.append(number))
    try:
        with pytest.raises(SystemExit) as end:
            make("broken").fit_one_cycle(2, cbs=type("Send", (Callback,), {event: send})())
        assert signal.getsignal(signal.SIGTERM) is handler
    finally:
        signal.signal(signal.SIGTERM, earlier)
    assert (end.value.code, heard) == (143, [signal.SIGTERM])
    assert torch.load("broken/models/resume.pth")["run"]["n_steps"] == min(n_steps, 5)
    start_again()
    two_cycles(resumed := make("broken"))
    two_cycles(unbroken := make("unbroken"))
    assert_identical(outcome(resumed), outcome(unbroken))


# Refusals


@pytest.mark.parametrize("every", [0, 1.5, True, "500"])
def test_every_is_checked(every):
    with pytest.raises(ValueError, match="whole number of optimizer steps"):
        ResumeCallback(every)


def test_it_needs_the_other_callback():
    model = tiny("gpt2")
    with pytest.raises(ValueError, match="needs ModelParallelCallback"):
        Learner(DataLoaders(batches(model), []), model, LMLoss(), cbs=ResumeCallback).fit(1)


def test_a_users_own_checkpoint_is_not_replaced():
    (learn := long_run(".")).save("resume")
    with pytest.raises(ValueError, match="not written by ResumeCallback"):
        learn.fit(1)


def test_what_could_not_be_saved_is_refused_before_the_first_step(monkeypatch):
    class Odd(Callback):
        def state_dict(self):
            return {"file": Path("a")}

        def load_state_dict(self, state):
            pass

    with pytest.raises(ValueError, match="state_dict of Odd, which holds a PosixPath"):
        (learn := long_run(".")).fit(1, cbs=Odd())
    monkeypatch.setattr("blurr_mp.learner.files.free_bytes", lambda _: 1000)
    with pytest.raises(ValueError, match="Make room"):
        learn.fit(1)
    assert not learn.seen.inputs


def test_a_loader_without_a_length_is_refused():
    model = tiny("gpt2")
    with pytest.raises(ValueError, match=r"no length.*max_steps"):
        learner(model, DataLoader(Stream(), bs=3)).fit(1)

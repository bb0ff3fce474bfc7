"""Checkpoints, exported learners and transformers folders."""

import errno
import io
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers as hf
from fastai import optimizer as optimizers
from fastai.learner import load_learner
from fastai.losses import CrossEntropyLossFlat
from hardware import use_devices, vgpu
from oracle import assert_same, devices_of, learner, weights
from room import leave_room
from texts import TEXTS, task_model, text_learner, word_tokenizer
from zoo import batches, tiny

from blurr_mp.all import FusedAdamW, ModelParallelCallback, get_hf_objects
from blurr_mp.engines.one_process.parallelize import split_model

TORCH_ADAMW = partial(optimizers.OptimWrapper, opt=torch.optim.AdamW, eps=1e-5)


@pytest.mark.parametrize("opt_func", [FusedAdamW, optimizers.Adam, optimizers.ranger, TORCH_ADAMW])
@pytest.mark.parametrize(("devices", "offload"), [(3, False), (1, True)])
def test_a_resumed_run_equals_an_unbroken_one(opt_func, devices, offload):
    unbroken = text_learner("causal_lm", opt_func=opt_func)
    unbroken.fit(1)
    unbroken.save("half")
    unbroken.fit(2)
    callback = ModelParallelCallback(use_devices(devices)[::-1], offload_optimizer=offload)
    resumed = text_learner("causal_lm", task_model("causal_lm", seed=1), opt_func=opt_func, cbs=callback)
    resumed.load("half").fit(2)
    assert_same(weights(resumed.model.hf_model), weights(unbroken.model.hf_model), atol=2e-5)


def test_a_resumed_run_repeats_dropout():
    unbroken, resumed = (text_learner("seq2seq", task_model("seq2seq", dropout=0.2, seed=seed)) for seed in (0, 1))
    unbroken.fit(1)
    unbroken.save(file := io.BytesIO())
    unbroken.fit(1)
    file.seek(0)
    resumed.load(file).fit(1)
    assert_same(weights(resumed.model.hf_model), weights(unbroken.model.hf_model))


@pytest.mark.virtual
def test_loading_peaks_no_higher_than_training():
    learn = text_learner("causal_lm")
    with vgpu.measure() as training:
        learn.fit(1)
    learn.save("all")
    with vgpu.measure() as loading:
        learn.load("all")
    assert all(load <= train for load, train in zip(loading.peak_bytes, training.peak_bytes, strict=True))
    assert all(state["exp_avg"].device == param.device for param, state in learn.opt.state.items())


class MakesFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def rewritten(path, change):
    content = torch.load(path)
    change(content)
    torch.save(content, path)


def other_model(path, **changes):
    learner(model := tiny("gpt2", **changes), batches(model)).save(path.stem)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-99]), "cut short"),
        (lambda path: path.write_bytes(b""), "cut short"),
        (lambda path: torch.save({"model": MakesFolder(), "opt": {}}, path), "more than tensors"),
        (lambda path: torch.save([1], path), "not a checkpoint"),
        (lambda path: torch.save({"blurr_mp": 99}, path), "format 99"),
        (lambda path: torch.save({"blurr_mp": 1}, path), "not a checkpoint"),
        (partial(other_model, num_hidden_layers=3), "lacks transformer.h.3"),
        (partial(other_model, num_hidden_layers=5), "has no transformer.h.4"),
        (partial(other_model, vocab_size=50), r"shape \[50, 32\]"),
        (partial(rewritten, change=lambda content: content["opt"].pop("state")), "not a checkpoint"),
    ],
)
def test_a_bad_checkpoint_changes_nothing(damage, message):
    learn = learner(model := tiny("gpt2"), batches(model)[:1], opt_func=FusedAdamW, valid=[])
    learn.create_opt()
    damage(learn.save("bad"))
    learn.fit(1)
    before = weights(model), [state["exp_avg"].cpu() for state in learn.opt.state.values()]
    with pytest.raises(ValueError, match=message):
        learn.load("bad")
    assert_same((weights(model), [state["exp_avg"].cpu() for state in learn.opt.state.values()]), before, 0, 0)
    assert not Path("ran").exists()


def test_stock_checkpoints_and_other_optimizers_give_their_weights():
    source, learn = tiny("gpt2", seed=1), learner(model := tiny("gpt2"), batches(model))
    learner(tiny("gpt2"), batches(model), opt_func=FusedAdamW).save("adam")
    torch.save(source.state_dict(), "models/stock.pth")
    for name, expected in (("stock", source), ("adam", tiny("gpt2"))):
        with pytest.warns(UserWarning, match="Only the weights"):
            learn.load(name)
        assert_same(weights(model), weights(expected), 0, 0)


@pytest.mark.parametrize("method", ["save", "export", "save_pretrained"])
def test_a_full_disk_leaves_the_earlier_files(method, monkeypatch):
    def files():
        return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}

    def full_after(n_files):
        def fsync(_, written=[]):  # noqa: B006
            written.append(None)
            if len(written) > n_files:
                raise OSError(errno.ENOSPC, "No space left on device")

        return fsync

    learn = text_learner("classification")
    getattr(learn, method)("out")
    before = files()
    learn.fit(1)
    monkeypatch.setattr(os, "fsync", full_after(2 if method == "save_pretrained" else 0))
    with pytest.raises(OSError, match="No space"):
        getattr(learn, method)("out")
    assert files() == before


def test_an_export_opens_without_accelerators_and_the_learner_trains_on():
    learn, twin = (text_learner("classification") for _ in range(2))
    learn.loss_func = twin.loss_func = CrossEntropyLossFlat(weight=torch.ones(3))
    learn.fit(1)
    learn.export()
    script = "import torch; from fastai.learner import load_learner; learn = load_learner('export.pkl'); "
    script += f"torch.save(torch.tensor(learn.predict({TEXTS[1]!r})[2].tolist()), 'found.pt')"
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    subprocess.run([sys.executable, "-c", script], env=environment | {"CUDA_VISIBLE_DEVICES": ""}, check=True)
    assert_same(torch.load("found.pt").tolist(), learn.predict(TEXTS[1])[2].tolist())
    learn.fit(1)
    twin.fit(2)
    assert_same(weights(learn.model.hf_model), weights(twin.model.hf_model))


@pytest.mark.parametrize("task", ["causal_lm", "seq2seq"])
@pytest.mark.parametrize("half", [False, True])
def test_an_export_opens_on_other_devices(task, half, monkeypatch):
    learn = text_learner(task, cbs=ModelParallelCallback(use_devices(4)[2:]))
    (learn.to_bf16() if half else learn).fit(1)
    learn.export("out/export.pkl")
    expected = learn.generate(TEXTS[:2], max_new_tokens=4)
    devices = use_devices(2)
    monkeypatch.setattr("fastai.learner.default_device", lambda: devices[0])  # fastai knows no virtual devices.
    for cpu, homes in ((True, ["cpu"]), (False, devices)):
        loaded = load_learner("out/export.pkl", cpu=cpu)
        assert loaded.generate(TEXTS[:2], max_new_tokens=4) == expected
        assert devices_of(loaded.model) == set(homes)
        assert len(loaded.get_preds(dl=loaded.dls.test_dl(TEXTS[:3]))[0]) == 3


def test_a_learner_over_plain_batches_exports():
    learn = learner(model := tiny("gpt2", labels=3), data := batches(model))
    learn.logger = print
    learn.export()
    assert_same(load_learner("export.pkl").get_preds(dl=data)[0], learn.get_preds(dl=data)[0])


@pytest.mark.parametrize("task", ["classification", "causal_lm", "seq2seq"])
def test_save_pretrained_opens_in_transformers_and_straight_onto_stages(task):
    learn = text_learner(task)
    learn.fit(1)
    learn.save_pretrained("deep/folder")
    model = learn.model.hf_model
    assert_same(weights(type(model).from_pretrained("deep/folder")), weights(model), 0, 0)
    device_map = {1: [0], 0: [1, 2, 3]}
    _, config, tokenizer, loaded = get_hf_objects("deep/folder", type(model), model_kwargs={"device_map": device_map})
    assert_same(weights(loaded), weights(model), 0, 0)
    assert list(text_learner(task, loaded).model.device_map.values()) == list(device_map.values())
    assert tokenizer(TEXTS[0]) == word_tokenizer()(TEXTS[0])
    if task == "classification":
        assert list(config.id2label.values()) == list(learn.dls.vocab)
    with pytest.raises(ValueError, match="needs a folder"):
        learn.save_pretrained("deep/folder/config.json")


@pytest.mark.virtual
@pytest.mark.parametrize(("saved", "asked"), [(torch.bfloat16, None), (torch.float32, torch.bfloat16)])
def test_loading_onto_devices_that_are_each_too_small(saved, asked):
    model = tiny("llama", num_hidden_layers=8, hidden_size=64).to(saved)
    model.save_pretrained("folder")
    word_tokenizer().save_pretrained("folder")
    options = {"dtype": asked} if asked else {}
    expected = get_hf_objects("folder", hf.AutoModelForCausalLM, model_kwargs=options)[3]
    leave_room(int(0.7 * sum(param.nbytes for param in expected.parameters())))
    loaded = get_hf_objects("folder", hf.AutoModelForCausalLM, model_kwargs=options | {"device_map": "auto"})[3]
    assert loaded.dtype == expected.dtype == (asked or torch.float32)
    assert_same(weights(loaded), weights(expected), 0, 0)
    assert len(devices_of(loaded)) == 2


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_weights_wait_for_their_devices_in_the_mapped_file(monkeypatch):
    def watched(model, *args):
        lines = [line for line in Path("/proc/self/maps").read_text().splitlines() if line.endswith(".safetensors")]
        spans = [range(*(int(end, 16) for end in line.split()[0].split("-"))) for line in lines]
        mapped.extend(any(param.data_ptr() in span for span in spans) for param in model.parameters())
        split_model(model, *args)

    tiny("llama").bfloat16().save_pretrained("folder")
    word_tokenizer().save_pretrained("folder")
    mapped = []
    monkeypatch.setattr("blurr_mp.learner.factory.split_model", watched)
    get_hf_objects("folder", hf.AutoModelForCausalLM, model_kwargs={"device_map": "auto"})
    assert set(mapped) == {True}

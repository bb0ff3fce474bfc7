"""Files that releases wrote still open, and give what they gave then. `formats/make.py` writes a release's set."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from fastai.callback.tracker import SaveModelCallback
from fastai.learner import load_learner
from formats import interrupted_runs, jobs, singles
from hardware import use_devices
from oracle import assert_same, devices_of
from releases import opens_released_exports
from safetensors.torch import load_file
from texts import TEXTS, text_learner
from zoo import tiny

from blurr_mp.all import plan_training
from blurr_mp.learner import callback

FOLDER = Path(__file__).parents[1] / "formats"
EXPORTS = sorted(FOLDER.glob("*/*.pkl"))
HALF_PRECISION = {"bf16": 0.05, "fp16_classifier": 0.01}  # The error allowed in an epoch's update

pytestmark = pytest.mark.filterwarnings("ignore:load_learner")


def exports(*names):
    chosen = [file for file in EXPORTS if not names or file.stem in names]
    return pytest.mark.parametrize("export", chosen, ids=lambda file: f"{file.parent.name}-{file.stem}")


@pytest.fixture(autouse=True)
def accumulating_by_rows(monkeypatch):
    """The updates were recorded when accumulated batches still counted by their rows, which was a fault."""
    monkeypatch.setattr("blurr_mp.learner.accumulation.Window.add", lambda *_: 1.0)


def recorded(export):
    return json.loads(export.with_suffix(".json").read_text())


def recorded_weights(export):
    return load_file(export.with_suffix(".safetensors"))


def assert_close(found, expected, where="answers"):
    """Compare nested JSON: floats to rounding, and the rest exactly."""
    if isinstance(expected, dict):
        for key in expected:
            assert_close(found[key], expected[key], f"{where}[{key!r}]")
    elif isinstance(expected, list):
        assert isinstance(found, list) and len(found) == len(expected), f"{where} is {found}, not {expected}"
        for index, pair in enumerate(zip(found, expected, strict=True)):
            assert_close(*pair, f"{where}[{index}]")
    elif isinstance(expected, float):
        assert found == pytest.approx(expected, rel=1e-4, abs=1e-5), where
    else:
        assert found == expected, where


def assert_updated_as_recorded(learn, export, key):
    weights = recorded_weights(export)
    error = (jobs.flat_weights(learn) - weights[key]).norm() / (weights[key] - weights["saved"]).norm()
    assert error < HALF_PRECISION.get(export.stem, 1e-3)


def test_the_first_release_has_every_kind_of_file():
    for suffix in (".pkl", ".pth"):
        assert len(list(FOLDER.glob(f"0.1.0/*{suffix}"))) == 14


@exports()
@opens_released_exports
def test_an_export_opens_whole(export):
    learn, expected = load_learner(export, cpu=False), recorded(export)
    assert jobs.settings(learn) == expected["settings"]
    assert set(expected["callbacks"]) <= {cb.name for cb in learn.cbs}
    assert torch.equal(jobs.flat_weights(learn), recorded_weights(export)["saved"])


@exports()
@opens_released_exports
def test_an_export_gives_the_same_answers(export):
    learn = load_learner(export)
    assert_close(jobs.answers(learn), recorded(export)["answers"])
    assert devices_of(learn.model) == {"cpu"}


@pytest.mark.thinned
@exports()
@pytest.mark.parametrize("used", [False, True], ids=["unused", "used"])
@opens_released_exports
def test_an_export_is_exported_again(export, used):
    learn = load_learner(export)
    if used:
        jobs.answers(learn)
    learn.export("again.pkl")
    again = load_learner("again.pkl")
    assert jobs.settings(again) == recorded(export)["settings"]
    assert_close(jobs.answers(again), recorded(export)["answers"])


@exports()
@opens_released_exports
def test_an_export_trains_on(export):
    learn = jobs.train_on(export.stem, export)
    assert_updated_as_recorded(learn, export, "trained on")
    expected = recorded(export)["metrics after training on"]
    assert list(learn.final_record) == pytest.approx(expected, rel=HALF_PRECISION.get(export.stem, 1e-3))


@exports()
def test_a_checkpoint_resumes(export):
    assert_updated_as_recorded(jobs.resume(export.stem, export.with_suffix(".pth")), export, "resumed")


@exports()
@opens_released_exports
def test_an_export_takes_its_checkpoint_and_resumes(export):
    learn = load_learner(export, cpu=False)
    learn.dls = jobs.build(export.stem, seed=1).dls
    learn.create_opt()
    assert_updated_as_recorded(jobs.fit(learn.load(export.with_suffix(""))), export, "resumed")


@exports("options")
@opens_released_exports
def test_an_export_keeps_the_callbacks_options(export):
    plan = jobs.train_on(export.stem, export).model_parallel.plan
    assert plan.checkpointed_blocks == [0, 1]
    assert plan.offload_optimizer
    assert plan.headroom == 0.25


@exports("lora", "t5", "compat_classifier")
@opens_released_exports
def test_an_export_is_split_over_this_machines_devices(export, monkeypatch):
    devices = use_devices(2)
    monkeypatch.setattr("fastai.learner.default_device", lambda: torch.device(devices[0]))
    learn = load_learner(export, cpu=False)
    assert_close(jobs.answers(learn), recorded(export)["answers"])
    assert devices_of(learn.model) == set(devices)


@exports("lora", "t5", "compat_classifier")
@opens_released_exports
def test_the_model_of_an_export_runs_before_its_learner_is_used(export):
    """Its hooks and its placement are then still the release's."""
    model, answers = load_learner(export).model, recorded(export)["answers"]
    inputs, targets = answers["batch"]
    inputs = {name: torch.tensor(rows) for name, rows in inputs.items()}
    if model.hf_model.config.is_encoder_decoder:
        inputs["labels"] = torch.tensor(targets)
    expected = torch.tensor(answers["get_preds"][1])[:2]  # The second row's first tokens, or classes
    for logits in (model(inputs), model.hf_model(**inputs).logits):
        assert_same(logits[1].softmax(-1)[:2], expected, atol=1e-5)
    assert model.device_map == {"cpu": [0, 1]}


def small_learner(seed):
    sizes = {"hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 2}
    model = tiny("llama", 3, seed, num_key_value_heads=1, initializer_range=0.5, **sizes)
    learn = text_learner("classification", model, lr=0.05, model_dir=".")
    learn.freeze()
    return learn


def assert_predicts(learn, key):
    expected = json.loads((FOLDER / "recorded_1.json").read_text())[key]
    assert_same([learn.predict(text)[2].tolist() for text in TEXTS[:2]], expected)


def test_checkpoint_format_1():
    learn = small_learner(seed=1).load(FOLDER / "checkpoint_1")
    assert_predicts(learn, "saved")
    learn.fit(1)
    assert_predicts(learn, "resumed")


def test_checkpoint_format_1_with_a_score_and_without_checksums():
    shutil.copy(FOLDER / "checkpoint_1_best.pth", "model.pth")
    learn = small_learner(seed=1)
    learn.fit(2, 0, cbs=SaveModelCallback(), start_epoch=1)  # Its one epoch is no better, so the file is loaded.
    assert_predicts(learn, "saved")


@pytest.mark.parametrize("version", [1, 3])
@opens_released_exports
def test_export_format(version):
    assert_predicts(load_learner(FOLDER / f"learner_{version}.pkl"), "saved")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[opens_released_exports] if ".pkl" in name else []) for name in singles.LEARNERS]
)
def test_a_file_of_one_feature(name):
    if singles.LEARNERS[name] is singles.qlora:
        pytest.importorskip("bitsandbytes")
    torch.manual_seed(1)
    file = FOLDER / name
    learn = load_learner(file) if file.suffix == ".pkl" else singles.LEARNERS[name]().load(file.with_suffix(""))
    assert_close(jobs.as_json(singles.answers(learn, name)), json.loads(singles.RECORDED.read_text())[name])


def test_the_kept_checkpoints_have_their_features():
    kept = {name: torch.load(FOLDER / name) for name in singles.LEARNERS if name.endswith(".pth")}
    assert {name: (content["blurr_mp"], *content.keys() & {"base", "reference"}) for name, content in kept.items()} == {
        "checkpoint_1_reference.pth": (1, "reference"),
        "checkpoint_2_without_base.pth": (2, "base"),
        "checkpoint_2_quantized.pth": (2,),
    }


@pytest.mark.parametrize("name", ["run_1", "run_1_checkpoint_3"])
def test_an_interrupted_run_goes_on(name, capsys):
    shutil.copytree(FOLDER / name, name)
    found = interrupted_runs.fit(interrupted_runs.learner(name))
    assert "after step 4" in capsys.readouterr().out
    expected = json.loads(Path(name, "recorded.json").read_text())
    assert_same(jobs.as_json(found), expected, rtol=1e-3)


def test_a_newer_run_is_refused():
    content = torch.load(FOLDER / "run_1/resume.pth")
    torch.save(content | {"run": {"format": 99}}, "resume.pth")
    with pytest.raises(ValueError, match=r"format 99.*Upgrade"):
        interrupted_runs.fit(interrupted_runs.learner("."))


def test_speeds_format_1():
    plan = plan_training(tiny("llama"), "1GiB", batch_size=2, seq_len=4, speeds=FOLDER / "speeds_1.json")
    rates = {"fp32_flops": 2e12, "half_flops": 3e13, "memory_bytes": 4e11, "link_bytes": 5e9, "launch_seconds": 6e-5}
    assert plan.to_dict()["speeds"] == {"measured": rates, "given": {}, "assumed": {"network_bytes": 1e10}}


def test_a_newer_export_is_refused(monkeypatch):
    with monkeypatch.context() as newer:
        newer.setattr(callback, "EXPORT_FORMAT", 99)
        small_learner(0).export()
    with pytest.raises(ValueError, match=r"format 99.*Upgrade"):
        load_learner("export.pkl")

"""The command line, called in this process on tiny models."""

import json
import re
import resource
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest
import torch
import transformers as hf
from fastai.learner import Learner
from folders import save_tiny
from hardware import use_devices, vgpu

from blurr_mp.all import plan_training
from blurr_mp.cli.main import main
from blurr_mp.errors import CannotGenerate, JobDoesNotFit, WeightsDoNotFit

ROWS = pd.DataFrame(
    {"text": f"{subject} was {word}", "label": label}
    for word, label in {"good": "yes", "bad": "no", "fair": "maybe"}.items()
    for subject in ("the film", "the book", "this long play", "it") * 3
)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    words = [*ROWS.text, *ROWS.label]
    return {family: save_tiny(family, tmp_path_factory.mktemp(family), words) for family in ("gpt2", "t5", "bert")}


@pytest.fixture
def run(capsys, models):
    """Run a command line, in which `{gpt2}` stands for that model's folder. Gives the status and both outputs."""
    ROWS.to_csv("rows.csv", index=False)

    def run(line, *more):
        capsys.readouterr()
        try:
            status = main([*line.format(**models).split(), *more])
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


def losses(out):
    return tuple(map(float, re.search(r"Validation loss: (\S+) before, (\S+) after", out).groups()))


@pytest.mark.parametrize(
    ("line", "task"),
    [
        ("--model {gpt2} --data rows.csv --label-col LABEL", "classification"),
        ("--model {gpt2} --data rows.txt --max-length 8", "causal_lm"),
        ("--model {t5} --data rows.jsonl --precision bf16", "seq2seq"),
    ],
)
def test_each_task_learns_and_is_saved(run, line, task):
    Path("rows.txt").write_text("\n\n".join(ROWS.text))
    ROWS.to_json("rows.jsonl", orient="records", lines=True)
    status, out, err = run(f"train {line} --epochs 3 --lr 3e-3 --out new/model")
    assert (status, err) == (0, "")
    before, after = losses(out)
    assert after < before and f"for {task}" in out
    assert all(re.search(rf"{device}: blocks .*peak memory", out) for device in use_devices(2))
    assert ("Sample:" in out) == (task != "classification")
    assert hf.AutoTokenizer.from_pretrained("new/model").pad_token == "<pad>"
    if task == "classification":
        saved = hf.AutoModelForSequenceClassification.from_pretrained("new/model")
        assert saved.config.id2label == {0: "maybe", 1: "no", 2: "yes"}
        ROWS[ROWS.label != "no"].to_csv("two.csv", index=False)
        assert run("train --model new/model --task classification --data two.csv")[0] == 0


def test_without_data_it_trains_on_the_python_manual(run):
    status, out, _ = run("train --model {gpt2} --bs 64 --device-map cpu")
    assert status == 0 and "the Python manual" in out and "cpu: blocks 0-3" in out


def test_the_map_does_not_change_the_result(run):
    line = "train --model {gpt2} --data rows.csv --lr 3e-3 --device-map"
    whole, listed, by_block = (run(line, given)[1] for given in ("cpu", "1,0", '{"1": [0], "0": [1, 2, 3]}'))
    assert losses(listed) == pytest.approx(losses(whole), abs=2e-4) == losses(by_block)
    assert f"{use_devices(2)[1]}: blocks 0," in by_block


def test_a_model_folder_is_replaced_only_when_asked(run):
    line = "train --model {gpt2} --data rows.csv --out model"
    Path("model").mkdir()
    assert run(line)[0] == 0
    saved = Path("model/model.safetensors").read_bytes()
    status, out, err = run(line, "--lr", "1e-2")
    assert (status, out) == (1, "") and "--overwrite" in err
    assert Path("model/model.safetensors").read_bytes() == saved
    assert run(line, "--lr", "1e-2", "--overwrite")[0] == 0
    assert Path("model/model.safetensors").read_bytes() != saved


def test_a_model_that_transformers_would_not_save_is_saved(run, models):
    shutil.copytree(models["gpt2"], "base")
    Path("base/generation_config.json").write_text('{"temperature": 0.6}')
    Path("disk/lost+found").mkdir(parents=True)
    assert run("train --model base --data rows.csv --out disk")[0] == 0
    assert hf.AutoModelForCausalLM.from_pretrained("disk").generation_config.temperature == 0.6
    assert not list(Path("disk").glob(".partial-*"))


@pytest.mark.parametrize(
    ("owner", "name", "stand_in", "cause"),
    [
        (shutil, "disk_usage", lambda _: SimpleNamespace(total=2**30, free=1000), "Make room"),
        (resource, "getrlimit", lambda _: (1000, 1000), "ulimit -f"),
        (Path, "write_bytes", lambda *_: Path("absent/file").touch(), "Cannot write"),
        (hf.PreTrainedTokenizerFast, "save_pretrained", lambda *_: json.dumps({1j}), "not JSON serializable"),
    ],
)
def test_a_save_that_would_fail_is_found_before_training(run, monkeypatch, owner, name, stand_in, cause):
    Path("model").mkdir()
    Path("model/config.json").write_text("{}")
    monkeypatch.setattr(Learner, "validate", raising(AssertionError("The run began.")))
    monkeypatch.setattr(owner, name, stand_in)
    assert_one_line(run("train --model {gpt2} --data rows.csv --out model --overwrite"), cause)
    assert [path.name for path in Path("model").iterdir()] == ["config.json"]


def assert_one_line(result, cause):
    status, _, err = result
    assert status != 0 and len(err.splitlines()) == 1 and cause in err, err


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "required"),
        ("train --bs 0", "whole number"),
        ("train --lr nan", "above 0"),
        ("train --task poetry", "causal_lm"),
        ("train --device-map [0,", "cannot read"),
        ("train --data absent.csv", "does not exist"),
        ("train --out rows.csv/model", "not a folder"),
        ("train --dp 2", "torchrun"),
        ("train --model ./no/such/folder", "no such folder"),
        ("train --model .", "Cannot load"),
        ("train --model {t5}", "Give --data"),
        ("train --model {bert}", "--task classification"),
        ("train --model {gpt2} --task seq2seq --data rows.csv", "cannot do"),
        ("train --model {gpt2} --data rows.csv --text-col review", "'text', 'label'"),
        ("train --model {gpt2} --data rows.csv --device-map 0,99", "not available"),
        ("train --model {gpt2} --data rows.csv --lr 1e30 --out model", "nothing was saved"),
        ("plan {gpt2} --devices lots --batch-size 4 --seq-len 8", "lots"),
        ("plan {gpt2} --batch-size 4 --seq-len 8 --speeds absent.json", "cannot read that file"),
        ("train --model {gpt2} --speeds rows.csv", "not a file of speeds"),
        ("check --save-speeds rows.csv/speeds.json", "Cannot write"),
        ("plan {gpt2} --batch-size 4 --checkpointing maybe", "auto, on or off"),
    ],
)
def test_a_mistake_is_one_line(run, line, cause):
    assert_one_line(run(line), cause)
    assert not Path("model").exists()


@pytest.mark.virtual
@pytest.mark.parametrize("capacity", [20_000, 200_000])
def test_running_out_of_memory_is_one_line(run, capacity):
    vgpu.set_capacity(capacity)
    assert_one_line(run("train --model {gpt2} --data rows.csv"), "Out of memory")


def raising(error):
    def fail(*args, **kwargs):
        raise error

    return fail


@pytest.mark.parametrize(
    ("error", "ending"),
    [
        (WeightsDoNotFit("No room."), "Out of memory. No room."),
        (JobDoesNotFit("No.\ntable\nFreeze weights."), "No. Freeze weights. A lower --bs or --max-length needs less."),
        (MemoryError(), "A lower --bs or --max-length needs less."),
        (RuntimeError("odd"), "RuntimeError: odd (--debug shows where)"),
    ],
)
def test_the_type_of_a_failure_decides_its_line(run, monkeypatch, error, ending):
    monkeypatch.setattr(Learner, "validate", raising(error))
    assert_one_line(run("train --model {gpt2} --data rows.csv"), f"{ending}\n")


def test_a_host_without_memory_is_not_blamed_on_the_model(run, monkeypatch):
    def allocate(*args, **kwargs):
        return torch.empty(2**60, dtype=torch.uint8)

    monkeypatch.setattr(hf.AutoModelForCausalLM, "from_pretrained", allocate)
    assert_one_line(run("train --model {gpt2} --data rows.csv"), "error: Out of memory")


def test_a_layout_that_cannot_generate_skips_the_sample(run, monkeypatch):
    monkeypatch.setattr(Learner, "generate", raising(CannotGenerate("not under this layout")))
    status, out, _ = run("train --model {gpt2} --data rows.csv")
    assert status == 0 and "Validation loss" in out and "Sample" not in out


@pytest.mark.parametrize(("devices", "fits"), [("2x1GiB", True), ("2x0.1MiB", False)])
def test_plan_prints_the_planners_answer(run, models, devices, fits):
    line = f"plan {{gpt2}} --devices {devices} --batch-size 4 --seq-len 16 --checkpointing on --micro-batches 2"
    plan = plan_training(models["gpt2"], devices, batch_size=4, seq_len=16, checkpointing=True, micro_batches=2)
    assert plan.fits == fits
    assert run(line)[:2] == (0, f"{plan}\n")
    assert json.loads(run(line, "--json")[1]) == plan.to_dict()


def test_help_does_not_import_pytorch():
    command = [sys.executable, "-X", "importtime", "-m", "blurr_mp", "train", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--device-map" in done.stdout
    assert "argparse" in done.stderr and "torch" not in done.stderr

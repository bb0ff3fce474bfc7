"""The command line, called in this process on tiny models."""

import json
import re
import resource
import shutil
import signal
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
from hardware import use_bitsandbytes, use_devices, vgpu
from oracle import assert_same
from safetensors.torch import load_file

from blurr_mp.all import ResumeCallback, plan_training
from blurr_mp.cli.main import main, make_parser
from blurr_mp.cli.setup import set_up
from blurr_mp.errors import JobDoesNotFit, WeightsDoNotFit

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


def write_chats(name, rows):
    chats = [[{"role": "user", "content": row.text}, {"role": "assistant", "content": row.label}] for row in rows]
    Path(name).write_text("\n".join(json.dumps({"messages": messages}) for messages in chats))


def test_conversations_train_an_adapter_that_trains_on_and_merges(run, models, monkeypatch):
    peft = pytest.importorskip("peft")
    write_chats("chats.jsonl", ROWS[:16].itertuples())
    write_chats("dev.jsonl", ROWS[10:15].itertuples())
    Path("turns.jinja").write_text("{% for m in messages %}{{ m.content }} </s> {% endfor %}")
    shutil.copytree(models["gpt2"], "base")
    line = "train --model base --data chats.jsonl --valid-data dev.jsonl --chat-template turns.jinja --lora-rank 2"
    status, out, err = run(line, "--lr", "0.03", "--out", "adapter")
    assert (status, err) == (0, "") and "Recognised the task chat" in out and "5 held out" in out
    before, after = losses(out)
    assert after < before

    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    again = run("train --config ../adapter/train_settings.yaml --merge --pack --out merged")[1]
    assert losses(again)[0] == before and "16 rows packed into" in again
    assert losses(run("train --config merged/train_settings.yaml --no-pack --overwrite")[1]) == (before, after)
    tiny_base = hf.AutoModelForCausalLM.from_pretrained("../base")
    adapted = peft.PeftModel.from_pretrained(tiny_base, "../adapter", torch_device="cpu")
    ids = torch.tensor([[3, 4, 5]])
    assert_same(hf.AutoModelForCausalLM.from_pretrained("merged")(ids).logits, adapted(ids).logits)
    assert hf.AutoTokenizer.from_pretrained("merged").chat_template == Path("../turns.jinja").read_text()

    line = "train --model ../adapter --data ../chats.jsonl --valid-data ../dev.jsonl"
    start, end = losses(run(line, "--lr", "0.01")[1])
    assert start == after > end
    Path("pairs.jsonl").write_text(json.dumps({"prompt": "it was", "chosen": " good", "rejected": " bad"}))
    assert "The reference is the adapter's base" in run("train --model ../adapter --data pairs.jsonl")[1]
    assert_one_line(run(line, "--lora-rank", "4"), "an adapter of rank 2")
    assert_one_line(run("train --model ../adapter --data ../rows.csv --label-col label"), "an adapter for CAUSAL_LM")


def test_new_heads_train_beside_the_adapters_and_the_folder_may_move(run):
    pytest.importorskip("peft")
    ROWS[::3].assign(other=ROWS.text).to_csv("pairs.csv", index=False)
    line = "train --data pairs.csv --text-col text --text-col other"
    out = run(f"{line} --model {{bert}} --lora-rank 2 --lr 0.01 --out first")[1]
    settings = json.loads(Path("first/adapter_config.json").read_text())
    assert settings["task_type"] == "SEQ_CLS" and "bert.pooler.dense" in settings["modules_to_save"]
    Path("first").rename("moved")
    assert losses(run(f"{line} --model moved --merge --out merged")[1])[0] == losses(out)[1]
    assert hf.AutoConfig.from_pretrained("merged").id2label == {0: "maybe", 1: "no", 2: "yes"}
    assert hf.AutoTokenizer.from_pretrained("merged").pad_token == "<pad>"


def test_lora_over_a_bf16_base_is_what_the_planner_assumes(run, models):
    pytest.importorskip("peft")
    flags = f"train --model {models['gpt2']} --data rows.csv --lora-rank 2 --precision bf16"
    learn = set_up(make_parser().parse_args(flags.split())).learn
    model = learn.model.hf_model
    kinds = {(param.requires_grad, param.dtype) for param in model.parameters()}
    assert kinds == {(False, torch.bfloat16), (True, torch.float32)} and learn.lr == 3e-4
    line = "plan {gpt2} --devices 2x1GiB --batch-size 4 --seq-len 16 --precision bf16 --lora-rank 2 --json"
    own = plan_training(model, "2x1GiB", batch_size=4, seq_len=16, precision="bf16")
    assert json.loads(run(line)[1])["peak_bytes"] == own.to_dict()["peak_bytes"]


def test_qlora_is_trained_saved_repeated_and_merged(run, models):
    pytest.importorskip("peft")
    pytest.importorskip("bitsandbytes")
    use_bitsandbytes()
    ROWS[::3][["text"]].to_csv("few.csv", index=False)
    status, out, err = run("train --model {gpt2} --data few.csv --quantize nf4 --lr 1e-2 --out adapter")
    assert (status, err) == (0, "") and "rank 16" in out and "over a quantized base" in out
    assert {"quantize: nf4", "lora_rank: 16"} <= set(Path("adapter/train_settings.yaml").read_text().splitlines())
    assert losses(run("train --config adapter/train_settings.yaml --merge --out merged")[1]) == losses(out)
    assert "quantization_config" not in Path("merged/config.json").read_text()
    flags = ["train", "--model", "merged", "--data", "few.csv"]
    assert set_up(make_parser().parse_args(flags)).learn.validate()[0] == pytest.approx(losses(out)[1], abs=2e-4)


@pytest.mark.parametrize(
    "flags",
    [
        "{gpt2} --quantize int8 --precision bf16",
        "packed --quantize nf4",
        "{gpt2} --optimizer compact_adamw --precision bf16",
        *(pytest.param(flags, marks=pytest.mark.sweep) for flags in ("packed", "{gpt2} --quantize fp4 --lora-rank 2")),
    ],
)
def test_plan_assumes_the_model_that_train_loads(run, models, flags):
    pytest.importorskip("peft")
    pytest.importorskip("bitsandbytes")
    if "packed" in flags:
        fp4 = {"quantization_config": hf.BitsAndBytesConfig(load_in_4bit=True), "dtype": torch.bfloat16}
        shutil.copytree(models["gpt2"], "packed")
        hf.AutoModelForCausalLM.from_pretrained(models["gpt2"], device_map="cpu", **fp4).save_pretrained("packed")
    args = make_parser().parse_args(f"train --data rows.csv --task causal_lm --model {flags}".format(**models).split())
    model = set_up(args).learn.model.hf_model
    job = {"batch_size": 4, "seq_len": 16, "precision": args.precision, "optimizer": args.optimizer or "fused_adamw"}
    planned = run(f"plan {flags} --devices 2x1GiB --batch-size 4 --seq-len 16 --json")[1]
    assert json.loads(planned)["peak_bytes"] == plan_training(model, "2x1GiB", **job).to_dict()["peak_bytes"]


def test_a_mistake_in_the_validation_rows_names_their_file(run):
    line = "train --model {gpt2} --data rows.csv --valid-data dev.jsonl"
    Path("dev.jsonl").write_text('{"body": "a"}\n{"body": "b"}')
    assert_one_line(run(line), "dev.jsonl: There is no column 'text'")
    Path("dev.jsonl").write_text('{"text": "a"}\n{"text": ["b"]}')
    assert_one_line(run(line), "dev.jsonl: In the validation split: Row 2")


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
        ("train --data rows.csv --valid-data absent.csv", "--valid-data absent.csv does not exist"),
        ("train --valid-data rows.csv", "Give --data"),
        ("train --config absent.yaml", "cannot read absent.yaml"),
        ("train --model {t5} --data rows.csv --pack", "Leave out --pack"),
        ("train --model {gpt2} --data rows.csv --optimizer lion", "it must be one of fused_adamw, compact_adamw"),
        ("train --model {t5} --data rows.csv --task seq2seq --chat-template chatml", "Leave out --chat-template"),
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


def saved_weights(folder):
    return load_file(Path(folder, "model.safetensors"))


def test_a_run_that_is_terminated_goes_on_with_the_same_command(run, monkeypatch):
    line = "train --model {gpt2} --data rows.csv --bs 4 --max-steps 10 --validate-every 4 --save-every 3 --out"
    status, unbroken, _ = run(line, "unbroken")
    assert "tokens_per_second" in unbroken and re.search(r"Step \d of 10: .* tokens/s, \d+ s left", unbroken)
    assert status == 0 and re.findall(r"^step \d+ ", unbroken, re.M) == ["step 4 ", "step 8 "]

    def terminate(cb):
        if cb.train_iter == 4 and cb.training:
            signal.raise_signal(signal.SIGTERM)

    with monkeypatch.context() as patch:
        patch.setattr(ResumeCallback, "before_batch", terminate, raising=False)
        status, out, _ = run(line, "broken", "--resume")
    assert status == 143 and "saved step 5" in out
    status, _, err = run(line, "broken")
    assert status == 1 and "Add --resume" in err
    status, _, err = run(line, "broken", "--resume", "--bs", "2")
    assert status == 1 and "batch size was 4 and is now 2" in err

    status, out, err = run(line, "broken", "--resume")
    assert (status, err) == (0, "") and "5 of 10 batches are done" in out
    assert losses(out) == losses(unbroken)
    assert_same(saved_weights("broken"), saved_weights("unbroken"), rtol=0, atol=0)
    assert not Path("broken/resume-checkpoint").exists()
    assert "may have finished" in run(line, "broken", "--resume")[2]
    assert run("train --config broken/train_settings.yaml --out again")[0] == 0
    assert_same(saved_weights("again"), saved_weights("unbroken"), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("flags", "message"),
    [("--resume", "Give --out"), ("--save-every 5", "Give --out"), ("--max-steps 5 --epochs 2", "Leave one of them")],
)
def test_flags_of_a_long_run_that_do_not_go_together(run, flags, message):
    status, _, err = run(f"train {flags}")
    assert status == 1 and message in err

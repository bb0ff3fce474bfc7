"""`blurr-mp check` in one process, with planted faults, and the speeds that it hands to the planner."""

import getpass
import json
import platform
import re
import warnings
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from hardware import use_devices, vgpu
from oracle import learner
from zoo import batches, tiny

from blurr_mp.all import FusedAdamW, ModelParallelWrapper, parallelize, plan_training
from blurr_mp.cli.checks import speeds
from blurr_mp.cli.checks.one_process import OneProcessChecks
from blurr_mp.cli.main import main
from blurr_mp.learner import optimizer
from blurr_mp.model.devices import CPU, visible_devices

pytestmark = pytest.mark.virtual


@pytest.fixture
def check(capsys, monkeypatch):
    """Run the command with the trials whose titles begin with `only`. Gives the status and both outputs."""
    monkeypatch.setattr(speeds, "LONG_ENOUGH", 0)
    every_trial = OneProcessChecks.trials

    def run(*arguments, only=""):
        def chosen(checks):
            return [trial for trial in every_trial(checks) if trial[0].startswith(only)]

        monkeypatch.setattr(OneProcessChecks, "trials", chosen)
        return main(["check", *arguments]), *capsys.readouterr()

    return run


def lines(out, verdict):
    return [line.removeprefix(verdict).strip() for line in out.splitlines() if line.startswith(verdict)]


def hide_accelerators(monkeypatch, count=0, error="Found no driver on your system"):
    """As PyTorch behaves where it was built for an accelerator that it cannot use."""
    empty = torch.empty

    def allocate(*args, **kwargs):
        if kwargs.get("device") == "vgpu":
            raise RuntimeError(error)
        return empty(*args, **kwargs)

    monkeypatch.setattr(torch.accelerator, "is_available", lambda: False)
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: count)
    monkeypatch.setattr(torch, "empty", allocate)


def test_sound_devices_pass_and_the_planner_takes_their_speeds(check):
    status, out, err = check("--save-speeds", "new/speeds.json")
    assert (status, err) == (0, "") and len(lines(out, "ok")) == 7, out
    assert "all 6 links" in out and 95 <= int(re.search(r"(\d+)% of the memory that was planned", out)[1]) <= 105, out
    assert f"torch {torch.__version__}" in out
    saved = json.loads(Path("new/speeds.json").read_text())["speeds"]
    plan = plan_training(tiny("llama"), "2x1GiB", batch_size=2, seq_len=4, speeds="new/speeds.json")
    assert plan.to_dict()["speeds"] == {"measured": saved, "given": {}, "assumed": {"network_bytes": 1e10}}
    given = plan_training(tiny("llama"), "2x1GiB", batch_size=2, seq_len=4, speeds=saved)
    assumed = plan_training(tiny("llama"), "2x1GiB", batch_size=2, seq_len=4)
    assert plan.step_seconds == given.step_seconds != assumed.step_seconds


def test_one_accelerator_shares_the_model_with_the_cpu(check):
    use_devices(1)
    with vgpu.measure() as run:
        status, out, _ = check(only="Training on")
    assert status == 0 and lines(out, "ok")[0].startswith("Training on vgpu:0, cpu:")
    assert run.kernels[0] > 0


def test_a_machine_without_accelerators_passes(check, monkeypatch):
    hide_accelerators(monkeypatch)
    status, out, _ = check(only=("Links", "Training on", "Memory", "Speed"))
    assert (status, len(lines(out, "ok")), len(lines(out, "skipped"))) == (0, 2, 2), out


def break_link(monkeypatch, source, target, fault):
    """`fault` is given what was sent, and what arrived before on `target` in that size, as a reused block holds it."""
    to, earlier = torch.Tensor.to, {}

    def copy(tensor, *args, **kwargs):
        result = to(tensor, *args, **kwargs)
        if str(result.device) == target and result is not tensor:
            if str(tensor.device) == source:
                result = fault(result, earlier.get(result.shape, result))
            earlier[result.shape] = result
        return result

    monkeypatch.setattr(torch.Tensor, "to", copy)


def nothing_arrives(sent, earlier):
    return earlier


def large_copies_lose_their_end(sent, earlier):
    return sent if sent.nbytes < 2**20 else torch.cat([sent[:-64], torch.zeros_like(sent[-64:])])


@pytest.mark.parametrize(
    ("source", "target", "fault", "named"),
    [
        ("vgpu:2", "vgpu:0", nothing_arrives, "from vgpu:2 to vgpu:0. "),
        ("vgpu:1", "vgpu:3", large_copies_lose_their_end, "from vgpu:1 to vgpu:3. "),
        ("cpu", "vgpu:1", large_copies_lose_their_end, "the CPU and vgpu:1 arrives"),
    ],
)
def test_a_broken_link_is_named(check, monkeypatch, source, target, fault, named):
    use_devices(4)
    break_link(monkeypatch, source, target, fault)
    status, out, err = check("--save-speeds", "speeds.json", only="Links")
    assert status == 1 and named in lines(out, "FAILED")[0] and "Links" in err
    assert not Path("speeds.json").exists()


def test_placing_a_model_finds_a_link_that_delivers_nothing(monkeypatch):
    break_link(monkeypatch, "vgpu:1", "vgpu:0", nothing_arrives)
    with pytest.raises(RuntimeError, match="from vgpu:1 to vgpu:0 did not arrive intact"):
        parallelize(tiny("gpt2"))


@pytest.mark.parametrize("factor", [1.01, torch.nan])
def test_a_device_that_miscalculates_fails(check, monkeypatch, factor):
    silu = F.silu
    monkeypatch.setattr(F, "silu", lambda x, **_: silu(x) * (factor if x.device.index == 1 else 1))
    status, out, _ = check(only="Training on")
    assert status == 1 and "updates differ" in lines(out, "FAILED")[0]


def test_offloaded_state_that_never_comes_home_fails(check, monkeypatch):
    monkeypatch.setattr(optimizer, "_send_home", lambda value, home, pins: value.cpu() if home is None else home)
    status, out, _ = check(only="Training with checkpointing")
    assert status == 1 and "updates differ" in lines(out, "FAILED")[0]


def test_a_peak_beyond_the_plan_fails(check, monkeypatch):
    step = FusedAdamW.step
    monkeypatch.setattr(FusedAdamW, "step", lambda opt: (step(opt), torch.empty(2**23, device="vgpu:1")))
    status, out, _ = check(only="Memory")
    assert status == 1 and lines(out, "FAILED")[0].startswith("Memory: vgpu:1 peaked")


def test_an_error_is_reported_without_private_names_and_the_check_goes_on(check, monkeypatch):
    def fail(*_):
        warnings.warn("Look in /home/ada/project/log.txt", stacklevel=1)
        raise RuntimeError("ada@lab-7 cannot load C:\\Users\\ada\\x.dll from 10.1.2.3")

    monkeypatch.setattr(getpass, "getuser", lambda: "ada")
    monkeypatch.setattr(platform, "node", lambda: "lab-7.example.org")
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    monkeypatch.setattr(OneProcessChecks, "_memory", fail)
    status, out, err = check(only=("Memory", "Speed of the links"))
    assert status == 1 and len(lines(out, "ok")) == 1 and lines(out, "warning") == ["Look in <path>"]
    assert lines(out, "FAILED") == ["Memory: RuntimeError: <user>@<host> cannot load <path> from <address>"]
    assert not any(private in out + err for private in ("ada ", "secret", str(Path.home()), str(Path.cwd())))


def test_rates_are_those_of_the_devices_clock(monkeypatch):
    def simulated_seconds(work, devices):
        with vgpu.measure(vgpu.Hardware(2e9, 3e10, 4e8, 5e7, launch_seconds=launch)) as run:
            work()
        return run.makespan

    monkeypatch.setattr(speeds, "seconds_of", simulated_seconds)
    monkeypatch.setattr(speeds, "LONG_ENOUGH", 0.002)
    first, second = map(torch.device, use_devices(2))
    launch = 0
    found = speeds.device_rates(first) | {"link_bytes": speeds.copy_rate(first, second)}
    assert [found[name] for name in ("fp32_flops", "memory_bytes", "link_bytes")] == pytest.approx(
        [2e9, 4e8, 5e7], 0.05
    )
    launch = 1.0
    assert speeds.launch_seconds(first) == pytest.approx(launch, rel=0.15)


def test_a_plan_says_where_each_speed_came_from():
    Path("speeds.json").write_text('{"format": 1, "speeds": {"half_flops": 3e13, "link_bytes": 5e9}}')
    plan = plan_training(tiny("llama"), "1GiB", batch_size=2, seq_len=4, speeds=Path("speeds.json"), tflops=7)
    assert "measured: link 5 GB/s.\nThese speeds were given: fp32 7 TFLOP/s, half precision 7 TFLOP/s.\n" in str(plan)
    assert "were assumed: memory 1300 GB/s, network 10 GB/s, host 30 microseconds a kernel." in plan._repr_html_()

    learn = learner(model := tiny("llama"), batches(model)[:1], ["cpu"], callback={"speeds": "speeds.json"})
    learn.fit(1)
    assert "link 5 GB/s.\nThese speeds were assumed: fp32 0.1 TFLOP/s, memory 10 GB/s" in str(learn.model_parallel.plan)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"format": 2}', "format 2.*Upgrade"),
        ('{"format": 1, "speeds": {"link_bytes": NaN}}', "not a file of speeds"),
        ('{"format": 1, "speeds": {"warp": 9}}', "not a file of speeds"),
        ("[]", "not a file of speeds"),
    ],
)
def test_a_bad_file_of_speeds_is_refused(text, message):
    Path("speeds.json").write_text(text)
    with pytest.raises(ValueError, match=message):
        plan_training(tiny("llama"), "1GiB", batch_size=2, seq_len=4, speeds="speeds.json")


@pytest.mark.parametrize(("count", "error"), [(2, "No reason given"), (0, "The driver on your system is too old")])
def test_an_accelerator_that_cannot_be_used_is_not_passed_over(check, monkeypatch, count, error):
    hide_accelerators(monkeypatch, count, error)
    with pytest.raises(ValueError, match=f"cannot use: {error}. Update the driver"):
        ModelParallelWrapper(tiny("gpt2"))
    status, out, _ = check()
    assert status == 1 and error in lines(out, "FAILED")[0] and "Versions" in out
    assert ModelParallelWrapper(tiny("gpt2"), ["cpu"]).first_device == CPU
    monkeypatch.setenv("VGPU_VISIBLE_DEVICES", "")
    assert visible_devices() == [CPU]

"""The declared floors are the versions that `make test-oldest` runs, and a feature that needs more says so."""

import re
import sys
from configparser import ConfigParser
from pathlib import Path

import pytest
import torch
from fastai.learner import load_learner
from hardware import use_devices
from oracle import assert_trains_like_plain, devices_of, learner
from packaging.version import Version
from texts import text_learner
from zoo import batches, tiny

from blurr_mp.engines.ranks.world import join_world
from blurr_mp.model import accelerator, needs
from blurr_mp.model.needs import Need

ROOT = Path(__file__).parents[1]
NEEDS = {name: need for name, need in vars(needs).items() if isinstance(need, Need)}


def pinned(file):
    pins = re.findall(r"^([\w-]+)==(\S+)", (ROOT / file).read_text(), re.MULTILINE)
    return {name: Version(version) for name, version in pins}


def floors():
    """The name and the floor of each requirement that a user can install. One that is listed twice comes twice."""
    settings = ConfigParser()
    settings.read(ROOT / "settings.ini")
    lists = [text for key, text in settings["DEFAULT"].items() if re.fullmatch(r"(?!dev_)\w*requirements", key)]
    matches = [re.match(r"([\w-]+)>=([\d.]+)", line) for text in lists for line in text.split()]
    return {(match[1], Version(match[2])) for match in matches}


def test_the_oldest_run_pins_every_floor():
    oldest = pinned("constraints-oldest.txt")
    del oldest["torchvision"]
    assert set(oldest.items()) == floors()


@pytest.mark.parametrize("name", NEEDS)
def test_a_need_is_above_the_floor_and_is_met_by_the_usual_run(name):
    for library, version in NEEDS[name].versions.items():
        assert dict(floors())[library] <= Version(version) <= pinned("constraints.txt")[library]


def pretend(monkeypatch, library, version):
    monkeypatch.setattr(sys.modules[library], "__version__", version)


@pytest.mark.parametrize("version", ["2.10.0", "2.10", "2.10.0a0+git1234", "2.10.0.dev20260101", "2.11.0+cu128", "3.0"])
def test_a_release_that_is_new_enough_is_accepted(monkeypatch, version):
    pretend(monkeypatch, "torch", version)
    Need("Flying", {"torch": "2.10", "not_imported": "9"}, otherwise="walk").check()


def test_the_error_names_the_feature_the_versions_and_the_command(monkeypatch):
    pretend(monkeypatch, "torch", "2.9.1+cu126")
    pretend(monkeypatch, "transformers", "5.4.0")
    with pytest.raises(ValueError) as caught:
        Need("Flying", {"torch": "2.10", "transformers": "5.4"}, otherwise="walk").check()
    assert str(caught.value) == (
        "Flying needs at least torch 2.10, but this environment has torch 2.9.1+cu126. "
        'Run `pip install --upgrade "torch>=2.10" torchvision` and restart Python, or walk.'
    )


def test_compiling_is_refused_before_a_weight_moves(monkeypatch):
    model = tiny("gpt2")
    pretend(monkeypatch, "torch", "2.6.0")
    with pytest.raises(ValueError, match=r"compile=True needs at least torch .* has torch 2\.6\.0"):
        learner(model, batches(model), callback={"compile": True})
    assert devices_of(model) == {"cpu"}


def test_ranks_are_refused_before_they_look_for_each_other(monkeypatch):
    model = tiny("gpt2")
    pretend(monkeypatch, "torch", "2.6.0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr("blurr_mp.engines.ranks.world.World", lambda _: pytest.fail("A rank has started."))
    for start in (lambda: learner(model, batches(model)), lambda: join_world(1)):
        with pytest.raises(ValueError, match=r"torchrun.* needs at least torch .* plain `python`"):
            start()
    assert devices_of(model) == {"cpu"}


@pytest.mark.filterwarnings("ignore:load_learner")
def test_an_export_needs_the_release_of_transformers_that_made_it(monkeypatch):
    learn = text_learner("classification")
    pretend(monkeypatch, "transformers", "5.10.2")
    learn.export()
    for version in ("5.10.0", "5.11.0"):
        pretend(monkeypatch, "transformers", version)
        load_learner("export.pkl")
    pretend(monkeypatch, "transformers", "5.9.0")
    with pytest.raises(ValueError, match=r'exported with transformers 5\.10\.2.*5\.9\.0.*"transformers>=5\.10"'):
        load_learner("export.pkl")


@pytest.fixture
def first_accelerator_api(monkeypatch):
    """`torch.accelerator` without the functions that came after PyTorch 2.6."""
    for name in dir(torch.accelerator):
        if "memory" in name or name in ("device_index", "empty_cache"):
            monkeypatch.delattr(torch.accelerator, name)


def test_memory_is_read_from_the_devices_own_module(first_accelerator_api):
    device = torch.device(use_devices(2)[1])
    accelerator.reset_peak_memory_stats(device)
    before, (free, total) = accelerator.memory_allocated(device), accelerator.free_and_total_memory(device)
    kept = torch.ones(2**22, dtype=torch.uint8, device=device) + 1
    assert accelerator.memory_reserved(device) >= accelerator.memory_allocated(device) == before + kept.nbytes
    assert accelerator.max_memory_allocated(device) == before + 2 * kept.nbytes
    assert accelerator.free_and_total_memory(device)[0] <= free <= total


def test_the_current_device_is_put_back_after_an_error(first_accelerator_api):
    use_devices(2)
    with pytest.raises(KeyError), accelerator.on_device(1):
        assert torch.accelerator.current_device_index() == 1
        raise KeyError
    assert torch.accelerator.current_device_index() == 0


def test_a_model_trains_without_the_later_functions(first_accelerator_api):
    model = tiny("gpt2")
    assert_trains_like_plain(model, batches(model), device_map=use_devices(2))

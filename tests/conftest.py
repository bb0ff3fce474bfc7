"""Tests run on real GPUs where there are two, else on virtual ones. `BLURR_MP_TEST_DEVICES` overrides the choice."""

import gc

import datasets
import pytest
import torch
from hardware import KIND, vgpu
from hypothesis import settings

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("quick")
torch.set_num_threads(1)


def pytest_report_header():
    return f"devices: {KIND}"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (vgpu or not torch.cuda.is_available()):
        pytest.skip("needs a real GPU")
    if not item.get_closest_marker("gpu") and KIND == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    if item.get_closest_marker("virtual") and not vgpu:
        pytest.skip("needs the virtual devices")


def pytest_collection_finish():
    gc.freeze()  # The libraries' own objects make every later collection take a second.


@pytest.fixture(autouse=True)
def fresh_machine(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path_factory.getbasetemp() / "datasets")
    gc.collect()
    if vgpu:
        vgpu.set_device_count(2)
        vgpu.set_capacity(vgpu.DEFAULT_CAPACITY)
        vgpu.set_device(0)
    torch.manual_seed(0)
    yield
    if vgpu:
        vgpu.set_device_count(vgpu.MAX_DEVICES)
        vgpu.set_capacity(vgpu.DEFAULT_CAPACITY)

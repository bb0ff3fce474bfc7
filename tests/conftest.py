"""Tests run on real GPUs where there are two, else on virtual ones. `BLURR_MP_TEST_DEVICES` overrides the choice.

A test that is marked `thinned` runs only so many of its cases that each value of each parameter occurs, and with
`thinned(n)` only `n` of those. The others, and whatever is marked `sweep`, run with `BLURR_MP_TEST_SWEEPS=1`.
"""

import gc
import os
from collections import defaultdict

import datasets
import pytest
import torch
from hardware import KIND, vgpu
from hypothesis import settings
from thinning import covering, evenly_spaced

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("quick")
torch.set_num_threads(1)
gc.set_threshold(50_000)  # Dry runs make and free many small objects, of which few are in cycles.


def pytest_configure(config):
    config.addinivalue_line("markers", "thinned(most): only cases that cover each value of its matrix run by default")
    config.addinivalue_line("markers", "sweep: runs only with BLURR_MP_TEST_SWEEPS=1")


def pytest_report_header():
    return f"devices: {KIND}"


def mark_sweeps(items):
    matrices = defaultdict(list)
    for item in items:
        if item.get_closest_marker("thinned") and not item.get_closest_marker("sweep"):
            matrices[item.function].append(item)
    for cases in matrices.values():
        kept = covering([case.callspec.params for case in cases])
        if limit := cases[0].get_closest_marker("thinned").args:
            kept = evenly_spaced(sorted(kept), *limit)
        for position, case in enumerate(cases):
            if position not in kept:
                case.add_marker("sweep")


def turn(item):
    """The pool's tests come first. The other worker then starts ranks of its own, which mostly wait for a timeout."""
    if uses_pool(item):
        return 0
    return 1 if item.path.parent.name == "ranks" else 2


def uses_pool(item):
    return hasattr(item, "callspec") and "pool" in item.callspec.params


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """With `--dist loadgroup`, a file stays on one worker, and so does the pool, whose ranks keep their dry runs."""
    mark_sweeps(items)
    if not os.environ.get("BLURR_MP_TEST_SWEEPS"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("sweep")])
        items[:] = [item for item in items if not item.get_closest_marker("sweep")]
    items.sort(key=turn)
    for item in items:
        item.add_marker(pytest.mark.xdist_group("pool" if uses_pool(item) else item.path.stem))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (vgpu or not torch.cuda.is_available()):
        pytest.skip("needs a real GPU")
    if not item.get_closest_marker("gpu") and KIND == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    if item.get_closest_marker("virtual") and not vgpu:
        pytest.skip("needs the virtual devices")


@pytest.fixture(autouse=True)
def fresh_machine(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path_factory.getbasetemp() / "datasets")
    gc.collect()
    gc.freeze()  # Modules and caches would make every later collection take up to a second.
    if vgpu:
        vgpu.set_device_count(2)
        vgpu.set_capacity(vgpu.DEFAULT_CAPACITY)
        vgpu.set_device(0)
    torch.manual_seed(0)
    yield
    if vgpu:
        vgpu.set_device_count(vgpu.MAX_DEVICES)
        vgpu.set_capacity(vgpu.DEFAULT_CAPACITY)

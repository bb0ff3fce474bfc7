"""The body of a test that is marked `on_ranks` runs in every rank of a world, and not in pytest's process.

The world has as many ranks as the test's `layout` parameter needs, or else as the mark says: `on_ranks(3)`.

The ranks are on the CPU, over gloo. A test that is marked `virtual_too` runs a second time on the virtual devices,
whose backend keeps NCCL's rules, and must leave no collective unwaited there. One marked `virtual` runs only there.
With `BLURR_MP_RANK_DEVICES=vgpu`, they all do. If a `virtual_too` test is `thinned`, its run on the CPU is a sweep.
"""

import inspect
import os

import pytest
from hardware import vgpu
from pool import BACKENDS, Pool
from spreading import world_size


def pytest_configure(config):
    config.addinivalue_line("markers", "on_ranks(size): runs in every rank of a world")
    config.addinivalue_line("markers", "virtual_too: runs on ranks with virtual devices as well")


def pytest_generate_tests(metafunc):
    test = metafunc.definition
    if test.get_closest_marker("on_ranks") or "pool" in inspect.signature(metafunc.function).parameters:
        virtual = pytest.param("vgpu", marks=pytest.mark.virtual)
        second = pytest.param("cpu", marks=pytest.mark.sweep) if vgpu and test.get_closest_marker("thinned") else "cpu"
        kinds = [second, virtual] if test.get_closest_marker("virtual_too") else ["cpu"]
        if test.get_closest_marker("virtual") or os.environ.get("BLURR_MP_RANK_DEVICES") == "vgpu":
            kinds = [virtual]
        metafunc.parametrize("pool", kinds, indirect=True)


@pytest.fixture(scope="session")
def pools(tmp_path_factory):
    """One for each kind of device. Their ranks start at first use."""
    traces = tmp_path_factory.mktemp("traces")
    pools = {kind: Pool(kind, traces) for kind in BACKENDS}
    yield pools
    for pool in pools.values():
        pool.close()


@pytest.fixture(autouse=True)
def pool(request, pools):
    return pools[getattr(request, "param", "cpu")]


def pytest_pyfunc_call(pyfuncitem):
    mark = pyfuncitem.get_closest_marker("on_ranks")
    if mark is None:
        return None
    test, fixtures = pyfuncitem.function, pyfuncitem.funcargs
    arguments = {name: fixtures[name] for name in inspect.signature(test).parameters}
    size = mark.args[0] if mark.args else world_size(arguments["layout"])
    fixtures["pool"].run(size, test, **arguments)
    return True

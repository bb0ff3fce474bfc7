"""The body of a test that is marked `on_ranks` runs in every rank of a world, and not in pytest's process.

The world has as many ranks as the test's `layout` parameter needs, or else as the mark says: `on_ranks(3)`.
"""

import inspect
import os

import pytest
from pool import Pool
from spreading import world_size


def pytest_configure(config):
    config.addinivalue_line("markers", "on_ranks(size): runs in every rank of a world")


@pytest.fixture(scope="session", autouse=True)
def pool():
    """Ranks on the CPU, or with `BLURR_MP_RANK_DEVICES=vgpu` on the virtual devices. They start at first use."""
    pool = Pool(os.environ.get("BLURR_MP_RANK_DEVICES", "cpu"))
    yield pool
    pool.close()


def pytest_pyfunc_call(pyfuncitem):
    mark = pyfuncitem.get_closest_marker("on_ranks")
    if mark is None:
        return None
    test, fixtures = pyfuncitem.function, pyfuncitem.funcargs
    arguments = {name: fixtures[name] for name in inspect.signature(test).parameters}
    size = mark.args[0] if mark.args else world_size(arguments["layout"])
    fixtures["pool"].run(size, test, **arguments)
    return True

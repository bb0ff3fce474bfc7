"""Every layout against one process. The cases are in `cases.py`; each number of ranks is started once."""

import pytest
from cases import CASES
from fastai.optimizer import Adam
from hardware import use_devices
from launch import run_cases
from oracle import assert_same, learner, weights
from zoo import batches, tiny

from blurr_mp.all import FusedAdamW

pytestmark = pytest.mark.timeout(1500)  # The first test of each number of ranks waits for all its cases.


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    found = {}

    def results(ranks):
        if ranks not in found:
            folder = tmp_path_factory.mktemp(f"{ranks}-ranks")
            found[ranks] = folder, lambda _: ["the launch failed"]
            found[ranks] = folder, run_cases("cases", ranks, folder)
        return found[ranks]

    return results


@pytest.mark.parametrize(("ranks", "name"), [(ranks, name) for ranks, cases in CASES.items() for name in cases])
def test_case(launched, ranks, name):
    failures = [text for text in launched(ranks)[1](name) if text is not None]
    assert not failures, "\n".join(failures)


@pytest.mark.parametrize(
    ("ranks", "family", "epochs", "opt_func"),
    [(2, "gpt2", 5, FusedAdamW), (2, "gpt_neox", 3, Adam), (4, "t5", 3, FusedAdamW)],
)
def test_one_process_resumes_what_ranks_saved(launched, ranks, family, epochs, opt_func):
    data, options = batches(tiny(family)), {"opt_func": opt_func, "lr": 0.01}
    unbroken = learner(tiny(family), data, ["cpu"], **options)
    unbroken.fit(epochs + 1)
    resumed = learner(tiny(family, seed=9), data, use_devices(2), path=launched(ranks)[0], **options)
    resumed.load(f"{family}-resumed").fit(1)
    assert_same(weights(resumed.model.hf_model), weights(unbroken.model.hf_model), atol=1e-3)

"""However often a run is killed, and wherever, the same script ends with the weights and the log of an unbroken one."""

import json
import random
import signal
from pathlib import Path

import pytest
import torch
from interrupted import assert_identical
from launch import HERE, run_ranks

ONE_PROCESS, SHARDED, PIPELINE = {}, {"dp": 2, "shard": True}, {"pp": 2, "micro_batches": 2}


def run(folder, options, every=1, **mishap):
    Path(folder).mkdir(exist_ok=True)
    job = {"options": options | {"timeout": 120} if options else {}, "every": every, **mishap}
    return run_ranks(2 if options else 1, Path(folder).resolve(), HERE / "killed.py", json.dumps(job), timeout=300)


def outcome_of(folder, options):
    statuses, logs = run(folder, options)
    assert not any(statuses), logs
    return torch.load(Path(folder, "outcome.pt"))


def test_sigterm_spares_the_loaders_workers():
    statuses, logs = run("killed", ONE_PROCESS, every=500, victim=0, signal=signal.SIGTERM, batch=0, workers=1)
    assert statuses == [143] and "saved step 1" in logs[0], logs


@pytest.mark.parametrize(
    ("options", "seed"),
    [
        pytest.param(ONE_PROCESS, 0, id="one_process"),
        pytest.param(SHARDED, 1, id="sharded"),
        *(
            pytest.param(options, seed, marks=pytest.mark.sweep)
            for seed in range(2, 5)
            for options in (ONE_PROCESS, SHARDED, PIPELINE)
        ),
    ],
)
def test_kills_at_random_moments(options, seed):
    rng, last = random.Random(seed), 1 if options else 0

    # Only the last rank is told to end. All save at the next step, long before the next regular save.
    statuses, logs = run("killed", options, every=500, victim=last, signal=signal.SIGTERM, batch=2)
    assert set(statuses) == {143} and "saved step 2" in logs[0], logs

    moments = [{"operation": rng.randint(1, 14)}, {"operation": rng.randint(15, 40)}, {"seconds": rng.uniform(0, 0.3)}]
    for moment in moments:
        victim = rng.randint(0, last) if "seconds" in moment else 0
        statuses, logs = run("killed", options, victim=victim, signal=signal.SIGKILL, **moment)
        assert "Resuming from" in logs[0], logs
        assert statuses[victim] == -signal.SIGKILL or "seconds" in moment, logs

    assert_identical(outcome_of("killed", options), outcome_of("unbroken", options))
    assert len(list(Path("killed/models").glob("resume.parts/*"))) == last

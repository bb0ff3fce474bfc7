"""When one rank fails, the others end with an error that names it, and the last checkpoint stays whole."""

import json
import subprocess

import pytest
from launch import HERE, environment, run_ranks, torchrun
from oracle import learner
from zoo import batches, tiny


@pytest.mark.thinned(1)
@pytest.mark.parametrize(
    ("mishap", "ranks", "layout", "message"),
    [
        ("swallow", 3, {"pp": 3, "micro_batches": 4}, "Rank 2 failed with KeyError: 'a row without a label'"),
        ("stall", 4, {"dp": 2, "tp": 2, "shard": False, "timeout": 15}, "Rank 3 stalled"),
    ],
)
def test_the_others_end_while_the_culprit_lives(tmp_path, mishap, ranks, layout, message):
    statuses, (*others, culprit) = run_ranks(
        ranks, tmp_path, HERE / "mishap.py", mishap, json.dumps(layout), timeout=240
    )
    assert "outlived the others" in culprit
    assert all(f"RuntimeError: {message}" in text for text in others), others
    assert statuses[:-1] == [1] * (ranks - 1)
    learner(tiny("gpt2"), batches(tiny("gpt2")), path=tmp_path).load("last")


@pytest.mark.sweep
@pytest.mark.parametrize("mishap", ["stop", "stop_in_save"])
def test_the_others_give_up_on_a_stopped_first_rank(tmp_path, mishap):
    """Without a launcher the store lives in that rank, and stops with it."""
    layout = {"dp": 3, "shard": False, "timeout": 10}
    statuses, (_, *others) = run_ranks(3, tmp_path, HERE / "mishap.py", mishap, json.dumps(layout), timeout=240)
    assert statuses == ["stopped", 1, 1], others
    message = "RuntimeError: Rank 0 stalled: it did not answer within the timeout of 10 seconds."
    assert all(message in text for text in others), others


@pytest.mark.sweep
def test_a_killed_rank_is_named_under_torchrun(tmp_path):
    command = torchrun(2, HERE / "mishap.py", "kill", json.dumps({"dp": 2, "shard": True}))
    run = subprocess.run(command, cwd=tmp_path, env=environment(), capture_output=True, text=True, timeout=240)
    assert run.returncode and "RuntimeError: Rank 1 has exited or was killed." in run.stderr, run.stderr

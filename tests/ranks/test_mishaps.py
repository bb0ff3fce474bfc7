"""When one rank fails, the others end with an error that names it, and the last checkpoint stays whole."""

import json
import subprocess

import pytest
from launch import HERE, environment, outputs, start_ranks, torchrun
from oracle import learner
from zoo import batches, tiny


@pytest.mark.parametrize(
    ("mishap", "ranks", "layout", "message"),
    [
        ("swallow", 3, {"pp": 3, "micro_batches": 4}, "Rank 2 failed with KeyError: 'a row without a label'"),
        ("stall", 4, {"dp": 2, "tp": 2, "shard": False, "timeout": 15}, "Rank 3 stalled"),
    ],
)
def test_the_others_end_while_the_culprit_lives(tmp_path, mishap, ranks, layout, message):
    processes = start_ranks(ranks, tmp_path, HERE / "mishap.py", mishap, json.dumps(layout))
    *others, culprit = outputs(processes, timeout=240)
    assert "outlived the others" in culprit
    assert all(f"RuntimeError: {message}" in text for text in others), others
    assert all(process.returncode == 1 for process in processes[:-1])
    learner(tiny("gpt2"), batches(tiny("gpt2")), path=tmp_path).load("last")


def test_a_killed_rank_is_named_under_torchrun(tmp_path):
    command = torchrun(2, HERE / "mishap.py", "kill", json.dumps({"dp": 2, "shard": True}))
    run = subprocess.run(command, cwd=tmp_path, env=environment(), capture_output=True, text=True, timeout=240)
    assert run.returncode and "RuntimeError: Rank 1 has exited or was killed." in run.stderr, run.stderr

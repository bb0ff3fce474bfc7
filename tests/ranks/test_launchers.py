"""Two `torchrun` agents as two machines, and accelerate's launcher for notebooks."""

import subprocess
import sys

import pandas as pd
import pytest
import transformers as hf
from folders import save_tiny
from launch import HERE, environment, free_port, outputs, torchrun
from oracle import assert_same, weights

from blurr_mp.cli.main import main

CAPTURED = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}


def test_two_nodes_train_like_one_process(tmp_path):
    texts = [" ".join("abcdefg"[(row + at) % 7] for at in range(3 + row % 5)) for row in range(30)]
    pd.DataFrame({"text": texts}).to_csv("rows.csv", index=False)
    line = (
        f"train --model {save_tiny('gpt2', tmp_path / 'gpt2', texts)} --task causal_lm --data rows.csv --seed 1".split()
    )
    port = free_port()
    agents = [
        torchrun(1, "--nnodes", 2, "--node-rank", node, "-m", "blurr_mp", *line, "--out", "ranks", port=port)
        for node in (0, 1)
    ]
    processes = [subprocess.Popen(agent, env=environment(), **CAPTURED) for agent in agents]
    first, second = outputs(processes, timeout=240)
    assert [process.returncode for process in processes] == [0, 0], first + second
    assert "loss" in first.lower() and "loss" not in second.lower()
    assert main([*line, "--out", "alone"]) == 0
    assert_same(*(weights(hf.AutoModelForCausalLM.from_pretrained(folder)) for folder in ("ranks", "alone")), atol=1e-4)


@pytest.mark.sweep
def test_notebook_launcher():
    command = [sys.executable, HERE / "notebook.py", str(free_port())]
    run = subprocess.run(command, env=environment(), timeout=240, **CAPTURED)
    assert run.returncode == 0 and "rank 0 matches" in run.stdout and "rank 1 matches" in run.stdout, run.stdout

"""`blurr-mp check` on ranks, with planted faults."""

import io
import json
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from unittest import mock

import pytest
import torch.distributed as dist
import torch.nn.functional as F

from blurr_mp.cli.checks import speeds
from blurr_mp.cli.checks.ranks import RanksChecks
from blurr_mp.cli.main import main


def check(*arguments, only=""):
    """The exit status and the report, with the trials whose titles begin with `only`."""
    every_trial = RanksChecks.trials

    def chosen(checks):
        return [trial for trial in every_trial(checks) if trial[0].startswith(only)]

    with (
        mock.patch.object(RanksChecks, "trials", chosen),
        mock.patch.object(speeds, "LONG_ENOUGH", 0),
        redirect_stdout(io.StringIO()) as out,
        redirect_stderr(io.StringIO()),
    ):
        return main(["check", *arguments]), out.getvalue()


@pytest.mark.on_ranks(2)
def test_sound_ranks_pass():
    status, out = check("--save-speeds", "speeds.json")
    assert status == 0, out
    if dist.get_rank() == 0:
        assert all(
            f"ok       Training with {layout}:" in out for layout in ("dp=2", "dp=2, shard=True", "pp=2", "tp=2")
        )
        assert "link_bytes" in json.loads(Path("speeds.json").read_text())["speeds"]
    else:
        assert out == ""


@pytest.mark.on_ranks(2)
def test_a_link_that_delivers_nothing_fails_on_every_rank():
    receive = dist.recv

    def lose(tensor, *args):
        receive(tensor.clone() if dist.get_rank() == 1 else tensor, *args)

    with mock.patch.object(dist, "recv", lose):
        status, out = check(only="Links")
    assert status == 1 and ("arrives corrupted from rank 0 to rank 1. " in out) == (dist.get_rank() == 0)


@pytest.mark.on_ranks(2)
def test_a_rank_that_miscalculates_fails_on_every_rank():
    silu = F.silu
    with mock.patch.object(F, "silu", lambda x, **_: silu(x) * (1 + 0.05 * dist.get_rank())):
        status, out = check(only="Training with pp")
    assert status == 1 and ("FAILED   Training with pp=2" in out) == (dist.get_rank() == 0)


@pytest.mark.virtual
@pytest.mark.on_ranks(2)
def test_ranks_on_accelerators_try_their_links_and_their_peaks():
    status, out = check(only=("Links", "Memory"))
    assert status == 0, out
    assert ("ok       Memory: On rank 0, vgpu:0 peaked" in out) == (dist.get_rank() == 0)

"""Each of PyTorch's errors that we know by its wording is provoked, and is still recognised."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

from blurr_mp.engines.ranks.distributed_internals import is_communication_error, is_timeout, unwrap_stage_error

MOMENT = timedelta(milliseconds=50)


@pytest.fixture(autouse=True)
def loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


@pytest.fixture
def two_ranks():
    """Both ends of a gloo group, in this process."""
    store = dist.HashStore()
    with ThreadPoolExecutor(2) as threads:
        return list(threads.map(lambda rank: dist.ProcessGroupGloo(store, rank, 2, timedelta(seconds=60)), (0, 1)))


@pytest.fixture
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def raised(work):
    with pytest.raises((RuntimeError, ValueError)) as caught:
        work()
    return caught.value


def all_reduce(group, timeout):
    options = dist.AllreduceOptions()
    options.timeout = timeout
    group.allreduce([torch.ones(1)], options).wait()


def test_gloo_wording_for_a_peer_that_stalls(two_ranks):
    error = raised(lambda: all_reduce(two_ranks[0], MOMENT))
    assert is_communication_error(error), error
    assert is_timeout(error), error


def test_gloo_wording_for_a_peer_that_has_closed_its_connections(two_ranks):
    waiting, failing = two_ranks
    raised(lambda: failing.recv([torch.empty(1)], 0, 7).wait(MOMENT))  # As a rank that has failed closes them
    error = raised(lambda: all_reduce(waiting, timedelta(seconds=60)))
    assert is_communication_error(error), error
    assert not is_timeout(error), error


def test_store_wording_for_a_key_that_never_comes():
    error = raised(lambda: dist.HashStore().wait(["absent"], MOMENT))
    assert is_communication_error(error), error
    assert is_timeout(error), error


@pytest.mark.parametrize(
    ("message", "is_echo"),
    [
        ("NCCL error in: NCCLUtils.cpp:77, unhandled cuda error\nFailed to CUDA calloc 536870912 bytes", False),
        ("NCCL error in: ProcessGroupNCCL.cpp:1287, invalid usage\nDuplicate GPU detected", False),
        ("NCCL error: internal error\nException raised from checkTimeout at ProcessGroupNCCL.cpp:632", False),
        ("NCCL error: remote process exited or there was a network error", True),
        ("NCCL communicator was aborted on rank 0.", True),
        ("Watchdog caught collective operation timeout", True),
    ],
)
def test_nccl_wording(message, is_echo):
    """These cannot be provoked without a GPU, so they are modelled on the messages in public bug reports."""
    assert is_communication_error(dist.DistBackendError(message)) == is_echo


def test_a_wrong_call_of_gloo_is_no_echo(two_ranks):
    error = raised(lambda: two_ranks[0].allreduce([torch.ones(1), torch.ones(2)]).wait())
    assert not is_communication_error(error), error
    assert not is_communication_error(RuntimeError("The backend gloo does not support this."))


class FailingStage(nn.Module):
    def __init__(self, direction, error):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(1))
        self.direction, self.error = direction, error

    def fail(self, *_):
        raise self.error

    def forward(self, inputs):
        if self.direction == "forward":
            self.fail()
        output = inputs * self.weight
        output.register_hook(self.fail)
        return output


@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_pipelining_wording_for_a_stage_that_raises(one_rank, direction):
    original = KeyError("a row without a label")
    vector = torch.ones(1, requires_grad=True)
    stage = PipelineStage(FailingStage(direction, original), 0, 1, torch.device("cpu"), vector, vector)
    schedule = ScheduleGPipe(stage, 1, loss_fn=lambda output, _: output.sum())
    error = raised(lambda: schedule.step(vector, target=torch.zeros(1)))
    assert unwrap_stage_error(error) is original, error
    assert not is_communication_error(error), error


def test_an_error_of_the_model_is_neither_unwrapped_nor_an_echo():
    error = raised(lambda: torch.ones(2) @ torch.ones(3))
    error.__cause__ = KeyError("an earlier error")
    assert unwrap_stage_error(error) is error
    assert not is_communication_error(error)

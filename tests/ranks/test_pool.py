"""A failure on any rank fails the test that caused it, and no later one."""

import os

import pytest
import torch
import torch.distributed as dist


def add_ranks():
    total = torch.tensor(dist.get_rank())
    dist.all_reduce(total, group=dist.new_group(backend="gloo"))
    assert total == 1


def fail_on_the_last():
    assert dist.get_rank() == 0


def die_on_the_last():
    if dist.get_rank() == 1:
        os._exit(7)


def leave_a_sum_unwaited():
    dist.all_reduce(torch.ones(1, device="vgpu"), async_op=True)


@pytest.mark.virtual
def test_unwaited_work_fails_a_test(pool):
    with pytest.raises(pytest.fail.Exception, match="Nobody has waited for 1 collectives"):
        pool.run(2, leave_a_sum_unwaited)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (fail_on_the_last, r"(?s)^Rank 1 of 2: Traceback.*test_pool\.py.*assert 1 == 0"),
        (die_on_the_last, "^Rank 1 of 2: .* status 7"),
    ],
    ids=["raises", "dies"],
)
def test_a_failure_names_its_rank_and_the_pool_goes_on(pool, function, message):
    with pytest.raises(pytest.fail.Exception, match=message):
        pool.run(2, function)
    pool.run(2, add_ranks)

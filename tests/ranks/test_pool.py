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

"""What differs when the ranks have accelerators, and their backend keeps NCCL's rules."""

import os
from functools import partialmethod
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from fastai.callback.core import Callback
from spreading import DP, PP, layouts, spread
from zoo import batches, tiny

from blurr_mp.engines.ranks import world
from blurr_mp.model.devices import room_on

pytestmark = pytest.mark.virtual


@pytest.mark.on_ranks
@layouts(DP)
def test_the_batch_is_on_each_ranks_own_device(layout):
    def note(cb):
        seen.update(tensor.device for tensor in (*cb.x.values(), cb.y))

    model, seen = tiny("gpt2", labels=3), set()
    learn = spread(model, batches(model), layout, cbs=[Callback(before_batch=note, after_batch=note)])
    learn.fit(1)
    assert seen == {torch.device("vgpu", dist.get_rank())}
    assert {tensor.device.type for tensor in learn.get_preds(dl=batches(model))} == {"cpu"}


@pytest.mark.on_ranks
@layouts(PP)
def test_the_room_is_measured_after_the_groups_have_taken_theirs(layout):
    """Here a group takes a GiB when it is first used for a sum, and another for its first message to a neighbour."""
    import vgpu
    from vgpu.distributed import Group

    def taking_memory(group, method, *args):
        used.add((id(group), method))
        vgpu.set_capacity(vgpu.DEFAULT_CAPACITY - len(used) * 2**30)
        return method(group, *args)

    model, used = tiny("gpt2"), set()
    learn = spread(model, batches(model), layout | {"timeout": 61})  # Another timeout has other groups.
    methods = {name: partialmethod(taking_memory, getattr(Group, name)) for name in ("allreduce", "send")}
    with mock.patch.multiple(Group, **methods):
        learn.fit(1)
    room = room_on(torch.device("vgpu", dist.get_rank()))
    vgpu.set_capacity(vgpu.DEFAULT_CAPACITY)
    assert len(used) >= 3
    assert abs(learn.model_parallel.plan.capacities[0] - room) < 2**28


def test_the_backend_is_told_the_device():
    launch = {"LOCAL_RANK": "1", "GLOO_SOCKET_IFNAME": "lo"}
    with (
        mock.patch.dict(os.environ, launch),
        mock.patch.dict(dist.Backend.default_device_backend_map, vgpu="vccl"),
        mock.patch.object(dist, "init_process_group", side_effect=InterruptedError) as start,
        pytest.raises(InterruptedError),
    ):
        world.World(timeout=60)
    assert start.call_args.kwargs["device_id"] == torch.device("vgpu", 1)


@pytest.mark.on_ranks
@layouts(DP)
def test_a_ranks_own_backend_error_is_blamed_on_it(layout):
    def fail(cb):
        if dist.get_rank() == 1:
            raise dist.DistBackendError("NCCL error in: NCCLUtils.cpp:77, unhandled cuda error")

    model = tiny("gpt2")
    learn = spread(model, batches(model), layout, cbs=[Callback(before_batch=fail)])
    message = ["^Rank 1 failed with DistBackendError", "^Exception occured in"][dist.get_rank()]
    with pytest.raises(RuntimeError, match=f"(?s){message}.*unhandled cuda error"):
        learn.fit(1)

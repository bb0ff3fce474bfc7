import copy
import io
import pickle
import threading
import time

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
import vgpu
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

D0, D1 = torch.device("vgpu:0"), torch.device("vgpu:1")
MIB = 2**20


def ones(device, *shape, **kwargs):
    return torch.ones(shape, device=device, **kwargs)


# Tensors, autograd and random numbers


def test_tensors_keep_device_and_values():
    host = torch.randn(4, 4)
    result = (host.to(D0).to(D1) @ host.to(D1)).softmax(-1)
    assert result.device == D1 and torch.equal(result.cpu(), (host @ host).softmax(-1))


def test_views_and_out_arguments_share_memory():
    base = torch.zeros(2, 3, device=D1)
    base[1].add_(1)
    out = torch.empty(0, device=D1)
    assert torch.sum(base, 0, out=out) is out and out.tolist() == [1, 1, 1]


def test_lazy_conjugates_and_zero_gradients():
    assert torch.tensor([1j], device=D1).conj().cpu().item() == -1j
    leaf = ones(D1, 2, requires_grad=True)
    assert torch.autograd.grad(leaf.sgn().sum(), leaf)[0].tolist() == [0, 0]


def test_current_device_and_hidden_devices():
    with vgpu.device(1):
        assert ones("vgpu", 1).device == D1
    vgpu.set_device_count(2)
    assert torch.accelerator.device_count() == 2
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        ones("vgpu:2", 1)


def test_module_to_keeps_parameter_identity():
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5))
    tied = model[1].weight = model[0].weight
    model.to(D0).to(D1)
    assert model[0].weight is model[1].weight is tied and tied.device == D1


def test_backward_runs_on_one_thread_per_device():
    threads = {threading.get_ident()}
    leaf = ones(D0, 2, requires_grad=True)
    moved = leaf.to(D1) * 3
    for tensor in (leaf, moved):
        tensor.register_hook(lambda _: threads.add(threading.get_ident()))
    moved.sum().backward()
    assert len(threads) == 3 and leaf.grad.device == D0 and leaf.grad.tolist() == [3, 3]


def test_each_device_has_its_own_seeded_generator():
    host_state = torch.get_rng_state()
    first, second = (F.dropout(ones(device, 99), 0.5).cpu() for device in (D0, D1))
    assert torch.equal(host_state, torch.get_rng_state())
    assert torch.equal(first, second) and torch.equal(first, F.dropout(torch.ones(99), 0.5))


def test_explicit_generators():
    drawn = torch.randn(5, device=D1, generator=torch.Generator(D1).manual_seed(3))
    assert torch.equal(drawn.cpu(), torch.randn(5, generator=torch.Generator().manual_seed(3)))
    with pytest.raises(RuntimeError, match="device type for generator"):
        torch.randn(5, device=D1, generator=torch.Generator())


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_replays_dropout(reentrant):
    def block(x):
        return F.scaled_dot_product_attention(x, x, F.dropout(x, 0.5), dropout_p=0.5)

    def gradient(run):
        torch.manual_seed(1)
        x = torch.randn(1, 2, 6, 4, device=D1, requires_grad=True)
        run(x).square().sum().backward()
        return x.grad

    assert torch.equal(gradient(block), gradient(lambda x: checkpoint(block, x, use_reentrant=reentrant)))


@pytest.mark.parametrize("dropout", [0.0, 0.3])
@pytest.mark.parametrize("bias_shape", [None, (1, 3, 5, 5), (5, 5)])
def test_attention_matches_cpu(dropout, bias_shape):
    inputs = [torch.randn(shape) for shape in [(2, 3, 5, 4)] * 3 + [bias_shape] if shape]

    def run(device):
        torch.manual_seed(1)
        leaves = [tensor.to(device, copy=True).requires_grad_() for tensor in inputs]
        output = F.scaled_dot_product_attention(*leaves, dropout_p=dropout, is_causal=not bias_shape)
        return output, *torch.autograd.grad(output.square().sum(), leaves)

    assert_close(run(D1), run("cpu"), check_device=False)


def test_attention_does_not_store_its_matrix():
    x = torch.randn(1, 1, 1024, 8, device=D1, requires_grad=True)
    before = vgpu.memory_allocated(D1)
    with vgpu.measure() as run:
        F.scaled_dot_product_attention(x, x, x, dropout_p=0.1).sum().backward()
    assert run.peak_bytes[1] - before < MIB


# Saving and copying


def test_save_and_load():
    base = torch.arange(6.0, device=D1)
    file = io.BytesIO()
    torch.save([base, base[2:]], file)
    for location, expected in [(None, D1), ("cpu", torch.device("cpu")), (D0, D0), ({"vgpu:1": "vgpu:0"}, D0)]:
        whole, tail = torch.load(io.BytesIO(file.getvalue()), map_location=location)
        whole.add_(1)
        assert tail.device == expected and tail.tolist() == [3, 4, 5, 6]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_modules_can_be_cloned(clone):
    model = nn.Sequential(nn.Linear(2, 2).to(D0), nn.Linear(2, 2).to(D1))
    assert_close(clone(model).state_dict(), model.state_dict())


def test_safetensors(tmp_path):
    model, restored = nn.Linear(2, 2).to(D1), nn.Linear(2, 2).to(D1)
    safetensors.torch.save_model(model, tmp_path / "model")
    safetensors.torch.load_model(restored, tmp_path / "model")
    assert_close(restored.state_dict(), model.state_dict())


def test_pinned_memory():
    assert torch.ones(4).pin_memory()[1:].is_pinned() and not torch.ones(4).is_pinned()
    assert ones(D1, 2).to("cpu", non_blocking=True).tolist() == [1, 1]


# Placement rules

REJECTED = {
    "add": lambda: ones(D1, 2) + ones(D0, 2),
    "add host vector": lambda: ones(D0, 2) + torch.ones(2),
    "add other device's scalar": lambda: ones(D0, 2) + ones(D1),
    "write to host scalar": lambda: torch.ones(()).add_(ones(D0)),
    "linear": lambda: F.linear(ones(D0, 2, 2), ones(D1, 2, 2)),
    "layer_norm": lambda: F.layer_norm(ones(D0, 2), [2], ones(D1, 2)),
    "embedding with host ids": lambda: F.embedding(torch.tensor([0]), ones(D0, 2, 2)),
    "cross_entropy": lambda: F.cross_entropy(ones(D1, 1, 2), torch.tensor([0], device=D0)),
    "stack scalars": lambda: torch.stack([ones(D0), ones(D1)]),
    "attention mask": lambda: F.scaled_dot_product_attention(*[ones(D1, 1, 1, 2, 2)] * 3, ones(D0, 2, 2), 0.1),
    "foreach pair": lambda: torch._foreach_add_([ones(D0, 2)], [ones(D1, 2)]),
    "foreach scalar": lambda: torch._foreach_mul_([ones(D0, 2), ones(D1, 2)], ones(D0)),
}
ACCEPTED = {
    "host scalar": lambda: torch.tensor(2.0) * ones(D1, 2),
    "host index": lambda: ones(D1, 2)[torch.tensor([0])],
    "host mask": lambda: ones(D1, 2)[torch.tensor([True, False])],
    "host index_put": lambda: ones(D1, 2).index_put_([torch.tensor([0])], torch.tensor(2.0)),
    "copy": lambda: ones(D1, 2).copy_(ones(D0, 2)),
    "fill value": lambda: ones(D1, 2).fill_(ones(D0)),
    "foreach": lambda: torch._foreach_add([ones(D0, 2), ones(D1, 2)], [ones(D0, 2), ones(D1, 2)])[1],
}


@pytest.mark.parametrize("name", REJECTED)
def test_mixed_devices_are_rejected(name):
    with pytest.raises(RuntimeError, match="Expected all tensors to be on the same device"):
        REJECTED[name]()


@pytest.mark.parametrize("name", ACCEPTED)
def test_cuda_exceptions_are_accepted(name):
    assert ACCEPTED[name]().device == D1


@pytest.mark.parametrize("device", [D0, "cpu"])
def test_index_from_another_device_is_rejected(device):
    with pytest.raises(RuntimeError, match="indices should be either on cpu or on the same device"):
        ones(device, 2)[torch.tensor([0], device=D1)]


def test_numpy_is_rejected():
    with pytest.raises(TypeError, match="can't convert vgpu:0 device type tensor to numpy"):
        ones(D0, 2).numpy()


@pytest.mark.parametrize("mode", [{}, {"foreach": False}, {"fused": True}])
def test_optimizer_and_clipping_span_devices(mode):
    def step(devices):
        params = [ones(device, 3, requires_grad=True) for device in devices]
        for index, param in enumerate(params):
            param.grad = torch.full_like(param, index + 1)
        norm = nn.utils.clip_grad_norm_(params, 1.0)
        torch.optim.AdamW(params, **mode).step()
        return norm, *params

    assert_close(step([D0, D1]), step(["cpu", "cpu"]), check_device=False)


# Memory and counters


def test_accelerator_api_reports_memory():
    accelerator = torch.accelerator
    assert accelerator.current_accelerator().type == "vgpu"
    accelerator.reset_peak_memory_stats(5)
    kept = ones("vgpu:5", MIB, dtype=torch.uint8) + 1
    accelerator.synchronize(5)
    accelerator.empty_cache()
    assert accelerator.memory_allocated(5) == kept.nbytes
    assert accelerator.max_memory_allocated(5) == 2 * MIB
    assert accelerator.get_memory_info(5) == (vgpu.DEFAULT_CAPACITY - MIB, vgpu.DEFAULT_CAPACITY)
    del kept
    assert accelerator.memory_allocated(5) == 0


@pytest.mark.parametrize("grow", [torch.neg, torch.empty_like, lambda x: torch.neg(x, out=x.new_empty(0))])
def test_capacity_is_enforced(grow):
    vgpu.set_capacity(MIB, 6)
    full = ones("vgpu:6", MIB // 4)
    with pytest.raises(torch.OutOfMemoryError, match="vgpu:6"):
        grow(full)
    assert vgpu.memory_allocated(6) == MIB


def test_transfers_and_syncs_are_counted():
    with vgpu.measure() as run:
        moved = torch.ones(10).to(D0, non_blocking=True).to(D1)
        moved.sum().item()
        moved[moved > 0].cpu()
    assert run.transfers == {pair: (1, 40) for pair in [("cpu", "vgpu:0"), ("vgpu:0", "vgpu:1"), ("vgpu:1", "cpu")]}
    assert run.host_syncs[:2] == [0, 3]


# Mixed precision


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_follows_cuda_policy(dtype):
    layer = nn.Linear(4, 4).to(D1)
    with torch.autocast("vgpu", dtype):
        hidden = layer(ones(D1, 2, 4))
        assert hidden.dtype == hidden.relu().dtype == dtype
        widened = [hidden.softmax(-1), hidden.sum(), F.layer_norm(hidden, [4]), hidden[0].dot(layer.bias)]
    assert {tensor.dtype for tensor in widened} == {torch.float32}
    widened[1].backward()
    assert layer.weight.grad.dtype == torch.float32


def test_grad_scaler_sees_overflow_on_any_device():
    params = [ones(device, 2, requires_grad=True) for device in (D0, D1)]
    optimizer, scaler = torch.optim.SGD(params, lr=1), torch.amp.GradScaler("vgpu", init_scale=8)
    for factor, expected in [(float("inf"), 1), (1, 0)]:
        optimizer.zero_grad()
        scaler.scale((params[0].sum() * factor).to(D1) + params[1].sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        assert scaler.get_scale() == 4 and [param.tolist() for param in params] == [[expected] * 2] * 2


# Concurrency and the virtual clock


def test_kernels_release_the_gil():
    matrix = ones(D0, 2000, 2000)
    worker = threading.Thread(target=torch.mm, args=(matrix, matrix))
    turns = 0
    worker.start()
    while worker.is_alive():
        time.sleep(0.001)
        turns += 1
    assert turns > 3  # A kernel that held the lock would leave this thread one turn before it and one after.


def pipeline_makespan(stages, micro_batches, sync=False, **hardware):
    """Forward passes where each stage takes one virtual second and all else is free."""
    weights = [ones(f"vgpu:{index}", 8, 8) for index in range(stages)]
    free = {"memory_bandwidth": 1e30, "link_bandwidth": 1e30, "launch_seconds": 0}
    with vgpu.measure(vgpu.Hardware(fp32_flops=2 * 8**3, **free | hardware)) as run:
        for _ in range(micro_batches):
            hidden = weights[0]
            for weight in weights:
                hidden = hidden.to(weight.device) @ weight
            if sync:
                hidden.sum().item()
    assert run.busy_seconds[:stages] == pytest.approx([micro_batches] * stages)
    return run.makespan


@pytest.mark.parametrize("stages, micro_batches", [(1, 3), (2, 1), (2, 4), (4, 8)])
def test_clock_matches_the_pipeline_formula(stages, micro_batches):
    assert pipeline_makespan(stages, micro_batches) == pytest.approx(stages + micro_batches - 1)


def test_host_sync_removes_overlap():
    assert pipeline_makespan(4, 8, sync=True) == pytest.approx(4 * 8)


def test_slow_launches_remove_overlap():
    assert pipeline_makespan(2, 4, launch_seconds=10) == pytest.approx(4 * 3 * 10 + 1)


def test_events_report_virtual_time():
    matrix = ones(D0, 8, 8)
    start, end = (torch.Event(enable_timing=True) for _ in range(2))
    with vgpu.measure(vgpu.Hardware(fp32_flops=2 * 8**3, launch_seconds=0)):
        start.record()
        matrix @ matrix
        end.record()
        end.synchronize()
    assert start.elapsed_time(end) == pytest.approx(1000)

"""Each private name of another library that we use is still there, in the form that we expect."""

import ast
import importlib
import inspect
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from datasets import Dataset
from fastai.data.core import DataLoaders
from fastai.data.load import DataLoader
from fastai.learner import Learner, SkipToEpoch
from releases import needs
from torch import nn
from torch.utils import _python_dispatch, _pytree
from zoo import tiny

import blurr_mp
from blurr_mp.learner import fastai_internals
from blurr_mp.model import hf_internals

# For each method of `Learner`: its parameters, and a method that must call it.
LEARNER = {
    "_call_one": ("event_name", "__call__"),
    "_do_fit": ("", "fit"),
    "_do_epoch": ("", "_do_fit"),
    "_with_events": ("f event_type ex final", "_do_fit"),
    "_set_device": ("b", "one_batch"),
    "_do_one_batch": ("", "one_batch"),
    "_do_grad_opt": ("", "_do_one_batch"),
    "_backward": ("", "_do_grad_opt"),
    "_step": ("", "_do_grad_opt"),
    "_end_cleanup": ("", "fit"),
}


# A NamedTuple's, and our keys
NOT_FOREIGN = {"_replace", "_asdict", "_blurr_mp", "_parallelized", "_model_parallel_driver"}


def node():
    return (torch.ones(1, requires_grad=True) * 2).grad_fn


def hook_table(register, table):
    owner = nn.Linear(1, 1) if hasattr(nn.Module, register) else nn.Parameter(torch.ones(1))
    getattr(owner, register)(print)
    return list(getattr(owner, table).values()) == [print]


def renumbers():
    (made := node())._set_sequence_nr(7)
    return made._sequence_nr() == 7


def has_local_tensor():
    from torch.distributed.tensor import DTensor

    return "_local_tensor" in DTensor.__slots__


def follows_use_kernels():
    model = tiny("gpt2")
    model._use_kernels = True
    return model.use_kernels


def marks_kernels():
    folder = Path(pytest.importorskip("kernels").__file__).parent
    return any('"_kernel_repo"' in file.read_text() for file in folder.rglob("*.py"))


def counts_writes():
    tensor = torch.ones(2)
    tensor[:1].add_(1)
    return tensor._version == 1


def remembers_renamings():
    tiny("gpt2").save_pretrained("gpt2")
    model = type(tiny("gpt2")).from_pretrained("gpt2", key_mapping={"wpe": "wpe"})
    return ["wpe"] in [each.source_patterns for each in model._weight_conversions]


def keeps_checkpoint_function():
    model = tiny("gpt2")
    model.gradient_checkpointing_enable()
    block, calls = model.train().transformer.h[0], []
    vars(block)["_gradient_checkpointing_func"] = lambda work, *args: calls.append(work) or work(*args)
    model(torch.ones(1, 2, dtype=torch.long), use_cache=False)
    return len(calls) == 1


def fastai_source(name):
    """Importing the module would import a library that is optional."""
    return Path(inspect.getfile(Learner)).parent.joinpath(name).read_text()


PROBES = {
    "_gradient_checkpointing_func": keeps_checkpoint_function,
    "_weight_conversions": remembers_renamings,
    "_ex_iterable": lambda: hasattr(
        Dataset.from_dict({"a": [1]}).to_iterable_dataset().map(dict)._ex_iterable, "ex_iterable"
    ),
    "_wandb_step": lambda: "self._wandb_step += 1" in fastai_source("callback/wandb.py"),
    "_wandb_epoch": lambda: "self._wandb_epoch += " in fastai_source("callback/wandb.py"),
    "_device": lambda: DataLoaders(DataLoader([]), device="cpu")._device == "cpu",
    "_no_split_modules": lambda: "GPT2Block" in tiny("gpt2")._no_split_modules,
    "_attn_implementation": lambda: tiny("gpt2").config._attn_implementation == "sdpa",
    "_experts_implementation": lambda: tiny("mixtral").config._experts_implementation == "eager",
    "_hf_hook": lambda: "_hf_hook" in vars(add_hook_to_module(nn.Linear(1, 1), AlignDevicesHook())),
    "_use_kernels": follows_use_kernels,
    "_kernel_repo": marks_kernels,
    "_skip_to": lambda: SkipToEpoch(3)._skip_to == 3,
    "_supports_sdpa": lambda: tiny("bert")._supports_sdpa,
    "_can_record_outputs": lambda: tiny("mixtral").model._can_record_outputs["router_logits"].index == 0,
    "_version": counts_writes,
    "_base": lambda: torch.ones(2)._base is None and torch.ones(2).view(1, 2)._base is not None,
    "_grouped_mm": lambda: "torch._grouped_mm" in inspect.getsource(F.grouped_mm),
    "_fused_rms_norm_backward": lambda: callable(torch.ops.aten._fused_rms_norm_backward),
    "_to_copy": lambda: torch.ops.aten._to_copy(torch.ones(1), dtype=torch.int).dtype == torch.int,
    "_fused_sdp_choice": lambda: torch._fused_sdp_choice(*torch.ones(3, 1, 1, 2, 8), dropout_p=0.1) == 0,
    "_unsafe_view": lambda: not torch.ops.aten._unsafe_view.default.is_view,
    "_local_scalar_dense": lambda: torch.ops.aten._local_scalar_dense(torch.tensor(3)) == 3,
    "_python_dispatch": lambda: hasattr(_python_dispatch.TorchDispatchMode, "__torch_dispatch__"),
    "_pytree": lambda: _pytree.tree_leaves(_pytree.tree_map_only(int, str, {"a": [1]})) == ["1"],
    "_C": lambda: hasattr(torch._C, "DisableTorchFunctionSubclass"),
    "_dynamo": lambda: callable(importlib.import_module("torch._dynamo").maybe_mark_dynamic),
    "_autograd": lambda: hasattr(torch._C, "_autograd"),
    "_get_sequence_nr": lambda: torch._C._autograd._get_sequence_nr() == node()._sequence_nr(),
    "_sequence_nr": lambda: node()._sequence_nr() < node()._sequence_nr(),
    "_set_sequence_nr": renumbers,
    "_current_graph_task_id": lambda: torch._C._current_graph_task_id() == -1,
    "_execution_engine": lambda: callable(torch.autograd.Variable._execution_engine.queue_callback),
    "_get_dtype_plan": lambda: tiny("t5")._get_dtype_plan(torch.float16) == {"wo": torch.float32},
    "_schema": lambda: torch.ops.aten.add_.Tensor._schema.is_mutable,
    "_local_tensor": has_local_tensor,
    "_get_default_store": lambda: callable(torch.distributed.distributed_c10d._get_default_store),
    "_forward_hooks": lambda: hook_table("register_forward_hook", "_forward_hooks"),
    "_forward_pre_hooks": lambda: hook_table("register_forward_pre_hook", "_forward_pre_hooks"),
    "_backward_pre_hooks": lambda: hook_table("register_full_backward_pre_hook", "_backward_pre_hooks"),
    "_backward_hooks": lambda: all(
        hook_table(f"register_{h}", "_backward_hooks") for h in ("full_backward_hook", "hook")
    ),
    "_post_accumulate_grad_hooks": lambda: hook_table(
        "register_post_accumulate_grad_hook", "_post_accumulate_grad_hooks"
    ),
}


@pytest.mark.parametrize("name", LEARNER)
def test_learner_method(name):
    parameters, caller = LEARNER[name]
    assert list(inspect.signature(getattr(Learner, name)).parameters) == ["self", *parameters.split()]
    assert f"self.{name}" in inspect.getsource(getattr(Learner, caller))


LATER = {
    "_grouped_mm": needs(torch="2.10"),
    "_fused_rms_norm_backward": needs(torch="2.9"),
}  # Used only where they exist


@pytest.mark.parametrize("name", [pytest.param(name, marks=LATER.get(name, ())) for name in PROBES])
def test_private_name(name):
    assert PROBES[name]()


def test_transformers_knows_the_kernels_that_a_dry_run_chooses():
    model = tiny("mixtral")
    hf_internals.use_dense_experts(model)
    assert model.get_correct_experts_implementation(model.config._experts_implementation) == "grouped_mm"


def test_fastai_skips_to_an_epoch_with_a_callback():
    learn = Learner(DataLoaders([], []), nn.Linear(1, 1), nn.MSELoss())
    assert fastai_internals.first_epoch(learn) == 0
    assert fastai_internals.first_epoch(learn.add_cb(SkipToEpoch(3))) == 3


def test_fastai_fires_an_event_as_we_do():
    assert "for cb in self.cbs.sorted('order'): cb(event_name)" in inspect.getsource(Learner._call_one)


def private_names(file):
    """The private attributes, imports and strings that a module uses, and those that it defines."""
    used, defined = set(), set()
    for found in ast.walk(ast.parse(file.read_text())):
        match found:
            case ast.Attribute(attr=name, ctx=ast.Store(), value=ast.Name(id="self")):
                defined.add(name)
            case ast.FunctionDef(name=name) | ast.Name(id=name, ctx=ast.Store()) | ast.keyword(arg=str(name)):
                defined.add(name)
            case ast.Attribute(attr=name) | ast.alias(name=name) | ast.Constant(value=str(name)):
                used.add(name)
    return {name for name in used if re.fullmatch(r"_[a-zA-Z]\w*", name)}, defined


def test_every_private_name_in_use_is_checked_and_stands_in_one_place():
    files = [file for file in Path(blurr_mp.__file__).parent.rglob("*.py") if file.stem != "_modidx"]
    names = {file: private_names(file) for file in files}
    ours = {name for _, defined in names.values() for name in defined} | NOT_FOREIGN
    for file, (used, _) in names.items():
        assert used - ours <= ({*LEARNER, *PROBES} if file.stem.endswith("_internals") else set()), file

"""Tiny quantized models, loaded by this library and by plain transformers, and plain peft's steps on one device."""

import logging
from pathlib import Path

import peft
import torch
import transformers as hf
from hardware import use_bitsandbytes
from oracle import gradients, plain_loss
from texts import word_tokenizer
from zoo import tiny

from blurr_mp.all import get_hf_objects
from blurr_mp.model.accelerator import working_accelerator

logging.getLogger("bitsandbytes").setLevel(logging.ERROR)  # An int8 layer warns on each call with fp32 inputs.

_FOUR_BITS = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
KINDS = {
    "nf4": _FOUR_BITS | {"bnb_4bit_use_double_quant": True},
    "fp4": {"load_in_4bit": True},
    "nf4_in_bf16": _FOUR_BITS | {"bnb_4bit_quant_storage": torch.bfloat16, "bnb_4bit_compute_dtype": torch.bfloat16},
    "int8": {"load_in_8bit": True, "llm_int8_threshold": 0.0},
    # At the usual 6 a tiny model has no outlier. Here some rows have them in a column, and others do not.
    "int8_outliers": {"load_in_8bit": True, "llm_int8_threshold": 2.5},
}


def settings(kind):
    use_bitsandbytes()
    return hf.BitsAndBytesConfig(**KINDS[kind])


def saved(family, labels=None, dtype=torch.float32, folder="base", **changes):
    """The folder of a tiny model that is not quantized."""
    tiny(family, labels, **changes).to(dtype).save_pretrained(folder)
    word_tokenizer().save_pretrained(folder)
    return folder


def _model_class(folder):
    return getattr(hf, hf.AutoConfig.from_pretrained(Path(folder)).architectures[0])


def ours(folder, kind, model_cls=None, **model_kwargs):
    quantization = {"quantization_config": settings(kind)} if kind else {}
    return get_hf_objects(folder, model_cls or _model_class(folder), model_kwargs=quantization | model_kwargs)[3]


def theirs(folder, kind, device_map=None, **options):
    """On the current accelerator unless told, since an int8 layer trains with other arithmetic on the CPU."""
    quantization = {"quantization_config": settings(kind)} if kind else {}
    device_map = device_map or {"": str(one_device())}
    return _model_class(folder).from_pretrained(folder, device_map=device_map, **quantization, **options)


def one_device():
    kind = working_accelerator()
    return torch.device("cpu") if kind is None else torch.device(kind.type, torch.accelerator.current_device_index())


def with_lora(base, **options):
    task = {"task_type": "SEQ_CLS"} if "Classification" in type(base).__name__ else {}
    config = peft.LoraConfig(r=2, lora_alpha=1, target_modules="all-linear", init_lora_weights=False, **task, **options)
    torch.manual_seed(0)
    return peft.get_peft_model(base, config)


def plain_steps(model, batches, loss=plain_loss, autocast=None, lr=0.1):
    """Train `model` itself with SGD: each step's loss and gradients."""
    device, steps = next(model.parameters()).device, []
    optimizer = torch.optim.SGD([param for param in model.train().parameters() if param.requires_grad], lr)
    for inputs, targets in batches:
        with torch.autocast(device.type, autocast, enabled=autocast is not None):
            value = loss(model, {name: tensor.to(device) for name, tensor in inputs.items()}, targets.to(device))
        value.backward()
        steps.append((value.item(), gradients(model)))
        optimizer.step()
        optimizer.zero_grad()
    return steps


def error_of(found, expected):
    """Of a dict of tensors, relative to its norm."""
    assert found.keys() == expected.keys()
    found, expected = (torch.cat([each[name].float().flatten() for name in expected]) for each in (found, expected))
    return ((found - expected).norm() / expected.norm()).item()


def assert_same_steps(found, expected, allowed=1e-4):
    for (loss, grads), (plain, plain_grads) in zip(found, expected, strict=True):
        assert abs(loss - plain) < allowed / 10 * plain
        assert error_of(grads, plain_grads) < allowed


def on_host(model):
    return {name: tensor.cpu() for name, tensor in model.state_dict().items()}

"""Tiny bases on disk, loaded plain or quantized, with adapters."""

import warnings

import peft
import torch
import transformers as hf
from hardware import never_rearranged
from quantizing import settings
from texts import word_tokenizer
from zoo import tiny

from blurr_mp.all import get_hf_objects


def save_base(folder="base", family="llama", model=None, **changes):
    word_tokenizer().save_pretrained(folder)
    layers = {} if family == "t5" else {"num_hidden_layers": 2}
    (model or tiny(family, **layers, **changes)).save_pretrained(folder)
    return folder


def quantizing(kind):
    """The arguments of `from_pretrained` for a kind of quantization, or for None."""
    return {} if kind is None else {"quantization_config": settings(kind)}


def load_base(kind=None, folder="base", auto=hf.AutoModelForCausalLM, **options):
    return get_hf_objects(folder, auto, model_kwargs=quantizing(kind) | options)[-1]


def by_transformers(kind, folder="base"):
    return never_rearranged(hf.AutoModelForCausalLM.from_pretrained(folder, device_map="cpu", **quantizing(kind)))


def adapted(base, seed=0, **options):
    """`base` with LoRA adapters that change its output from the start."""
    torch.manual_seed(seed)
    config = peft.LoraConfig(**{"r": 2, "target_modules": "all-linear", "init_lora_weights": False} | options)
    with warnings.catch_warnings(action="ignore"):
        return peft.get_peft_model(base, config)


@torch.no_grad()
def logits(model, data):
    """On the host, for the first batch. `model` may be a `Learner`'s."""
    output = model.eval()(**data[0][0])
    return getattr(output, "logits", output).float().cpu()

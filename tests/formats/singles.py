"""Files that hold one feature of a format each, and the learners that wrote them.

To add one, add its learner here and run, with the checkout that is to write it as the working directory:

    python path/to/singles.py FILE...
"""

import json
import os
import shutil
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import torch

HERE = Path(__file__).resolve().parent
RECORDED = HERE / "recorded_singles.json"
TURNS = "{% for turn in messages %}{{ 'h' if turn.role == 'user' else 'i' }} {{ turn.content }} </s> {% endfor %}"
TEMPLATE = TURNS + "{% if add_generation_prompt %}i {% endif %}"
QUESTION = [{"role": "user", "content": "a b c"}]


def _with_lora(model):
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    return get_peft_model(model, config)


def _learner(task, rows, model, **options):
    from formats import jobs

    from blurr_mp.all import HFDataLoaders, ModelParallelCallback, hf_learner

    tokenizer = jobs.tokenizer()
    tokenizer.chat_template, tokenizer.model_max_length = TEMPLATE, 32
    dls = HFDataLoaders.from_df(rows, tokenizer, task, valid_pct=0.3, bs=4, seed=0)
    return hf_learner(dls, model, lr=0.05, cbs=[ModelParallelCallback(["cpu"])], **options)


def chats():
    from formats import jobs

    pairs = zip(jobs.ROWS.text, jobs.ROWS.target, strict=True)
    turns = [[{"role": "user", "content": text}, {"role": "assistant", "content": reply}] for text, reply in pairs]
    return jobs.ROWS.assign(messages=turns)[["messages"]]


def chat_with_lora():
    from formats import jobs

    return _learner("chat", chats(), _with_lora(jobs.model("llama")))


def preferences():
    from formats import jobs

    rows = jobs.ROWS.assign(prompt="a b ", chosen=jobs.ROWS.text, rejected=jobs.ROWS.target + " c")
    return _learner("preference", rows[["prompt", "chosen", "rejected"]], jobs.model("llama"), opt_func=jobs.MOMENTUM)


def qlora():
    """Its base must come out the same to the last bit on any machine, so it is not drawn at random."""
    import transformers as hf
    from formats import jobs

    base = jobs.model("llama")
    for number, (_, param) in enumerate(sorted(base.named_parameters())):
        param.data = ((torch.arange(param.numel()) + 5 * number) * 37 % 101 - 50).view(param.shape) / 64
    base.save_pretrained("base")
    nf4 = hf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = hf.AutoModelForCausalLM.from_pretrained("base", quantization_config=nf4, device_map="cpu")
    return _learner("chat", chats(), _with_lora(model))


LEARNERS = {
    "learner_3_chat.pkl": chat_with_lora,
    "learner_3_quantized.pkl": qlora,
    "checkpoint_1_reference.pth": preferences,
    "checkpoint_2_without_base.pth": qlora,
    "checkpoint_2_quantized.pth": qlora,
}


def answers(learn, name):
    """For an export, on rows that it is given; for a checkpoint, on the `Learner`'s own."""
    with learn.no_bar(), learn.no_logging():
        if name.endswith(".pth"):
            return {"validate": list(learn.validate())}
        scores = learn.validate(dl=learn.dls.test_dl(chats()[:3], with_labels=True))
        return {"validate": list(scores), "generate": learn.generate([QUESTION], max_new_tokens=4)}


def write(name):
    from formats import jobs

    torch.manual_seed(0)
    learn = jobs.fit(LEARNERS[name]())
    if name.endswith(".pkl"):
        learn.export(name)
        written = Path(name)
    else:
        written = learn.save("checkpoint", **({"with_base": True} if "quantized" in name else {}))
    for path in (HERE, sys.prefix, sys.base_prefix, tempfile.gettempdir()):
        assert os.fsencode(path) + b"/" not in written.read_bytes(), f"{name} holds the path {path}."
    assert not (HERE / name).exists(), "A kept file is written once."
    shutil.copyfile(written, HERE / name)
    return jobs.as_json(answers(learn, name))


if __name__ == "__main__":
    sys.path[:0] = [str(Path.cwd()), str(HERE.parent)]
    from formats.make import write_json

    recorded = json.loads(RECORDED.read_text()) if RECORDED.exists() else {}
    for name in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
            recorded[name] = write(name)
        write_json(RECORDED, recorded)

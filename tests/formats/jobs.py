"""The learners whose files are kept, and what is recorded of each.

This runs under every release, so it uses the public API alone and no other test module. The kept files depend on these
jobs: add one freely, but do not change one.
"""

import io
from contextlib import redirect_stdout
from functools import partial

import pandas as pd
import torch
import transformers as hf
from fastai.callback import fp16  # noqa: F401
from fastai.callback.training import GradientAccumulation, GradientClip
from fastai.data.block import CategoryBlock, DataBlock
from fastai.data.transforms import ColReader, ColSplitter
from fastai.learner import Learner, load_learner
from fastai.losses import CrossEntropyLossFlat
from fastai.metrics import accuracy
from fastai.optimizer import SGD, Adam
from fastcore.basics import noop
from fastcore.foundation import L
from tokenizers import Tokenizer, models, pre_tokenizers

from blurr_mp import compat
from blurr_mp.all import (
    FusedAdamW,
    HFDataLoaders,
    HFTextBlock,
    LMLoss,
    ModelParallelCallback,
    ModelParallelWrapper,
    TokenAccuracy,
    TokenPerplexity,
    hf_learner,
    hf_splitter,
    plan_training,
)

SPECIAL = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
LETTERS = "abcdefghi"
TEXTS = [" ".join(LETTERS[(row * 4 + at * (1 + row % 2)) % 9] for at in range(2 + row * 3 % 7)) for row in range(14)]
ROWS = pd.DataFrame(
    {
        "text": TEXTS,
        "label": [("neg", "pos", "odd")[row % 3] for row in range(14)],
        "target": TEXTS[::-1],
        "is_valid": [row >= 10 for row in range(14)],
    }
)
SPLIT = {0: [0], 1: [1]}
MOMENTUM = partial(SGD, mom=0.9)  # Adam would magnify the rounding of half precision.

_LAYERS = {"hidden_size": 4, "num_hidden_layers": 2, "num_attention_heads": 1, "max_position_embeddings": 64}
_SHAPES = {
    "gpt2": _LAYERS | {"n_inner": 4, "resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "llama": _LAYERS | {"intermediate_size": 4, "num_key_value_heads": 1},
    "t5": {"d_model": 4, "d_kv": 4, "d_ff": 4, "num_layers": 1, "num_heads": 1, "dropout_rate": 0.0},
}


def tokenizer():
    words = [*SPECIAL.values(), *LETTERS]
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return hf.PreTrainedTokenizerFast(tokenizer_object=backend, model_max_length=16, **SPECIAL)


def model(family, labels=None):
    special = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1, "decoder_start_token_id": 0}
    config = hf.AutoConfig.for_model(family, vocab_size=12, initializer_range=0.5, **special, **_SHAPES[family])
    if labels:
        config.num_labels = labels
        return hf.AutoModelForSequenceClassification.from_config(config)
    made = (hf.AutoModelForSeq2SeqLM if family == "t5" else hf.AutoModelForCausalLM).from_config(config)
    # Left alone, a random model repeats the padding token, and every generated text is empty.
    made.generation_config = hf.GenerationConfig(
        suppress_tokens=[0, 2], no_repeat_ngram_size=2, min_new_tokens=2, **special
    )
    return made


def model_folder(family, labels=None):
    tokenizer().save_pretrained("pretrained")
    model(family, labels).save_pretrained("pretrained")
    return "pretrained"


def loaders(task, **options):
    label_col = "target" if task == "seq2seq" else "label"
    return HFDataLoaders.from_df(ROWS, tokenizer(), task, label_col=label_col, valid_pct=0.3, bs=4, seed=0, **options)


def block_loaders(blocks, target):
    block = DataBlock(blocks, get_x=ColReader("text"), get_y=ColReader(target), splitter=ColSplitter())
    return block.dataloaders(ROWS, bs=4)


def lora():
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    return hf_learner(loaders("causal_lm"), get_peft_model(model("llama"), config), cbs=[ModelParallelCallback(SPLIT)])


def t5():
    return hf_learner(loaders("seq2seq"), model("t5"), cbs=[ModelParallelCallback(SPLIT)])


def datablock():
    text = HFTextBlock(tokenizer(), max_length=5, tok_kwargs={"add_special_tokens": False})
    dls = block_loaders((text, CategoryBlock), "label")
    return Learner(dls, model("gpt2", labels=3), metrics=accuracy, splitter=hf_splitter, cbs=[ModelParallelCallback])


def datablock_pairs():
    # The release gave a block's targets no end token.
    targets = HFTextBlock(tokenizer(), max_length=4, tok_kwargs={"add_special_tokens": False})
    dls = block_loaders((HFTextBlock(tokenizer()), targets), "target")
    return hf_learner(dls, model("t5"), cbs=[ModelParallelCallback(["cpu"])])


def bf16():
    return hf_learner(loaders("causal_lm"), model("gpt2"), opt_func=MOMENTUM, cbs=[GradientClip(0.3)]).to_bf16()


def fp16_classifier():
    learn = hf_learner(loaders("classification"), model("llama", 3), opt_func=MOMENTUM, cbs=[GradientClip(0.3, 1.0)])
    return learn.to_fp16(init_scale=64.0)


def planned():
    hf_model = model("gpt2")
    plan = plan_training(hf_model, "2x1GiB", batch_size=4, seq_len=6, micro_batches=2, checkpointing=True)
    return hf_learner(loaders("causal_lm", pack=True, max_length=6), hf_model, cbs=[plan.callback()])


def options():
    callback = ModelParallelCallback(
        {1: [0], 0: [1]}, loss_device=1, micro_batches=3, checkpointing=True, offload_optimizer=True, headroom=0.25
    )
    learn = Learner(
        loaders("causal_lm", max_length=6),
        ModelParallelWrapper(model("llama")),
        LMLoss(label_smoothing=0.2, shift=True),
        opt_func=partial(FusedAdamW, mom=0.8, sqr_mom=0.9, eps=1e-4),
        splitter=hf_splitter,
        metrics=[TokenPerplexity(), TokenAccuracy()],
        cbs=[callback, GradientAccumulation(5)],
        wd=0.2,
        wd_bn_bias=True,
    )
    learn.freeze_to(-2)
    return learn


def without_callback():
    """fastai writes these files, and they hold the library's classes."""
    wrapper = ModelParallelWrapper(model("gpt2", labels=3), ["cpu"])
    dls = loaders("classification", device="cpu")
    return Learner(dls, wrapper, CrossEntropyLossFlat(), opt_func=Adam, splitter=hf_splitter)


def compat_classifier():
    objects = compat.BLURR.get_hf_objects(model_folder("gpt2", 3), task=compat.HF_TASKS_AUTO.SequenceClassification)
    objects[-1].transformer.parallelize(SPLIT)
    return Learner(
        block_loaders((compat.HF_TextBlock(*objects), CategoryBlock), "label"),
        compat.HF_BaseModelWrapper(objects[-1]),
        compat.HF_PreCalculatedLoss(),
        metrics=accuracy,
        cbs=[compat.HF_BaseModelCallback],
        splitter=compat.blurr_splitter,
    )


def compat_seq2seq():
    objects = compat.get_hf_objects(model_folder("t5"))
    settings = compat.HF_Seq2SeqBeforeBatchTransform(*objects, max_target_length=3, text_gen_kwargs={"max_length": 4})
    # `dict` returns its keywords as the scores, and unlike a function of this module it unpickles anywhere.
    metric = {"compute": dict, "compute_kwargs": {"score": 0.5}, "returns": "score"}
    return Learner(
        block_loaders((compat.HF_Seq2SeqBlock(before_batch_tfm=settings), noop), "target"),
        compat.BaseModelWrapper(objects[-1]),
        compat.PreCalculatedLoss(),
        cbs=[compat.HF_BaseModelCallback, compat.HF_Seq2SeqMetricsCallback({"echo": metric})],
        splitter=partial(compat.seq2seq_splitter, arch=objects[0]),
    )


def blearner_classifier():
    return compat.BlearnerForSequenceClassification.from_data(ROWS, model_folder("llama", 3), dl_kwargs={"bs": 4})


def blearner_lm():
    return compat.BlearnerForLM.from_data(ROWS, model_folder("gpt2"), dl_kwargs={"bs": 4, "seed": 0})


def blearner_summaries():
    options = {"summary_attr": "target", "text_gen_kwargs": {"max_length": 5}, "dl_kwargs": {"bs": 4}, "prefix": "a "}
    return compat.BlearnerForSummarization.from_data(ROWS, model_folder("t5"), **options)


JOBS = {
    job.__name__: job
    for job in (
        lora,
        t5,
        datablock,
        datablock_pairs,
        bf16,
        fp16_classifier,
        planned,
        options,
        without_callback,
        compat_classifier,
        compat_seq2seq,
        blearner_classifier,
        blearner_lm,
        blearner_summaries,
    )
}


def build(job, seed):
    """The job's `Learner`. `seed` sets its weights, and not the order of its batches."""
    torch.manual_seed(seed)
    learn = JOBS[job]()
    learn.dls.train.rng.seed(0)
    learn.lr = 0.05
    return learn


def fit(learn):
    with learn.no_bar(), learn.no_logging():
        learn.fit(1)
    return learn


def resume(job, checkpoint):
    """Another epoch from a checkpoint, in a `Learner` that began with other weights."""
    learn = build(job, seed=1)
    learn.create_opt()
    return fit(learn.load(checkpoint.with_suffix("")))


def train_on(job, export):
    """Another epoch from an export with its data put back. With `cpu=True`, fastai would drop mixed precision."""
    learn = load_learner(export, cpu=False)
    learn.dls = build(job, seed=1).dls
    return fit(learn)


def flat_weights(learn):
    named = dict(learn.model.hf_model.named_parameters())
    return torch.cat([named[name].detach().cpu().flatten() for name in sorted(named)])


def as_json(value):
    if isinstance(value, dict):
        return {key: as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple | L):
        return [as_json(item) for item in value]
    if hasattr(value, "tolist"):
        return as_json(value.tolist())
    return round(value, 6) if isinstance(value, float) else value


def printed(show, **options):
    with redirect_stdout(io.StringIO()) as text:
        show(**options)
    return text.getvalue().split()


def settings(learn):
    """What a `Learner` was told, as far as its public attributes show it."""
    return {
        "class": type(learn).__name__,
        "wrapper": type(learn.model).__name__,
        "loss": type(learn.loss_func).__name__,
        "metrics": [metric.name for metric in learn.metrics],
        "trainable": [name for name, param in learn.model.hf_model.named_parameters() if param.requires_grad],
        "task": learn.dls.task,
        "vocab": list(getattr(learn.dls, "vocab", [])),
        "bs": learn.dls.bs,
    }


def answers(learn):
    """What a `Learner` without data says about a few rows."""
    rows = ROWS[:3]
    texts = rows.text.tolist()
    labelled = learn.dls.test_dl(rows, with_labels=True)
    with learn.no_bar(), learn.no_logging():
        found = {
            "batch": [dict(labelled.one_batch()[0]), labelled.one_batch()[1]],
            "get_preds": learn.get_preds(dl=learn.dls.test_dl(rows[:2], with_labels=True))[0],
            "validate": learn.validate(dl=labelled),
            "show_batch": printed(labelled.show_batch),
            "show_results": printed(learn.show_results, dl=labelled),
        }
        if hasattr(learn, "model_parallel"):  # fastai's own `predict` cannot reorder a mapping.
            decoded, chosen, probabilities = learn.predict(texts[0])
            found["predict"] = [decoded, chosen, probabilities[:3]]
        generates = learn.model.hf_model.can_generate()
        if generates:
            found["generate"] = learn.generate(texts, max_new_tokens=4)
        if generates and "blurr_generate" in vars(learn):
            found["blurr_generate"] = learn.blurr_generate(texts)
        elif "blurr_predict" in vars(learn):
            found["blurr_predict"] = learn.blurr_predict(texts)
    return as_json(found)

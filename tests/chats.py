"""Conversations, tokenizers with templates in four styles, and learners for them."""

import copy
import functools
import re

import pandas as pd
import peft
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast
from zoo import tiny

from blurr_mp.all import HFDataLoaders, hf_learner

# Each template marks what is to be learnt with « and ». The tokenizers get it without the marks.
MARKED = {
    "chatml": """
{%- if tools %}{{ '<|im_start|>system\\nTools: ' + tools|tojson + '<|im_end|>\\n' }}{% endif %}
{%- for m in messages %}
  {%- if m.role == 'assistant' %}{{ '<|im_start|>assistant\\n«' + m.content }}
    {%- for c in m.tool_calls %}{{ '<tool_call>\\n' + c.function|tojson + '\\n</tool_call>' }}{% endfor %}
    {{- '<|im_end|>»\\n' }}
  {%- elif m.role == 'tool' %}{{ '<|im_start|>user\\n<result>' + m.content + '</result><|im_end|>\\n' }}
  {%- else %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}{% endif %}
{%- endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}""",
    # Only the last answer keeps its thought, and it gets an empty one if it has none.
    "thinking": """
{%- for m in messages %}
  {%- if m.role == 'assistant' %}{{ '<|im_start|>assistant\\n«' }}
    {%- set thought = m.content.split('</think>')[0].replace('<think>', '') if '</think>' in m.content else '' %}
    {%- if loop.last %}{{ '<think>\\n' + thought + '\\n</think>\\n\\n' }}{% endif %}
    {{- m.content.split('</think>')[-1].lstrip() }}
    {%- for c in m.tool_calls %}{{ '<tool_call>' + c.function|tojson + '</tool_call>' }}{% endfor %}
    {{- '<|im_end|>»\\n' }}
  {%- else %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}{% endif %}
{%- endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}""",
    "llama3": """{{ bos_token }}
{%- for m in messages %}
  {{- '<|start_header_id|>' + m.role.replace('tool', 'ipython') + '<|end_header_id|>\\n\\n' }}
  {%- if 'tool_calls' in m %}{{ '«<|python_tag|>' + m.tool_calls[0].function|tojson + '<|eom_id|>»' }}
  {%- elif m.role == 'assistant' %}{{ '«' + m.content|trim + '<|eot_id|>»' }}
  {%- else %}{{ m.content|trim + '<|eot_id|>' }}{% endif %}
{%- endfor %}{% if add_generation_prompt %}{{ '<|start_header_id|>assistant<|end_header_id|>\\n\\n' }}{% endif %}""",
    # The system prompt joins the first question.
    "gemma": """{{ bos_token }}
{%- set system = messages[0].content + '\\n\\n' if messages[0].role == 'system' else '' %}
{%- for m in messages[1 if system else 0:] %}
  {%- if m.role == 'system' %}{{ raise_exception('A system prompt must come first') }}
  {%- elif m.role == 'assistant' %}{{ '<start_of_turn>model\\n«' + m.content|trim }}
    {%- for c in m.tool_calls %}{{ c.function|tojson }}{% endfor %}{{ '<end_of_turn>»\\n' }}
  {%- else %}{{ '<start_of_turn>user\\n' + (system if loop.first else '') + m.content|trim + '<end_of_turn>\\n' }}
  {%- endif %}
{%- endfor %}{% if add_generation_prompt %}{{ '<start_of_turn>model\\n' }}{% endif %}""",
    # The system prompt and the tools join the last question, and questions and answers must alternate.
    "mistral": """{{ bos_token }}
{%- set system = messages[0].content + '\\n\\n' if messages[0].role == 'system' else '' %}
{%- set ns = namespace(last=0) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set ns.last = loop.index %}{% endif %}{% endfor %}
{%- for m in messages if m.role in ('user', 'assistant') and 'tool_calls' not in m %}
  {%- if (m.role == 'user') != (loop.index0 % 2 == 0) %}{{ raise_exception('Roles must alternate') }}{% endif %}
{%- endfor %}
{%- for m in messages %}
  {%- if m.role == 'user' %}
    {%- if tools and loop.index == ns.last %}{{ '[TOOLS]' + tools|tojson }}{% endif %}
    {{- '[INST] ' + (system if loop.index == ns.last else '') + m.content + '[/INST]' }}
  {%- elif 'tool_calls' in m %}{{ '«[TOOL_CALLS]' + m.tool_calls|tojson + eos_token + '»' }}
  {%- elif m.role == 'assistant' %}{{ '« ' + m.content|trim + eos_token + '»' }}
  {%- elif m.role == 'tool' %}{{ '[TOOL_RESULTS]' + m.content + '[/TOOL_RESULTS]' }}{% endif %}
{%- endfor %}""",
    # The whole text gets a further end token, which belongs to no turn.
    "phi": """
{%- for m in messages %}{{ '<|' + m.role + '|>\\n' }}
  {%- if m.role == 'assistant' %}{{ '«' + m.content }}{% for c in m.tool_calls %}{{ c|tojson }}{% endfor %}
  {{- '<|end|>»\\n' }}{% else %}{{ m.content + '<|end|>\\n' }}{% endif %}
{%- endfor %}{{ '<|assistant|>\\n' if add_generation_prompt else eos_token }}""",
}
TEMPLATES = {style: re.sub("[«»]", "", template) for style, template in MARKED.items()}
_MARKERS = sorted({*re.findall(r"<\|\w+\|>|<\w+_of_turn>|\[/?[A-Z_]+\]", "".join(MARKED.values()))})


def says(*texts, system=None):
    """A conversation in which the user and the assistant take turns."""
    messages = [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(texts)]
    return messages if system is None else [{"role": "system", "content": system}, *messages]


def call(name, **arguments):
    calls = [{"type": "function", "function": {"name": name, "arguments": arguments}}]
    return {"role": "assistant", "content": "", "tool_calls": calls}


RESULT = {"role": "tool", "content": "sunny"}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]
HARD = [
    says("yes", "yes"),
    says("Say: no thanks", "no thanks", "no thanks", "no thanks", system="no thanks"),
    says("assistant", "assistant", "  user ", " padded with spaces \n"),
    says("Grüße 🙂", "Grüße 🙂", "and a question without an answer"),
    says("why", "<think>let me see</think> because", "why", "<think>hm</think> so", system="think"),
    [
        *says("weather", system="use tools"),
        call("weather", city="Oslo"),
        RESULT,
        *says("", "sunny", "thanks", "ok")[1:],
    ],
    [*says("twice"), call("weather", city="Oslo"), RESULT, call("price", ticker="X", day=None)],
]
_WORDS = "the cat sat on a mat and saw no dog yes thanks".split()  # noqa: SIM905


def _text(seed, length):
    return " ".join(_WORDS[(seed * 5 + at * at) % len(_WORDS)] for at in range(length))


CHATS = [says(*(_text(row + turn, 1 + (row + turn) * 3 % 5) for turn in range(2 + row % 2 * 2))) for row in range(14)]
PAIRS = pd.DataFrame(
    {
        "prompt": [_text(row, 1 + row % 4) for row in range(10)],
        "chosen": [" yes " + _text(row, row * 2 % 5) for row in range(10)],
        "rejected": [" no " + _text(row + 1, 1 + row % 3) for row in range(10)],
    }
)
VOCAB = 352


@functools.cache
def _backend():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    special = ["<pad>", "<s>", "</s>", *_MARKERS]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator([" ".join([*_WORDS, *_WORDS, "user\nassistant\n\n"])] * 2, trainer)
    with_start = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    backend.post_processor = processors.Sequence([processors.ByteLevel(trim_offsets=True), with_start])
    return backend.to_str()


def chat_tokenizer(style="chatml"):
    """It puts a start token before plain texts, as Llama's does. A `style` of None gives it no template."""
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(_backend()), model_max_length=512, **special
    )
    tokenizer.chat_template = TEMPLATES.get(style)
    return tokenizer


def chat_model(family="llama", lora=False, **changes):
    positions = {} if family == "bloom" else {"max_position_embeddings": 512}
    model = tiny(family, **{"vocab_size": VOCAB, "initializer_range": 0.1} | positions | changes)
    targets = {"task_type": "CAUSAL_LM", "target_modules": "all-linear"}
    options = {"r": 4, "lora_alpha": 1, "init_lora_weights": False} | targets
    return peft.get_peft_model(model, peft.LoraConfig(**options)) if lora else model


def chat_loaders(rows=CHATS, style="chatml", task="chat", **options):
    table = rows if hasattr(rows, "shape") else pd.DataFrame({"messages": rows})
    options = {"valid_pct": 0.3, "bs": 4, "seed": 0, "device": "cpu"} | options
    return HFDataLoaders.from_dataset(table, chat_tokenizer(style), task, **options)


def quiet_learner(dls, model, **kwargs):
    learn = hf_learner(dls, model, **kwargs)
    learn.logger = lambda _: None
    if hasattr(learn, "progress"):
        learn.remove_cb(learn.progress)
    return learn


def batches_in_order(dls):
    """The batches that `dls.train` gives from now on, on the host."""
    dls.train.shuffle = False
    return [({name: value.cpu() for name, value in inputs.items()}, targets.cpu()) for inputs, targets in dls.train]


def unpacked(batch):
    """A packed batch with each of its rows by itself, padded on the right."""
    (inputs, labels), rows = batch, []
    for ids, positions, targets in zip(inputs["input_ids"], inputs["position_ids"], labels, strict=True):
        starts = (positions == 0).nonzero()[1:, 0].tolist()
        rows += zip(ids.tensor_split(starts), targets.tensor_split(starts), strict=True)
    ids, targets = (torch.nn.utils.rnn.pad_sequence(column, True, -100) for column in zip(*rows, strict=True))
    return {"input_ids": ids.clamp(min=0), "attention_mask": (ids != -100).long()}, targets


def plain_margins(model, reference, inputs, labels, beta=0.1):
    def log_probs(own):
        every = own(**inputs, use_cache=False).logits[:, :-1].float().log_softmax(-1)
        return (every.gather(2, labels[:, 1:, None].clamp(min=0))[..., 0] * (labels[:, 1:] != -100)).sum(1)

    rewards = beta * (log_probs(model) - log_probs(reference).detach())
    return rewards[0::2] - rewards[1::2]


def reference_of(model):
    """A second model: the base of an adapter, or else a copy."""
    return (copy.deepcopy(model).unload() if isinstance(model, peft.PeftModel) else copy.deepcopy(model)).eval()


def plain_dpo_loss(reference, beta=0.1):
    return lambda model, *batch: -torch.nn.functional.logsigmoid(plain_margins(model, reference, *batch, beta)).mean()

"""Conversations: the template's tokens, the assistant's labels, and what a `Learner` does with them."""

import copy
import json
import re

import numpy as np
import pandas as pd
import pytest
import torch
import transformers as hf
from chats import (
    CHATS,
    HARD,
    MARKED,
    RESULT,
    TEMPLATES,
    TOOLS,
    batches_in_order,
    call,
    chat_loaders,
    chat_model,
    chat_tokenizer,
    quiet_learner,
    says,
)
from datasets import Dataset
from fastai.learner import load_learner
from fastai.optimizer import SGD
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import SLOW, Record, assert_same, devices_of, own_loss, plain_run

from blurr_mp.all import HFDataLoaders, ModelParallelCallback
from blurr_mp.data.turns import Conversation, Turns


def samples(dls):
    return [(ids.tolist(), labels.tolist()) for ids, labels in dls.train_ds]


def learnt_texts(tokenizer, labels):
    pieces = "".join("\0" if label == -100 else f"{label} " for label in labels).split("\0")
    return [tokenizer.decode(list(map(int, piece.split()))) for piece in pieces if piece]


def marked_turns(tokenizer, style, messages, tools=None):
    text = tokenizer.apply_chat_template(messages, tools=tools, chat_template=MARKED[style], tokenize=False)
    return re.findall("«(.*?)»", text, re.DOTALL)


# Tokens and labels


@pytest.mark.parametrize("style", TEMPLATES)
def test_tokens_are_the_templates_and_labels_the_assistants(style):
    tools = [TOOLS if any("tool_calls" in message for message in messages) else None for messages in HARD]
    dls = chat_loaders(pd.DataFrame({"messages": HARD, "tools": tools}), style, valid_pct=0)
    tokenizer = dls.hf_tokenizer
    for messages, own_tools, (ids, labels) in zip(HARD, tools, samples(dls), strict=True):
        assert ids == tokenizer.apply_chat_template(messages, tools=own_tools)["input_ids"]
        assert all(label in (-100, token) for token, label in zip(ids, labels, strict=True))
        assert learnt_texts(tokenizer, labels) == marked_turns(tokenizer, style, messages, own_tools)


_TURNS = {style: Turns(chat_tokenizer(style)) for style in TEMPLATES}
_PIECES = st.sampled_from(["yes", " ", "\n", "assistant", "<|im_end|>", "</s>", "[/INST]", "é", "<|im_start|>"])
_TEXTS = st.lists(_PIECES, max_size=4).map("".join)


@settings(max_examples=150)
@given(st.sampled_from(list(TEMPLATES)), st.lists(_TEXTS, min_size=2, max_size=6), st.none() | _TEXTS)
def test_turns_are_found_whatever_the_messages_say(style, texts, system):
    messages, turns = says(*texts, system=system), _TURNS[style]
    spoken = [turn for turn, message in enumerate(messages) if message["role"] == "assistant"]
    text, spans = turns.find(Conversation(messages), spoken)
    assert [text[start:end] for start, end in spans] == marked_turns(turns.tokenizer, style, messages)


def test_a_tokenizer_without_offsets_gives_the_same_turns():
    tokenizer = hf.ByT5Tokenizer()
    tokenizer.chat_template = TEMPLATES["mistral"].replace("{{ bos_token }}", "")
    dls = HFDataLoaders.from_df(pd.DataFrame({"messages": HARD[:2]}), tokenizer, "chat", valid_pct=0)
    assert [learnt_texts(tokenizer, labels) for _, labels in samples(dls)] == [[" yes</s>"], [" no thanks</s>"] * 2]


def test_every_layout_of_a_conversation_gives_the_same_row():
    shared = [
        {"From": "System", "Value": "be brief"},
        {"from": "human", "value": "a\n\nb"},
        {"from": "GPT", "value": "c"},
    ]
    parts = says([{"type": "text", "text": "a\n"}, {"type": "text", "text": "\nb"}], "c", system="be brief")
    layouts = [
        {"Conversations": shared},
        {"messages": parts},
        {"messages": says("a\n\nb", "c"), "system": "be brief"},
        {"prompt": says("a\n\nb", system="be brief"), "completion": [{"role": "assistant", "content": "c"}]},
        {"prompt": says("a\n\nb", system="be brief"), "completion": "c"},
        {"prompt": says("a\n\nb", system="be brief"), "completion": {"from": "gpt", "value": "c"}},
        {"instruction": "a", "input": "b", "output": "c", "system": "be brief"},
        {"instruction": "a", "context": "b", "response": "c", "system": "be brief"},
    ]
    expected = samples(chat_loaders([says("a\n\nb", "c", system="be brief")], valid_pct=0))
    for row in layouts:
        assert samples(chat_loaders(pd.DataFrame([row]), valid_pct=0)) == expected, row


def test_only_the_completion_and_turns_with_weight_are_learnt():
    with_history = pd.DataFrame([{"prompt": says("a", "old", "b"), "completion": "new"}])
    weighted = says("a", "old", "b", "new")
    weighted[1]["weight"] = 0
    as_pairs = pd.DataFrame([{"instruction": "b", "output": "new", "history": [["a", "old"]]}])
    assert samples(chat_loaders(as_pairs)) == samples(chat_loaders(with_history))
    for rows in (with_history, [weighted]):
        dls = chat_loaders(rows, valid_pct=0)
        assert learnt_texts(dls.hf_tokenizer, samples(dls)[0][1]) == ["new<|im_end|>"]


@pytest.mark.parametrize("style", ["chatml", None])
@pytest.mark.parametrize(
    ("columns", "named"),
    [(["prompt", "completion"], {}), (["text", "label"], {}), (["q", "a"], {"text_col": "q", "label_col": "a"})],
)
def test_plain_strings_are_joined_as_they_are(style, columns, named):
    rows = [("the cat", " sat"), ("the ", "cat"), ("the cat ", "\nsat")]
    dls = chat_loaders(pd.DataFrame(rows, columns=columns), style, valid_pct=0, **named)
    tokenizer = dls.hf_tokenizer
    assert [ids for ids, _ in samples(dls)] == [[*tokenizer(a + b)["input_ids"], 2] for a, b in rows]
    learnt = [learnt_texts(tokenizer, labels) for _, labels in samples(dls)]
    assert learnt == [[" sat</s>"], [" cat</s>"], ["\nsat</s>"]]


def test_arrows_nulls_do_not_reach_the_template():
    rows = [[*says("a"), call("weather", city="Oslo"), RESULT], [*says("b"), call("price", ticker="X")], says("c", "d")]
    arrow = Dataset.from_dict({"messages": rows})
    for table in (arrow, arrow.to_pandas()):
        assert samples(chat_loaders(table, "llama3", valid_pct=0)) == samples(chat_loaders(rows, "llama3", valid_pct=0))


def test_a_function_call_is_a_tool_call():
    new = call("weather", city="Oslo")
    old = {"role": "assistant", "content": "", "function_call": new["tool_calls"][0]["function"]}
    assert samples(chat_loaders([[*says("a"), old]])) == samples(chat_loaders([[*says("a"), new]]))


def test_an_answer_that_is_an_object_is_learnt_as_json():
    rows = [{"prompt": "a", "completion": {"city": "Malmö"}}]
    for table in (pd.DataFrame(rows), Dataset.from_list(rows)):
        dls = chat_loaders(table)
        assert learnt_texts(dls.hf_tokenizer, samples(dls)[0][1]) == ['{"city": "Malmö"}</s>']


def test_broken_messages_are_not_learnt_as_a_text():
    as_numpy_prints = str(np.array(says("a", "b", "c")))
    with pytest.raises(ValueError, match=r"^Row 1: Its text .* is not valid JSON"):
        chat_loaders(pd.DataFrame({"prompt": [as_numpy_prints], "completion": ["d"]}))


def test_a_validation_split_may_have_another_layout():
    splits = {"train": pd.DataFrame({"messages": CHATS}), "valid": pd.DataFrame([{"instruction": "a", "output": "b"}])}
    dls = HFDataLoaders.from_dataset(splits, chat_tokenizer(), "chat")
    assert dls.valid_ds[0][0].tolist() == samples(chat_loaders([says("a", "b")], valid_pct=0))[0][0]


def test_rows_that_lose_their_target_are_dropped_and_counted(capsys):
    rows = [says("a", "b"), says("a " * 30, "b"), says("a", "b " * 30), None, says("a " * 40, "b")]
    dls = chat_loaders(rows, max_length=24, valid_pct=0)
    assert dls.train.items.index.tolist() == [0, 2]
    assert capsys.readouterr().out.splitlines() == [
        "Dropped 1 of 5 rows with an empty 'messages'.",
        "Dropped 2 of 5 rows that have no target within 24 tokens. Raise max_length to keep them.",
        "Truncated 1 of 2 rows to 24 tokens.",
    ]
    with pytest.raises(ValueError, match=r"nothing to train on.*within 4 tokens"):
        chat_loaders(rows, max_length=4)


def test_a_template_that_ignores_tool_calls_is_reported(capsys):
    chat_loaders(HARD, valid_pct=0, chat_template=TEMPLATES["chatml"].replace("m.tool_calls", "[]"))
    assert "leaves out the tool calls of 2 of 7 rows" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ([{"role": "narrator", "content": "a"}], "Message 1 has the unknown role 'narrator'"),
        (says("a"), "It has no assistant turn"),
        ([*says("a"), {"role": "assistant"}], "Message 2 has no content"),
        ([*says("a"), "b"], "Message 2 is 'b'"),
        (says([{"type": "image", "url": "cat.png"}], "b"), "Message 1 has a part that is not text"),
        ('[{"role": "user", "content": "a"', "Its text .* is not valid JSON"),
        ("Hello.", "It is a plain text"),
        ([*says("a"), *says("b", "c")], "The chat template refuses the conversation: Roles must alternate"),
    ],
)
def test_a_bad_row_is_named(bad, cause):
    with pytest.raises(ValueError, match=f"^Row 3: {cause}"):
        chat_loaders([CHATS[0], None, bad], "mistral")


def test_completions_with_a_verdict_get_a_warning():
    with pytest.warns(UserWarning, match="whatever its 'label'"):
        chat_loaders(pd.DataFrame({"prompt": ["a"], "completion": [" b"], "label": [False]}))


def test_unknown_columns_are_refused_with_the_layouts():
    with pytest.raises(ValueError, match=r"'messages'; or .*'prompt', 'completion'.*The data has 'q', 'a'"):
        chat_loaders(pd.DataFrame({"q": ["a"], "a": ["b"]}))


# Files


def test_files_read_as_the_rows_do(tmp_path):
    def shouted(messages):
        return [{key.upper(): value.title() if key == "role" else value for key, value in m.items()} for m in messages]

    lines = [json.dumps({"messages": messages}, ensure_ascii=False) for messages in HARD]
    frame = pd.DataFrame({"messages": HARD})
    files = {
        "plain.jsonl": "\n".join(lines),
        "windows.jsonl": "\ufeff" + "\r\n\r\n".join(lines) + "\r\n",
        "shouted.jsonl": "\n".join(json.dumps({"Messages": shouted(messages)}) for messages in HARD),
        "array.json": frame.to_json(orient="records", indent=2),
        "python.csv": frame.to_csv(),
    }
    expected = samples(chat_loaders(HARD, valid_pct=0))
    for name, text in files.items():
        (tmp_path / name).write_bytes(text.encode())
        assert samples(HFDataLoaders.from_file(name, chat_tokenizer(), "chat", valid_pct=0)) == expected, name

    (tmp_path / "one.jsonl").write_text(json.dumps({"conversations": HARD[0]}))
    assert samples(HFDataLoaders.from_file("one.jsonl", chat_tokenizer(), "chat", valid_pct=0)) == expected[:1]


@pytest.mark.parametrize("task", ["chat", "preference"])
def test_words_that_run_together_are_reported(task, tmp_path, capsys):
    (tmp_path / "rows.csv").write_text("prompt,completion,chosen,rejected\nit was, good, good, bad\nhi,!,!,?\n")
    HFDataLoaders.from_file("rows.csv", chat_tokenizer(), task)
    assert "No space separates the prompt from the answer in 1 of 2 rows" in capsys.readouterr().out


def test_a_csv_file_may_have_any_layout(tmp_path):
    frame = pd.DataFrame({"Instruction": ["a", "b"], "Input": ["", "c"], "Output": ["d", "e"]})
    frame.to_csv(tmp_path / "rows.csv", index=False)
    for load in (HFDataLoaders.from_file, HFDataLoaders.from_csv):
        dls = load("rows.csv", chat_tokenizer(None), "chat", valid_pct=0)
        assert dls.hf_tokenizer.decode([ids for ids, _ in samples(dls)]) == ["<s>a\n\nd</s>", "<s>b\n\nc\n\ne</s>"]


@pytest.mark.parametrize("task", ["chat", "causal_lm"])
def test_tokenized_rows_are_used_as_they_are(task, tmp_path):
    rows = [
        {"input_ids": [5, 6, 7, 0], "labels": [-100, -100, 7, -100], "attention_mask": [1, 1, 1, 0]},
        {"input_ids": [8, 9], "labels": [8, 9], "attention_mask": [1, 1]},
        {"input_ids": [8, 9], "labels": [-100, -100], "attention_mask": [1, 1]},
    ]
    pd.DataFrame(rows).to_json(tmp_path / "rows.jsonl", orient="records", lines=True)
    pd.DataFrame(rows).to_csv(tmp_path / "rows.csv", index=False)
    expected = [([5, 6, 7], [-100, -100, 7]), ([8, 9], [8, 9])]
    for name in ("rows.jsonl", "rows.csv"):
        assert samples(HFDataLoaders.from_file(name, chat_tokenizer(None), task, valid_pct=0)) == expected
    for table in (pd.DataFrame(rows), pd.DataFrame(rows).map(torch.tensor), Dataset.from_list(rows)):
        assert samples(chat_loaders(table, None, task, valid_pct=0)) == expected
    assert chat_loaders(pd.DataFrame(rows), None, task, chat_template="chatml").hf_tokenizer.chat_template


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        ({"labels": [9]}, "It has 4 input_ids and 1 labels"),
        ({"labels": [-100, 7, 8, 2]}, "Its labels are shifted"),
        ({"position_ids": [0, 1, 0, 1]}, "Its position_ids start again"),
    ],
)
def test_tokens_that_would_be_learnt_wrongly_are_refused(more, cause):
    with pytest.raises(ValueError, match=f"Row 1: {cause}"):
        chat_loaders(pd.DataFrame([{"input_ids": [5, 6, 7, 8]} | more]))


def test_labels_beside_a_text_are_not_ignored_in_silence():
    with pytest.warns(UserWarning, match="give text_col='input_ids'"):
        chat_loaders(pd.DataFrame([{"text": "a", "input_ids": [5, 6], "labels": [-100, 6]}]), task="causal_lm")


# Templates


def test_a_tokenizer_without_a_template_is_refused():
    with pytest.raises(ValueError, match=r"no chat template.*chat_template="):
        chat_loaders(style=None)


@pytest.mark.parametrize(
    ("name", "end"), [("chatml", "<|im_end|>"), ("Llama3", "<|eot_id|>"), ("own.jinja", "<|end|>")]
)
def test_a_named_template_is_used_and_saved(name, end, tmp_path):
    (tmp_path / "own.jinja").write_text(TEMPLATES["phi"])
    dls = chat_loaders([says("a", "b")], None, chat_template=name, valid_pct=0)
    ((ids, labels),) = samples(dls)
    assert learnt_texts(dls.hf_tokenizer, labels) == [f"b{end}"]

    quiet_learner(dls, chat_model()).save_pretrained("tuned")
    saved = hf.AutoTokenizer.from_pretrained("tuned")
    assert saved.apply_chat_template(says("a", "b"))["input_ids"] == ids
    assert saved.convert_tokens_to_ids(end) in hf.GenerationConfig.from_pretrained("tuned").eos_token_id


def test_a_style_ends_turns_with_a_token_that_the_model_has(capsys):
    dls = HFDataLoaders.from_df(
        pd.DataFrame({"messages": HARD[:1]}), hf.ByT5Tokenizer(), "chat", chat_template="chatml"
    )
    assert "each turn ends with </s>" in capsys.readouterr().out
    assert [label for label in samples(dls)[0][1] if label != -100] == dls.hf_tokenizer("yes")["input_ids"]


# Training and answering


@pytest.mark.parametrize("lora", [False, True])
def test_training_equals_plain_pytorch(lora):
    model, dls = chat_model(lora=lora), chat_loaders()
    batches = batches_in_order(dls)
    assert [len(labels) for _, labels in batches] == [4, 4, 2]
    expected, _ = plain_run(model, batches, loss=own_loss)
    cbs = [ModelParallelCallback(micro_batches=2, speeds=SLOW), Record]
    learn = quiet_learner(dls, model, cbs=cbs, opt_func=SGD, lr=0.1)
    learn.fit(1)
    assert len(devices_of(model)) == 2
    assert_same(learn.record.steps, expected, atol=1e-5)
    assert [metric.name for metric in learn.metrics] == ["token_accuracy", "token_perplexity"]


def test_a_tuned_model_replies_and_stops(capsys):
    rows = [says("the cat", "sat on a mat"), says("the dog", "no", system="yes")]
    dls = HFDataLoaders.from_dataset(
        dict.fromkeys(["train", "valid"], pd.DataFrame({"messages": rows})), chat_tokenizer("gemma"), "chat"
    )
    learn = quiet_learner(dls, chat_model(num_hidden_layers=2))
    learn.fit(25, 1e-2)

    assert learn.generate([rows[0][:1], rows[1][:2]]) == ["sat on a mat", "no"]
    assert learn.generate(rows[0][:1]) == learn.generate("the cat") == ["sat on a mat"]
    assert learn.generate(pd.Series({"id": 7, "messages": rows[0][:1]})) == ["sat on a mat"]
    assert learn.generate("the cat", stop_strings=[" on"]) == ["sat on"]
    assert learn.generate([says("the cat", "sat on")]) == ["a mat"]
    reply, tokens, probabilities = learn.predict({"messages": rows[1]})
    assert reply == "no" and dls.hf_tokenizer.decode(tokens) == "no<end_of_turn>"
    assert probabilities.argmax(-1).tolist() == tokens.tolist()

    dls.show_batch()
    assert "model\\n⟦sat on a mat<end_of_turn>⟧\\n" in capsys.readouterr().out
    learn.show_results()
    assert capsys.readouterr().out.count("sat on a mat<end_of_turn>") == 3  # In the text, the target and the prediction
    learn.export("chat.pkl")
    with pytest.warns(UserWarning, match="pickle"):
        assert load_learner("chat.pkl").predict("the cat")[0] == "sat on a mat"


def test_a_reply_stops_at_an_ending_that_is_no_token():
    template = TEMPLATES["chatml"].replace("<|im_end|>", " DONE").replace("<|im_start|>", "#")
    dls = chat_loaders([says("the cat", "sat")], None, chat_template=template, valid_pct=0)
    learn = quiet_learner(dls, chat_model(num_hidden_layers=2))
    learn.fit(25, 1e-2)
    reply, tokens, _ = learn.predict("the cat")
    assert reply == "sat" and dls.hf_tokenizer.decode(tokens) == "sat DONE"


def test_any_causal_learner_replies_to_a_conversation():
    model, tokenizer = chat_model(), chat_tokenizer()
    plain = copy.deepcopy(model)
    learn = quiet_learner(chat_loaders(pd.DataFrame({"text": ["a", "b"]}), task="causal_lm"), model)
    conversations, expected = [says("a"), says("the cat sat", system="no")], []
    for messages in conversations:
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        with torch.no_grad():
            generated = plain.generate(**inputs, max_new_tokens=4)[0, -4:]
        expected.append(tokenizer.decode(generated, skip_special_tokens=True).strip())
    assert learn.generate(conversations, max_new_tokens=4) == expected


@pytest.mark.parametrize("family", ["t5", "bert"])
def test_a_model_that_does_not_continue_texts_is_refused(family):
    with pytest.raises(ValueError, match="needs a model that continues a text"):
        quiet_learner(chat_loaders(), chat_model(family))

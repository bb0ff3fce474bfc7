"""What `blurr-mp train` makes of its flags, a settings file and a file's columns, before any model is loaded."""

import json
from pathlib import Path

import pytest
import transformers as hf

from blurr_mp.cli.main import make_parser
from blurr_mp.cli.recognition import recognise_task, text_columns
from blurr_mp.cli.settings import settings_text

FORMAT_1 = Path(__file__).with_name("formats") / "settings_1.yaml"


def parsed(line):
    return vars(make_parser().parse_args(["train", *line.split()])) | {"config": None}


def configured(content, line=""):
    Path("run.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return parsed(f"{line} --config run.yaml")


def test_format_1_is_read_and_written():
    flags = parsed(
        "--model distilbert/distilgpt2 --data /data/pairs.csv --task classification --text-col premise hypothesis "
        "--label-col no --max-length 512 --lora-rank 16 --lr 3e-4 --device-map {0:[0,1],'cpu':[2]} --out /models/pairs "
        "--merge --precision bf16 --checkpointing on"
    )
    assert configured(FORMAT_1.read_text()) == flags
    saved = {name: value for name, value in flags.items() if name not in ("command", "debug", "overwrite", "resume")}
    assert settings_text(saved) == FORMAT_1.read_text()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_people_type_it(encoding):
    content = "# Mine\r\n\r\nLora-Rank:\t4\r\nlr: 1e-4\r\nlabel_col: no\r\npack: Yes\r\nverify: false\r\nout:\r\n"
    assert configured(content.encode(encoding)) == parsed("--lora-rank 4 --lr 1e-4 --label-col no --pack --verify off")


def test_flags_win_even_with_their_default_values():
    content = "bs: 2\nepochs: 3\nmerge: true\ntext_col: [a, b]"
    assert configured(content, "--bs 8 --no-merge --text-col c") == parsed("--epochs 3 --no-merge --text-col c")
    assert parsed("--text-col a --text-col b")["text_col"] == configured(content)["text_col"] == ("a", "b")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("bs: 2\nlora-rnk: 4", "line 2: lora_rnk: there is no such setting. Did you mean lora_rank?"),
        ("learning_rate: 1", "Did you mean lr?"),
        ("config: other.yaml", "The keys are model, data"),
        ("epochs: 2.5", "epochs: got '2.5'; it must be a whole number"),
        ("model: [a, b]", "it must be a single value"),
        ("merge: maybe", "it must be true or false"),
        ("task: poetry", "it must be one of classification"),
        ("quantize: q4", "it must be one of nf4, fp4, int8"),
        ("max-length: 8\nmax_length: 9", "given twice"),
        ("format: 2", "from a newer blurr_mp"),
        ("bs: 2\n lr: [", "line 2 is not valid YAML"),
        ("bs=2", "a key and its value on each line"),
        (b"\x80\x02", "not a YAML file"),
    ],
)
def test_a_mistake_in_the_file_is_one_line(capsys, content, message):
    with pytest.raises(SystemExit, match="2"):
        configured(content)
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and "run.yaml" in line


def rows(*columns):
    return (json.dumps(dict.fromkeys(columns, "a")) + "\n") * 2


CONLL = "In\tO\nOslo\tB-LOC\n\nHi\tO\n"
SQUAD = json.dumps({"version": "1.1", "data": [{"title": "a", "paragraphs": []}]})
CONFIGS = {"gpt2": hf.GPT2Config, "bert": hf.BertConfig, "t5": hf.T5Config, "": hf.GPT2Config}


def recognised(name, content, model, line=""):
    Path(name).write_text(content)
    args = make_parser().parse_args(["train", "--data", name, "--model", model, *line.split()])
    return recognise_task(args, CONFIGS[model]()).name


@pytest.mark.parametrize(
    ("name", "content", "model", "line", "task"),
    [
        # As before there was any recognition
        ("a.csv", "text,label\na,b\n", "gpt2", "", "causal_lm"),
        ("a.csv", "Reviews\n\ntext,label\na,b\n", "t5", "", "seq2seq"),
        ("a.txt", CONLL, "gpt2", "", "causal_lm"),
        ("a.jsonl", rows("instruction", "output", "text"), "", "", "causal_lm"),
        ("a.jsonl", rows("prompt", "completion"), "gpt2", "--text-col prompt", "causal_lm"),
        ("a.jsonl", rows("prompt", "completion"), "gpt2", "--text-col 0 --label-col 1", "classification"),
        # By the columns or the format
        ("a.jsonl", rows("id", "Messages"), "gpt2", "", "chat"),
        ("a.json", '{"messages": [{"role": "user"}, {"role": "assistant"}]}', "gpt2", "", "chat"),
        ("a.csv", "instruction;input;output\na;b;c\n", "", "", "chat"),
        ("a.jsonl", rows("text", "messages"), "gpt2", "--chat-template chatml", "chat"),
        ("a.jsonl", rows("prompt", "chosen", "rejected"), "gpt2", "", "preference"),
        ("a.jsonl", rows("tokens", "ner_tags"), "", "", "token_classification"),
        ("a.conll", CONLL, "", "", "token_classification"),
        ("a.txt", CONLL, "bert", "", "token_classification"),
        ("a.tsv", CONLL, "bert", "", "token_classification"),
        ("a.json", SQUAD, "bert", "", "question_answering"),
        ("a.tsv", "text\tlabel\na\tb\n", "bert", "", "classification"),
        ("a.csv", "body,label\na,b\n", "bert", "--text-col body", "classification"),
        ("a.csv", "a,b,label\na,b,c\n", "gpt2", "--text-col a b", "classification"),
        ("a.txt", "Some prose.\n", "bert", "", "masked_lm"),
    ],
)
def test_the_task_is_recognised(name, content, model, line, task):
    assert recognised(name, content, model, line) == task


@pytest.mark.parametrize(("header", "columns"), [("a,b", ("a", "b")), ('"a,b",c', "a,b")])
def test_a_comma_parts_a_pair_unless_it_is_in_a_name(header, columns):
    Path("a.csv").write_text(f"{header}\nx,y\n")
    assert text_columns(make_parser().parse_args(["train", "--data", "a.csv", "--text-col", "a,b"])) == columns


def test_another_reading_is_mentioned(capsys):
    recognised("a.jsonl", rows("messages", "text"), "gpt2")
    assert capsys.readouterr().out.endswith("also suits --task chat.\n")
    recognised("a.jsonl", rows("question", "answer"), "gpt2", "--text-col question --label-col answer")
    assert capsys.readouterr().out.endswith("To learn to write 'answer', give --task chat.\n")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (rows("prompt", "chosen", "rejected", "messages"), "more than one task. Give --task chat or --task preference"),
        (rows("body", "stars"), r"\('body', 'stars'\) are not those of any task. Give --task"),
        (rows("messages") + "{oops", "Line 3 is not valid JSON"),
    ],
)
def test_it_asks_where_it_cannot_tell(content, message):
    with pytest.raises(ValueError, match=f"^a.jsonl: .*{message}"):
        recognised("a.jsonl", content, "gpt2")

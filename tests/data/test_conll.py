"""A CoNLL file as people save it gives the sentences of a clean one, or names the line that is wrong."""

import re
from pathlib import Path

import pytest

from blurr_mp.data.columns import find_columns
from blurr_mp.data.readers.conll import COLUMNS, is_conll, read_conll
from blurr_mp.data.readers.text import read_text

SENTENCES = [(["#", "1", '"', "NA"], ["O", "O", "O", "B-X"]), (['"', "é", "\xa0", "#"], ["B-Y", "I-Y", "O", "O"])]
CONLL = "\n".join("".join(f"{word}\t{tag}\n" for word, tag in zip(*rows, strict=True)) for rows in SENTENCES)
SAVED = {
    "clean": CONLL,
    "no last newline": CONLL.rstrip("\n"),
    "byte-order mark and CRLF": "\ufeff" + CONLL.replace("\n", "\r\n"),
    "blank lines": "\n\n" + CONLL.replace("\n\n", "\n\n \n\t\n\n") + "\n\n",
    "spaces": CONLL.replace("\t", " "),
    "aligned": CONLL.replace("\t", "   ").replace("\n", " \t\n"),
    "four columns": CONLL.replace("\t", " NN B-NP "),
    "documents": "-DOCSTART- -X- -X- O\n\n" + CONLL.replace("\n\n", "\n-DOCSTART-\n"),
    "comments": "# id = 1\n" + CONLL.replace("\t", " ").replace("\n\n", "\n\n# second\n"),
    "header": "Tokens\tNER tags\n" + CONLL,
    "title and header": "My report\n\ntokens\tner_tags\n" + CONLL,
    "joined files": "tokens ner_tags\n" + CONLL.replace("\n\n", "\n\ntokens ner_tags\n"),
    "other header": "word\ttag\n" + CONLL,
    "quoted marks": CONLL.replace('"', '""""'),
    "all quoted": re.sub(r"[^\t\n]+", r'"\g<0>"', CONLL.replace('"', '""')),
}


def read(content, keys=COLUMNS):
    path = Path("data.conll")
    path.write_bytes(content.encode())
    table = read_conll(read_text(path), keys)
    return list(table.iloc[:, find_columns(list(table.columns), keys)].itertuples(index=False, name=None))


@pytest.mark.parametrize("how", SAVED)
def test_saved_forms(how, capsys):
    assert read(SAVED[how]) == SENTENCES
    assert ("Skipped the first line ('word', 'tag')" in capsys.readouterr().out) == (how == "other header")


@pytest.mark.parametrize(
    ("content", "cause", "keys"),
    [
        ("# text = az\n1-2 az _ _\n1 a B-X _\n2 z O _\n2.1 c _ _\n", "numbers the words", [1, "2"]),
        ("1 a B-X O\n2 z O O\n", "numbers the words", [1, 2]),
        ("B-X a\nO z\n", "Column 0 holds tags", [1, 0]),
        ("a B-X NN\nz O VB\n", "Column 1 holds tags", [0, 1]),
    ],
)
def test_an_unusual_layout_needs_positions(content, cause, keys):
    with pytest.raises(ValueError, match=f"{cause}.*Give the positions"):
        read(content)
    assert read(content, keys) == [(["a", "z"], ["B-X", "O"])]


def test_words_that_look_like_something_else():
    assert read("\ufeff\tO\nNew York\tB-X\n") == [(["", "New York"], ["O", "B-X"])]
    assert read("1 CD O\n2-0 CD O\nup RP O\n") == [(["1", "2-0", "up"], ["O", "O", "O"])]
    assert read("I PRON\nsee VERB\n") == [(["I", "see"], ["PRON", "VERB"])]
    assert read("-DOCSTART- O\n") == []


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a\tO\n\nb\nc\tB-X\n", "Line 3 holds 'b', and 2 columns"),
        ("a NN O\nb NN\nc NN B-X\n", "Line 2 holds 'b', 'NN', and 3 columns"),
        ("a O\nb O\n  c\n", "Line 3"),
        ("a,O\nb,O\n", "Line 1 .* tabs or spaces"),
    ],
)
def test_a_bad_line_is_named(content, message):
    with pytest.raises(ValueError, match=message):
        read(content)


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("eng.train", "a O\n", True),
        ("data.TSV", "New York\tB-LOC\n", True),
        ("data.tsv", "tokens\tner_tags\nIn Oslo\tO B-LOC\n", False),
        ("data.tsv", "tokens\tner_tags\nIn Oslo\tADP PROPN\n", False),
        ("data.csv", "tokens,ner_tags\n", False),
    ],
)
def test_which_files_are_conll(name, content, expected):
    Path(name).write_text(content)
    assert is_conll(Path(name)) == expected

"""Entities come back from the tags of every scheme, and any other sequence is read as conlleval reads it."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from blurr_mp.data.entities import Entity, find_entities


def tags_for(entities, length, scheme):
    tags = ["O"] * length
    for label, start, end in entities:
        tags[start:end] = [f"I-{label}"] * (end - start)
        follows_its_like = start > 0 and tags[start - 1].endswith(f"-{label}")
        if scheme != "IOB1" or follows_its_like:
            tags[start] = f"B-{label}"
        if scheme in ("BIOES", "BILOU"):
            last, single = "ES" if scheme == "BIOES" else "LU"
            tags[end - 1] = f"{single if end - start == 1 else last}-{label}"
    return tags


@given(
    st.lists(st.tuples(st.sampled_from(["X", "Y-z"]), st.integers(0, 2), st.integers(1, 3))),
    st.sampled_from(["IOB1", "IOB2", "BIOES", "BILOU"]),
)
def test_entities_come_back_from_their_tags(layout, scheme):
    entities, end = [], 0
    for label, gap, length in layout:
        entities.append(Entity(label, end + gap, end + gap + length))
        end += gap + length
    assert find_entities(tags_for(entities, end, scheme)) == entities


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        ("B-X I-Y I-Y", [("X", 0, 1), ("Y", 1, 3)]),
        ("O E-X I-X", [("X", 1, 2), ("X", 2, 3)]),
        ("S-X I-X O I-X", [("X", 0, 1), ("X", 1, 2), ("X", 3, 4)]),
        ("B I O", [("", 0, 2)]),
        ("NOUN NOUN", [("NOUN", 0, 1), ("NOUN", 1, 2)]),
    ],
)
def test_tags_outside_the_schemes(tags, expected):
    assert find_entities(tags.split()) == expected

"""Words keep their places in a text, and every token of a long text is judged with context."""

from hypothesis import given
from hypothesis import strategies as st

from blurr_mp.data.words import find_words, overlapping_windows


def test_words_of_a_text_and_of_a_list():
    assert find_words(" 🙂 Zoë,\n北京").words == ["🙂", "Zoë", ",", "北", "京"]
    assert find_words(["New York", "", "."]) == ("New York  .", [(0, 8), (9, 9), (10, 11)])


@given(st.integers(1, 40), st.integers(0, 100))
def test_each_token_is_judged_where_it_has_the_most_context(width, extra):
    n_tokens = width + extra
    starts, window_of = (values.tolist() for values in overlapping_windows(n_tokens, width))
    assert (starts[0], starts[-1] + width) == (0, n_tokens)
    for token, window in enumerate(window_of):
        margins = [min(token - start, start + width - 1 - token) for start in starts]
        assert margins[window] == max(margins) >= min(token, n_tokens - 1 - token, width // 4)

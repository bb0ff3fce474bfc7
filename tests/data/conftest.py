import pytest
from transformers import AutoTokenizer


@pytest.fixture(scope="session")
def gpt2():
    return AutoTokenizer.from_pretrained("distilbert/distilgpt2")


@pytest.fixture(scope="session")
def t5():
    return AutoTokenizer.from_pretrained("google-t5/t5-small")

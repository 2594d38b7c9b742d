from functools import partial

import pytest
from tiny_text import WORDS, build_model, build_tokenizer

import samebits as sb


@pytest.fixture(scope="session")
def tokenizer():
    return build_tokenizer()


@pytest.fixture(scope="session")
def build(tokenizer):
    return partial(build_model, tokenizer)


@pytest.fixture
def llama(build, tokenizer):
    return sb.load_model(build("llama"), tokenizer)


@pytest.fixture
def prompts():
    return [" ".join(WORDS[7 * index : 7 * index + 2 + index % 5 * 2]) for index in range(10)]

import pytest

from bee_core.testing.tiny_models import tiny_file
from bee_core.text.tokenizer import Tokenizer


@pytest.fixture(scope="session")
def tokenizer():
    """A byte's token is its value; 265 to 267 are control tokens, and 268 on are tags."""
    return Tokenizer(tiny_file())

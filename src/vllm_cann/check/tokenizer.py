"""A stand-in for a missing tokenizer, for models that look a token up while they are built."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from vllm.config import ModelConfig
from vllm.tokenizers.registry import TokenizerRegistry

MODE = "cann_check"


class StandInTokenizer:
    """Every token has the id 0."""

    is_fast = True

    def __init__(self) -> None:
        self.vocab: defaultdict[str, int] = defaultdict(int)

    @classmethod
    def from_pretrained(cls, *_: Any, **__: Any) -> "StandInTokenizer":
        return cls()

    def convert_tokens_to_ids(self, token: str) -> int:
        return self.vocab[token]


TokenizerRegistry.register(MODE, __name__, StandInTokenizer.__name__)


def replace_tokenizer(model: ModelConfig) -> None:
    model.tokenizer_mode = MODE
    model.tokenizer = str(Path(__file__).parent)  # a folder whose config.json overrules no mode


@contextmanager
def offering_stand_in(model: ModelConfig) -> Iterator[None]:
    skips = model.skip_tokenizer_init
    model.skip_tokenizer_init = skips and model.tokenizer_mode != MODE
    try:
        yield
    finally:
        model.skip_tokenizer_init = skips

"""The finished answers that suffix drafting searches, in a ring of fixed size.

A hash table leads from the last 2, 4, 8 and 16 tokens to the latest place where they occur. It only
suggests places: the owner and the tokens at each are then compared, so a stale or colliding entry
can lose a match but never gives a wrong one.
"""

import hashlib
import json
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

NO_OWNER = 0  # of forgotten answers, and of requests that may neither add nor match
_SEPARATOR = -1  # follows each answer
_PADDING = -2  # before the start of a text, and equal to nothing in the ring
_KEY_SIZES = np.array([2, 4, 8, 16])
_LONGEST_KEY = int(_KEY_SIZES[-1])
_ENTRIES_PER_TOKEN = 2 * len(_KEY_SIZES)
_FACTORS = np.random.default_rng(0).integers(2**64, size=_LONGEST_KEY, dtype=np.uint64) | 1


class Match(NamedTuple):
    size: int
    following: list[int]


def owner_of(cache_salt: str | None) -> int:
    """A number for the requests that may see each other's answers."""
    digest = hashlib.blake2b(json.dumps(cache_salt).encode(), digest_size=8).digest()
    return int.from_bytes(digest) | 1


class Corpus:
    def __init__(self, capacity: int, most_answers: int) -> None:
        self._most_answers = most_answers
        self._tokens = np.full(capacity, _SEPARATOR, np.int32)
        self._owners = np.zeros(capacity, np.uint64)
        self._places = np.zeros(capacity * _ENTRIES_PER_TOKEN, np.int32)
        # These two count every token that was ever written.
        self._written = 0
        self._answers = deque[range]()

    def add(self, owner: int, answer: Sequence[int]) -> None:
        """Remember an answer in place of the oldest. Of one that is too long, the end is kept."""
        capacity = len(self._tokens)
        tokens = np.array([*answer, _SEPARATOR][-capacity:])
        if owner == NO_OWNER or len(tokens) <= _KEY_SIZES[0] + 1:
            return
        self._answers.append(span := range(self._written, self._written + len(tokens)))
        self._written = span.stop
        places = np.arange(span.start, span.stop) % capacity
        self._tokens[places] = tokens
        self._owners[places] = owner
        padded = np.pad(tokens[:-2], (_LONGEST_KEY - 1, 0), constant_values=_PADDING)
        backwards = sliding_window_view(padded, _LONGEST_KEY)[:, ::-1]
        entries = self._entries(np.array([owner], np.uint64), backwards)
        self._places[entries.ravel()] = places[:-2].repeat(len(_KEY_SIZES))
        oldest = self._written - capacity
        while len(self._answers) > self._most_answers or self._answers[0].stop <= oldest:
            span = self._answers.popleft()
            self._owners[np.arange(max(span.start, oldest), span.stop) % capacity] = NO_OWNER

    def matches(
        self, owners: Sequence[int], endings: Sequence[Sequence[int]], count: int
    ) -> list[Match]:
        """For each ending, the longest match found in its owner's answers, with up to `count`
        tokens after it.
        """
        capacity = len(self._tokens)
        width = max(_LONGEST_KEY, *map(len, endings)) + 1
        backwards = np.full((len(endings), width), _PADDING)
        for row, ending in zip(backwards, endings, strict=True):
            row[: len(ending)] = ending[::-1]
        asking = np.array(owners, np.uint64)
        places = self._places[self._entries(asking, backwards)].astype(np.int64)[..., None]
        before = self._tokens[(places - np.arange(width)) % capacity]
        after = self._tokens[(places + 1 + np.arange(count)) % capacity]
        counts = (after != _SEPARATOR).cumprod(2).sum(2)
        sizes = (before == backwards[:, None]).argmin(2)
        is_own = (self._owners[places[..., 0]] == asking[:, None]) & (asking[:, None] != NO_OWNER)
        sizes *= is_own & (counts > 0) & (sizes >= _KEY_SIZES[0])
        return [
            Match(int(sizes[at]), after[at][: counts[at]].tolist()) if sizes[at] else Match(0, [])
            for at in enumerate(sizes.argmax(1).tolist())
        ]

    def _entries(
        self, owners: NDArray[np.uint64], backwards: NDArray[np.int64]
    ) -> NDArray[np.uint64]:
        """The table's index for each size of key. A row of `backwards` starts at its last token."""
        sums = (backwards[:, :_LONGEST_KEY].astype(np.uint64) * _FACTORS).cumsum(1)
        hashes = sums[:, _KEY_SIZES - 1] + owners[:, None] * _FACTORS[_KEY_SIZES - 1]
        result: NDArray[np.uint64] = (hashes >> 16) % len(self._places)
        return result

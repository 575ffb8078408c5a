"""How many numbers were drawn from the CPU's generators between two states, and drawing as many again.

All three are Mersenne Twisters, which give one 32-bit word after another, whatever the words are used for.
"""

import random
import sys
from collections.abc import Callable

import torch
from torch import Tensor

from fulmen.strategies.common import rng

#: The number of words, by the generator's name in a RandomState.
DrawCounts = dict[str, int]

#: A place in a generator's output is known by this many words.
_MARK_LENGTH = 3
_MAX_CHUNK = 2**22
#: The search ends here, after some seconds. A generator that was seeded anew is never found.
_MAX_WORDS = 2**28


def _as_words(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.int32)


_DRAW_WORDS: dict[str, Callable[[int], Tensor]] = {
    "torch": lambda count: torch.empty(count, dtype=torch.int32, device="cpu").random_(),
    "python": lambda count: _as_words(random.randbytes(4 * count)),
    "numpy": lambda count: _as_words(sys.modules["numpy.random"].bytes(4 * count)),
}


def count_draws(before: rng.RandomState, after: rng.RandomState) -> DrawCounts | None:
    """None if drawing does not lead from `before` to `after`."""
    counts = {}
    with rng.isolated():
        rng.restore(after)
        marks = {name: draw(_MARK_LENGTH) for name, draw in _DRAW_WORDS.items() if name in after}
        rng.restore(before)
        for name, mark in marks.items():
            count = _words_before(mark, _DRAW_WORDS[name])
            if count is None:
                return None
            counts[name] = count
    return counts


def skip_draws(counts: DrawCounts) -> None:
    for name, count in counts.items():
        for start in range(0, count, _MAX_CHUNK):
            _DRAW_WORDS[name](min(_MAX_CHUNK, count - start))


def _words_before(mark: Tensor, draw: Callable[[int], Tensor]) -> int | None:
    passed = 0
    words = draw(_MARK_LENGTH)
    while passed < _MAX_WORDS:
        for place in (words == mark[0]).nonzero().flatten().tolist():
            if torch.equal(words[place : place + _MARK_LENGTH], mark):
                return passed + place
        passed += len(words) - _MARK_LENGTH
        words = torch.cat([words[-_MARK_LENGTH:], draw(min(passed + 1024, _MAX_CHUNK))])
    return None

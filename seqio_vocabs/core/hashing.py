"""Random numbers and orders that are pure functions of a key.

The order of a deterministic dataset is made of these, and is a stored format: no result here may ever change.
"""

import hashlib

import numpy as np

from seqio_vocabs.core.compiling import compiled

_ROUNDS = 8


def key_of(*parts: int | str) -> np.uint64:
    text = "\0".join(map(str, parts)).encode(errors="surrogatepass")
    return np.uint64(int.from_bytes(hashlib.sha256(text).digest()[:8], "little"))


@compiled
def mix(key: np.uint64, number: int) -> np.uint64:
    """Number `number` of the sequence that SplitMix64 (Steele et al., 2014) starts at `key`."""
    value = np.uint64(key) + (np.uint64(number) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    value = (value ^ (value >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    value = (value ^ (value >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return value ^ (value >> np.uint64(31))


@compiled
def mixed(key: np.uint64, numbers: np.ndarray) -> np.ndarray:
    keys = np.empty(len(numbers), np.uint64)
    for index in range(len(numbers)):
        keys[index] = mix(key, numbers[index])
    return keys


def uniform(keys: np.ndarray) -> np.ndarray:
    return (keys >> np.uint64(11)) / 2.0**53


@compiled
def shuffled(key: np.uint64, number: int, count: int, undoes: bool) -> int | np.int64:
    """Returns the place of `number` in a random order of `range(count)` or, if it `undoes` that, the reverse.

    A Feistel network orders the numbers below a power of four. One that comes out too large goes through it again.
    """
    if count <= 1:
        return 0
    bits = np.uint64(2)
    while np.uint64(1) << (bits + bits) < np.uint64(count):
        bits += np.uint64(1)
    mask, value = (np.uint64(1) << bits) - np.uint64(1), np.uint64(number)
    while True:
        left, right = value >> bits, value & mask
        for round in range(_ROUNDS):
            if undoes:
                left, right = right ^ (mix(key, np.int64(left) * _ROUNDS + _ROUNDS - 1 - round) & mask), left
            else:
                left, right = right, left ^ (mix(key, np.int64(right) * _ROUNDS + round) & mask)
        value = left << bits | right
        if value < np.uint64(count):
            return np.int64(value)


@compiled
def _shuffled_all(key: np.uint64, numbers: np.ndarray, count: int, undoes: bool) -> np.ndarray:
    places = np.empty(len(numbers), np.int64)
    for index in range(len(numbers)):
        places[index] = shuffled(key, numbers[index], count, undoes)
    return places


@compiled
def _shuffled_in_groups(key: np.uint64, numbers: np.ndarray, starts: np.ndarray, undoes: bool) -> np.ndarray:
    places = np.empty(len(numbers), np.int64)
    for index in range(len(numbers)):
        group = np.searchsorted(starts, numbers[index], "right") - 1
        low, high = starts[group], starts[group + 1]
        places[index] = low + shuffled(mix(key, group), numbers[index] - low, high - low, undoes)
    return places


def shuffled_all(key: np.uint64, numbers: np.ndarray, count: int, undoes: bool = False) -> np.ndarray:
    """Numba is slow to fill in a default, so these two do that."""
    return _shuffled_all(key, numbers, count, undoes)


def shuffled_in_groups(key: np.uint64, numbers: np.ndarray, starts: np.ndarray, undoes: bool = False) -> np.ndarray:
    """Shuffles within groups: each number stays between the two entries of `starts` that surround it."""
    return _shuffled_in_groups(key, numbers, starts, undoes)


@compiled
def shuffle(key: np.uint64, items: np.ndarray) -> None:
    """Puts the items in a random order, in place, by Fisher and Yates."""
    for last in range(len(items) - 1, 0, -1):
        other = np.int64(mix(key, last) % np.uint64(last + 1))
        items[last], items[other] = items[other], items[last]


@compiled
def order(key: np.uint64, count: int) -> np.ndarray:
    """A whole random order of `range(count)`."""
    places = np.arange(count)
    shuffle(key, places)
    return places

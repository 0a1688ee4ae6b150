"""Sets of code points."""

from collections.abc import Iterable

import numpy as np

CODE_POINTS = 0x110000


class CharSet:
    """Holds the code points at which membership flips, starting outside."""

    def __init__(self, flips: Iterable[int]) -> None:
        self.flips = np.array(list(flips), np.int64)

    @classmethod
    def of(cls, text: str) -> "CharSet":
        members = set(map(ord, text))
        return cls(sorted(members ^ {member + 1 for member in members}))

    def __invert__(self) -> "CharSet":
        return CharSet(np.setxor1d(self.flips, [0]))

    def __and__(self, other: "CharSet") -> "CharSet":
        points = np.union1d(self.flips, other.flips)
        return CharSet(points[np.diff(self.holds(points) & other.holds(points), prepend=False)])

    def __bool__(self) -> bool:
        return bool((self.flips < CODE_POINTS).any())

    def holds(self, code_points: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.flips, code_points, side="right") % 2 == 1

    def re2(self) -> str:
        bounds = [*self.flips.tolist(), CODE_POINTS]
        ranges = zip(bounds[::2], bounds[1::2], strict=False)
        return "[" + "".join(rf"\x{{{start:x}}}-\x{{{end - 1:x}}}" for start, end in ranges if start < end) + "]"


EVERYTHING = CharSet([0])


def code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le"), np.uint32).astype(np.int64)


def characters(points: np.ndarray) -> str:
    """The text of `points`, less any surrogates."""
    return points[(points < 0xD800) | (points > 0xDFFF)].astype("<u4").tobytes().decode("utf-32-le")

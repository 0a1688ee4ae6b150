"""Arrays that are used again for each batch, since the first touch of new memory costs more than tokenizing it."""

import numpy as np

# What one huge document needed is given back.
_KEPT_BYTES = 32 << 20


class Buffers:
    def __init__(self) -> None:
        self._arrays: dict[str, np.ndarray] = {}

    def get(self, name: str, size: int, dtype: type) -> np.ndarray:
        """Exactly `size` values, left as they were."""
        array = self._arrays.get(name)
        if array is None or len(array) < size:
            array = np.empty(size + size // 4, dtype)
            if array.nbytes <= _KEPT_BYTES:
                self._arrays[name] = array
        return array[:size]

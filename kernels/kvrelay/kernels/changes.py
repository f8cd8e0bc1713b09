"""How the host keeps an array on the device up to date without uploading all of it."""

import struct

import numpy as np
from numpy.typing import NDArray


class Changes(dict[int, int]):
    """New values by place, for an array of int32. Whoever has launched them clears them."""

    def __init__(self) -> None:
        super().__init__()
        self.runs: list[tuple[int, NDArray[np.int32]]] = []
        """(first place, values), for many at once. No other change may have one of their places."""

    def __bool__(self) -> bool:
        return bool(len(self) or self.runs)

    def clear(self) -> None:
        super().clear()
        self.runs.clear()

    def packed(self) -> NDArray[np.int32]:
        """Their count, then the places, then the values."""
        count, runs = len(self), self.runs
        total = count + sum(len(values) for _, values in runs)
        packed = struct.pack(f"{1 + 2 * count}i", total, *self, *self.values())
        numbers = np.frombuffer(packed, np.int32)
        if not runs:
            return numbers
        places = [np.arange(first, first + len(values), dtype=np.int32) for first, values in runs]
        return np.concatenate(
            [numbers[: 1 + count], *places, numbers[1 + count :], *(values for _, values in runs)]
        )

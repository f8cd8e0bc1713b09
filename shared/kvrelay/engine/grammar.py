"""Which tokens a grammar allows next. The answer is a function of the tokens so far."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from kvrelay.protocol.sampling import Sampling
from kvrelay.scheduling.step import Draw


class Grammars:
    def __init__(self, folder: Path, vocab_size: int) -> None:
        """`folder` is the checkpoint's. Nothing is read until a grammar is needed."""

    def is_prepared(self, grammar: str) -> bool:
        raise NotImplementedError

    def prepare(self, grammar: str) -> None:
        """Compile a grammar, on any thread. If it is bad, `allowed` raises later."""
        raise NotImplementedError

    def allowed(self, sampling: Sampling, draw: Draw) -> NDArray[np.bool_]:
        """[vocab_size], for a draw whose `sampling` has a grammar. May raise SamplingError."""
        raise NotImplementedError

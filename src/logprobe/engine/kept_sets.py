"""The tokens that each token of an output was sampled from."""

import numpy as np

from logprobe.program.arrays import Floats, Ints
from logprobe.program.step import SampleRow


class KeptSets:
    """Collects, for one sequence, what the masks and filters left at each position."""

    def __init__(self, vocabulary: int, with_logprobs: bool) -> None:
        self.ids: list[Ints] = []
        self.logprobs: list[Floats] = []
        self.count = 0
        self._vocabulary, self._with_logprobs = vocabulary, with_logprobs
        self._asked: SampleRow | None = None

    def ask(self, sample_row: SampleRow) -> None:
        self._asked = sample_row
        if sample_row.sampling.temperature:
            sample_row.kept = np.empty(self._vocabulary + 1, np.int32)
            if self._with_logprobs:  # They take a softmax more for each token.
                sample_row.kept_logprobs = np.empty(self._vocabulary, np.float32)

    def add(self, token: int) -> None:
        assert self._asked
        kept, values = self._asked.kept, self._asked.kept_logprobs
        if kept is None:  # A greedy token was the only one possible.
            kept, values = np.array([1, token], np.int32), np.zeros(1, np.float32)
        self.ids.append(kept[1 : kept[0] + 1].copy())
        if self._with_logprobs and values is not None:
            self.logprobs.append(values[: kept[0]].copy())
        self.count += int(kept[0])
        self._asked = None

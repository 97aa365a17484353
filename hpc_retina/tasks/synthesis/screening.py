"""Drawing images that are no near-copy of a training image."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from hpc_retina.errors import UserError
from hpc_retina.tasks.synthesis.memorisation import Screen
from hpc_retina.tasks.synthesis.model import GenerativeModel

MAX_ATTEMPTS = 30
_PROBE_COUNT, _PROBE_BATCH = 64, 8
_BORDERLINE = 0.002


@dataclass
class ScreenedModel:
    """Image i is the first candidate from (seed, i, attempt) that passes."""

    model: GenerativeModel
    screen: Screen | None
    seed: int
    cycle: Sequence[int]
    """Image i has the class at place i of this, repeated."""

    def labels(self, numbers: Sequence[int]) -> list[int]:
        return [self.cycle[number % len(self.cycle)] for number in numbers]

    def check(self) -> None:
        """Refuse a model that mostly copies: what passes would be its copies' near misses."""
        flagged = 0
        for drawn in range(_PROBE_BATCH, _PROBE_COUNT + 1, _PROBE_BATCH):
            flagged += int(self._candidates(range(drawn - _PROBE_BATCH, drawn), 0)[2].sum())
            if drawn - flagged >= _PROBE_COUNT / 2:
                return
        raise _copies(f"{flagged} of its first {_PROBE_COUNT} images are")

    def draw(self, numbers: Sequence[int]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Pictures, their fields of view, and how often each was redrawn."""
        pictures, fields, flagged = self._candidates(numbers, 0)
        redraws = np.zeros(len(numbers), int)
        while len(rows := np.flatnonzero(flagged).tolist()):
            redraws[rows] += 1
            if (attempt := int(redraws.max())) == MAX_ATTEMPTS:
                raise _copies(f"all {attempt} candidates for image {numbers[rows[0]]} are")
            again = self._candidates([numbers[row] for row in rows], attempt)
            pictures[rows], fields[rows], flagged[rows] = again
        return pictures, fields, redraws

    def _candidates(
        self, numbers: Sequence[int], attempt: int
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        labels = self.labels(numbers)
        pictures, fields = self.model.draw(numbers, self.seed, labels, attempt)
        if not self.screen:
            return pictures, fields, np.zeros(len(numbers), bool)
        scores = self.screen.closest(pictures)[0]
        # Rounding differs with the batch, and must not decide whether an image is redrawn.
        for row in np.flatnonzero(np.abs(scores - self.screen.threshold) < _BORDERLINE).tolist():
            alone = self._exact.draw([numbers[row]], self.seed, [labels[row]], attempt)[0]
            pictures[row], scores[row] = alone[0], self.screen.closest(alone)[0][0]
        return pictures, fields, scores > self.screen.threshold

    @cached_property
    def _exact(self) -> GenerativeModel:
        return copy.deepcopy(self.model).double()


def _copies(evidence: str) -> UserError:
    return UserError(
        f"The model mostly copies its training photographs: {evidence} near-copies.\n"
        "Train on more patients, for fewer --images, or with a smaller --width."
    )

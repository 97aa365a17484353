"""Generating images that pass the near-copy screen."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from hpc_retina.errors import UserError
from hpc_retina.tasks.synthesis.memorisation import Screen
from hpc_retina.tasks.synthesis.model import GenerativeModel, Samples

MAX_ATTEMPTS = 30
_PROBE_COUNT, _PROBE_BATCH = 64, 8
_BORDERLINE = 0.002


@dataclass
class ScreenedModel:
    """A generative model behind a screen. Image i is the first candidate from (seed, i, attempt)
    that passes."""

    model: GenerativeModel
    screen: Screen | None
    seed: int
    cycle: Sequence[int]
    """The classes of the first images. Later ones repeat it."""
    any_pose: bool = True
    """Whether the screen also looks for turned and zoomed copies."""

    def labels(self, numbers: Sequence[int]) -> list[int]:
        return [self.cycle[number % len(self.cycle)] for number in numbers]

    def check(self) -> None:
        """Refuse a model that mostly copies: what passes would be near misses of copies."""
        flagged, batch = 0, max(_PROBE_BATCH, self.model.least_batch)
        for drawn in range(batch, _PROBE_COUNT + 1, batch) if self.screen else ():
            flagged += int(self._candidates(range(drawn - batch, drawn), 0)[1].sum())
            if drawn - flagged >= _PROBE_COUNT / 2:
                return
        if flagged:
            raise _mostly_copies(f"{flagged} of its first {_PROBE_COUNT} images are")

    def generate(self, numbers: Sequence[int]) -> tuple[Samples, np.ndarray]:
        """The images, and how often each was redrawn."""
        samples, flagged = self._candidates(numbers, 0)
        redraws = np.zeros(len(numbers), int)
        while len(rows := np.flatnonzero(flagged).tolist()):
            redraws[rows] += 1
            if (attempt := int(redraws.max())) == MAX_ATTEMPTS:
                raise _mostly_copies(f"all {attempt} candidates for image {numbers[rows[0]]} are")
            again, flagged[rows] = self._candidates([numbers[row] for row in rows], attempt)
            samples.replace(rows, again)
        return samples, redraws

    def _candidates(self, numbers: Sequence[int], attempt: int) -> tuple[Samples, np.ndarray]:
        """Images, and which of them are near-copies."""
        labels = self.labels(numbers)
        samples = self.model.generate(numbers, self.seed, labels, attempt)
        if not self.screen:
            return samples, np.zeros(len(numbers), bool)
        scores = self.screen.closest(samples.pictures, any_pose=self.any_pose)[0]
        # Rounding differs with the batch, and must not decide whether an image is redrawn.
        for row in np.flatnonzero(np.abs(scores - self.screen.threshold) < _BORDERLINE).tolist():
            alone = self._in_float64.generate([numbers[row]], self.seed, [labels[row]], attempt)
            samples.replace([row], alone)
            scores[row] = self.screen.closest(alone.pictures, any_pose=self.any_pose)[0][0]
        return samples, scores > self.screen.threshold

    @cached_property
    def _in_float64(self) -> GenerativeModel:
        return copy.deepcopy(self.model).double()


def _mostly_copies(evidence: str) -> UserError:
    return UserError(
        f"The model mostly copies its training photographs: {evidence} near-copies.\n"
        "Train on more patients, for fewer --images, or with a smaller --width."
    )

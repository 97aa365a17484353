"""Which poor photographs are moved towards which good ones."""

from collections.abc import Mapping, Sequence

import numpy as np

from hpc_retina.errors import UserError
from hpc_retina.store.image_dataset import ImageDataset
from hpc_retina.store.tables import UNKNOWN, describe_where, matches
from hpc_retina.tasks.enhancement.config import EnhancerConfig
from hpc_retina.training.method import Sampler

_FEW_TARGETS = 5


def select(dataset: ImageDataset, where: Mapping[str, Sequence[str]]) -> ImageDataset:
    """The rows of `dataset` that match a filter."""
    return dataset.subset(matches(dataset.table, where))


class Pairing:
    """Draws poor sources, each with a good target of its DR grade.

    A source whose grade is unknown, or has no target, is paired with any target.
    """

    def __init__(self, config: EnhancerConfig, train: ImageDataset) -> None:
        self.sources, self.targets = select(train, config.source), select(train, config.target)
        for side, dataset in (("source", self.sources), ("target", self.targets)):
            if not len(dataset):
                raise UserError(
                    f"No train image matches the {side}, {describe_where(getattr(config, side))}.\n"
                    "Ingest with quality labels, or give two sets: "
                    "--data POOR GOOD --source input=1 --target input=2."
                )
        if both := len(select(self.sources, config.target)):
            raise UserError(f"{both:,} images match both --source and --target. Narrow one.")
        self._matching = config.match_grades
        self._grades = self.sources.table["dr_grade"].to_numpy()
        grades = self.targets.table["dr_grade"].to_numpy()
        known = set(grades.tolist()) - {UNKNOWN} if config.match_grades else set()
        self._by_grade = {grade: np.flatnonzero(grades == grade) for grade in known}
        self._any = np.arange(len(grades))

    def rows(self, sampler: Sampler) -> tuple[np.ndarray, list[int]]:
        """A row of `sources` for each position, and a row of `targets` to go with it."""
        sources = sampler.rows(len(self.sources))
        choices = [self._by_grade.get(grade, self._any) for grade in self._grades[sources]]
        return sources, [
            rng.choice(rows) for rng, rows in zip(sampler.rngs(), choices, strict=True)
        ]

    def notes(self) -> list[str]:
        notes = [
            f"Learning from {len(self.sources):,} poor and {len(self.targets):,} good photographs."
        ]
        if not self._matching:
            return notes
        for grade, count in zip(*np.unique(self._grades, return_counts=True), strict=True):
            targets = len(self._by_grade.get(grade, ()))
            if grade == UNKNOWN:
                notes.append(
                    f"Poor photographs without a DR grade, paired with any good one: {count:,}."
                )
            elif not targets:
                notes.append(
                    f"No good photograph has DR grade {grade}, so the poor ones of that grade "
                    f"({count:,}) are paired with any. Check on masks that their lesions are kept."
                )
            elif targets < _FEW_TARGETS:
                notes.append(
                    f"Few good photographs have DR grade {grade}: {targets}, for {count:,} poor."
                )
        return notes

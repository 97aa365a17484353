"""The near-copy screen: finding generated images that have memorised a training photograph.

A vessel pattern identifies a person. Each image is tried in many poses. The speckle of its spectrum
shortlists a few training images, which are then correlated with it at every small shift. The best
correlation is its score. Only the training images' speckles are in memory, at 1.2 kB each.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from hpc_retina.store.image_dataset import ImageDataset
from hpc_retina.store.row_files import RowFile
from hpc_retina.tasks.synthesis.patterns import (
    PATTERN_SHAPE,
    best_correlation,
    emphasise_low_frequencies,
    fine_spectra,
    patterns,
    pose_grid,
    posed,
    speckle,
)
from hpc_retina.training.precision import has_fast_bfloat16

_DEGREES, _LOG_ZOOMS = torch.linspace(-20, 20, 13), torch.linspace(-0.15, 0.15, 7)
_POSES = torch.cartesian_prod(_DEGREES, _LOG_ZOOMS)
_POSE_GRID = pose_grid(_POSES)
_THIRDS = torch.tensor([-1 / 3, 0, 1 / 3])
_FINER_POSES = torch.cartesian_prod(_THIRDS * _DEGREES.diff()[0], _THIRDS * _LOG_ZOOMS.diff()[0])
"""Offsets that are tried around the best pose."""
_SHORTLIST, _UPRIGHT_SHORTLIST = 48, 4
_CANDIDATES, _UPRIGHT_CANDIDATES = 64, 8
"""These are compared again in float32, so that bfloat16's rounding does not decide a shortlist."""
_PICTURES_AT_ONCE, _KNOWN_AT_ONCE = 8, 512

_QUANTILE, _FENCE = 0.995, 2.5
_MIN_CALIBRATION, _MAX_CALIBRATION = 30, 1000
_UNCALIBRATED = 0.35
_THRESHOLD_RANGE = (0.25, 0.6)
"""Above 0.6 altered copies would pass, whatever an unlucky pair of patients scores."""
_BATCH = 64


@dataclass
class Screen:
    """The vessel patterns of a model's training images. They are patient data."""

    spectra: RowFile
    """Each image's pattern, as (down, across, 2)."""
    ids: list[str]
    threshold: float = _UNCALIBRATED
    calibration: str = ""
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    """Where the shortlist is computed, which is most of the work for a large training set."""

    @classmethod
    def of(
        cls,
        train: ImageDataset,
        val: ImageDataset,
        inherited: "Screen | None" = None,
        scratch: Path | None = None,
    ) -> "Screen":
        """A screen for `train`, and for the images of an `inherited` screen.

        Its threshold is a score that nearly all of the `val` images stay below. The patterns wait
        in a temporary file in the folder `scratch`.
        """
        batches = map(train.pictures, train.spread(len(train), _BATCH))
        screen = cls(stored_patterns(batches, scratch), list(train.table["id"]))
        screen._calibrate(val)
        if not inherited:
            return screen
        # Joined after calibrating, since the parent may have trained on these val images.
        for spectra in inherited.spectra.pieces():
            screen.spectra.append(spectra)
        threshold = min(screen.threshold, inherited.threshold)
        return cls(screen.spectra, [*screen.ids, *inherited.ids], threshold, screen.calibration)

    def _calibrate(self, val: ImageDataset) -> None:
        if len(val) < _MIN_CALIBRATION:
            self.calibration = f"a fixed one, as there are only {len(val)} val images"
            return
        batches = val.spread(_MAX_CALIBRATION, _BATCH)
        scores = np.concatenate([self.closest(val.pictures(rows))[0] for rows in batches])
        # Poor photographs from one camera match by the dirt on its lens. Such outliers must not
        # lift the threshold: a false alarm costs a redraw, and a miss costs a patient's privacy.
        median, usual, highest = np.quantile(scores, (0.5, 0.9, _QUANTILE))
        fence = median + _FENCE * (usual - median)
        self.threshold = float(np.clip(min(highest, fence), *_THRESHOLD_RANGE))
        self.calibration = f"calibrated on {len(scores):,} val images"

    def describe(self) -> str:
        return (
            f"The near-copy screen knows {len(self.ids):,} train images. Its threshold is "
            f"{self.threshold:.3f}, {self.calibration}."
        )

    def closest(
        self, pictures: np.ndarray | Sequence[np.ndarray], *, any_pose: bool = True
    ) -> tuple[np.ndarray, np.ndarray]:
        """For each picture, its score from 0 to 1 and the row of the train image that gives it.

        Shifted and mirrored copies are always found. `any_pose` adds turned and zoomed ones.
        """
        search = self._closest_in_any_pose if any_pose else self._closest_upright
        starts = range(0, len(pictures), _PICTURES_AT_ONCE)
        groups = (np.asarray(pictures[start : start + _PICTURES_AT_ONCE]) for start in starts)
        scores, rows = zip(*map(search, groups), strict=True)
        return torch.cat(scores).numpy(), torch.cat(rows).numpy()

    def _closest_upright(self, pictures: np.ndarray) -> tuple[Tensor, Tensor]:
        upright = patterns(pictures)
        queries = torch.stack([upright, upright.flip(-2)], dim=1).flatten(0, 1)
        speckles = speckle(queries)[:, :, None]
        rows = self._candidates(speckles, _UPRIGHT_CANDIDATES, either_way=False)
        known = self._known(rows)
        likeness = (speckles * speckle(known.flatten(0, 1)).unflatten(1, rows.shape)).sum((0, 3))
        places = likeness.topk(min(_UPRIGHT_SHORTLIST, len(self.ids))).indices
        shortlist = torch.arange(len(rows))[:, None], places
        correlations = best_correlation(queries[:, None], known[shortlist])
        scores, best = correlations.view(len(pictures), -1).max(1)
        return scores, rows[shortlist].view(len(pictures), -1).gather(1, best[:, None])[:, 0]

    def _closest_in_any_pose(self, pictures: np.ndarray) -> tuple[Tensor, Tensor]:
        spectra = fine_spectra(pictures)
        queries = [posed(spectrum, _POSE_GRID) for spectrum in spectra]
        speckles = [emphasise_low_frequencies(speckle(query)) for query in queries]
        candidates = self._candidates(torch.stack(speckles, dim=1), _CANDIDATES, either_way=True)
        scores, rows = zip(
            *map(self._closest_of, candidates, spectra, queries, speckles), strict=True
        )
        return torch.stack(scores), torch.stack(rows)

    def _closest_of(
        self, rows: Tensor, fine_spectrum: Tensor, queries: Tensor, speckles: Tensor
    ) -> tuple[Tensor, Tensor]:
        """One picture's score among `rows`, and its row, from its pattern in each of the poses."""
        known = self._known(rows)
        kept, negated = speckles @ speckle(known).mT
        likeness, poses = (kept + negated.abs()).max(0)
        shortlist = likeness.topk(min(_SHORTLIST, len(rows))).indices
        known, poses = known[shortlist], poses[shortlist]
        mirrored = negated[poses, shortlist] < 0
        known[mirrored] = known[mirrored].flip(-2)
        best = best_correlation(queries[poses], known).argmax()
        finer = posed(fine_spectrum, pose_grid(_POSES[poses[best]] + _FINER_POSES))
        return best_correlation(finer, known[best]).max(), rows[shortlist[best]]

    def _candidates(self, speckles: Tensor, count: int, either_way: bool) -> Tensor:
        """For (2, N, poses, F) speckles, the `count` rows that are most alike in their best pose.

        `either_way` takes the better of each pose and its mirror image.
        """
        dtype = torch.bfloat16 if has_fast_bfloat16(self.device) else torch.float32
        queries = speckles.flatten(1, 2).to(self.device, dtype)
        likeness = queries.new_empty(speckles.shape[1], len(self.ids))
        for start in range(0, len(self.ids), _KNOWN_AT_ONCE):
            rows = slice(start, start + _KNOWN_AT_ONCE)
            kept, negated = (
                part @ known[rows].to(dtype).T
                for part, known in zip(queries, self._speckles, strict=True)
            )
            kept += negated.abs_() if either_way else negated
            likeness[:, rows] = kept.unflatten(0, speckles.shape[1:3]).amax(1)
        return likeness.topk(min(count, len(self.ids))).indices.cpu()

    def _known(self, rows: Tensor) -> Tensor:
        return torch.view_as_complex(self.spectra[rows].float())

    @cached_property
    def _speckles(self) -> Tensor:
        """bfloat16 (2, M, F), in one block: many small ones would fragment the heap."""
        length = speckle(self._known(torch.tensor([0]))).shape[-1]
        speckles = torch.empty(2, len(self.ids), length, dtype=torch.bfloat16, device=self.device)
        start = 0
        for spectra in self.spectra.pieces():
            stop = start + len(spectra)
            speckles[:, start:stop], start = speckle(torch.view_as_complex(spectra.float())), stop
        return speckles

    def save(self, path: Path) -> None:
        facts = {"ids": self.ids, "threshold": self.threshold, "calibration": self.calibration}
        self.spectra.save(path, "screen", "spectra", {"screen": facts})

    @classmethod
    def load(cls, path: Path, device: torch.device | None = None) -> "Screen":
        spectra, header = RowFile.load(path, "screen", "spectra")
        return cls(spectra, **header["screen"], device=device or torch.device("cpu"))


def stored_patterns(batches: Iterable[np.ndarray], scratch: Path | None = None) -> RowFile:
    """The patterns of batches of pictures, in a temporary file in the folder `scratch`."""
    spectra = RowFile.temporary((*PATTERN_SHAPE, 2), scratch)
    for pictures in batches:
        spectra.append(torch.view_as_real(patterns(pictures)))
    return spectra

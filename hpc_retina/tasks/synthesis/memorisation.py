"""The near-copy screen: finding generated images that have memorised a training photograph.

A vessel pattern identifies a person. Each image is tried in many poses. The speckle of its spectrum
shortlists a few training images, which are then correlated with it at every small shift. The best
correlation is its score.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from hpc_retina.store.image_dataset import ImageDataset
from hpc_retina.store.tensors import read_tensors, write_tensors
from hpc_retina.tasks.synthesis.patterns import (
    PosedPatterns,
    best_correlation,
    emphasise_low_frequencies,
    patterns,
    speckle,
)

_DEGREES, _LOG_ZOOMS = torch.linspace(-20, 20, 13), torch.linspace(-0.15, 0.15, 7)
_POSES = torch.cartesian_prod(_DEGREES, _LOG_ZOOMS)
_THIRDS = torch.tensor([-1 / 3, 0, 1 / 3])
_FINER_POSES = torch.cartesian_prod(_THIRDS * _DEGREES.diff()[0], _THIRDS * _LOG_ZOOMS.diff()[0])
"""Offsets that are tried around the best pose."""
_SHORTLIST, _UPRIGHT_SHORTLIST = 48, 4
_PICTURES_AT_ONCE, _KNOWN_AT_ONCE = 8, 1024

_QUANTILE, _FENCE = 0.995, 2.5
_MIN_CALIBRATION, _MAX_CALIBRATION = 30, 1000
_UNCALIBRATED = 0.35
_THRESHOLD_RANGE = (0.25, 0.6)
"""Above 0.6 altered copies would pass, whatever an unlucky pair of patients scores."""
_BATCH = 64


@dataclass
class Screen:
    """The vessel patterns of a model's training images. They are patient data."""

    spectra: Tensor
    """float16 (M, down, across, 2)."""
    ids: list[str]
    threshold: float = _UNCALIBRATED
    calibration: str = ""
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    """Where the shortlist is computed, which is most of the work for a large training set."""

    @classmethod
    def of(
        cls, train: ImageDataset, val: ImageDataset, inherited: "Screen | None" = None
    ) -> "Screen":
        """A screen for `train`, and for the images of an `inherited` screen.

        Its threshold is a score that nearly all of the `val` images stay below.
        """
        spectra = None
        for rows in train.spread(len(train), _BATCH):
            batch = torch.view_as_real(patterns(train.pictures(rows))).half()
            if spectra is None:
                spectra = batch.new_empty(len(train), *batch.shape[1:])
            spectra[rows] = batch
        assert spectra is not None
        screen = cls(spectra, list(train.table["id"]))
        screen._calibrate(val)
        if not inherited:
            return screen
        # Joined after calibrating, since the parent may have trained on these val images.
        return cls(
            torch.cat([spectra, inherited.spectra]),
            [*screen.ids, *inherited.ids],
            min(screen.threshold, inherited.threshold),
            screen.calibration,
        )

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
        queries = _with_mirror_images(patterns(pictures)[:, None])
        likeness = self._likeness(speckle(queries.flatten(0, 1))[:, None])
        rows = likeness.topk(min(_UPRIGHT_SHORTLIST, len(self.ids))).indices.unflatten(0, (-1, 2))
        scores, best = best_correlation(queries[:, :, None], self._known(rows)).flatten(1).max(1)
        return scores, rows.flatten(1).gather(1, best[:, None])[:, 0]

    def _closest_in_any_pose(self, pictures: np.ndarray) -> tuple[Tensor, Tensor]:
        posed = PosedPatterns(pictures)
        queries = [_with_mirror_images(posed.at(n, _POSES)) for n in range(len(pictures))]
        speckles = torch.stack([emphasise_low_frequencies(speckle(query)) for query in queries])
        shortlists = self._likeness(speckles).topk(min(_SHORTLIST, len(self.ids))).indices
        scores, rows = [], []
        for number, shortlist in enumerate(shortlists):
            known = self._known(shortlist)
            poses = (speckles[number] @ speckle(known).T).argmax(0)
            best = best_correlation(queries[number][poses], known).argmax()
            mirrored, pose = divmod(int(poses[best]), len(_POSES))
            finer = posed.at(number, _POSES[pose] + _FINER_POSES)
            scores.append(best_correlation(finer.flip(1) if mirrored else finer, known[best]).max())
            rows.append(shortlist[best])
        return torch.stack(scores), torch.stack(rows)

    def _likeness(self, speckles: Tensor) -> Tensor:
        """From (N, poses, F) speckles to their (N, M) likeness to each train image, at its best."""
        speckles = speckles.to(self.device)
        parts = [(speckles @ known.float().T).amax(1) for known in self._speckles]
        return torch.cat(parts, dim=1).cpu()

    def _known(self, rows: Tensor) -> Tensor:
        return torch.view_as_complex(self.spectra[rows].float())

    @cached_property
    def _speckles(self) -> list[Tensor]:
        chunks = torch.arange(len(self.ids)).split(_KNOWN_AT_ONCE)
        return [speckle(self._known(rows)).to(self.device, torch.float16) for rows in chunks]

    def save(self, path: Path) -> None:
        facts = {"ids": self.ids, "threshold": self.threshold, "calibration": self.calibration}
        write_tensors(path, "screen", {"spectra": self.spectra}, {"screen": facts})

    @classmethod
    def load(cls, path: Path, device: torch.device | None = None) -> "Screen":
        tensors, header = read_tensors(path, "screen")
        return cls(tensors["spectra"], **header["screen"], device=device or torch.device("cpu"))


def _with_mirror_images(spectra: Tensor) -> Tensor:
    """(..., P, down, across) to (..., 2 P, down, across)."""
    return torch.cat([spectra, spectra.flip(-2)], dim=-3)

"""Finding near-copies of training photographs by their vessel pattern, which identifies a person.

A pattern is the middle frequencies of an image's levelled detail, so colour and compression hardly
touch it. Their magnitudes, which a shift leaves alone, shortlist a few training images. Those are
then correlated with the image at every small shift and mirroring, and the best match is its score.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from hpc_retina.nn.filters import GRID, field_smooth, fine_detail, on_grid, smooth
from hpc_retina.store.image_dataset import ImageDataset
from hpc_retina.store.tensors import read_tensors, write_tensors

_LOWEST, _HIGHEST = 5, 20
"""In cycles across the image. Below this band all retinas are alike."""
_REACH, _LAG_STEP = 6, 0.5
"""Of the shifts tried, in pixels of the grid."""
_SHORTLIST = 4
_FAINT = 0.004
_QUANTILE, _CALIBRATION_COUNT, _MIN_CALIBRATION = 0.995, 4000, 30
_FENCE, _UNCALIBRATED = 2.5, 0.35
_THRESHOLD_RANGE = (0.25, 0.6)
"""Above 0.6 altered copies would pass, whatever an unlucky pair of patients scores."""
_BATCH = 64


@cache
def _band() -> tuple[Tensor, Tensor, Tensor]:
    """The vertical and horizontal frequencies kept, and the weight of each pair of them."""
    down, across = torch.arange(-_HIGHEST, _HIGHEST + 1), torch.arange(1, _HIGHEST + 1)
    radius = torch.hypot(down[:, None].float(), across.float())
    return down, across, radius * ((radius >= _LOWEST) & (radius <= _HIGHEST))


def patterns(pictures: np.ndarray) -> Tensor:
    """uint8 (N, S, S, 3) to complex (N, down, across) spectra of unit length, or zero if blank."""
    images, field = on_grid(pictures)
    detail = fine_detail(images, field)
    levelled = detail / (field_smooth(detail**2, field, 2.5).sqrt() + _FAINT)
    taper = (2 * smooth(field, 2.5) - 1).relu() ** 2
    down, across, weight = _band()
    spectra = torch.fft.rfft2(levelled * taper)[:, 0, down][..., across] * weight
    # About the centre, so that a mirror image has the same numbers in another order.
    spectra = spectra * torch.exp(1j * math.pi * (down[:, None] + across) * (GRID - 1) / GRID)
    return spectra / torch.linalg.vector_norm(spectra, dim=(1, 2), keepdim=True).clamp_min(1.0)


def _speckle(spectra: Tensor) -> Tensor:
    """Magnitudes against their local mean: unit vectors that differ from one tree to the next."""
    magnitude, inside = spectra.abs()[:, None], (_band()[2] > 0).float()[None, None]
    local = F.avg_pool2d(magnitude, 5, 1, 2) / F.avg_pool2d(inside, 5, 1, 2).clamp_min(1e-3)
    return F.normalize(((magnitude - local) / (local + 1e-4))[:, 0, inside[0, 0] > 0], dim=1)


def _best_correlation(queries: Tensor, known: Tensor) -> Tensor:
    """Of spectra that broadcast together, over small shifts and a half turn."""
    down, across, _ = _band()
    lags = torch.arange(-_REACH, _REACH + _LAG_STEP, _LAG_STEP)[:, None]
    rows, columns = (torch.exp(2j * math.pi * lags * axis / GRID) for axis in (down, across))
    products = torch.stack([queries * known.conj(), queries * known])
    return (rows @ (products @ columns.T)).real.amax((0, -2, -1))


@dataclass
class Screen:
    """The training images' patterns. They are patient data."""

    spectra: Tensor
    """float16 (M, down, across, 2)."""
    ids: list[str]
    threshold: float = _UNCALIBRATED
    calibration: str = ""

    @classmethod
    def of(
        cls, train: ImageDataset, val: ImageDataset, inherited: "Screen | None" = None
    ) -> "Screen":
        """A screen for `train`, and for the images of an `inherited` screen.

        Its threshold is a score that nearly all of the `val` images stay below.
        """
        batches = map(train.pictures, train.spread(len(train), _BATCH))
        spectra = torch.cat([torch.view_as_real(patterns(batch)).half() for batch in batches])
        screen = cls(spectra, list(train.table["id"]))
        screen._calibrate(val)
        if inherited:  # after calibrating, since the parent may have trained on these val images
            screen = cls(
                torch.cat([spectra, inherited.spectra]),
                [*screen.ids, *inherited.ids],
                min(screen.threshold, inherited.threshold),
                screen.calibration,
            )
        return screen

    def _calibrate(self, val: ImageDataset) -> None:
        if len(val) < _MIN_CALIBRATION:
            self.calibration = f"a fixed one, as there are only {len(val)} val images"
            return
        held_out = val.spread(_CALIBRATION_COUNT, _BATCH)
        scores = np.concatenate([self.closest(val.pictures(rows))[0] for rows in held_out])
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

    def _known(self, rows: Tensor) -> Tensor:
        return torch.view_as_complex(self.spectra[rows].float())

    @cached_property
    def _speckles(self) -> Tensor:
        return torch.cat(
            [_speckle(self._known(rows)) for rows in torch.arange(len(self.ids)).split(1024)]
        )

    def closest(self, pictures: np.ndarray | Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """For each picture, its score from 0 to 1 and the row of the train image that gives it."""
        upright = patterns(np.asarray(pictures))
        queries = torch.stack([upright, upright.flip(1)], dim=1)
        likeness = _speckle(queries.flatten(0, 1)) @ self._speckles.T
        rows = likeness.topk(min(_SHORTLIST, len(self.ids))).indices.unflatten(0, (-1, 2))
        scores, best = _best_correlation(queries[:, :, None], self._known(rows)).flatten(1).max(1)
        return scores.numpy(), rows.flatten(1).gather(1, best[:, None])[:, 0].numpy()

    def save(self, path: Path) -> None:
        facts = {"ids": self.ids, "threshold": self.threshold, "calibration": self.calibration}
        write_tensors(path, "screen", {"spectra": self.spectra}, {"screen": facts})

    @classmethod
    def load(cls, path: Path) -> "Screen":
        tensors, header = read_tensors(path, "screen")
        return cls(tensors["spectra"], **header["screen"])

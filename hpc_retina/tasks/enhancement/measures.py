"""What `assess --input` measures in one photograph.

A photograph has several versions, and a measure has a column `<measure>_<version>` for each.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from hpc_retina.metrics.fidelity import ms_ssim, psnr, ssim
from hpc_retina.metrics.segmentation import as_mask, centreline_dice, dice
from hpc_retina.nn.filters import shrink_field
from hpc_retina.store.tables import CODES
from hpc_retina.tasks.enhancement.baselines import BASELINES
from hpc_retina.tasks.enhancement.inference import as_batch
from hpc_retina.tasks.enhancement.preservation import Lesions, vessel_auroc
from hpc_retina.tasks.enhancement.spots import SPOT_SIDE, new_spots, redder_places, spot_area
from hpc_retina.tasks.segmentation.model import Segmenter

CHANGED_VERSIONS = (*BASELINES, "enhanced")
VERSIONS = ("input", *CHANGED_VERSIONS)
"""`reference`, the clean photograph, is a further version where it is given."""
GOOD, REJECT = (CODES["quality"].index(name) for name in ("good", "reject"))
FIDELITY = {"psnr": psnr, "ssim": ssim, "ms_ssim": ms_ssim}

_UNCHANGED_DB = 60.0
"""About what rounding to 8 bits costs. Without this cap, a few exact copies would lift a mean."""
_SUSPECTED_FROM = 64
"""A lesion is not new where a segmenter gave this probability, of 255, before enhancement."""
_EIGHT_NEIGHBOURS = np.ones((3, 3))

Row = dict[str, float]


@dataclass(frozen=True)
class Photograph:
    """The versions of one photograph, each uint8 (S, S, 3), and its bool (S, S) masks."""

    versions: Mapping[str, np.ndarray]
    fov: np.ndarray
    vessels: np.ndarray | None
    """The drawn vessels, if there are any."""
    lesions: Mapping[str, np.ndarray]
    """The drawn lesions, by name."""

    @property
    def originals(self) -> list[str]:
        """The versions that show what the eye really has."""
        return [name for name in ("reference", "input") if name in self.versions]

    @cached_property
    def _tensors(self) -> dict[str, Tensor]:
        return {name: as_batch(image, self.fov)[0] for name, image in self.versions.items()}

    @cached_property
    def _mask(self) -> Tensor:
        return torch.from_numpy(self.fov)[None, None].float()

    def measure(self) -> Row:
        """Every measure that needs no model."""
        row = self._fidelity() | self._lesion_contrast()
        for name in CHANGED_VERSIONS:
            for colour, spots in self.new_spots(name).items():
                row[f"new_{colour}_area_{name}"] = spot_area(spots).item()
        if "reference" in self.versions:
            clean, mask = self._at_spot_size("reference")
            for name in VERSIONS:
                redder = redder_places(self._at_spot_size(name)[0], clean, mask)
                row[f"redder_area_{name}"] = spot_area(redder).item()
        if self.vessels is not None:
            areas = vessel_auroc(list(self.versions.values()), self.vessels, self.fov)
            row |= {f"vessel_auroc_{v}": area for v, area in zip(self.versions, areas, strict=True)}
        return row

    def new_spots(self, version: str) -> dict[str, Tensor]:
        """The bool maps of the colour measure, at 256 px or less."""
        after, mask = self._at_spot_size(version)
        return new_spots(after, [self._at_spot_size(name)[0] for name in self.originals], mask)

    def _at_spot_size(self, version: str) -> tuple[Tensor, Tensor]:
        return shrink_field(self._tensors[version], self._mask, min(SPOT_SIDE, len(self.fov)))

    def _fidelity(self) -> Row:
        row, images = Row(), self._tensors
        for name in CHANGED_VERSIONS:
            change = psnr(images[name], images["input"], self._mask).item()
            row[f"from_input_db_{name}"] = min(change, _UNCHANGED_DB)
        if "reference" in images:
            for name in VERSIONS:
                pair = images[name], images["reference"]
                row |= {f"{key}_{name}": f(*pair, self._mask).item() for key, f in FIDELITY.items()}
                row[f"whole_frame_psnr_{name}"] = psnr(*pair).item()
        return row

    def _lesion_contrast(self) -> Row:
        row = Row()
        for kind, mask in self.lesions.items():
            lesions = Lesions(mask, self.fov & ~np.any(list(self.lesions.values()), axis=0))
            row |= {f"contrast_{kind}_{v}": lesions.contrast(im) for v, im in self.versions.items()}
        return row

    def measure_with(self, segmenter: Segmenter) -> Row:
        """Vessel overlap and new lesions, by what `segmenter` finds in each version."""
        row, kinds = Row(), segmenter.kinds
        vessel_names = [name for name, kind in kinds.items() if kind == "vessels"]
        if vessel_names and (self.vessels is not None or "reference" in self.versions):
            predicted = self._predict(segmenter, list(self.versions))
            masks = {
                version: np.any([as_mask(levels[name]) for name in vessel_names], axis=0)
                for version, levels in predicted.items()
            }
            truth = masks.pop("reference") if self.vessels is None else self.vessels
            for version, mask in masks.items():
                row[f"vessel_dice_{version}"] = dice(mask, truth)
                row[f"centreline_dice_{version}"] = centreline_dice(mask, truth)
        if "lesion" in kinds.values():
            for name, regions in self.new_lesions(segmenter).items():
                row[f"new_{name}_count_enhanced"] = ndimage.label(regions, _EIGHT_NEIGHBOURS)[1]
        return row

    def new_lesions(self, segmenter: Segmenter) -> dict[str, np.ndarray]:
        """By name, the enhanced version's lesions that touch none drawn or suspected before."""
        predicted = self._predict(segmenter, [*self.originals, "enhanced"])
        names = [name for name, kind in segmenter.kinds.items() if kind == "lesion"]
        suspected = [
            predicted[v][name] >= _SUSPECTED_FROM for v in self.originals for name in names
        ]
        known = np.any([*suspected, *self.lesions.values()], axis=0)
        new = {}
        for name in names:
            found = as_mask(predicted["enhanced"][name])
            new[name] = found & ~ndimage.binary_propagation(found & known, _EIGHT_NEIGHBOURS, found)
        return new

    def _predict(
        self, segmenter: Segmenter, versions: list[str]
    ) -> dict[str, dict[str, np.ndarray]]:
        images = np.stack([self.versions[name] for name in versions])
        predicted = segmenter.predict(images, np.stack([self.fov] * len(versions)))
        return {
            version: {name: levels[index] for name, levels in predicted.items()}
            for index, version in enumerate(versions)
        }

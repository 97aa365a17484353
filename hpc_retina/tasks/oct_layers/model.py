"""Trained layer models: from B-scans to boundaries in their own pixels."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hpc_retina.errors import UserError
from hpc_retina.store.volumes import Pattern, Spacing, Volume
from hpc_retina.tasks.oct_layers import bruchs_membrane, patches, quality_control
from hpc_retina.tasks.oct_layers.beliefs import Beliefs
from hpc_retina.tasks.oct_layers.contrast import standardised
from hpc_retina.tasks.oct_layers.framing import (
    Frame,
    Geometry,
    Unsuitable,
    columns_in_turn,
    frame_of,
)
from hpc_retina.tasks.oct_layers.inference import Columns, Inference
from hpc_retina.tasks.oct_layers.inputs import Scans, as_volume
from hpc_retina.tasks.oct_layers.neighbours import fuse_neighbours
from hpc_retina.tasks.oct_layers.network import BoundaryNet
from hpc_retina.tasks.oct_layers.shape_prior import Prior
from hpc_retina.tasks.oct_layers.visibility import Lines, seen_points
from hpc_retina.training.method import Model

_DOUBT = 1e-3  # the share of the network's belief that is spread over all rows
_MIN_LOG_PROBABILITY = -60.0  # below this, exp is slow and changes nothing
_BAND_PROBABILITY, _BAND_MARGIN = 0.02, 24
_MIN_CLEAR_SHARE = 0.6
_ROUNDING_ROWS = 12**-0.5  # the spread of a boundary that is known to the nearest row
_UPSIDE_DOWN_COLUMNS = 32
_UPSIDE_DOWN_MARGIN = 0.5  # by how much log Z per column must be higher for the scan turned over
_ARRAY_PATTERNS: dict[str, Pattern] = {
    "straight": "line",
    "radial": "radial",
    "circular": "circle",
}


class SegmentedScan(NamedTuple):
    """One B-scan's result by itself. Each array is (K, columns), in the scan's own pixels."""

    boundaries: np.ndarray
    """float32 rows, in order. They are the model's best guess also where they are not seen."""
    uncertainty: np.ndarray
    """float32: a calibrated standard deviation in rows."""
    seen: np.ndarray
    evidence: quality_control.Evidence

    @property
    def seen_boundaries(self) -> np.ndarray:
        return np.where(self.seen, self.boundaries, np.nan)


class LayerModel(Model, ABC):
    """A shape prior with its inference and quality control. A subclass adds the appearance term."""

    default_uncertainty_scale: ClassVar[float]
    """What turns the spread into a calibrated uncertainty on Duke's held-out subjects."""

    mean: Tensor
    modes: Tensor
    variance: Tensor
    judged: Tensor
    """(K, M): 1 where enough training scans were labelled for the model to know what is usual."""

    def __init__(
        self,
        geometry: Mapping[str, Any],
        boundary_names: Sequence[str],
        column_step: int,
        coupling: float,
        rank: int,
        usual: quality_control.Usual | None = None,
        uncertainty_correction: float = 1.0,
        **appearance: int,
    ) -> None:
        """`rank` counts the prior's modes. The last two are fitted on val scans after training."""
        super().__init__(
            geometry=dict(geometry),
            boundary_names=list(boundary_names),
            column_step=column_step,
            coupling=coupling,
            rank=rank,
            usual=usual,
            uncertainty_correction=uncertainty_correction,
            **appearance,
        )
        self.geometry, self.boundary_names = Geometry(**geometry), tuple(boundary_names)
        self.column_step = column_step
        shape = len(boundary_names), math.ceil(self.geometry.columns / column_step)
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("modes", torch.zeros(*shape, rank))
        self.register_buffer("variance", torch.ones(()))
        self.register_buffer("judged", torch.ones(shape))
        self._factored: dict[tuple[int, int, torch.device], Inference] = {}

    @property
    def device(self) -> torch.device:
        return self.mean.device

    def set_prior(self, prior: Prior) -> None:
        for buffer, values in zip((self.mean, self.modes, self.variance), prior, strict=True):
            buffer.copy_(torch.tensor(values))
        self._factored.clear()

    def grey(self, bscan: np.ndarray) -> np.ndarray:
        """A stored B-scan as the float32 values that the appearance term takes."""
        return standardised(bscan)

    def frame(self, scan: Geometry) -> Frame:
        return frame_of(scan, self.geometry, self.column_step)

    def inference(self, first: int, count: int) -> Inference:
        """For `count` of the prior's columns: a Gaussian's marginal is its restriction."""
        if (key := (first, count, self.device)) not in self._factored:
            mean, modes = (part[:, first : first + count] for part in (self.mean, self.modes))
            self._factored = {
                key: Inference(mean, modes, self.variance.item(), self.spec["coupling"])
            }
        return self._factored[key]

    def segment(
        self,
        scans: Scans,
        *,
        axial_um: float | None = None,
        lateral_um: float | None = None,
        between_scans_um: float | None = None,
        seen_by_model: bool = False,
    ) -> Volume:
        """Segment an item of `open_set`, or an array of (rows, columns) or (scans, rows, columns).

        An array is uint8, uint16 or floats from 0 to 1, and the keywords give its spacing. With
        `between_scans_um` it is a raster. The result has `boundaries` and `uncertainty` of
        (scans, K, columns), with NaN where a boundary is not seen, and for each scan `flagged`,
        `flag_reasons` and `quality_score`.
        """
        pattern = "volume" if between_scans_um else _ARRAY_PATTERNS[self.geometry.family]
        volume = as_volume(scans, pattern, Spacing(axial_um, lateral_um, between_scans_um))
        assert volume.bscans is not None
        geometry = Geometry.of(volume.columns())
        try:
            frame = self.frame(geometry)
        except Unsuitable as cause:
            raise UserError(
                f"The model ({self.geometry}) cannot read this scan ({geometry}). It {cause}."
            ) from None
        turn = columns_in_turn(volume.order, geometry.columns)
        results = [self.segment_bscan(bscan.take(turn, axis=1), frame) for bscan in volume.bscans]
        back = turn.argsort()
        boundaries = np.stack([result.boundaries[:, back] for result in results])
        uncertainty = np.stack([result.uncertainty[:, back] for result in results])
        seen = np.stack([result.seen[:, back] for result in results])
        verdicts = [
            quality_control.score_and_reason(result.evidence, self.spec["usual"])
            for result in results
        ]
        scores, reasons = zip(*verdicts, strict=True)
        if volume.pattern == "volume" and volume.spacing.between_scans_um:
            row_um = frame.axial_um * frame.rows / geometry.rows
            trusted = seen & np.array([not reason for reason in reasons])[:, None, None]
            boundaries, contradicted = fuse_neighbours(
                boundaries, uncertainty, trusted, volume.spacing.between_scans_um, row_um
            )
            boundaries = boundaries.clip(0, geometry.rows - 1)
            seen &= ~contradicted
        return volume.segmented(
            np.where(seen, boundaries, np.nan),
            self.boundary_names,
            uncertainty=np.where(seen, uncertainty, np.nan),
            quality_score=np.array(scores, np.float32),
            flag_reasons=reasons,
            seen_by_model=seen_by_model,
        )

    @torch.no_grad()
    def segment_bscan(self, bscan: np.ndarray, frame: Frame) -> SegmentedScan:
        """One stored B-scan, without its neighbours. A circle must start temporally and go up."""
        step, names = self.column_step, self.boundary_names
        first, count = frame.first // step, math.ceil(frame.columns / step)
        image = frame.pixels(self.grey(bscan))
        lines = self._find_lines(
            torch.from_numpy(image).to(self.device), self.inference(first, count)
        )

        labelled = self.judged[:, first : first + count].cpu().numpy() > 0.5
        if not labelled.any():
            labelled = ~labelled
        seen = seen_points(image, lines, names, labelled.sum(axis=0) > 0, frame)
        evidence = quality_control.scan_evidence(lines, seen, labelled, frame.rows)
        rows = lines.rows
        if self.geometry.family != "circular":
            ends = [0, names.index("BM") if "BM" in names else -1]
            spread_um = lines.spread[ends] * frame.axial_um
            evidence.faults.extend(
                quality_control.centre_faults(spread_um, seen[ends], labelled[ends], frame.pitch_um)
            )
            if "BM" in names:
                rows = _with_smooth_bm(lines, seen, names.index("BM"), frame)
        scale = self.default_uncertainty_scale * self.spec["uncertainty_correction"]
        return SegmentedScan(*frame.restored(rows, scale * lines.spread, seen), evidence)

    @abstractmethod
    def _find_lines(self, image: Tensor, inference: Inference) -> Lines:
        """The boundaries of an (R, C) scan at the model's scale."""

    @abstractmethod
    def _sparse_appearance(self, image: Tensor, every: int) -> Tensor:
        """φ at `every`-th of the M columns, computed as cheaply as possible."""

    def _fits_better_upside_down(self, image: Tensor, phi: Tensor, inference: Inference) -> bool:
        every = math.ceil(phi.shape[2] / _UPSIDE_DOWN_COLUMNS)
        both = torch.stack([phi[..., ::every], self._sparse_appearance(image.flip(0), every)])
        upright, turned = inference.fit_anywhere(both, every).tolist()
        return bool(turned > upright + _UPSIDE_DOWN_MARGIN)


def _with_smooth_bm(lines: Lines, seen: np.ndarray, bm: int, frame: Frame) -> np.ndarray:
    depth_um, spread_um = lines.rows[bm] * frame.axial_um, lines.spread[bm] * frame.axial_um
    smooth_um = bruchs_membrane.smoothed(depth_um, spread_um, seen[bm], frame.pitch_um)
    rows = lines.rows.copy()
    rows[bm] = smooth_um / frame.axial_um
    return np.maximum.accumulate(rows, axis=0)


def _arrays(posterior: Columns) -> np.ndarray:
    """(4, K, M): the rows, spread, data term and shape term of a batch of one scan."""
    assert posterior.terms
    return torch.cat([posterior.rows, posterior.spread, *posterior.terms]).cpu().numpy()


class NetworkSegmenter(LayerModel):
    """A layer model whose appearance term is a U-Net."""

    architecture = "layers-network"
    default_uncertainty_scale = 1.0

    def __init__(self, *, width: int, depth: int, **spec: Any) -> None:
        super().__init__(**spec, width=width, depth=depth)
        self.network = BoundaryNet(len(self.boundary_names), self.column_step, width, depth)

    def _find_lines(self, image: Tensor, inference: Inference) -> Lines:
        # Cut after the last column that is sought, so that the mirror image has the same ones.
        image = image[:, : image.shape[1] - (image.shape[1] - 1) % self.column_step]
        probabilities = self._probabilities(image)
        # The mirror image is a second opinion. It is asked only about the rows of the retina.
        band = _retinal_band(probabilities)
        probabilities[:, band] += self._probabilities(image[band].flip(1)).flip(2)
        probabilities[:, band] /= 2
        beliefs = Beliefs.of(probabilities[:, band], band.start)
        phi = _with_doubt(probabilities)
        upside_down = False
        if beliefs.clear.mean(axis=1).min() >= _MIN_CLEAR_SHARE:
            # From so good a start, further rounds of inference gain nothing.
            start = torch.from_numpy(beliefs.first_guess()).to(self.device)
            posterior = inference.update_columns(
                phi[None], inference.update_shape(start[None]), terms=True
            )
        else:
            posterior = inference(phi[None])
            upside_down = self._fits_better_upside_down(image, phi, inference)
        rows, _, data_term, shape_term = _arrays(posterior)
        rows = beliefs.overrule(rows)
        present = beliefs.present > 0.5
        return Lines(rows, beliefs.spread(rows), present, data_term, shape_term, upside_down)

    def _sparse_appearance(self, image: Tensor, every: int) -> Tensor:
        return _with_doubt(self._probabilities(image)[..., ::every])

    def _probabilities(self, image: Tensor) -> Tensor:
        """(K, R, M). What a column's rows lack to 1 is the belief that the boundary is absent."""
        log_probabilities: Tensor = self.network(image[None])[0, :, :-1]
        return log_probabilities.clamp(min=_MIN_LOG_PROBABILITY).exp_()


def _retinal_band(probabilities: Tensor) -> slice:
    """The rows in which any boundary may lie, with a margin. All rows, if there are none."""
    (rows,) = torch.where(probabilities.amax(dim=2).amax(dim=0) > _BAND_PROBABILITY)
    if not len(rows):
        return slice(0, probabilities.shape[1])
    return slice(max(int(rows[0]) - _BAND_MARGIN, 0), int(rows[-1]) + 1 + _BAND_MARGIN)


def _with_doubt(probabilities: Tensor) -> Tensor:
    """φ. Where the network sees no boundary, every row is as likely and the prior decides."""
    absent = (1 - probabilities.sum(dim=1, keepdim=True)).clamp(min=0)
    return (probabilities + (absent + _DOUBT) / probabilities.shape[1]).log_()


class PatchSegmenter(LayerModel):
    """A layer model with the published appearance term: a Gaussian for each class of patch."""

    architecture = "layers-patches"
    default_uncertainty_scale = 2.0

    filters: Tensor
    weights: Tensor

    def __init__(self, **spec: Any) -> None:
        super().__init__(**spec)
        side, components = patches.SIDE, patches.COMPONENTS
        features = (components + 1) * (components + 2) // 2
        self.register_buffer("filters", torch.zeros(components, 1, side, side))
        self.register_buffer("weights", torch.zeros(2 * len(self.boundary_names) + 1, features))

    def set_patches(self, fitted: patches.Patches) -> None:
        for buffer, values in zip(
            (self.filters, self.weights), patches.folded(fitted), strict=True
        ):
            buffer.copy_(torch.tensor(values))

    def appearance(self, image: Tensor) -> Tensor:
        """φ, (K, R, M), of an (R, C) scan at the model's scale."""
        return self._sparse_appearance(image, 1)

    def _sparse_appearance(self, image: Tensor, every: int) -> Tensor:
        return patches.patch_terms(image, self.filters, self.weights, every * self.column_step)

    def _find_lines(self, image: Tensor, inference: Inference) -> Lines:
        phi = self.appearance(image)
        rows, spread, data_term, shape_term = _arrays(inference(phi[None]))
        upside_down = self._fits_better_upside_down(image, phi, inference)
        spread = np.hypot(spread, _ROUNDING_ROWS)
        return Lines(rows, spread, np.ones(rows.shape, bool), data_term, shape_term, upside_down)

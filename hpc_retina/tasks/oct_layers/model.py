"""A trained model of layers: from stored B-scans to boundaries in their own pixels."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hpc_retina.tasks.oct_layers import patches
from hpc_retina.tasks.oct_layers.contrast import standardised
from hpc_retina.tasks.oct_layers.framing import Frame, Geometry, frame_of
from hpc_retina.tasks.oct_layers.inference import Inference
from hpc_retina.tasks.oct_layers.network import BoundaryNet
from hpc_retina.tasks.oct_layers.quality_control import Evidence, weigh
from hpc_retina.tasks.oct_layers.shape_prior import Prior
from hpc_retina.training.method import Model

_GPU_BATCH_ENTRIES = 2**26  # of φ; on a CPU, one scan at a time stays in the cache
_DOUBT = 1e-3  # the share of the network's belief that is spread over all rows
_NEGLIGIBLE = -60.0  # below this, exp is slow and changes nothing
_GLANCE_COLUMNS = 32
_CLEARLY = 0.5  # by how much log Z per column must be higher for the scan turned over


class Segmented(NamedTuple):
    boundaries: np.ndarray
    """float32 (K, columns), in order."""
    uncertainty: np.ndarray
    """float32 (K, columns): the standard deviation of q_c, in rows."""
    evidence: Evidence


class LayerModel(Model, ABC):
    """The shape prior and the inference. A subclass supplies the appearance term."""

    mean: Tensor
    modes: Tensor
    variance: Tensor
    judged: Tensor
    """(K, M): 1 where enough training scans were drawn for the model to know what is usual."""

    def __init__(
        self,
        geometry: Mapping[str, Any],
        boundary_names: Sequence[str],
        column_step: int,
        coupling: float,
        rank: int,
        usual: Mapping[str, Sequence[float]] | None = None,
        **appearance: int,
    ) -> None:
        """`rank` counts the prior's modes; `usual` calibrates the quality score."""
        super().__init__(
            geometry=dict(geometry),
            boundary_names=list(boundary_names),
            column_step=column_step,
            coupling=coupling,
            rank=rank,
            usual=usual,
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
        """A stored B-scan as the float32 values that `appearance` takes."""
        return standardised(bscan)

    @abstractmethod
    def appearance(self, bscan: Tensor) -> Tensor:
        """φ, (K, R, M), of an (R, C) scan at the model's scale."""

    @abstractmethod
    def glance(self, bscan: Tensor, every: int) -> Tensor:
        """The same at `every`-th of the M columns, as cheaply as can be."""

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
        self, bscans: Sequence[np.ndarray] | np.ndarray, scan: Geometry, batch: int | None = None
    ) -> Iterator[Segmented]:
        """Each of some stored B-scans of one geometry. The batch changes nothing but rounding."""
        frame, step = self.frame(scan), self.column_step
        first, count = frame.first // step, math.ceil(frame.columns / step)
        inference = self.inference(first, count)
        judged = self.judged[:, first : first + count].cpu().numpy() > 0.5
        entries = len(self.mean) * frame.rows * count
        batch = batch or (
            1 if self.device.type == "cpu" else math.ceil(_GPU_BATCH_ENTRIES / entries)
        )
        for start in range(0, len(bscans), batch):
            images = [frame.pixels(self.grey(bscan)) for bscan in bscans[start : start + batch]]
            parts, upside_down = self._infer(torch.from_numpy(np.stack(images)), inference)
            for (rows, spread, data, shape), turned in zip(parts, upside_down, strict=True):
                boundaries, uncertainty = frame.restored(rows, spread, step)
                evidence = weigh(rows, data, shape, judged, frame.rows, turned)
                yield Segmented(boundaries, uncertainty, evidence)

    @torch.no_grad()
    def _infer(self, images: Tensor, inference: Inference) -> tuple[np.ndarray, list[bool]]:
        """(B, 4, K, M) rows, spread, data term and shape term, and which scans are upside down."""
        images = images.to(self.device)
        phi = torch.stack([self.appearance(image) for image in images])
        found = inference(phi)
        assert found.terms
        parts = torch.stack([found.rows, found.spread, found.terms.data, found.terms.shape], dim=1)
        every = math.ceil(phi.shape[3] / _GLANCE_COLUMNS)
        turned = torch.stack([self.glance(image.flip(0), every) for image in images])
        fits = inference.fit_anywhere(torch.cat([phi[..., ::every], turned]), every).view(2, -1)
        return parts.cpu().numpy(), (fits[1] > fits[0] + _CLEARLY).tolist()


class NetworkSegmenter(LayerModel):
    architecture = "layers-network"

    def __init__(self, *, width: int, depth: int, **spec: Any) -> None:
        super().__init__(**spec, width=width, depth=depth)
        self.network = BoundaryNet(len(self.boundary_names), self.column_step, width, depth)

    def appearance(self, bscan: Tensor) -> Tensor:
        # Cut after the last column that is sought, so that the mirror image has the same ones.
        bscan = bscan[:, : bscan.shape[1] - (bscan.shape[1] - 1) % self.column_step]
        return ((self._beliefs(bscan) + self._beliefs(bscan.flip(1)).flip(2)) / 2).log_()

    def glance(self, bscan: Tensor, every: int) -> Tensor:
        return self._beliefs(bscan)[..., ::every].log()

    def _beliefs(self, bscan: Tensor) -> Tensor:
        """Where the network sees no boundary, every row is as likely and the prior decides."""
        beliefs: Tensor = self.network(bscan[None])[0].clamp_(min=_NEGLIGIBLE).exp_()
        return beliefs[:, :-1] + (beliefs[:, -1:] + _DOUBT) / len(bscan)


class PatchSegmenter(LayerModel):
    architecture = "layers-patches"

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

    def appearance(self, bscan: Tensor) -> Tensor:
        return patches.patch_terms(bscan, self.filters, self.weights, self.column_step)

    def glance(self, bscan: Tensor, every: int) -> Tensor:
        return patches.patch_terms(bscan, self.filters, self.weights, every * self.column_step)

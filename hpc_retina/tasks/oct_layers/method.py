"""Training a layer model: the shape prior is fitted once, and the network by gradient descent."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from hpc_retina.errors import UserError
from hpc_retina.nn.schedules import cosine, set_learning_rate
from hpc_retina.store.pictures import overlay
from hpc_retina.store.runs import MODEL
from hpc_retina.store.sets import ShardedSet
from hpc_retina.store.tensors import read_tensors, write_tensors
from hpc_retina.store.volumes import VolumeSet
from hpc_retina.tasks.oct_layers import patches, quality_control, shape_prior
from hpc_retina.tasks.oct_layers.config import LayersConfig
from hpc_retina.tasks.oct_layers.crops import crop_loss, crop_rows, random_crop, rarity
from hpc_retina.tasks.oct_layers.data import Scan, ScanDataset, select_scans
from hpc_retina.tasks.oct_layers.framing import frame_of
from hpc_retina.tasks.oct_layers.lesions import Canvas, paint_lesion
from hpc_retina.tasks.oct_layers.model import (
    LayerModel,
    NetworkSegmenter,
    PatchSegmenter,
    SegmentedScan,
)
from hpc_retina.training.data import TrainingData
from hpc_retina.training.method import Method, Model, Sampler
from hpc_retina.training.step import Losses, Step

# The most scans that each purpose reads, so that its cost does not grow with the set.
_PRIOR_SCANS = 600
_PATCH_SCANS = 160
_VALIDATION_SCANS = 48
_CALIBRATION_SCANS = 48
_SAMPLE_SCANS = 8

_SOUGHT_COLUMNS = 128
_MAX_DEFAULT_STEP = 4
_CACHED_SCANS = 256
_SAMPLE_PX = 256
_PATCHES_PER_CLASS = 50
_RARE_CROPS = 0.35  # the share of crops that are centred on an unusual shape, such as a fovea
_CALIBRATION_PATIENTS = 8  # with fewer in val, train scans are used too
_POOR_PX = 10
_JUDGED_SHARE = 0.5  # of the scans that have a boundary at its best-drawn column


class LayersMethod(Method[LayersConfig, LayerModel]):
    """Trains a model of the layer boundaries in OCT B-scans."""

    models = (NetworkSegmenter, PatchSegmenter)
    caption = (
        "Validation scans: the model's lines, and the labels dotted. These are patients' images."
    )

    def __init__(self, config: LayersConfig, data: TrainingData[ScanDataset]) -> None:
        super().__init__(config, data)
        self.dataset = dataset = data.train
        # A straight scan may have the disc on either side, and often does not say which.
        self.mirrors = (1,) if dataset.geometry.family == "circular" else (1, -1)
        self.column_step = _column_step(config, data)
        self._shape_rows, drawn = self._shapes()
        self._rarity = rarity(drawn[:: len(self.mirrors)]).cumsum()
        prior = shape_prior.fit_prior(drawn, config.modes)
        if config.adaptation:
            prior = shape_prior.with_local_modes(prior, drawn, config.windows, config.adaptation)
        prior = shape_prior.with_broad_modes(prior, dataset.geometry.rows)
        spec = {
            "geometry": asdict(dataset.geometry),
            "boundary_names": dataset.boundary_names,
            "column_step": self.column_step,
            "coupling": config.coupling,
            "rank": prior.modes.shape[2],
        }
        self._prepared = lru_cache(_CACHED_SCANS)(self._prepare)
        if config.appearance == "network":
            self.model = NetworkSegmenter(**spec, width=config.width, depth=config.depth)
        else:
            self.model = model = PatchSegmenter(**spec)
            if not data.shapes_only:
                model.set_patches(self._patches())
        self.model.set_prior(prior)
        counts = np.isfinite(drawn).sum(axis=0)
        self.model.judged.copy_(torch.tensor(counts >= _JUDGED_SHARE * counts.max(1)[:, None]))
        self.crop_shape = crop_rows(drawn), min(config.crop_columns, dataset.geometry.columns)

    @classmethod
    def open_set(cls, path: Path, where: Mapping[str, Sequence[str]]) -> ShardedSet:
        return VolumeSet(path, where).require("volumes")

    @classmethod
    def select_data(
        cls, config: LayersConfig, sets: Sequence[VolumeSet]
    ) -> tuple[TrainingData, list[str]]:
        return select_scans(sets)

    def not_inherited(self, parent: Model) -> tuple[str, ...]:
        """Only the network is fine-tuned. Everything else is fitted to the new scans."""
        return tuple(name for name in self.model.state_dict() if not name.startswith("network."))

    @classmethod
    def check(cls, config: LayersConfig, data: TrainingData[ScanDataset]) -> list[str]:
        if data.parent and config.appearance == "patches":
            raise UserError(
                "--init fine-tunes a network, and a patch model such as `rathke` has none.\n"
                "Leave out --init, and give the earlier scans as more --data."
            )
        columns, step = data.train.geometry.columns, _column_step(config, data)
        if columns < 8 * step:
            raise UserError(
                f"Scans of {columns} columns are too narrow for --column-step {step}.\n"
                f"Lower it to {columns // 8} or less."
            )
        simulates = config.appearance == "network" and config.lesion_share
        if simulates and not {"ILM", "BM"} <= set(data.train.boundary_names):
            return [
                "Only shadows are simulated. Holes, detachments and drusen need boundaries named "
                "ILM and BM."
            ]
        return []

    def _shapes(self) -> tuple[list[int], np.ndarray]:
        """Some training rows, and their (n, K, M) boundaries in each mirror, at one scale."""
        dataset, rows, shapes = self.dataset, [], []
        for row in dataset.spread(_PRIOR_SCANS):
            boundaries = dataset.boundaries(row)
            frame = frame_of(dataset.table["geometry"][row], dataset.geometry)
            lines = np.full((len(boundaries), dataset.geometry.columns), np.nan)
            lines[:, frame.first : frame.first + frame.columns] = frame.lines(boundaries)
            views = [lines[:, ::way][:, :: self.column_step] for way in self.mirrors]
            if all(np.isfinite(view).any() for view in views):
                rows.append(row)
                shapes += views
        drawn = np.array(shapes)
        counts = np.isfinite(drawn).sum(axis=(0, 2)) if len(drawn) else [0]
        for name, count in zip(dataset.boundary_names, counts, strict=False):
            if count < 2:
                raise UserError(
                    f"{name} is drawn at too few points of the training scans to learn its shape.\n"
                    "Choose the volumes that have it with --where, or lower --column-step."
                )
        return rows, drawn

    def _prepare(self, row: int) -> tuple[np.ndarray, np.ndarray]:
        scan = self.dataset.scan(row)
        frame = self.model.frame(scan.geometry)
        return frame.pixels(self.model.grey(scan.bscan)), frame.lines(scan.boundaries)

    def _patches(self) -> patches.Patches:
        rows, count = self.dataset.spread(_PATCH_SCANS), _PATCHES_PER_CLASS // len(self.mirrors)
        drawn = []
        for row, rng in zip(rows, Sampler(self.config.seed, range(len(rows))).rngs(), strict=True):
            bscan, lines = self._prepare(row)
            for way in self.mirrors:
                drawn.append(patches.draw_patches(bscan[:, ::way], lines[:, ::way], count, rng))
        classes = [np.concatenate(parts) for parts in zip(*drawn, strict=True)]
        if min(map(len, classes)) < 2:
            raise UserError(
                "Some neighbouring boundaries are never drawn in the same column, so the layer "
                "between them has no patches.\nLabel more, or use --preset cpu, which needs none."
            )
        return patches.fit_patches(classes)

    def make_optimizers(self) -> dict[str, Optimizer]:
        if not (parameters := list(self.model.parameters())):
            return {}
        groups = [
            {
                "params": [p for p in parameters if p.ndim > 1],
                "weight_decay": self.config.weight_decay,
            },
            {"params": [p for p in parameters if p.ndim <= 1], "weight_decay": 0},
        ]
        return {"network": torch.optim.AdamW(groups, betas=(0.9, 0.99), fused=True)}

    def batch(self, sampler: Sampler) -> dict[str, np.ndarray]:
        if isinstance(self.model, PatchSegmenter):
            return {}
        crops = map(self._crop, sampler.rows(len(self.dataset)).tolist(), sampler.rngs())
        images, targets = zip(*crops, strict=True)
        return {"images": np.stack(images), "targets": np.stack(targets)}

    def _crop(self, row: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        step, focus = self.column_step, None
        if rng.random() < _RARE_CROPS:
            place = int(np.searchsorted(self._rarity, rng.random() * self._rarity[-1]))
            index, column = divmod(place, self.model.mean.shape[1])
            row = self._shape_rows[index]
            focus = column * step - self.model.frame(self.dataset.table["geometry"][row]).first
        bscan, lines = self._prepared(row)
        if rng.random() < self.config.lesion_share:
            frame = self.model.frame(self.dataset.table["geometry"][row])
            if focus is None:
                focus = int(rng.choice(np.flatnonzero(np.isfinite(lines).any(axis=0))))
            pixel_um = frame.axial_um, frame.lateral_um
            canvas = Canvas(bscan, lines, self.dataset.boundary_names, pixel_um, rng)
            paint_lesion(canvas, focus)
            bscan, lines = canvas.bscan, canvas.boundaries
        return random_crop(bscan, lines, self.crop_shape, step, rng, focus)

    def step(self, batch: Mapping[str, Tensor], step: Step) -> Losses:
        if not isinstance(self.model, NetworkSegmenter):
            return {"prior_residual_px": self.model.variance.sqrt().float()}
        set_learning_rate(self.optimizers["network"], self.config.lr * cosine(step.progress))
        network = self.model.network

        def objective(rows: slice) -> tuple[Tensor, Losses]:
            loss = crop_loss(network(batch["images"][rows]), batch["targets"][rows])
            return loss, {"loss": loss}

        return step.update(self.optimizers["network"], objective)

    def validate(self, model: LayerModel) -> dict[str, float]:
        def errors_of(row: int) -> np.ndarray:
            scan = self.data.val.scan(row)
            result = model.segment_bscan(scan.bscan, model.frame(scan.geometry))
            # Unseen points count too, or a model would gain by giving up on the hard ones.
            return np.abs(result.boundaries - scan.boundaries)

        errors = np.hstack(self.distributed.map(errors_of, self.data.val.spread(_VALIDATION_SCANS)))
        drawn = errors[np.isfinite(errors)]
        return {"error_px": float(drawn.mean())} if drawn.size else {}

    def score(self, measures: Mapping[str, float]) -> float | None:
        return measures.get("error_px")

    @classmethod
    def warnings(cls, measures: Mapping[str, float]) -> list[str]:
        if (error_px := measures.get("error_px", 0)) < _POOR_PX:
            return []
        return [
            f"The boundaries are off by {error_px:.0f} px on the val scans. Do not measure with "
            "this model: check the labels in the report, and train for more --images."
        ]

    @classmethod
    def conclude(cls, run: Path, data: TrainingData[ScanDataset]) -> list[str]:
        """Calibrate the quality score and the uncertainty, and store both in the model."""
        weights, header = read_tensors(run / MODEL, "model")
        classes = {model_class.architecture: model_class for model_class in cls.models}
        spec = header["spec"] | {"uncertainty_correction": 1.0}
        model = classes[header["architecture"]](**spec).eval()
        model.load_state_dict(weights)
        patients = data.val.table["patient"].nunique()
        val = _segmented(model, data.val, _CALIBRATION_SCANS)
        train = []
        if patients < _CALIBRATION_PATIENTS:
            train = _segmented(model, data.train, _CALIBRATION_SCANS)
        scaled_errors = [
            (abs(result.seen_boundaries - scan.boundaries) / result.uncertainty).ravel()
            for scan, result in val
        ]
        spec["usual"] = quality_control.usual_measures([pair[1].evidence for pair in val + train])
        spec["uncertainty_correction"] = quality_control.uncertainty_correction(
            np.concatenate([[], *scaled_errors]), patients
        )
        write_tensors(run / MODEL, "model", weights, header | {"spec": spec})
        uncertainty = "The uncertainty is calibrated on the val scans."
        if not val:
            uncertainty = "Without val scans, the uncertainty keeps its default scale."
        return [
            f"The quality score is calibrated on {len(val)} val and {len(train)} train scans.",
            uncertainty,
        ]

    def samples(self, model: LayerModel) -> np.ndarray:
        dataset = self.data.val if len(self.data.val) else self.dataset
        return np.stack(
            [
                overlay(
                    scan.bscan, result.seen_boundaries, (_SAMPLE_PX, _SAMPLE_PX), scan.boundaries
                )
                for scan, result in _segmented(model, dataset, _SAMPLE_SCANS)
            ]
        )


def _column_step(config: LayersConfig, data: TrainingData[ScanDataset]) -> int:
    """As given, or else the parent's, whose network depends on it, or else to suit the width."""
    if config.column_step:
        return config.column_step
    if data.parent:
        return int(read_tensors(data.parent.path / MODEL, "model")[1]["spec"]["column_step"])
    return min(max(round(data.train.geometry.columns / _SOUGHT_COLUMNS), 1), _MAX_DEFAULT_STEP)


def _segmented(
    model: LayerModel, dataset: ScanDataset, count: int
) -> list[tuple[Scan, SegmentedScan]]:
    """Up to `count` evenly spread scans, each with the model's result."""
    scans = [dataset.scan(row) for row in dataset.spread(count)]
    return [(scan, model.segment_bscan(scan.bscan, model.frame(scan.geometry))) for scan in scans]

"""Training a model of layers. The prior and the patches are fitted at once; the network steps."""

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
from hpc_retina.tasks.oct_layers import patches, shape_prior
from hpc_retina.tasks.oct_layers.config import LayersConfig
from hpc_retina.tasks.oct_layers.crops import crop_loss, crop_rows, random_crop, rarity
from hpc_retina.tasks.oct_layers.data import Scan, ScanDataset, select_scans
from hpc_retina.tasks.oct_layers.framing import frame_of
from hpc_retina.tasks.oct_layers.model import (
    LayerModel,
    NetworkSegmenter,
    PatchSegmenter,
    Segmented,
)
from hpc_retina.tasks.oct_layers.quality_control import calibrate
from hpc_retina.training.data import TrainingData
from hpc_retina.training.method import Method, Model, Sampler
from hpc_retina.training.step import Losses, Step

# The most scans that each purpose reads, so that its cost does not grow with the set.
_PRIOR_SCANS, _PATCH_SCANS, _VALIDATION_SCANS, _CALIBRATION_SCANS = 600, 160, 48, 48
_CACHED_SCANS, _SAMPLE_SCANS, _SAMPLE_PX = 256, 8, 256
_PATCHES_PER_CLASS = 50
_RARE_CROPS = 0.35
_CALIBRATION_PATIENTS = 8  # with fewer in val, train scans are used too
_POOR_PX = 10
_JUDGED_SHARE = 0.5  # of the scans that have a boundary at its best-drawn column


class LayersMethod(Method[LayersConfig, LayerModel]):
    models = (NetworkSegmenter, PatchSegmenter)
    caption = (
        "Validation scans: the model's lines, and the labels dotted. These are patients' images."
    )

    def __init__(self, config: LayersConfig, data: TrainingData[ScanDataset]) -> None:
        super().__init__(config, data)
        self.pool = pool = data.train
        # A straight scan may have the disc on either side, and often does not say which.
        self.mirrors = (1,) if pool.geometry.family == "circular" else (1, -1)
        self._shape_rows, drawn = self._shapes()
        self._rarity = rarity(drawn[:: len(self.mirrors)]).cumsum()
        prior = shape_prior.fit_prior(drawn, config.modes)
        if config.adaptation:
            prior = shape_prior.with_local_modes(prior, drawn, config.windows, config.adaptation)
        prior = shape_prior.with_broad_modes(prior, pool.geometry.rows)
        spec = {
            "geometry": asdict(pool.geometry),
            "boundary_names": pool.boundary_names,
            "column_step": config.column_step,
            "coupling": config.coupling,
            "rank": prior.modes.shape[2],
        }
        self._prepared = lru_cache(_CACHED_SCANS)(self._prepare)
        if config.appearance == "network":
            self.model = NetworkSegmenter(**spec, width=config.width, depth=config.depth)
        else:
            self.model = model = PatchSegmenter(**spec)
            model.set_patches(self._patches())
        self.model.set_prior(prior)
        counts = np.isfinite(drawn).sum(axis=0)
        self.model.judged.copy_(torch.tensor(counts >= _JUDGED_SHARE * counts.max(1)[:, None]))
        self.crop_shape = crop_rows(drawn), min(config.crop_columns, pool.geometry.columns)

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
        if (columns := data.train.geometry.columns) < 8 * config.column_step:
            raise UserError(
                f"Scans of {columns} columns are too narrow for --column-step "
                f"{config.column_step}.\nLower it to {columns // 8} or less."
            )
        return []

    def _shapes(self) -> tuple[list[int], np.ndarray]:
        """Some training rows, and their (n, K, M) boundaries in each mirror, at one scale."""
        pool, rows, found = self.pool, [], []
        for row in pool.spread(_PRIOR_SCANS):
            scan = pool.scan(row)
            frame = frame_of(scan.geometry, pool.geometry)
            lines = np.full((len(scan.boundaries), pool.geometry.columns), np.nan)
            lines[:, frame.first : frame.first + frame.columns] = frame.lines(scan.boundaries)
            views = [lines[:, ::way][:, :: self.config.column_step] for way in self.mirrors]
            if all(np.isfinite(view).any() for view in views):
                rows.append(row)
                found += views
        drawn = np.array(found)
        counts = np.isfinite(drawn).sum(axis=(0, 2)) if len(drawn) else [0]
        for name, count in zip(pool.boundary_names, counts, strict=False):
            if count < 2:
                raise UserError(
                    f"{name} is drawn at too few points of the training scans to learn its shape.\n"
                    "Choose the volumes that have it with --where, or lower --column-step."
                )
        return rows, drawn

    def _prepare(self, row: int) -> tuple[np.ndarray, np.ndarray]:
        scan = self.pool.scan(row)
        frame = self.model.frame(scan.geometry)
        return frame.pixels(self.model.grey(scan.bscan)), frame.lines(scan.boundaries)

    def _patches(self) -> patches.Patches:
        rows, count = self.pool.spread(_PATCH_SCANS), _PATCHES_PER_CLASS // len(self.mirrors)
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
        crops = map(self._crop, sampler.rows(len(self.pool)).tolist(), sampler.rngs())
        images, targets = zip(*crops, strict=True)
        return {"images": np.stack(images), "targets": np.stack(targets)}

    def _crop(self, row: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        step, focus = self.config.column_step, None
        if rng.random() < _RARE_CROPS:
            place = int(np.searchsorted(self._rarity, rng.random() * self._rarity[-1]))
            index, column = divmod(place, self.model.mean.shape[1])
            row = self._shape_rows[index]
            focus = column * step - self.model.frame(self.pool.table["geometry"][row]).first
        return random_crop(*self._prepared(row), self.crop_shape, step, rng, focus)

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
        pairs = _segmented(model, self.data.val, _VALIDATION_SCANS)
        errors = np.concatenate(
            [abs(found.boundaries - scan.boundaries) for scan, found in pairs], 1
        )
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
        """Calibrate the quality score, and store that in the model."""
        weights, header = read_tensors(run / MODEL, "model")
        (kind,) = (one for one in cls.models if one.architecture == header["architecture"])
        model = kind(**header["spec"]).eval()
        model.load_state_dict(weights)
        pools = {"val": data.val}
        if data.val.table["patient"].nunique() < _CALIBRATION_PATIENTS:
            pools["train"] = data.train
        found = {name: _segmented(model, pool, _CALIBRATION_SCANS) for name, pool in pools.items()}
        usual = calibrate([one.evidence for pairs in found.values() for _, one in pairs])
        write_tensors(
            run / MODEL, "model", weights, header | {"spec": header["spec"] | {"usual": usual}}
        )
        counts = " and ".join(f"{len(pairs)} {name}" for name, pairs in found.items() if pairs)
        return [f"The quality score is calibrated on {counts} scans."]

    def samples(self, model: LayerModel) -> np.ndarray:
        pool = self.data.val if len(self.data.val) else self.pool
        return np.stack(
            [
                overlay(scan.bscan, found.boundaries, (_SAMPLE_PX, _SAMPLE_PX), scan.boundaries)
                for scan, found in _segmented(model, pool, _SAMPLE_SCANS)
            ]
        )


def _segmented(model: LayerModel, pool: ScanDataset, count: int) -> list[tuple[Scan, Segmented]]:
    scans = [pool.scan(row) for row in pool.spread(count)]
    return [(scan, next(model.segment([scan.bscan], scan.geometry))) for scan in scans]

"""Training a segmenter on patches, by cross-entropy and the Dice loss."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.optim import Optimizer

from hpc_retina.config.masks import SECOND_OBSERVER, MaskKind
from hpc_retina.errors import UserError, suggest
from hpc_retina.metrics.segmentation import LEVELS, as_mask, level_counts, pooled_ranking
from hpc_retina.nn.muon import Muon
from hpc_retina.nn.schedules import cosine, set_learning_rate
from hpc_retina.store.image_dataset import PREDICTED, ImageDataset
from hpc_retina.store.pictures import resize
from hpc_retina.store.resampling import resize_mask
from hpc_retina.tasks.segmentation.augmentation import add_distractors, cut_patches, vary_camera
from hpc_retina.tasks.segmentation.config import SegmenterConfig
from hpc_retina.tasks.segmentation.model import Segmenter, to_levels
from hpc_retina.tasks.segmentation.patches import PatchReader, read_masks
from hpc_retina.training.data import TrainingData
from hpc_retina.training.method import Method, Model, Sampler
from hpc_retina.training.step import Losses, Step

_OVERSAMPLING = 1.5
"""Photographs are read this much finer than the model's size, as turning a patch blurs it."""
_DICE_SMOOTHING = 3.0
"""Pixels for each patch. It keeps the Dice loss defined for a batch without some mask."""
_DICE_TOLERANCE = 0.002
_MIN_DICE = 0.2
_MIN_LESION_SIZE = 768
_VALIDATION_COUNT = 128
_SAMPLE_COUNT = 8
_SAMPLE_SIZE = 256


class SegmenterMethod(Method[SegmenterConfig, Segmenter]):
    """Trains a U-Net on every mask that a photograph has, and leaves out those that it lacks."""

    models = (Segmenter,)
    batch_in_one_process = True
    caption = (
        "Photographs, and below them their masks: white where predicted and drawn, red where only "
        "predicted, green where only drawn. These are patients' images."
    )

    def __init__(self, config: SegmenterConfig, data: TrainingData) -> None:
        super().__init__(config, data)
        kinds = _chosen_masks(config, data.train)
        names = [name.removeprefix(PREDICTED) for name in kinds]
        self.model = Segmenter(
            data.size,
            names,
            list(kinds.values()),
            config.width,
            config.depth,
            config.flips,
            config.smoothing,
        )
        if config.threshold:
            self.model.thresholds.fill_(config.threshold)
        zoom = max(1, math.sqrt(config.min_zoom * config.max_zoom))
        stored = min(images.size for images in data.train.sets)
        read_size = min(stored, round(_OVERSAMPLING * zoom * data.size))
        self.val_masks = [_validated_on(name, data.val) for name in kinds]
        self.val = replace(_with_any(data.val, self.val_masks), size=read_size)
        train = replace(_with_any(data.train, list(kinds)), size=read_size)
        self.reader = PatchReader(train, kinds, config, data.size)

    @classmethod
    def check(cls, config: SegmenterConfig, data: TrainingData) -> list[str]:
        kinds = _chosen_masks(config, data.train)
        if config.distractors and set(kinds.values()) != {"vessels"}:
            raise UserError(
                "--distractors paints lesions that are in no mask, so it is only for vessels.\n"
                "Leave it out, or choose only vessels with --masks."
            )
        notes = []
        for name in kinds:
            validated = _validated_on(name, data.val)
            train, val = (
                data.train.has_annotation(name).sum(),
                data.val.has_annotation(validated).sum(),
            )
            notes.append(f"The mask {name} is on {train:,} train and {val:,} val images.")
            if name.startswith(PREDICTED):
                notes.append("It is a model's prediction wherever no mask was drawn.")
            if val and validated.startswith(PREDICTED):
                notes.append("Its validation figures only show agreement with that model.")
            if not val and not config.threshold:
                notes.append(f"With no val image, the threshold of {name} stays at 0.5.")
        if "lesion" in kinds.values() and data.size < _MIN_LESION_SIZE:
            notes.append(
                f"Small lesions are hardly visible at {data.size} px. "
                "For those, ingest with --size 1024."
            )
        return notes

    def not_inherited(self, parent: Model) -> tuple[str, ...]:
        if isinstance(parent, Segmenter) and parent.masks == self.model.masks:
            return ("thresholds",)
        return ("thresholds", "network.head.")

    def make_optimizers(self) -> dict[str, Optimizer]:
        weights = list(self.model.parameters())
        muon = Muon(
            [weight for weight in weights if weight.ndim == 2],
            weight_decay=self.config.weight_decay,
            momentum=0.9,
            like_adamw=True,
        )
        others = [weight for weight in weights if weight.ndim != 2]
        return {"filters": muon, "others": torch.optim.AdamW(others, weight_decay=0, fused=True)}

    def batch(self, sampler: Sampler) -> dict[str, np.ndarray]:
        return self.reader.batch(sampler)

    def step(self, batch: Mapping[str, Tensor], step: Step) -> Losses:
        optimizers = list(self.optimizers.values())
        for optimizer in optimizers:
            set_learning_rate(optimizer, self.config.lr * cosine(step.progress))
        patches, field, targets = self._augmented(batch, step)
        weights = field * batch["drawn"][..., None, None]
        logits = step.once(lambda rows: self.model(patches[rows]))
        terms = step.once(lambda rows: _dice_terms(logits(rows), targets[rows], weights[rows]))
        # Dice is a ratio of sums over the global batch. With those known, each micro-batch and
        # each worker can take its own part of the exact gradient.
        overlap, total = step.mean(terms)
        dice = overlap / total

        def loss_function(rows: slice) -> tuple[Tensor, Losses]:
            own_overlap, own_total = terms(rows)
            dice_part = ((dice * own_total - own_overlap) / total).mean()
            entropy = F.binary_cross_entropy_with_logits(logits(rows), targets[rows], weights[rows])
            logged = {"cross_entropy": entropy, "dice_loss": 1 - dice.mean()}
            return self.config.cross_entropy_weight * entropy + dice_part, logged

        return step.update(optimizers, loss_function)

    def _augmented(self, batch: Mapping[str, Tensor], step: Step) -> tuple[Tensor, Tensor, Tensor]:
        """Patches of the photographs, of their fields of view and of their masks."""
        config, reader = self.config, self.reader
        windows = torch.cat([batch["contrast"].float(), batch["masks"].float()], dim=1)
        pitch = (reader.scale / config.max_zoom, reader.scale / config.min_zoom)
        planes = cut_patches(windows, reader.patch, pitch, step)
        contrast, masks = planes[:, :3], (planes[:, 3:] / 255).clamp(0, 1)
        field, targets = masks[:, :1], masks[:, 1:]
        if config.distractors:
            contrast = add_distractors(contrast, targets.amax(1, keepdim=True), step)
        return vary_camera(contrast, field, config.augmentation, step), field, targets

    def validate(self, model: Segmenter) -> dict[str, float]:
        """Also sets the thresholds of `model`, so that the best model is saved with its own."""
        scores: dict[str, dict[str, float]] = {}
        fixed = self.config.threshold
        model.thresholds.fill_(fixed or 0.5)
        for index, (name, counts) in enumerate(self._validation_counts(model).items()):
            if not counts[1].any():
                continue
            dice = dice_at_each_level(counts)
            level = round(LEVELS * fixed) if fixed else best_level(dice)
            model.thresholds[index] = fixed or level / LEVELS
            scores[name] = {
                "aupr": pooled_ranking(counts)["aupr"],
                "dice": float(dice[level]),
                "threshold": float(model.thresholds[index]),
            }
        if not scores:
            return {}
        means = {key: float(np.mean([s[key] for s in scores.values()])) for key in ("aupr", "dice")}
        return means | {
            f"{key}_{name}": scores[name][key] for name in scores for key in scores[name]
        }

    def _validation_counts(self, model: Segmenter) -> dict[str, np.ndarray]:
        """Each mask's `level_counts`, over an even sample of the val images that have it."""
        rows: set[int] = set()
        for name in self.val_masks:
            having = np.flatnonzero(self.val.has_annotation(name))
            rows.update(having[:: max(1, math.ceil(len(having) / _VALIDATION_COUNT))].tolist())
        zeros = np.zeros((len(model.masks), 2, LEVELS), np.int64)

        def counts_of(row: int) -> np.ndarray:
            counts, (fields,) = zeros.copy(), self.val.masks([row])
            probabilities = model.probabilities(self.val.pictures([row]), fields)
            masks, drawn = read_masks(self.val, self.val_masks, row)
            for index in np.flatnonzero(drawn):
                (levels,) = to_levels(probabilities[:, index], 0.5, fields)
                counts[index] = level_counts(levels, masks[index], fields[0])
            return counts

        totals = sum(self.distributed.map(counts_of, sorted(rows)), zeros)
        return dict(zip(model.masks, totals, strict=True))

    def score(self, measures: Mapping[str, float]) -> float | None:
        return -measures["aupr"] if measures else None

    @classmethod
    def warnings(cls, measures: Mapping[str, float]) -> list[str]:
        return [
            f"The validation Dice of {key.removeprefix('dice_')} is only {value:.2f}."
            for key, value in measures.items()
            if key.startswith("dice_") and value < _MIN_DICE
        ]

    def samples(self, model: Segmenter) -> np.ndarray:
        dataset = self.val if len(self.val) else self.reader.dataset
        (rows,) = dataset.spread(_SAMPLE_COUNT, _SAMPLE_COUNT)
        side = min(model.size, _SAMPLE_SIZE)
        grid = np.zeros((1 + len(model.masks), _SAMPLE_COUNT, side, side, 3), np.uint8)
        for column, row in enumerate(rows):
            pictures = dataset.pictures([row])
            grid[0, column] = resize(pictures[0], side)
            predictions = model.predict(pictures, dataset.masks([row])[0])
            masks, _ = read_masks(dataset, self.val_masks, row)
            for index, (name, kind) in enumerate(model.kinds.items()):
                predicted = resize_mask(as_mask(predictions[name][0]), side, kind)
                drawn = resize_mask(masks[index], side, kind)
                colours = np.stack([predicted, drawn, predicted & drawn], axis=-1)
                grid[1 + index, column] = 255 * colours
        return grid.reshape(-1, side, side, 3)


def _dice_terms(logits: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    """(2, masks): the numerator and denominator of soft Dice (Milletari et al. 2016), per patch."""
    predicted, drawn = logits.sigmoid() * weights, targets * weights
    overlap = 2 * (predicted * drawn).sum((2, 3))
    total = (predicted.square() + drawn.square()).sum((2, 3))
    return torch.stack([overlap.mean(0), total.mean(0)]) + _DICE_SMOOTHING


def dice_at_each_level(counts: np.ndarray) -> np.ndarray:
    """From `level_counts`, the Dice of the masks that are positive from each level."""
    false, true = counts[:, ::-1].cumsum(axis=1)[:, ::-1]
    return np.asarray(2 * true / (true + false + true[0]))


def best_level(dice: np.ndarray) -> int:
    """Of the levels whose Dice is about the highest, the one nearest to a probability of 0.5.

    Dice is flat near its peak, where a few validation images would decide by chance.
    """
    good = 1 + np.flatnonzero(dice[1:] >= dice[1:].max() - _DICE_TOLERANCE)
    return int(good[np.abs(good - LEVELS // 2).argmin()])


def _chosen_masks(config: SegmenterConfig, train: ImageDataset) -> dict[str, MaskKind]:
    """The kind of each mask to learn, by its name."""
    kinds = {
        name: kind for name, kind in train.mask_kinds().items() if train.has_annotation(name).any()
    }
    usual = [
        name
        for name, kind in kinds.items()
        if kind != "field" and not name.startswith((SECOND_OBSERVER, PREDICTED))
    ]
    if not kinds or not (config.masks or usual):
        raise UserError(
            "No train image has a drawn mask to learn.\nIngest with a --dataset recipe that "
            "names the masks, name predicted ones as --masks predicted_vessels, or use "
            "builtin:vessels or builtin:lesions as they are."
        )
    for name in config.masks:
        if name not in kinds:
            raise UserError(f"No train image has the mask {name}. {suggest(name, kinds)}")
        if PREDICTED + name in config.masks:
            raise UserError(
                f"{PREDICTED}{name} includes the drawn masks. Leave {name} out of --masks."
            )
    return {name: kinds[name] for name in config.masks or usual}


def _validated_on(name: str, val: ImageDataset) -> str:
    """Predicted masks validate a model only if no val image has a drawn one."""
    drawn_name = name.removeprefix(PREDICTED)
    return drawn_name if val.has_annotation(drawn_name).any() else name


def _with_any(dataset: ImageDataset, names: Sequence[str]) -> ImageDataset:
    return dataset.subset(np.any([dataset.has_annotation(name) for name in names], axis=0))

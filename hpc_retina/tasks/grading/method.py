"""Training a grader by weighted cross-entropy, on labels or on simulated faults."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.optim import Optimizer

from hpc_retina.metrics.classification import Agreement
from hpc_retina.nn.augmentation import crop_and_rotate, flip
from hpc_retina.nn.dinov2 import PATCH, published_shape
from hpc_retina.nn.schedules import cosine, set_learning_rate
from hpc_retina.store.image_dataset import ImageDataset
from hpc_retina.store.pictures import captioned
from hpc_retina.store.tables import CODES, PREDICTED
from hpc_retina.tasks.grading.config import GraderConfig
from hpc_retina.tasks.grading.faults import class_probabilities, sharpness, simulate_faults
from hpc_retina.tasks.grading.networks import ContrastGrader, Dinov2Grader, Grader, ResNetGrader
from hpc_retina.training.classes import Label, classes_of, describe_classes, of_classes
from hpc_retina.training.data import TrainingData
from hpc_retina.training.devices import to_unit
from hpc_retina.training.method import Method, Model, Sampler
from hpc_retina.training.step import Losses, Step

_BATCH = 16
_VALIDATION_COUNT = 4096
_SIMULATED_VALIDATION_COUNT = 512
_STANDARDISING_COUNT = 128
_SAMPLE_COUNT = 24
_BACKBONE_LR_SCALE = 0.1
_SHARPEST_SHARE = 0.6
"""Faults are simulated on this share of the photographs. The others may be poor already."""


class GraderMethod(Method[GraderConfig, Grader]):
    """Trains a classifier on a label column."""

    models = (Dinov2Grader, ResNetGrader, ContrastGrader)
    caption = "Validation photographs, marked label > prediction. These are patients' images."

    def __init__(self, config: GraderConfig, data: TrainingData) -> None:
        super().__init__(config, data)
        self.datasets: dict[str, ImageDataset] = {}
        self.labels: dict[str, np.ndarray] = {}
        classes, counts = self._choose_images()
        weights = counts.astype(np.float32) ** -config.balance
        self.weights: Tensor
        self.register_buffer(
            "weights", torch.tensor(weights * counts.sum() / (weights @ counts)).float()
        )
        # A model that learns from another's predictions is still scored on the real labels.
        target = "quality" if config.simulate_faults else config.target.removeprefix(PREDICTED)
        self.augments = target != "laterality"  # a mirrored left eye is a right one
        self.caches_features = config.network == "dinov2" and not config.tuned_blocks
        self.batch_in_one_process = self.caches_features
        self._features: dict[tuple[str, int, bool], Tensor] = {}
        if config.network == "resnet":
            self.model = ResNetGrader(data.size, target, classes, config.width, config.blocks)
        elif config.network == "contrast":
            self.model = ContrastGrader(data.size, target, classes, config.width)
        else:
            self.model = self._pretrained_grader(target, classes)

    def _choose_images(self) -> tuple[list[Label], np.ndarray]:
        """Fill `datasets`. Returns the classes, and the number of train images of each."""
        classes = classes_of(self.data.train, self.config.target, "--target")
        for split, images in (("train", self.data.train), ("val", self.data.val)):
            self.datasets[split], self.labels[split] = of_classes(
                images, self.config.target, classes
            )
        return classes, np.bincount(self.labels["train"])

    def _pretrained_grader(self, target: str, classes: Sequence[Label]) -> Dinov2Grader:
        folder, size, train = (
            self.data.pretrained["backbone"],
            self.data.size,
            self.datasets["train"],
        )
        model = Dinov2Grader(size, target, classes, published_shape(folder), round(size / PATCH))
        model.backbone.load_published(folder)
        model.backbone.requires_grad_(False)
        for block in list(model.backbone.blocks)[::-1][: self.config.tuned_blocks]:
            block.requires_grad_(True)
        if not self.data.shapes_only:
            batches = train.spread(_STANDARDISING_COUNT, _BATCH)
            model.standardise([to_unit(train.images(rows)) for rows in batches])
        return model

    @classmethod
    def check(cls, config: GraderConfig, data: TrainingData) -> list[str]:
        if data.pretrained:
            published_shape(data.pretrained["backbone"])
        if config.simulate_faults:
            return [
                f"Faults are simulated on the sharpest {_SHARPEST_SHARE:.0%}. No label is read."
            ]
        notes = [describe_classes(data.train, config.target, "--target")]
        if config.target.startswith(PREDICTED):
            notes.append(
                "These labels are another model's predictions, so validation measures only the "
                "agreement with that model."
            )
        return notes

    def not_inherited(self, parent: Model) -> tuple[str, ...]:
        same_task = all(parent.spec[key] == self.model.spec[key] for key in ("target", "classes"))
        return () if same_task else ("head.",)

    def make_optimizers(self) -> dict[str, Optimizer]:
        trained = {name: p for name, p in self.model.named_parameters() if p.requires_grad}
        groups = [
            {
                "params": [
                    parameter
                    for name, parameter in trained.items()
                    if (name.startswith("backbone."), parameter.ndim > 1) == (pretrained, matrix)
                ],
                "scale": _BACKBONE_LR_SCALE if pretrained else 1,
                "weight_decay": self.config.weight_decay if matrix else 0.0,
            }
            for pretrained in (False, True)
            for matrix in (False, True)
        ]
        return {"grader": torch.optim.AdamW(groups, fused=True)}

    def batch(self, sampler: Sampler) -> dict[str, np.ndarray]:
        rows = sampler.rows(len(self.datasets["train"]))
        labels = {"labels": self.labels["train"][rows]}
        if not self.caches_features:
            return {"images": self.datasets["train"].images(rows), **labels}
        mirrored = [self.augments and rng.random() < 0.5 for rng in sampler.rngs()]
        return {"features": self._cached_features("train", rows, mirrored).numpy(), **labels}

    def step(self, batch: Mapping[str, Tensor], step: Step) -> Losses:
        config, model = self.config, self.model
        set_learning_rate(self.optimizers["grader"], config.lr * cosine(step.progress))
        inputs = batch["features"] if self.caches_features else to_unit(batch["images"])
        if self.augments and not self.caches_features:
            inputs = crop_and_rotate(flip(inputs, step), step)
        dropout = (step.uniform(model.head.in_features) >= config.dropout) / (1 - config.dropout)

        def objective(rows: slice) -> tuple[Tensor, Losses]:
            features = inputs[rows] if self.caches_features else model.features(inputs[rows])
            loss = self._loss(model.head(features * dropout[rows]), batch["labels"][rows])
            return loss, {"loss": loss}

        return step.update(self.optimizers["grader"], objective)

    def _loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(logits, labels, self.weights, reduction="none").mean()

    @torch.no_grad()
    def _cached_features(self, split: str, rows: np.ndarray, mirrored: Sequence[bool]) -> Tensor:
        """On the CPU. Each image's are computed alone, so that their rounding needs no batch."""
        keys = [(split, *view) for view in zip(rows.tolist(), mirrored, strict=True)]
        for key in (key for key in keys if key not in self._features):
            image = to_unit(self.datasets[split].images([key[1]]), self.model.device)
            with self.model.inference_precision().applied():
                features = self.model.features(image.flip(3) if key[2] else image)
            self._features[key] = features[0].bfloat16().cpu()
        return torch.stack([self._features[key] for key in keys]).float()

    def _row_batches(self, split: str, count: int) -> list[np.ndarray]:
        return self.datasets[split].spread(count, _BATCH)

    def _examples(self, split: str, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """uint8 (N, 3, S, S) images and their labels, the same at each validation."""
        return self.datasets[split].images(rows), self.labels[split][rows]

    def _predict(self, model: Grader, split: str, rows: np.ndarray) -> tuple[Tensor, np.ndarray]:
        """The logits and the labels of those examples."""
        if self.caches_features:
            features = self._cached_features(split, rows, [False] * len(rows))
            return model.head(features.to(model.device)), self.labels[split][rows]
        images, labels = self._examples(split, rows)
        return model.forward(to_unit(images, model.device)), labels

    def validate(self, model: Grader) -> dict[str, float]:
        if not (batches := self._row_batches("val", _VALIDATION_COUNT)):
            return {}

        def logits_and_labels(rows: np.ndarray) -> np.ndarray:
            logits, labels = self._predict(model, "val", rows)
            return np.column_stack([logits.cpu().numpy(), labels])

        results = np.concatenate(self.distributed.map(logits_and_labels, batches))
        logits = torch.as_tensor(results[:, :-1], dtype=torch.float32, device=model.device)
        labels = results[:, -1].astype(np.int64)
        named = [model.classes[label] for label in labels]
        agreement = Agreement(named, logits.softmax(dim=1).cpu().numpy(), model.classes)
        return {
            "loss": self._loss(logits, torch.as_tensor(labels, device=model.device)).item(),
            **agreement.scores(np.ones(len(labels))),
            "classes_predicted": len(logits.argmax(dim=1).unique()),
        }

    def score(self, measures: Mapping[str, float]) -> float | None:
        return measures.get("loss")

    @classmethod
    def warnings(cls, measures: Mapping[str, float]) -> list[str]:
        if measures.get("classes_predicted") != 1 or measures.get("accuracy") == 1:
            return []
        return [
            "The grader predicts a single class for every validation image, so its accuracy is "
            "only that class's share. Train for longer, raise --balance, or add labels."
        ]

    def samples(self, model: Grader) -> np.ndarray:
        split, names = "val" if len(self.datasets["val"]) else "train", model.class_names
        rows = np.concatenate(self._row_batches(split, _SAMPLE_COUNT))
        logits, labels = self._predict(model, split, rows)
        pictures = self._examples(split, rows)[0].transpose(0, 2, 3, 1)
        marks = zip(pictures, labels, logits.argmax(dim=1).tolist(), strict=True)
        return np.stack([captioned(picture, f"{names[a]} > {names[b]}") for picture, a, b in marks])


class SimulatedFaultsMethod(GraderMethod):
    """Trains a quality grader without labels: a simulated fault's severity is the label."""

    caption = "Validation photographs with simulated faults, marked severity > prediction."

    def __init__(self, config: GraderConfig, data: TrainingData) -> None:
        super().__init__(config, data)
        self.augments = self.caches_features = self.batch_in_one_process = False

    def _choose_images(self) -> tuple[list[Label], np.ndarray]:
        self.datasets = {"train": self.data.train, "val": self.data.val}
        if not self.data.shapes_only:
            self.datasets = {split: _sharpest(images) for split, images in self.datasets.items()}
        classes: list[Label] = list(range(len(CODES["quality"])))
        return classes, np.ones(len(classes))

    def batch(self, sampler: Sampler) -> dict[str, np.ndarray]:
        train = self.datasets["train"]
        rows = sampler.rows(len(train))
        images, severities = simulate_faults(train.images(rows), train.masks(rows), sampler.rngs())
        return {"images": images, "labels": class_probabilities(severities)}

    def _row_batches(self, split: str, count: int) -> list[np.ndarray]:
        """Example n is photograph n modulo their number, with faults of its own."""
        count = min(count, _SIMULATED_VALIDATION_COUNT) if len(self.datasets[split]) else 0
        return [np.arange(start, min(start + _BATCH, count)) for start in range(0, count, _BATCH)]

    def _examples(self, split: str, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        images, rngs = self.datasets[split], list(map(np.random.default_rng, rows))
        rows = rows % len(images)
        degraded, severities = simulate_faults(images.images(rows), images.masks(rows), rngs)
        return degraded, class_probabilities(severities).argmax(axis=1)


def _sharpest(images: ImageDataset) -> ImageDataset:
    if not (batches := images.spread(len(images), _BATCH)):
        return images
    scores = np.concatenate([sharpness(images.images(r), images.masks(r)) for r in batches])
    return images.subset(scores >= np.quantile(scores, 1 - _SHARPEST_SHARE))

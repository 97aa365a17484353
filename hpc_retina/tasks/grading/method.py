"""Training a grader by weighted cross-entropy."""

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
from hpc_retina.store.tables import class_name
from hpc_retina.tasks.grading.config import GraderConfig
from hpc_retina.tasks.grading.networks import Dinov2Grader, Grader, ResNetGrader
from hpc_retina.training.classes import Label, classes_of, describe_classes, of_classes
from hpc_retina.training.data import TrainingData
from hpc_retina.training.devices import to_unit
from hpc_retina.training.method import Method, Model, Sampler
from hpc_retina.training.step import Losses, Step

_VALIDATION_COUNT, _BATCH = 4096, 16
_STANDARDISING_COUNT = 128
_BACKBONE_RATE = 0.1
_SAMPLE_COUNT = 24


class GraderMethod(Method[GraderConfig, Grader]):
    models = (Dinov2Grader, ResNetGrader)
    caption = "Validation photographs, marked label > prediction. These are patients' images."

    def __init__(self, config: GraderConfig, data: TrainingData) -> None:
        super().__init__(config, data)
        classes = classes_of(data.train, config.target, "--target")
        self.pools: dict[str, ImageDataset] = {}
        self.labels: dict[str, np.ndarray] = {}
        for name, pool in (("train", data.train), ("val", data.val)):
            self.pools[name], self.labels[name] = of_classes(pool, config.target, classes)
        counts = np.bincount(self.labels["train"]).astype(np.float32)
        weights = counts**-config.balance
        self.weights: Tensor
        self.register_buffer("weights", torch.tensor(weights * counts.sum() / (weights @ counts)))
        self.frozen = config.network == "dinov2" and not config.tuned_blocks
        self.turning = config.target != "laterality"  # a mirrored left eye is a right one
        self._features: dict[tuple[str, int, bool], Tensor] = {}
        if config.network == "resnet":
            self.model = ResNetGrader(
                data.size, config.target, classes, config.width, config.blocks
            )
        else:
            self.model = self._on_dinov2(classes)

    def _on_dinov2(self, classes: Sequence[Label]) -> Dinov2Grader:
        folder, size, train = self.data.pretrained["backbone"], self.data.size, self.pools["train"]
        grid = round(size / PATCH)
        model = Dinov2Grader(size, self.config.target, classes, published_shape(folder), grid)
        model.backbone.load_published(folder)
        model.backbone.requires_grad_(False)
        for block in list(model.backbone.blocks)[::-1][: self.config.tuned_blocks]:
            block.requires_grad_(True)
        batches = train.spread(_STANDARDISING_COUNT, _BATCH)
        model.standardise([to_unit(train.images(rows)) for rows in batches])
        return model

    @classmethod
    def check(cls, config: GraderConfig, data: TrainingData) -> list[str]:
        if data.pretrained:
            published_shape(data.pretrained["backbone"])
        return [describe_classes(data.train, config.target, "--target")]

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
                "scale": _BACKBONE_RATE if pretrained else 1,
                "weight_decay": self.config.weight_decay * matrix,
            }
            for pretrained in (False, True)
            for matrix in (False, True)
        ]
        return {"grader": torch.optim.AdamW(groups, fused=True)}

    def batch(self, sampler: Sampler) -> dict[str, np.ndarray]:
        rows = sampler.rows(len(self.pools["train"]))
        labels = {"labels": self.labels["train"][rows]}
        if not self.frozen:
            return {"images": self.pools["train"].images(rows), **labels}
        mirrored = [self.turning and rng.random() < 0.5 for rng in sampler.rngs()]
        return {"features": self._remembered("train", rows, mirrored).numpy(), **labels}

    def step(self, batch: Mapping[str, Tensor], step: Step) -> Losses:
        config, model = self.config, self.model
        set_learning_rate(self.optimizers["grader"], config.lr * cosine(step.progress))
        inputs = batch["features"] if self.frozen else to_unit(batch["images"])
        if self.turning and not self.frozen:
            inputs = crop_and_rotate(flip(inputs, step), step)
        kept = (step.uniform(model.head.in_features) >= config.dropout) / (1 - config.dropout)

        def objective(rows: slice) -> tuple[Tensor, Losses]:
            features = inputs[rows] if self.frozen else model.features(inputs[rows])
            loss = self._loss(model.head(features * kept[rows]), batch["labels"][rows])
            return loss, {"loss": loss}

        return step.update(self.optimizers["grader"], objective)

    def _loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(logits, labels, self.weights, reduction="none").mean()

    @torch.no_grad()
    def _remembered(self, split: str, rows: np.ndarray, mirrored: Sequence[bool]) -> Tensor:
        """On the CPU. Each is computed alone, so that its rounding depends on no batch."""
        keys = [(split, *view) for view in zip(rows.tolist(), mirrored, strict=True)]
        for key in (key for key in keys if key not in self._features):
            image = to_unit(self.pools[split].images([key[1]]), self.model.device)
            features = self.model.features(image.flip(3) if key[2] else image)
            self._features[key] = features[0].bfloat16().cpu()
        return torch.stack([self._features[key] for key in keys]).float()

    def _logits(self, model: Grader, split: str, rows: np.ndarray) -> Tensor:
        if self.frozen:
            features = self._remembered(split, rows, [False] * len(rows))
            logits: Tensor = model.head(features.to(model.device))
            return logits
        return model.forward(to_unit(self.pools[split].images(rows), model.device))

    def validate(self, model: Grader) -> dict[str, float]:
        if not (batches := self.pools["val"].spread(_VALIDATION_COUNT, _BATCH)):
            return {}
        logits = torch.cat([self._logits(model, "val", rows) for rows in batches])
        labels = self.labels["val"][np.concatenate(batches)]
        named = [model.classes[label] for label in labels]
        agreement = Agreement(named, logits.softmax(dim=1).cpu().numpy(), model.classes)
        loss = self._loss(logits, torch.as_tensor(labels, device=model.device))
        return {"loss": loss.item(), **agreement.scores(np.ones(len(labels)))}

    def score(self, measures: Mapping[str, float]) -> float | None:
        return measures.get("loss")

    def samples(self, model: Grader) -> np.ndarray:
        split = "val" if len(self.pools["val"]) else "train"
        (rows,) = self.pools[split].spread(_SAMPLE_COUNT, _SAMPLE_COUNT)
        names = [class_name(model.target, label) for label in model.classes]
        guesses = self._logits(model, split, rows).argmax(dim=1).tolist()
        pictures = self.pools[split].pictures(rows)
        marks = zip(pictures, self.labels[split][rows], guesses, strict=True)
        return np.stack([captioned(picture, f"{names[a]} > {names[b]}") for picture, a, b in marks])

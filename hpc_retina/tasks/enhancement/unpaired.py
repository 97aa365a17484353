"""What all enhancers share in training: their batches, their validation and their samples."""

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
import torch
from torch import Tensor

from hpc_retina.metrics.fidelity import psnr, ssim
from hpc_retina.nn.augmentation import crop_and_rotate, flip
from hpc_retina.nn.schedules import cosine, step_down
from hpc_retina.store.image_dataset import ImageDataset
from hpc_retina.tasks.enhancement.config import (
    MAX_FALSE_SPOT_SHARE,
    MEAN_GAIN_PASSTHROUGH_DB,
    PASSTHROUGH_DB,
    WANTED_GAIN_DB,
    EnhancerConfig,
)
from hpc_retina.tasks.enhancement.degradation import KINDS
from hpc_retina.tasks.enhancement.inference import enhance_batch
from hpc_retina.tasks.enhancement.networks import Enhancer
from hpc_retina.tasks.enhancement.pairing import Pairing, select
from hpc_retina.tasks.enhancement.spots import MIN_SPOT_AREA, new_spots, redder_places, spot_area
from hpc_retina.training.data import TrainingData
from hpc_retina.training.devices import to_pictures, to_unit
from hpc_retina.training.distributed import DistributedContext
from hpc_retina.training.method import Method, Sampler
from hpc_retina.training.step import Step

_VALIDATION_BATCH = 4
_PASSTHROUGH_CAP_DB = 50  # so that a few untouched images cannot hide changes to the rest
_METRIC_PREFIXES = {"standard": "", "cataract": "unseen_", "blink": "blink_", "dim": "dim_"}
_SPOT_SHARES = ("false_red_spots", "false_bright_spots", "dim_redder_than_clean")
_SCHEDULES: Mapping[str, Callable[[float], float]] = {
    "cosine": cosine,
    "step": step_down,
    "linear": lambda progress: min(1.0, 2.02 - 2 * progress),
}


class UnpairedMethod(Method[EnhancerConfig, Enhancer]):
    """A method that learns from poor and good photographs, which need not show the same eyes."""

    caption = (
        "Poor photographs, each above its enhanced version. The last two rows are good ones, "
        "which should not change. These are patients' images."
    )

    def __init__(self, config: EnhancerConfig, data: TrainingData) -> None:
        super().__init__(config, data)
        self.pairing = Pairing(config, data.train)

    @classmethod
    def check(cls, config: EnhancerConfig, data: TrainingData) -> list[str]:
        notes = Pairing(config, data.train).notes()
        if len(data.val) and not len(select(data.val, config.target)):
            notes.append("No val image matches the target, so the last model is kept.")
        return notes

    def batch(self, sampler: Sampler) -> dict[str, np.ndarray]:
        sources, targets = self.pairing.rows(sampler)
        return {
            "sources": self.pairing.sources.images(sources),
            "sources_mask": self.pairing.sources.masks(sources),
            "targets": self.pairing.targets.images(targets),
            "targets_mask": self.pairing.targets.masks(targets),
        }

    def decay(self, step: Step) -> float:
        """The learning-rate schedule's factor for this step."""
        return _SCHEDULES[self.config.schedule](step.progress)

    def augmented(
        self, batch: Mapping[str, Tensor], side: str, step: Step
    ) -> tuple[Tensor, Tensor]:
        """The batch's "sources" or "targets" in [0, 1] after `--augment`, and their masks."""
        planes = torch.cat([batch[side], batch[f"{side}_mask"]], dim=1).contiguous()
        if self.config.augment != "none":
            planes = flip(planes, step)
        planes = planes.float()
        if self.config.augment == "full":
            planes = crop_and_rotate(planes, step)
        mask = planes[:, 3:].round()
        return planes[:, :3] * (mask / 255), mask

    def validate(self, model: Enhancer) -> dict[str, float]:
        good = select(self.data.val, self.config.target)
        count = self.config.validation_images
        return validation_metrics(partial(enhance_batch, model), good, count, self.distributed)

    def score(self, measures: Mapping[str, float]) -> float | None:
        if not measures:
            return None
        shortfall = max(0.0, self.config.least_passthrough_db - measures["passthrough_db"])
        return shortfall - (measures["gain_db"] + measures["unseen_gain_db"]) / 2

    def samples(self, model: Enhancer) -> np.ndarray:
        rows = []
        source, target = self.config.source, self.config.target
        for where, first in ((source, 0), (source, 8), (target, 0)):
            dataset = select(self.data.val, where) or select(self.data.train, where)
            images, mask = _read(dataset, np.arange(first, first + 8) % len(dataset), model.device)
            rows += [images, enhance_batch(model, images, mask)]
        return to_pictures(torch.cat(rows))


def validation_metrics(
    enhance: Callable[[Tensor, Tensor], Tensor],
    good: ImageDataset,
    count: int,
    distributed: DistributedContext,
) -> dict[str, float]:
    """The gains on degraded good photographs, their false spots, and the search's objectives."""

    def score_rows(rows: np.ndarray) -> np.ndarray:
        ids = list(good.table["id"].iloc[rows])
        scores = _scores(enhance, *_read(good, rows, distributed.device), ids)
        columns = [values.float().cpu().numpy() for values in scores.values()]
        return np.asarray(np.rec.fromarrays(columns, [(name, np.float32) for name in scores]))

    if not (batches := distributed.map(score_rows, good.spread(count, _VALIDATION_BATCH))):
        return {}
    table = np.concatenate(batches)
    means = {name: float(table[name].mean()) for name in table.dtype.names or ()}
    return means | _objectives(means)


def _scores(
    enhance: Callable[[Tensor, Tensor], Tensor], clean: Tensor, mask: Tensor, ids: list[str]
) -> dict[str, Tensor]:
    """Each validation measure of some good photographs, as (N,)."""
    passthrough = psnr(enhance(clean, mask), clean, mask).clamp_max(_PASSTHROUGH_CAP_DB)
    scores = {"passthrough_db": passthrough}
    for name, prefix in _METRIC_PREFIXES.items():
        kind = KINDS[name]
        degraded = (kind(clean, mask, kind.seeded(ids, 0, clean.device)) * 255).round() / 255
        enhanced = enhance(degraded, mask)
        for metric, measure in (("gain_db", psnr), ("ssim_gain", ssim)):
            gain = measure(enhanced, clean, mask) - measure(degraded, clean, mask)
            scores[prefix + metric] = gain
        for colour, spots in new_spots(enhanced, [clean, degraded], mask).items():
            share = (spot_area(spots) >= MIN_SPOT_AREA) / len(_METRIC_PREFIXES)
            scores[f"false_{colour}_spots"] = scores.get(f"false_{colour}_spots", 0) + share
        if name == "dim":
            before, after = (
                spot_area(redder_places(images, clean, mask)) >= MIN_SPOT_AREA
                for images in (degraded, enhanced)
            )
            scores["dim_redder_than_clean"] = after & ~before
    return scores


def _objectives(metrics: Mapping[str, float]) -> dict[str, float]:
    """What a search can raise. Doing nothing scores 0."""
    held_out_db, held_out_ssim = (
        (metrics[f"unseen_{name}"] + metrics[f"blink_{name}"]) / 2
        for name in ("gain_db", "ssim_gain")
    )
    weakest = min(
        metrics[f"{_METRIC_PREFIXES[kind]}gain_db"] / wanted
        for kind, wanted in WANTED_GAIN_DB.items()
    )
    spot_share = max(metrics[name] for name in _SPOT_SHARES)
    passthrough_db = metrics["passthrough_db"]
    harm = max(PASSTHROUGH_DB - passthrough_db, spot_share - MAX_FALSE_SPOT_SHARE)
    return {
        "held_out_gain_db": held_out_db,
        "weakest_restoration": _unless_harmful(weakest, harm),
        "restoration_db": _unless_harmful(held_out_db, MEAN_GAIN_PASSTHROUGH_DB - passthrough_db),
        "restoration_ssim": _unless_harmful(
            held_out_ssim, MEAN_GAIN_PASSTHROUGH_DB - passthrough_db
        ),
    }


def _unless_harmful(gain: float, harm: float) -> float:
    """With any harm, the score is below that of doing nothing, whatever the gain."""
    return gain if harm <= 0 else min(gain, 0) - harm


def _read(dataset: ImageDataset, rows: np.ndarray, device: torch.device) -> tuple[Tensor, Tensor]:
    images = to_unit(dataset.images(rows), device)
    mask = torch.as_tensor(dataset.masks(rows)).to(images)
    return images * mask, mask

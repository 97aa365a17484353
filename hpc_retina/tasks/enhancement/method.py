"""Training the enhancer: a Wasserstein critic against the cost of transport (Zhu et al. 2023)."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from hpc_retina.metrics.fidelity import psnr, ssim
from hpc_retina.nn.augmentation import crop_and_rotate, flip
from hpc_retina.nn.schedules import cosine, set_learning_rate, step_down
from hpc_retina.store.image_dataset import ImageDataset
from hpc_retina.tasks.enhancement.config import PASSTHROUGH_DB, EnhancerConfig
from hpc_retina.tasks.enhancement.degradation import KINDS
from hpc_retina.tasks.enhancement.losses import (
    TRANSPORT_COSTS,
    colour_shift,
    gradient_penalty,
    restoration_error,
    vessel_shortfall,
)
from hpc_retina.tasks.enhancement.networks import (
    Critic,
    Enhancer,
    RelightingEnhancer,
    ResidualEnhancer,
)
from hpc_retina.tasks.enhancement.pairing import Pairing, select
from hpc_retina.tasks.enhancement.random_degradation import random_degradation
from hpc_retina.training.data import TrainingData
from hpc_retina.training.devices import frozen, to_pictures, to_unit
from hpc_retina.training.method import Method, Sampler
from hpc_retina.training.step import Losses, Step

_VALIDATION_COUNT, _VALIDATION_BATCH = 256, 8
_PASSTHROUGH_CAP_DB = 50  # so that a few untouched images cannot hide changes to the rest
_SLIGHT_FAULT = 0.03
_VALIDATION_KINDS = {"": "standard", "unseen_": "cataract", "blink_": "blink"}


class EnhancerMethod(Method[EnhancerConfig, Enhancer]):
    models = (RelightingEnhancer, ResidualEnhancer)
    caption = (
        "Poor photographs, each above its enhanced version; in the last two rows, good ones, "
        "which should not change. These are patients' images."
    )

    def __init__(self, config: EnhancerConfig, data: TrainingData) -> None:
        super().__init__(config, data)
        self.pairing = Pairing(config, data.train)
        shape = config.widths, config.depth, config.attention
        if config.generator == "residual":
            self.model = ResidualEnhancer(data.size, *shape)
        else:
            self.model = RelightingEnhancer(data.size, *shape, config.view, config.knots)
        self.critic = Critic(data.size, config.critic_widths)

    @classmethod
    def check(cls, config: EnhancerConfig, data: TrainingData) -> list[str]:
        notes = Pairing(config, data.train).notes()
        if len(data.val) and not len(select(data.val, config.target)):
            notes.append("No val image matches the target, so the last model is kept.")
        return notes

    def make_optimizers(self) -> dict[str, Optimizer]:
        adam = self.config.optimizer == "adam"
        make = partial(torch.optim.Adam, fused=True) if adam else torch.optim.RMSprop
        momenta = [{"betas": (beta, 0.99)} if adam else {} for beta in (0.9, 0.5)]
        return {
            "generator": make([{"params": self.model.parameters(), **momenta[0]}]),
            "critic": make([{"params": self.critic.parameters(), **momenta[1]}]),
        }

    def batch(self, sampler: Sampler) -> dict[str, np.ndarray]:
        sources, targets = self.pairing.rows(sampler)
        return {
            "sources": self.pairing.sources.images(sources),
            "sources_mask": self.pairing.sources.masks(sources),
            "targets": self.pairing.targets.images(targets),
            "targets_mask": self.pairing.targets.masks(targets),
        }

    def step(self, batch: Mapping[str, Tensor], step: Step) -> Losses:
        config = self.config
        decay = (cosine if config.schedule == "cosine" else step_down)(step.progress)
        set_learning_rate(self.optimizers["generator"], config.generator_lr * decay)
        set_learning_rate(self.optimizers["critic"], config.critic_lr * decay)
        poor, poor_mask = self._augmented(batch, "sources", step)
        good, good_mask = self._augmented(batch, "targets", step)
        mix = step.uniform(1, 1, 1)
        spoilt = (
            random_degradation(good, good_mask, config.standard_share, step)
            if config.paired_weight
            else good
        )
        enhance = step.once(lambda rows: self.model(poor[rows], poor_mask[rows]))

        def discriminator_loss(rows: slice) -> tuple[Tensor, Losses]:
            return self._critic_loss(good[rows], enhance(rows).detach(), mix[rows])

        def enhancing(rows: slice) -> tuple[Tensor, Losses]:
            moving, moves = self._transport_loss(enhance(rows), poor[rows], poor_mask[rows])
            keeping, keeps = self._fidelity_loss(good[rows], spoilt[rows], good_mask[rows])
            return moving + keeping, moves | keeps

        terms = step.update(self.optimizers["critic"], discriminator_loss)
        return terms | step.update(self.optimizers["generator"], enhancing)

    def _critic_loss(self, good: Tensor, enhanced: Tensor, mix: Tensor) -> tuple[Tensor, Losses]:
        good_score, enhanced_score = self.critic(torch.cat([good, enhanced])).chunk(2)
        gap = (good_score - enhanced_score).mean()
        penalty = gradient_penalty(self.critic, good, enhanced, mix).mean()
        return self.config.penalty_weight * penalty - gap, {"critic_gap": gap, "penalty": penalty}

    def _transport_loss(
        self, enhanced: Tensor, poor: Tensor, mask: Tensor
    ) -> tuple[Tensor, Losses]:
        config = self.config
        terms = {"transport": TRANSPORT_COSTS[config.transport_cost](enhanced, poor).mean()}
        with frozen(self.critic):
            loss = config.transport_weight * terms["transport"] - self.critic(enhanced).mean()
        if config.colour_weight:
            terms["colour"] = colour_shift(enhanced, poor, mask).mean()
            loss = loss + config.colour_weight * terms["colour"]
        return loss, terms

    def _fidelity_loss(self, good: Tensor, spoilt: Tensor, mask: Tensor) -> tuple[Tensor, Losses]:
        """Good photographs should pass unchanged, and come back from being spoilt."""
        config, loss, terms = self.config, good.new_zeros(()), Losses()
        error = partial(restoration_error, originals=good, detail_weight=config.detail_weight)
        if config.identity_weight:
            terms["identity"] = error(self.model(good, mask)).mean()
            loss = loss + config.identity_weight * terms["identity"]
        if config.paired_weight:
            restored = self.model(spoilt, mask)
            # As a share of the fault, or heavy faults would pay for harm to slight ones.
            terms["paired"] = (error(restored) / (error(spoilt) + _SLIGHT_FAULT)).mean()
            terms["vessels"] = vessel_shortfall(restored, good, mask).mean()
            paired = terms["paired"] + config.vessel_weight * terms["vessels"]
            loss = loss + config.paired_weight * paired
        return loss, terms

    def _augmented(
        self, batch: Mapping[str, Tensor], side: str, step: Step
    ) -> tuple[Tensor, Tensor]:
        planes = torch.cat([to_unit(batch[side]), batch[f"{side}_mask"].float()], dim=1)
        if self.config.augment != "none":
            planes = flip(planes, step)
        if self.config.augment == "full":
            planes = crop_and_rotate(planes, step)
        mask = (planes[:, 3:] > 0.5).float()
        return planes[:, :3] * mask, mask

    def validate(self, model: Enhancer) -> dict[str, float]:
        """Gains on degraded good photographs, and how little the undegraded ones change."""
        scores = defaultdict(list)
        for good, mask, ids in _batches(select(self.data.val, self.config.target), model.device):
            passthrough = psnr(model(good, mask), good, mask).clamp_max(_PASSTHROUGH_CAP_DB)
            scores["passthrough_db"].append(passthrough)
            for prefix, kind_name in _VALIDATION_KINDS.items():
                kind = KINDS[kind_name]
                degraded = kind(good, mask, kind.seeded(ids, 0, model.device))
                degraded = (degraded * 255).round() / 255
                enhanced = model(degraded, mask)
                for name, measure in (("gain_db", psnr), ("ssim_gain", ssim)):
                    gain = measure(enhanced, good, mask) - measure(degraded, good, mask)
                    scores[prefix + name].append(gain)
        means = {name: torch.cat(values).mean().item() for name, values in scores.items()}
        return means | _restoration(means) if means else {}

    def score(self, measures: Mapping[str, float]) -> float | None:
        if not measures:
            return None
        shortfall = max(0.0, self.config.least_passthrough_db - measures["passthrough_db"])
        return shortfall - (measures["gain_db"] + measures["unseen_gain_db"]) / 2

    def samples(self, model: Enhancer) -> np.ndarray:
        rows = []
        for where, first in (
            (self.config.source, 0),
            (self.config.source, 8),
            (self.config.target, 0),
        ):
            pool = select(self.data.val, where) or select(self.data.train, where)
            chosen = np.arange(first, first + 8) % len(pool)
            images = to_unit(pool.images(chosen), model.device)
            rows += [images, model(images, torch.as_tensor(pool.masks(chosen)).to(images))]
        return to_pictures(torch.cat(rows))


def _restoration(measures: Mapping[str, float]) -> dict[str, float]:
    """What a search raises: the gain under the two degradations that training never uses.

    An identity map scores 0, and invented detail only adds error. A model that alters good
    photographs scores below 0 whatever its gain.
    """
    decibels, similarity = (
        (measures[f"unseen_{name}"] + measures[f"blink_{name}"]) / 2
        for name in ("gain_db", "ssim_gain")
    )
    shortfall = PASSTHROUGH_DB - measures["passthrough_db"]

    def guarded(gain: float) -> float:
        return gain if shortfall <= 0 else min(gain, 0) - shortfall

    return {
        "held_out_gain_db": decibels,
        "restoration_db": guarded(decibels),
        "restoration_ssim": guarded(similarity),
    }


def _batches(
    pool: ImageDataset, device: torch.device
) -> Iterator[tuple[Tensor, Tensor, list[str]]]:
    for rows in pool.spread(_VALIDATION_COUNT, _VALIDATION_BATCH):
        images = to_unit(pool.images(rows), device)
        mask = torch.as_tensor(pool.masks(rows)).to(images)
        yield images * mask, mask, list(pool.table["id"].iloc[rows])

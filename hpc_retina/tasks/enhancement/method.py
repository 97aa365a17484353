"""Training an optimal-transport enhancer (Zhu et al. 2023).

A Wasserstein critic pulls poor photographs towards good ones, and a transport cost holds them near
their input. Our presets also restore good photographs that are degraded on the fly.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from hpc_retina.nn.augmentation import flip
from hpc_retina.nn.filters import shrink_field
from hpc_retina.nn.muon import Muon
from hpc_retina.nn.schedules import set_learning_rate
from hpc_retina.tasks.enhancement.config import DEFAULT_SIZE, EnhancerConfig
from hpc_retina.tasks.enhancement.losses import (
    TRANSPORT_COSTS,
    added_redness,
    colour_shift,
    critic_view,
    gradient_penalty,
    restoration_error,
    vessel_shortfall,
)
from hpc_retina.tasks.enhancement.networks import Critic, ResidualEnhancer
from hpc_retina.tasks.enhancement.random_degradation import jitter_colour, random_degradation
from hpc_retina.tasks.enhancement.relighting import RelightingEnhancer, RestoringEnhancer
from hpc_retina.tasks.enhancement.unpaired import UnpairedMethod
from hpc_retina.training.data import TrainingData
from hpc_retina.training.devices import frozen
from hpc_retina.training.step import Losses, Step

_SMALL_ERROR = 0.01
"""Errors well below this gain little from becoming smaller."""
_SLIGHT_FAULT = 0.03
_MUON_LR_FACTOR = 5


class EnhancerMethod(UnpairedMethod):
    """Trains a generator against a Wasserstein critic with a gradient penalty (WGAN-GP)."""

    models = (RestoringEnhancer, RelightingEnhancer, ResidualEnhancer)

    def __init__(self, config: EnhancerConfig, data: TrainingData) -> None:
        super().__init__(config, data)
        shape = data.size, config.widths, config.depth
        self.loss_size = data.size
        """The size at which the critic and the losses see photographs."""
        if config.generator == "restoring":
            self.model = RestoringEnhancer(*shape, config.view, config.knots)
            self.loss_size = self.model.light_size
        elif config.generator == "relighting":
            self.model = RelightingEnhancer(*shape, config.attention, config.view, config.knots)
        else:
            self.model = ResidualEnhancer(*shape, config.attention)
        self.critic = Critic(self.loss_size, config.critic_widths)

    @classmethod
    def select_data(
        cls, config: EnhancerConfig, sets: Sequence[Any]
    ) -> tuple[TrainingData, list[str]]:
        if config.generator == "restoring" and config.size is None:
            size = min(DEFAULT_SIZE, *(images.size for images in sets))
            config = config.model_copy(update={"size": size})
        return super().select_data(config, sets)

    def make_optimizers(self) -> dict[str, Optimizer]:
        optimizers = {"critic": self._optimizer(list(self.critic.parameters()), adam_beta1=0.5)}
        weights = list(self.model.parameters())
        if self.config.optimizer == "muon":
            matrices = {"params": [w for w in weights if w.ndim == 2], "scale": _MUON_LR_FACTOR}
            optimizers["generator_matrices"] = Muon([matrices], weight_decay=0.01, momentum=0.9)
            weights = [weight for weight in weights if weight.ndim != 2]
        optimizers["generator"] = self._optimizer(weights, adam_beta1=0.9)
        return optimizers

    def _optimizer(self, weights: list[nn.Parameter], adam_beta1: float) -> Optimizer:
        if self.config.optimizer == "rmsprop":
            return torch.optim.RMSprop(weights)
        return torch.optim.Adam(weights, betas=(adam_beta1, 0.99), fused=True)

    def step(self, batch: Mapping[str, Tensor], step: Step) -> Losses:
        config = self.config
        for name, optimizer in self.optimizers.items():
            lr = config.critic_lr if name == "critic" else config.generator_lr
            set_learning_rate(optimizer, lr * self.decay(step))
        poor, poor_mask = shrink_field(*self.augmented(batch, "sources", step), self.loss_size)
        good, good_mask = shrink_field(*self.augmented(batch, "targets", step), self.loss_size)
        mix = step.uniform(1, 1, 1)
        jittered = jitter_colour(good, config.colour_jitter, step)
        degraded, clean, clean_mask = self._degraded_copies(good, good_mask, step)
        copies = len(clean) // len(good)

        def enhance_rows(rows: slice) -> Sequence[Tensor]:
            """The enhanced poor, good and degraded photographs."""
            copy_rows = slice(rows.start * copies, rows.stop * copies)
            good_rows = rows if config.identity_weight else slice(0)
            parts = [poor[rows], jittered[good_rows], degraded[copy_rows]]
            masks = [poor_mask[rows], good_mask[good_rows], clean_mask[copy_rows]]
            enhanced = self._enhance(torch.cat(parts), torch.cat(masks))
            return enhanced.split([len(part) for part in parts])

        enhance = step.once(enhance_rows)

        def critic_loss(rows: slice) -> tuple[Tensor, Losses]:
            real = self._critic_input(jittered[rows], good_mask[rows])
            fake = self._critic_input(enhance(rows)[0].detach(), poor_mask[rows])
            real_score, fake_score = self.critic(torch.cat([real, fake])).chunk(2)
            gap = (real_score - fake_score).mean()
            penalty = gradient_penalty(self.critic, real, fake, mix[rows]).mean()
            return config.penalty_weight * penalty - gap, {"critic_gap": gap, "penalty": penalty}

        def generator_loss(rows: slice) -> tuple[Tensor, Losses]:
            enhanced, passed, restored = enhance(rows)
            losses = self._transport_losses(enhanced, poor[rows], poor_mask[rows])
            if config.identity_weight:
                error = restoration_error(passed, jittered[rows], config.detail_weight)
                losses["identity"] = error.mean()
            if config.paired_weight:
                copy_rows = slice(rows.start * copies, rows.stop * copies)
                losses |= self._paired_losses(
                    restored, *(x[copy_rows] for x in (degraded, clean, clean_mask))
                )
            with frozen(self.critic):
                score = self.critic(self._critic_input(enhanced, poor_mask[rows])).mean()
            return self._weighted_sum(losses) - score, losses

        logged = step.update(self.optimizers["critic"], critic_loss)
        optimizers = [each for name, each in self.optimizers.items() if name != "critic"]
        return logged | step.update(optimizers, generator_loss)

    def _enhance(self, images: Tensor, mask: Tensor) -> Tensor:
        if isinstance(self.model, RestoringEnhancer):
            return self.model.relight(images, mask)
        return self.model.forward(images, mask)

    def _critic_input(self, images: Tensor, mask: Tensor) -> Tensor:
        return critic_view(images, mask) if isinstance(self.model, RestoringEnhancer) else images

    def _degraded_copies(
        self, good: Tensor, mask: Tensor, step: Step
    ) -> tuple[Tensor, Tensor, Tensor]:
        """`degraded_copies` rows for each good photograph: degraded, clean, and the masks."""
        config = self.config
        if not config.paired_weight:
            return good[:0], good[:0], mask[:0]
        copies = config.degraded_copies
        share = slice(step.share.start * copies, step.share.stop * copies)
        step = replace(step, batch_size=step.batch_size * copies, share=share)
        planes = torch.cat([good, mask], dim=1).repeat_interleave(copies, dim=0)
        if config.augment != "none" and copies > 1:
            planes = flip(planes, step)
        clean, mask = jitter_colour(planes[:, :3], config.colour_jitter, step), planes[:, 3:]
        return random_degradation(clean, mask, config, step), clean, mask

    def _transport_losses(self, enhanced: Tensor, poor: Tensor, mask: Tensor) -> Losses:
        losses = {"transport": TRANSPORT_COSTS[self.config.transport_cost](enhanced, poor).mean()}
        if self.config.colour_weight:
            losses["colour"] = colour_shift(enhanced, poor, mask).mean()
        return losses

    def _paired_losses(
        self, restored: Tensor, degraded: Tensor, clean: Tensor, mask: Tensor
    ) -> Losses:
        # Either form keeps gains on heavy faults from outweighing harm to slight ones.
        error = restoration_error(restored, clean, self.config.detail_weight)
        if self.config.paired_loss == "log":
            paired = (error / _SMALL_ERROR).log1p()
        else:
            fault = restoration_error(degraded, clean, self.config.detail_weight)
            paired = error / (fault + _SLIGHT_FAULT)
        losses = {"paired": paired.mean()}
        if self.config.vessel_weight:
            losses["vessels"] = vessel_shortfall(restored, clean, mask).mean()
        if self.config.redness_weight:
            losses["redness"] = added_redness(restored, clean, mask).mean()
        return losses

    def _weighted_sum(self, losses: Losses) -> Tensor:
        config = self.config
        weights = {
            "transport": config.transport_weight,
            "colour": config.colour_weight,
            "identity": config.identity_weight,
            "paired": config.paired_weight,
            "vessels": config.paired_weight * config.vessel_weight,
            "redness": config.paired_weight * config.redness_weight,
        }
        return torch.stack([weights[name] * loss for name, loss in losses.items()]).sum()

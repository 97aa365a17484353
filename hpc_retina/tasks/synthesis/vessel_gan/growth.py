"""The growth model, and what it learns from a traced tree.

A vessel is born with a plan: where it will end, and how it tapers. That keeps the arcades on
course. Each step then decides a turn, and whether a branch is born. A tip sees the vessels around
it so far, and how dense they should become there.
"""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn

from hpc_retina.tasks.synthesis.vessel_gan.anatomy import (
    DECISIONS,
    MAX_TRUNKS,
    PLAN,
    STEP,
    TRAITS,
    TRUNK_AIM,
    TRUNK_PLAN,
    Piece,
    TracedEye,
    disc_centre,
    places_of,
    trait,
)
from hpc_retina.tasks.synthesis.vessel_gan.histograms import Histograms, perceptron
from hpc_retina.tasks.synthesis.vessel_gan.views import (
    AIM_VIEW,
    MAP_VIEW,
    TIP_VIEW,
    TRUNK_VIEW,
    aim_views,
    map_views,
    tip_views,
    trunk_views,
)
from hpc_retina.training.precision import mixed_precision

_GOAL_NOISE = STEP
"""A grown vessel misses its goal a little, so a tip learns with one that is a little off."""


def growth_lesson(eye: TracedEye, rng: np.random.Generator, count: int) -> dict[str, np.ndarray]:
    """`count` steps of a real eye's vessels, half as many more that branch, and all its trunks.

    Wide vessels are chosen more often, since they are what a viewer sees.
    """
    tree, traits = eye.tree, eye.traits
    weights = np.exp(tree[:, Piece.LOG_WIDTH].astype(float)) * (tree[:, Piece.TIME] >= 0)
    forks = np.flatnonzero(eye.decisions[:, 0])
    plans = eye.plans if len(forks) else np.full((1, len(PLAN)), np.nan)
    branches = rng.integers(len(plans), size=count // 2)
    steps = rng.choice(len(tree), count, p=weights / weights.sum())
    chosen = np.concatenate([steps, forks[branches] if len(forks) else branches])
    tips, decisions = tree[chosen], eye.decisions[chosen]
    tips[:, [Piece.GOAL_X, Piece.GOAL_Y]] += _GOAL_NOISE * rng.standard_normal((len(tips), 2))
    forking, angles = tips[count:], np.nan_to_num(decisions[count:, 1])
    trunks = np.full((MAX_TRUNKS + 1, 2 + len(TRUNK_PLAN)), np.nan)
    trunks[: len(eye.trunks), 0], trunks[len(eye.trunks), 0] = 1, 0
    trunks[: len(eye.trunks), 1:] = eye.trunks
    known = np.nan_to_num(trunks[:, 1:])
    return {
        "tips": tips,
        "tip_views": tip_views(tips, traits[None], tree[None], np.zeros(len(tips), int)),
        "decisions": decisions,
        "branch_aims": branch_aims(traits, forking, angles),
        "plans": plans[branches],
        "trunks": trunks,
        "trunk_views": trunk_views(known[:-1]),
        "trunk_aims": trunk_aims(traits, known[:, 0]),
    }


def branch_aims(traits: np.ndarray, tips: np.ndarray, angles: np.ndarray) -> np.ndarray:
    return aim_views(traits, places_of(tips), tips[:, Piece.HEADING] + angles, angles)


def trunk_aims(traits: np.ndarray, directions: np.ndarray) -> np.ndarray:
    starts = np.broadcast_to(disc_centre(traits), directions.shape)
    return aim_views(traits, starts, directions, directions - trait(traits, "fovea_angle"))


def _for_each(code: Tensor, *views: Tensor) -> Tensor:
    """(N * T, features): each eye's `code`, before each of its T views."""
    return torch.cat([code[:, None].expand(-1, views[0].shape[1], -1), *views], 2).flatten(0, 1)


class GrowthModel(nn.Module):
    """Predicts an eye's trunks, each tip's `DECISIONS`, and each new vessel's `PLAN`."""

    def __init__(self, width: int) -> None:
        super().__init__()
        half, hidden = width // 2, width // 4
        self.trunk_network = perceptron(len(TRAITS) + TRUNK_VIEW, half, 2)
        self.trunk_aims = Histograms(TRUNK_AIM, half, hidden)
        self.trunk_plans = Histograms(TRUNK_PLAN, half + AIM_VIEW, hidden)
        self.tip_network = perceptron(len(TRAITS) + TIP_VIEW + MAP_VIEW, width, 2)
        self.decisions = Histograms(DECISIONS, width, half)
        self.plan_network = perceptron(width + AIM_VIEW, width, 1)
        self.plans = Histograms(PLAN, width, hidden)
        # Or an untrained model would grow every tree until it is full, which is slow.
        self.decisions.favour_low_values("branches", 4)
        self.plans.favour_low_values("log_pieces", 4)
        self.trunk_plans.favour_low_values("log_pieces", 4)

    @mixed_precision
    def forward(
        self, code: Tensor, maps: Tensor, lesson: Mapping[str, Tensor]
    ) -> tuple[Tensor, ...]:
        """The mean negative log likelihoods of the trunks, steps and plans of `growth_lesson`s."""
        trunks = lesson["trunks"].flatten(0, 1)
        context = self.trunk_network(_for_each(code, lesson["trunk_views"]))
        aimed = torch.cat([context, lesson["trunk_aims"].flatten(0, 1)], 1)
        of_trunks = self.trunk_aims.surprise(context, trunks[:, :2]).sum(1)
        of_trunks = of_trunks + self.trunk_plans.surprise(aimed, trunks[:, 2:]).sum(1)

        views = lesson["tip_views"], map_views(maps, lesson["tips"])
        context = self.tip_network(_for_each(code, *views))
        of_steps = self.decisions.surprise(context, lesson["decisions"].flatten(0, 1))
        of_steps, context = (part.unflatten(0, (len(code), -1)) for part in (of_steps, context))
        count = lesson["tips"].shape[1] - lesson["plans"].shape[1]
        aimed = torch.cat([context[:, count:], lesson["branch_aims"]], 2).flatten(0, 1)
        of_plans = self.plans.surprise(self.plan_network(aimed), lesson["plans"].flatten(0, 1))
        # The tips that were chosen for their branches say nothing of how often vessels branch.
        of_angles = of_steps[:, count:, 1].mean()
        return (
            of_trunks.mean(),
            of_steps[:, :count].sum(2).mean(),
            of_angles + of_plans.sum(1).mean(),
        )

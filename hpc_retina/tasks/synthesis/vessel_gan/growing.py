"""Growing trees with a `GrowthModel`: trunks leave the disc, then all tips step on together."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from hpc_retina.tasks.synthesis.vessel_gan.anatomy import (
    DECISIONS,
    MAX_PIECES,
    MAX_TRUNKS,
    PLAN,
    TRUNK_AIM,
    TRUNK_PLAN,
    Piece,
    field_depth,
    places_of,
)
from hpc_retina.tasks.synthesis.vessel_gan.demand import Demand
from hpc_retina.tasks.synthesis.vessel_gan.growth import GrowthModel, branch_aims, trunk_aims
from hpc_retina.tasks.synthesis.vessel_gan.pieces import (
    first_pieces_of_branches,
    first_pieces_of_trunks,
    goes_on,
    nearly_as_strong,
    next_pieces,
    with_fading_ends,
)
from hpc_retina.tasks.synthesis.vessel_gan.views import ragged_map_views, tip_views, trunk_views

_TRUNK_PROPOSALS, _BRANCH_PROPOSALS = 10, 3
_TRUNK_TEMPERATURE, _BRANCH_TEMPERATURE = 0.8, 0.9
_EAGERNESS = 2.2
"""Forks are proposed this much more often than they were learnt, since `Demand` refuses many."""
_RIGHT_ANGLE_BONUS = 0.4
"""Demand alone would favour branches that run on beside their parent."""
_ARCADES = 2
"""The first trunks are the arcades. They are also chosen to be large and to start on the disc."""
_DEMAND_INTERVAL = 6


class Forest:
    """The trees of N eyes as they grow. Each depends on that eye's random generator alone."""

    def __init__(
        self,
        model: GrowthModel,
        traits: np.ndarray,
        code: Tensor,
        maps: Tensor,
        rngs: Sequence[np.random.Generator],
    ) -> None:
        self._model, self._traits, self._code = model, traits, code
        self._maps, self._rngs = maps, rngs
        self._demand = Demand(traits, maps[:, 3].numpy())
        # Each column is contiguous, since a step reads few columns of many pieces.
        self._trees = np.full((len(Piece), len(traits), MAX_PIECES), -1.0).transpose(1, 2, 0)
        self._counts = np.zeros(len(traits), int)

    def grow(self) -> list[np.ndarray]:
        self._plant_trunks()
        uniform = np.stack([rng.random((MAX_PIECES, len(DECISIONS))) for rng in self._rngs])
        for now in range(MAX_PIECES):
            trees = self._trees[:, : self._counts.max()]
            if now > trees[..., Piece.TIME].max(initial=-1):
                break
            if now % _DEMAND_INTERVAL == 0:
                self._demand.update(trees, now)
            eyes, rows = np.nonzero(trees[..., Piece.TIME] == now)
            inside = field_depth(self._traits[eyes], places_of(trees[eyes, rows])) > 0
            eyes, rows = eyes[inside], rows[inside]
            if len(eyes):
                self._step(trees, eyes, trees[eyes, rows], uniform[eyes, rows])
        grown = zip(self._trees, self._counts, self._traits, strict=True)
        return [with_fading_ends(tree[:count], traits) for tree, count, traits in grown]

    def _step(
        self, trees: np.ndarray, eyes: np.ndarray, tips: np.ndarray, uniform: np.ndarray
    ) -> None:
        views = torch.from_numpy(tip_views(tips, self._traits, trees, eyes))
        inputs = [self._code[eyes], views, ragged_map_views(self._maps, tips, eyes)]
        context, decisions = self._model.tip_network(torch.cat(inputs, 1)), self._model.decisions
        angles = np.full(len(tips), np.nan)
        if len(forks := np.flatnonzero(decisions.sample(context, 1 - uniform[:, :1] / _EAGERNESS))):
            angles[forks] = self._branch(tips[forks], eyes[forks], context[forks])
        known = {"branches": 1.0 * ~np.isnan(angles), "branch_angle": angles}
        chosen, going_on = decisions.sample(context, uniform, known=known), goes_on(tips)
        self._add(next_pieces(tips[going_on], chosen[going_on]), eyes[going_on])

    def _branch(self, tips: np.ndarray, eyes: np.ndarray, context: Tensor) -> np.ndarray:
        """Start a branch at each tip where one is in demand. Returns its angle, or else NaN."""
        model, count = self._model, _BRANCH_PROPOSALS
        uniform = self._uniform(eyes, count, 2 + len(PLAN))
        tips, eyes = tips.repeat(count, 0), eyes.repeat(count)
        context, forking = context.repeat_interleave(count, 0), {"branches": np.ones(len(tips))}
        angles = model.decisions.sample(context, uniform[:, :2], known=forking)[:, 1]
        aims = torch.from_numpy(branch_aims(self._traits[eyes], tips, angles))
        context = model.plan_network(torch.cat([context, aims], 1))
        plans = model.plans.sample(context, uniform[:, 2:], _BRANCH_TEMPERATURE)
        pieces = first_pieces_of_branches(tips, angles, plans)
        squareness = np.abs(np.sin(angles)) - 0.8  # about 0 for a usual branch
        scores = self._demand.met_by(pieces, eyes) + _RIGHT_ANGLE_BONUS * squareness
        best = _best_of(scores, count)
        wanted = best[scores[best] > 0]
        self._demand.supply(pieces[wanted], eyes[wanted])
        self._add(pieces[wanted], eyes[wanted])
        return np.where(scores[best] > 0, angles[best], np.nan)

    def _plant_trunks(self) -> None:
        trunks = np.zeros((len(self._traits), MAX_TRUNKS, 1 + len(TRUNK_PLAN)))
        eyes = np.arange(len(self._traits))
        for number in range(MAX_TRUNKS):
            views = torch.from_numpy(trunk_views(trunks[eyes, : number + 1])[:, number])
            context = self._model.trunk_network(torch.cat([self._code[eyes], views], 1))
            exists = self._model.trunk_aims.sample(context, self._uniform(eyes, 1, 1))[:, 0] > 0
            if not len(eyes := eyes[exists]):
                return
            trunks[eyes, number] = self._plant_trunk(eyes, context[exists], trunks[eyes, :number])

    def _plant_trunk(self, eyes: np.ndarray, context: Tensor, earlier: np.ndarray) -> np.ndarray:
        """Start the trunk of `eyes` that follows the `earlier`. Returns its direction and plan."""
        model, count, temperature = self._model, _TRUNK_PROPOSALS, _TRUNK_TEMPERATURE
        uniform = self._uniform(eyes, count, len(TRUNK_AIM) + len(TRUNK_PLAN))
        eyes, context = eyes.repeat(count), context.repeat_interleave(count, 0)
        traits, existing = self._traits[eyes], {"exists": np.ones(len(eyes))}
        directions = model.trunk_aims.sample(context, uniform[:, :2], temperature, existing)[:, 1]
        aimed = torch.cat([context, torch.from_numpy(trunk_aims(traits, directions))], 1)
        plans = model.trunk_plans.sample(aimed, uniform[:, 2:], temperature)
        if earlier.shape[1] == 1:
            plans = nearly_as_strong(plans, earlier[:, 0, 1:].repeat(count, 0))
        proposals = np.column_stack([directions, plans])
        pieces = first_pieces_of_trunks(traits, proposals)
        scores = self._demand.met_by(pieces, eyes)
        if earlier.shape[1] < _ARCADES:
            offsets = plans[:, list(TRUNK_PLAN).index("offset")]
            areas = (pieces[:, Piece.REMAINING] + 1) * np.exp(pieces[:, Piece.LOG_WIDTH])
            scores = (scores + 1) * np.sqrt(areas) * (offsets < 1)
        best = _best_of(scores, count)
        self._demand.supply(pieces[best], eyes[best])
        self._add(pieces[best], eyes[best])
        return np.asarray(proposals[best])

    def _uniform(self, eyes: np.ndarray, rows: int, columns: int) -> np.ndarray:
        """`rows` of random numbers for each entry of `eyes`, from that eye's generator."""
        return np.concatenate([self._rngs[eye].random((rows, columns)) for eye in eyes.tolist()])

    def _add(self, pieces: np.ndarray, eyes: np.ndarray) -> None:
        """`eyes` is sorted. A tree is full at MAX_PIECES."""
        rows = self._counts[eyes] + np.arange(len(eyes)) - np.searchsorted(eyes, eyes)
        fits = rows < MAX_PIECES
        self._trees[eyes[fits], rows[fits]] = pieces[fits]
        self._counts += np.bincount(eyes[fits], minlength=len(self._counts))


def _best_of(scores: np.ndarray, count: int) -> np.ndarray:
    """The place of the highest in each run of `count` scores."""
    return np.asarray(np.arange(0, len(scores), count) + scores.reshape(-1, count).argmax(1))

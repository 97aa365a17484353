"""Which settings a search tries next (TPE), and which trials it stops early (ASHA)."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.trial import FrozenTrial, TrialState

from hpc_retina.errors import UserError
from hpc_retina.store.trials import Trial
from hpc_retina.tune.dimensions import Choices, Dimension, WholeRange, value_at, with_values
from hpc_retina.tune.space import Space

_RANDOM_TRIALS, _REDRAWS = 5, 50
_MIN_COMPARED = 2


def should_stop_early(space: Space, trial: Trial, trials: Callable[[], Sequence[Trial]]) -> bool:
    """ASHA (Li et al. 2020), for a trial that has just been validated.

    At a rung it must be among the best 1 / `reduction` of all that have come so far.
    """
    *earlier, (seen, value) = trial.curve
    before = earlier[-1][0] if earlier else 0
    reached = [share for share in space.rungs if before < share * trial.images <= seen]
    if trial.name or not reached or seen >= trial.images:
        return False
    others = (one for one in trials() if one.number != trial.number and one.state != "failed")
    rivals = [score for one in others if (score := one.at_rung(reached[-1])) is not None]
    ahead = sum(space.objective.sign * (rival - value) > 0 for rival in rivals)
    return len(rivals) >= _MIN_COMPARED and ahead >= math.ceil((len(rivals) + 1) / space.reduction)


def propose(space: Space, trials: Sequence[Trial]) -> tuple[str, dict[str, Any]]:
    """The name and values of the trial that follows `trials`."""
    number = len(trials)
    if number < len(space.baselines):
        return list(space.baselines.items())[number]
    tried = [with_values(space.base.model_dump(), trial.values) for trial in trials]
    untried = [one for one in space.grid or () if with_values(tried[0], one) not in tried]
    if space.search == "grid":
        return "", untried[0]
    rng = np.random.default_rng([space.base.seed, number])
    seed, shapes = int(rng.integers(2**32)), distributions(space)
    study = new_study(space, _sampler(space.search, seed))
    study.add_trials([past for trial in trials if (past := _history(space, trial))])
    for _ in range(_REDRAWS):
        drawn = study.ask(shapes).params
        values = {name: _value(space.dimensions[name], drawn[name]) for name in shapes}
        if with_values(tried[0], values) not in tried and _possible(space, values):
            return "", values
        study.sampler = optuna.samplers.RandomSampler(int(rng.integers(2**32)))
    return "", untried[rng.integers(len(untried))] if untried else values


def new_study(space: Space, sampler: optuna.samplers.BaseSampler | None = None) -> optuna.Study:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    rising = space.objective.sign > 0
    return optuna.create_study(direction="maximize" if rising else "minimize", sampler=sampler)


def _sampler(search: str, seed: int) -> optuna.samplers.BaseSampler:
    if search == "random":
        return optuna.samplers.RandomSampler(seed)
    with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
        # "Constant liar" keeps proposals away from the trials that are still running.
        return optuna.samplers.TPESampler(
            seed=seed, n_startup_trials=_RANDOM_TRIALS, multivariate=True, constant_liar=True
        )


def distributions(space: Space) -> dict[str, BaseDistribution]:
    def of(one: Dimension) -> BaseDistribution:
        if isinstance(one, Choices):  # by their places, since Optuna takes no lists
            return CategoricalDistribution(range(len(one.choices)))
        if isinstance(one, WholeRange):
            return IntDistribution(int(one.low), int(one.high), one.log, int(one.step or 1))
        return FloatDistribution(one.low, one.high, one.log, one.step)

    with warnings.catch_warnings(action="ignore"):  # that a step does not divide its range
        return {name: of(dimension) for name, dimension in space.dimensions.items()}


def parameters(space: Space, trial: Trial) -> dict[str, Any] | None:
    """A trial as Optuna knows it. None for a baseline that lies outside the space."""
    settings = with_values(space.base.model_dump(), trial.values)
    try:
        own = {name: value_at(settings, name) for name in space.dimensions}
        if with_values(space.base.model_dump(), own) != settings:
            return None
        for name, one in space.dimensions.items():
            own[name] = one.choices.index(own[name]) if isinstance(one, Choices) else own[name]
        optuna.create_trial(params=own, distributions=distributions(space), value=0)
    except (LookupError, ValueError):
        return None
    return own


def _history(space: Space, trial: Trial) -> FrozenTrial | None:
    if (params := parameters(space, trial)) is None:
        return None
    # A failed trial counts as stopped before any rung, which steers proposals away from it.
    states = {"complete": TrialState.COMPLETE, "unfinished": TrialState.RUNNING}
    scores = enumerate(map(trial.at_rung, space.rungs if trial.state == "stopped" else ()), 1)
    return optuna.create_trial(
        state=states.get(trial.state, TrialState.PRUNED),
        value=trial.result.objective if trial.result else None,
        params=params,
        distributions=distributions(space),
        intermediate_values={rung: score for rung, score in scores if score is not None},
    )


def _value(dimension: Dimension, drawn: Any) -> Any:
    if isinstance(dimension, Choices):
        return dimension.choices[drawn]
    if isinstance(dimension, WholeRange):
        return drawn
    # Short enough to quote in a paper, and to be typed again exactly.
    digits = 4 + max(
        0, round(math.log10(abs(dimension.high) / (dimension.high - dimension.low) + 1))
    )
    rounded = float(f"{drawn:.{12 if dimension.step else digits}g}")
    return min(max(rounded, dimension.low), dimension.high)


def _possible(space: Space, values: Mapping[str, Any]) -> bool:
    try:
        space.config(values)
    except UserError:
        return False
    return True


def importances(space: Space, trials: Sequence[Trial]) -> dict[str, float]:
    """Each setting's share in the order of the trials, by fANOVA. Empty with too few of them.

    The order takes in the trials that were stopped or failed, which have no final objective.
    """

    def merit(trial: Trial) -> tuple[int, float]:
        if trial.result and trial.result.objective is not None:
            return len(space.rungs) + 1, space.objective.sign * trial.result.objective
        scores = [score for share in space.rungs if (score := trial.at_rung(share)) is not None]
        stopped = trial.state == "stopped"
        return (len(scores), space.objective.sign * scores[-1]) if stopped else (0, 0)

    placed = [(at, merit(one)) for one in trials if (at := parameters(space, one)) is not None]
    order = sorted({place for _, place in placed})
    if len(order) < 2 or len(placed) <= len(space.dimensions):
        return {}
    study, shapes = new_study(space), distributions(space)
    for params, place in placed:
        rank = space.objective.sign * order.index(place)
        study.add_trial(optuna.create_trial(params=params, distributions=shapes, value=rank))
    evaluator = optuna.importance.FanovaImportanceEvaluator(seed=0)
    shares = optuna.importance.get_param_importances(study, evaluator=evaluator)
    return {name: float(share) for name, share in shares.items()}

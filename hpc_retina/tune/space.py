"""A search space: a short TOML file, checked in full before anything is queued."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PositiveInt

from hpc_retina.config.base import Settings, plain_keys
from hpc_retina.config.method import MethodConfig, Objective
from hpc_retina.errors import UserError, suggest, suggest_setting
from hpc_retina.registry import method_spec
from hpc_retina.store.defaults import Defaults
from hpc_retina.store.formats import migrate
from hpc_retina.training.presets import preset_values
from hpc_retina.tune.dimensions import (
    Choices,
    Dimension,
    Range,
    WholeRange,
    plain_key,
    points,
    read_dimensions,
    value_at,
    with_values,
)

MAX_TRIALS = 2000
BASE = "base"
_DEFAULT_TRIALS = 24

TrialCount = Annotated[int, Field(ge=1, le=MAX_TRIALS)]
_Word = BeforeValidator(lambda word: word.strip().lower() if isinstance(word, str) else word)


class SpaceFile(Settings):
    """The keys of a search space's TOML file."""

    method: Annotated[str, _Word]
    preset: Annotated[str, _Word] = "default"
    objective: Annotated[str, _Word] | None = None
    trials: TrialCount | None = None
    search: Annotated[Literal["optuna", "random", "grid"], _Word] = "optuna"
    early_stopping: bool | None = None
    """By default on, except in a grid."""
    first_rung: Annotated[float, Field(ge=0.01, lt=1)] = 0.25
    """The share of its length at which a trial is first compared with the others."""
    reduction: Annotated[float, Field(ge=1.5)] = 2
    """One trial in this many passes each rung, and each rung is this many times further on."""
    trial_workers: PositiveInt = 1
    settings: dict[str, Any] = {}  # noqa: RUF012
    baselines: dict[str, dict[str, Any]] = {}  # noqa: RUF012
    space: Annotated[dict[str, Any], Field(min_length=1)]


@dataclass(frozen=True)
class Space:
    """A checked search space: the base settings, the dimensions, and how trials are compared."""

    method: str
    base: MethodConfig
    dimensions: dict[str, Dimension]
    baselines: dict[str, dict[str, Any]]
    """What each named trial changes in the base. They come first, and run to their end."""
    measure: str
    search: str
    rungs: list[float]
    """The shares of a trial's length at which it may be stopped."""
    reduction: float
    asked_trials: int | None
    trial_workers: int

    @property
    def objective(self) -> Objective:
        return method_spec(self.method).objectives[self.measure]

    def config(self, values: Mapping[str, Any], origin: str = "The trial") -> MethodConfig:
        return self.base.check(with_values(self.base.model_dump(), values), origin)

    @cached_property
    def grid(self) -> list[dict[str, Any]] | None:
        """Every point that is not a baseline, if they are few enough to list."""
        axes = [points(dimension, MAX_TRIALS) or [] for dimension in self.dimensions.values()]
        if not 0 < math.prod(map(len, axes)) <= MAX_TRIALS:
            return None
        known = [with_values(self.base.model_dump(), one) for one in self.baselines.values()]
        every = (dict(zip(self.dimensions, at, strict=True)) for at in itertools.product(*axes))
        return [one for one in every if with_values(known[0], one) not in known]

    @property
    def trials(self) -> int:
        most = MAX_TRIALS if self.grid is None else len(self.baselines) + len(self.grid)
        return min(self.asked_trials or (most if self.search == "grid" else _DEFAULT_TRIALS), most)

    def extremes(self) -> Iterator[dict[str, Any]]:
        """The baselines, and the base with each choice and each end of a range in turn."""
        yield from self.baselines.values()
        for name, one in self.dimensions.items():
            for value in one.choices if isinstance(one, Choices) else (one.low, one.high):
                yield {name: value}

    def recorded(self) -> dict[str, Any]:
        return {
            "method": self.method,
            **self.base.model_dump(mode="json"),
            **{f"space.{name}": one.model_dump() for name, one in self.dimensions.items()},
            "searched": list(self.dimensions),
            "baselines": self.baselines,
            "objective": self.measure,
            "search": self.search,
            "rungs": self.rungs,
            "trials": self.trials,
        }


def load_space(
    name_or_path: str | Path,
    overrides: Mapping[str, Any],
    flags: Mapping[str, Any],
    defaults: Defaults | None = None,
) -> Space:
    """Read and check a space. `overrides` replace the file's keys, and `flags` its [settings]."""
    defaults = defaults or Defaults()
    content, path = defaults.toml("tune_spaces", name_or_path)
    content = migrate(path, "space", {"format": 1, **content})
    typed = SpaceFile.check(content, path).model_copy(update=overrides)
    spec = method_spec(typed.method)
    preset = preset_values(typed.method, typed.preset, defaults)
    fixed = plain_keys(typed.settings, path)
    if not spec.objectives:
        raise UserError(f"{typed.method} cannot be tuned: its MethodSpec names no objectives.")
    if (measure := typed.objective or next(iter(spec.objectives))) not in spec.objectives:
        raise UserError(
            f"{path}: {measure} is no objective of {typed.method}. "
            + suggest(measure, spec.objectives)
        )
    preset |= spec.objectives[measure].settings
    spec.config.check(preset | fixed, f"{path}: settings")
    base = spec.config.check(preset | fixed | dict(flags))
    stopping = typed.search != "grid" if typed.early_stopping is None else typed.early_stopping
    shares = (typed.first_rung * typed.reduction**n for n in itertools.count())
    space = Space(
        typed.method,
        base,
        _dimensions(typed, base, path),
        _baselines(typed, base, path),
        measure,
        typed.search,
        list(itertools.takewhile(lambda share: stopping and share < 0.99, shares)),
        typed.reduction,
        typed.trials,
        typed.trial_workers,
    )
    _check_values(space, path)
    if not defaults.folder_is_begun:  # the first release accepted such a search
        _check_used(space, [*fixed, *flags], path)
    return space


def _dimensions(typed: SpaceFile, base: MethodConfig, path: Path) -> dict[str, Dimension]:
    dimensions: dict[str, Dimension] = {}
    for name, dimension in read_dimensions(typed.space, str(path)):
        where = f"{path}: space.{name}"
        _check_name(name, typed.method, base, where)
        for other in dimensions:
            if f"{name}.".startswith(f"{other}.") or other.startswith(f"{name}."):
                raise UserError(f"{where} and space.{other} search the same setting. Keep one.")
        if isinstance(dimension, Range):
            kind = type(_as_read(base, {name: dimension.low}, path)[name])
            if kind not in (int, float):
                raise UserError(f"{where} is no number. Give it a list of choices.")
            if kind is int and (dimension.step or 1) % 1:
                raise UserError(f"{where} takes whole numbers, so its step must be one too.")
            dimension = WholeRange(**dict(dimension)) if kind is int else dimension
        else:
            read = [_as_read(base, {name: choice}, path)[name] for choice in dimension.choices]
            dimension = Choices.check({"choices": read}, where)
        dimensions[name] = dimension
    return dimensions


def _baselines(typed: SpaceFile, base: MethodConfig, path: Path) -> dict[str, dict[str, Any]]:
    baselines: dict[str, dict[str, Any]] = {BASE: {}}
    for title, changes in typed.baselines.items():
        if title.lower() == BASE:
            raise UserError(f"{path}: baselines.{title} is taken by the preset. Rename it.")
        baselines[title] = {plain_key(name): value for name, value in changes.items()}
        for name in baselines[title]:
            _check_name(name, typed.method, base, f"{path}: baselines.{title}.{name}")
        baselines[title] = _as_read(base, baselines[title], path)
    return baselines


def _as_read(base: MethodConfig, values: Mapping[str, Any], path: Path) -> dict[str, Any]:
    """In their settings' own types, so that "2", 2 and 2.0 are one value."""
    settings = base.check(with_values(base.model_dump(), values), path).model_dump()
    return {name: value_at(settings, name) for name in values}


def _check_name(name: str, method: str, base: MethodConfig, where: str) -> None:
    settings, outer = base.model_dump(), name.partition(".")[0]
    if outer not in settings:
        raise UserError(f"{where} is not a setting. {suggest_setting(outer, settings)}")
    if outer in method_spec(method).fixed_in_search:
        raise UserError(
            f"{where} changes what the objective is measured on, so trials could not "
            "be compared.\nFix it under [settings], in one search for each value."
        )
    try:
        with_values(settings, {name: None})
    except LookupError:
        raise UserError(
            f"{where} names no part of {outer}, which is {settings[outer]}. "
            "A list's items count from 0."
        ) from None


def _check_used(space: Space, given: Sequence[str], path: Path) -> None:
    """Refuse a setting that is given or searched, and has no effect in any trial."""
    unused = [space.config(values).unused_settings() for values in space.extremes()]
    for name in (*given, *(dimension.partition(".")[0] for dimension in space.dimensions)):
        if all(name in settings for settings in unused):
            raise UserError(
                f"{path}: {name} has no effect with {unused[0][name]}.\n"
                "Leave it out, if need be in a copy of the space."
            )


def _check_values(space: Space, path: Path) -> None:
    if space.search == "grid" and space.grid is None:
        raise UserError(
            f"{path}: a grid needs choices or a step for every setting, and at most "
            f"{MAX_TRIALS:,} points."
        )
    for values in (*space.extremes(), *(space.grid or () if space.search == "grid" else ())):
        config = space.config(values, str(path))
        if space.trial_workers > config.batch_size:
            raise UserError(
                f"{path}: a trial's {space.trial_workers} workers cannot share a batch of "
                f"{config.batch_size} images.\nRaise batch_size or lower trial_workers."
            )

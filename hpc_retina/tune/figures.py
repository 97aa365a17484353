"""The figures of a search's report."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, LogLocator, NullFormatter

from hpc_retina.config.method import TradeOff
from hpc_retina.report.wording import title
from hpc_retina.store.trials import Trial
from hpc_retina.tune.dimensions import Choices, format_value, value_at, with_values
from hpc_retina.tune.space import Space

_STYLES: Mapping[str, Mapping[str, Any]] = {
    "winner": {"color": "#d55e00", "marker": "*", "markersize": 12, "zorder": 4},
    "baseline": {"color": "#000000", "marker": "s", "markersize": 5, "zorder": 3},
    "complete": {"color": "#0072b2", "marker": "o", "markersize": 5, "zorder": 2},
    "stopped": {"color": "#999999", "marker": "o", "markersize": 5, "fillstyle": "none"},
    "failed": {"color": "#b3261e", "marker": "x", "markersize": 5},
}
_COLUMNS = 3


def searched(space: Space, trial: Trial) -> dict[str, Any]:
    """A trial's value of each setting in which any two trials may differ."""
    settings = with_values(space.base.model_dump(), trial.values)
    names = [*space.dimensions, *(name for changes in space.baselines.values() for name in changes)]
    values = dict.fromkeys(names)
    for name in values:
        with suppress(LookupError):  # a baseline may have shortened the list that is searched
            values[name] = value_at(settings, name)
    return values


def pareto_front(points: Sequence[tuple[float, float]]) -> list[tuple[float, float]]:
    """Those that no other point beats, where more is better in both, by rising first value."""
    front: list[tuple[float, float]] = []
    for point in sorted(set(points), reverse=True):
        if not front or point[1] > front[-1][1]:
            front.append(point)
    return front[::-1]


def against_settings(space: Space, trials: Sequence[Trial], winner: Trial) -> Figure:
    rows = math.ceil(len(space.dimensions) / _COLUMNS)
    columns, shown = math.ceil(len(space.dimensions) / rows), _within_sight(space, trials)
    figure = Figure(figsize=(10, 0.4 + 3 * rows), layout="constrained")
    for index, (name, dimension) in enumerate(space.dimensions.items(), 1):
        axes = figure.add_subplot(rows, columns, index)
        values = [searched(space, trial)[name] for trial in trials]
        places = values
        if isinstance(dimension, Choices):
            labels = list(dict.fromkeys(map(format_value, [*dimension.choices, *values])))
            places = [labels.index(format_value(value)) for value in values]
            long = sum(map(len, labels)) > 25
            slant: dict[str, Any] = {"rotation": 25, "ha": "right"} if long else {}
            axes.set_xticks(range(len(labels)), labels, parse_math=False, **slant)
            axes.margins(x=0.2)
        elif dimension.log and 0 in values:
            axes.set_xscale("symlog", linthresh=dimension.low, linscale=0.4)
        elif dimension.log:
            axes.set_xscale("log")
            narrow = dimension.high < 300 * dimension.low
            axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if narrow else (1,)))
            axes.xaxis.set_major_formatter("{x:g}")
        for trial, place in zip(trials, places, strict=True):
            style = _STYLES[_kind(trial, winner)]
            if place is not None and trial.state == "failed":
                axes.plot(place, 0.02, transform=axes.get_xaxis_transform(), **style)
            elif place is not None:
                axes.plot(place, shown(_value(trial)), **style)
        axes.xaxis.set_minor_formatter(NullFormatter())
        _mark_edge(axes, shown, trials)
        _label(axes, name, title(space.measure) if (index - 1) % columns == 0 else "")
    return _with_legend(figure, trials, winner)


def learning_curves(space: Space, trials: Sequence[Trial], winner: Trial) -> Figure:
    figure = Figure(figsize=(10, 4), layout="constrained")
    axes, shown = figure.add_subplot(), _within_sight(space, trials)
    _mark_edge(axes, shown, trials)
    for trial in trials:
        if trial.curve:
            seen, values = zip(*((at, shown(value)) for at, value in trial.curve), strict=True)
            axes.plot(seen, values, linewidth=1, markevery=[-1], **_STYLES[_kind(trial, winner)])
            _name(axes, trial, (seen[-1], values[-1]))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    _label(axes, "images seen", title(space.measure))
    return _with_legend(figure, trials, winner)


def importance(shares: Mapping[str, float]) -> Figure:
    figure = Figure(figsize=(10, 0.8 + 0.35 * len(shares)), layout="constrained")
    axes = figure.add_subplot()
    axes.barh(list(shares)[::-1], list(shares.values())[::-1], color="#0072b2")
    _label(axes, "share of the variation in rank", "")
    return figure


def trade_off(metrics: TradeOff, trials: Sequence[Trial], winner: Trial) -> Figure:
    """One metric against the other, with the Pareto front of the complete trials."""
    figure = Figure(figsize=(10, 4.5), layout="constrained")
    axes, complete = figure.add_subplot(), []
    shown = [trial for trial in trials if trial.result and trial.result.measures]
    for trial in shown:
        measures = trial.result.measures if trial.result else {}
        point = measures[metrics.x], measures[metrics.y]
        axes.plot(*point, **_STYLES[_kind(trial, winner)])
        _name(axes, trial, point)
        complete += [point] if trial.state == "complete" else []
    axes.plot(*np.transpose(pareto_front(complete)), color="#0072b2", linewidth=1)
    axes.axvline(metrics.x_needed, color="grey", linestyle=":")
    _label(axes, metrics.x_label, metrics.y_label)
    return _with_legend(figure, shown, winner)


def _within_sight(space: Space, trials: Sequence[Trial]) -> Callable[[float], float]:
    """Moves a very bad objective to an edge, since it would squash all others into a line."""
    sign = space.objective.sign
    merits = [sign * _value(trial) for trial in trials if trial.curve]
    low, best = float(np.quantile(merits, 0.25, method="lower")), max(merits)
    edge = low - 2 * (best - low) if best > low else -math.inf
    return lambda value: sign * max(sign * value, edge)


def _mark_edge(axes: Axes, shown: Callable[[float], float], trials: Sequence[Trial]) -> None:
    moved = {shown(value) for trial in trials for _, value in trial.curve if shown(value) != value}
    for edge in moved:
        axes.axhline(edge, color="grey", linestyle=":", linewidth=1)
        place: dict[str, Any] = {
            "xycoords": axes.get_yaxis_transform(),
            "ha": "center",
            "va": "bottom",
        }
        axes.annotate("or worse", (0.5, edge), color="grey", fontsize="small", **place)


def _kind(trial: Trial, winner: Trial) -> str:
    if trial.number == winner.number:
        return "winner"
    return "baseline" if trial.name and trial.state == "complete" else trial.state


def _value(trial: Trial) -> float:
    final = trial.result.objective if trial.result else None
    return trial.curve[-1][1] if final is None else final


def _name(axes: Axes, trial: Trial, point: tuple[float, float]) -> None:
    if trial.name:
        axes.annotate(trial.name, point, (6, 4), textcoords="offset points", parse_math=False)


def _label(axes: Axes, across: str, up: str) -> None:
    axes.set_xlabel(across, parse_math=False)
    axes.set_ylabel(up)
    axes.spines[["top", "right"]].set_visible(False)


def _with_legend(figure: Figure, trials: Sequence[Trial], winner: Trial) -> Figure:
    present = {_kind(trial, winner) for trial in trials}
    marks = [Line2D([], [], linestyle="", label=k, **_STYLES[k]) for k in _STYLES if k in present]
    figure.legend(handles=marks, loc="outside upper right", ncols=len(marks), frameon=False)
    return figure

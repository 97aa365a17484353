"""One trial of a search: the training loop, with early stopping at each validation."""

import math
import socket
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial

import torch

from hpc_retina.console import say
from hpc_retina.errors import DamagedFile, UserError, describe
from hpc_retina.store import runs
from hpc_retina.store.trials import Result, Trial, prune, ranked, read_trials
from hpc_retina.training import checkpoints
from hpc_retina.training.distributed import DistributedContext
from hpc_retina.training.gpus import GpuUnusable, is_gpu_fault, require_working
from hpc_retina.training.loop import Observer
from hpc_retina.tune.proposals import should_stop_early
from hpc_retina.tune.space import Space

_CRASHES = 3


Fit = Callable[[Callable[[], bool], Observer], bool]
"""Trains the trial. It takes a function that says when to stop, and a validation callback."""


class SearchHalted(UserError):
    """An error that every other trial would meet too. It stops the search and fails no trial."""


def admit(trial: Trial) -> bool:
    """Count a start. False for a trial that keeps dying at the same place, which then fails."""
    saved = checkpoints.saved_images(trial.folder)
    trial.crashes = trial.crashes if saved == trial.started_at else 0
    if trial.crashes >= _CRASHES:
        cause = f"It was killed or crashed {_CRASHES} times, most likely for want of memory."
        _fail(trial, cause)
        return False
    trial.crashes, trial.started_at = trial.crashes + 1, saved
    trial.save()
    return True


def run_trial(
    space: Space,
    trial: Trial,
    fit: Fit,
    distributed: DistributedContext,
    should_stop: Callable[[], bool],
) -> None:
    """Train until the trial has a result, or until told to stop."""
    search = trial.folder.parents[1]

    def observe(images_seen: int, measures: Mapping[str, float]) -> None:
        if space.measure not in measures:
            raise SearchHalted(
                f"The validation images give no {space.measure}, so trials cannot be compared.\n"
                "Loosen --where, ingest more patients, or choose another objective."
            )
        if not math.isfinite(value := measures[space.measure]):
            return
        trial.curve = [*(at for at in trial.curve if at[0] < images_seen), (images_seen, value)]
        trial.save()
        if should_stop_early(space, trial, partial(read_trials, search)):
            trial.end(Result("stopped", images_seen, measures=_finite(measures)))

    if distributed.is_main:
        trial.hosts = list(dict.fromkeys([*trial.hosts, socket.gethostname()]))
        trial.threads, trial.workers = torch.get_num_threads(), distributed.world_size
        trial.save()
    try:
        require_working(distributed.device)
        trained = fit(lambda: bool(trial.result) or should_stop(), observe)
    except Exception as error:
        if halt := _halt(error, distributed):
            trial.crashes = 0
            with suppress(OSError):
                if distributed.is_main:
                    trial.save()
            raise halt from None
        if not isinstance(error, UserError):
            traceback.print_exception(error)
            if distributed.world_size > 1:
                raise  # perhaps only the echo of another worker's death, so it gets a new start
        _fail(trial, describe(error).splitlines()[0].removeprefix(f"{trial.folder}: "))
        if distributed.world_size > 1:
            raise RuntimeError("Ending the trial's other workers.") from error
        return
    if not distributed.is_main:
        return
    if trained and not trial.result:
        _complete(space, trial)
    if not trial.result:
        trial.crashes = 0
        trial.save()
        return
    last = trial.curve[-1][1] if trial.curve else math.nan
    value = last if trial.result.objective is None else trial.result.objective
    say(
        f"Trial {trial.number}: {trial.state} at {trial.result.images_seen:,} images, "
        f"{space.measure} {value:.4g}."
    )


def prune_losers(space: Space, trials: list[Trial]) -> None:
    """Delete the checkpoints of ended trials, except the best one's."""
    best = [trial for trial, _ in ranked(trials, space.objective.sign)[:1]]
    for trial in trials:
        if trial.result and trial not in best and (trial.folder / runs.CHECKPOINTS).exists():
            prune(trial)


def _halt(error: Exception, distributed: DistributedContext) -> Exception | None:
    """A full disk or a broken GPU would otherwise use up the whole search in a minute."""
    if isinstance(error, OSError | DamagedFile | GpuUnusable | SearchHalted):
        return error
    if distributed.world_size == 1 and is_gpu_fault(error):
        return SearchHalted(
            f"The GPU on {socket.gethostname()} failed: {str(error).splitlines()[0]}\n"
            "Repeat the command to continue, if need be with that node excluded."
        )
    return None


def _complete(space: Space, trial: Trial) -> None:
    counters = checkpoints.last_counters(trial.folder)
    measures = runs.validation_at(trial.folder, counters.best_images)
    if (value := measures.get(space.measure)) is None:
        _fail(trial, f"Its {space.measure} is not a number.")
    else:
        trial.end(Result("complete", counters.images_seen, value, counters.best_images, measures))


def _fail(trial: Trial, cause: str) -> None:
    trial.end(Result("failed", runs.images_seen(trial.folder), cause=cause))
    say(f"Trial {trial.number}: failed. {cause}")


def _finite(measures: Mapping[str, float]) -> dict[str, float]:
    return {name: value for name, value in measures.items() if math.isfinite(value)}

"""Ray Tune places a search's trials and survives their crashes. The search's state is its folder.

Each start builds a new Tuner, and none is restored: a restored one needs pickles, a folder that
has not moved and the number of trials that it began with, and it takes a trial that returned for
a time limit to be finished. Trials also end themselves, since one that Tune stops from outside
never gives back the resources of its Ray Train workers.
"""

import logging
import os
from contextlib import suppress
from functools import partial
from typing import Any

import pyarrow.fs
import ray.train
from ray import tune
from ray.tune.search import Searcher

from hpc_retina.cluster.context import JobContext
from hpc_retina.cluster.jobs import SearchJob
from hpc_retina.cluster.processes import watch
from hpc_retina.cluster.ray.node import Node
from hpc_retina.cluster.ray.train import train_workers, working
from hpc_retina.store.atomic import write_text

_ON_THE_HEAD_NODE = {"node:__internal_head__": 0.0001}
"""A trial that only drives Ray Train holds no CPU, or its own workers could wait for it."""


class _Dispatcher(Searcher):
    """Hands Tune the numbers of the trials that the search wants to run next."""

    def __init__(self, search: SearchJob, node: Node) -> None:
        super().__init__()
        self._search, self._node = search, node
        self._running: dict[str, int] = {}
        self._drained = False  # Tune asks ten times a second

    def suggest(self, trial_id: str) -> Any:
        if not self._drained and not self._node.stop_file.exists():
            number = self._search.next_trial(self._running.values())
            if number is not None:
                self._running[trial_id] = number
                return {"number": number}
        self._drained = True
        return None if self._running else Searcher.FINISHED

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        self._running.pop(trial_id, None)
        self._drained = False

    def save(self, checkpoint_path: str) -> None:
        """There is nothing to save, but Tune insists on a file."""
        with open(checkpoint_path, "wb"):  # noqa: PTH123
            pass


def drive(context: JobContext, node: Node) -> None:
    """Run trials until there are none left or the stop file appears, and write which it was."""
    search = context.load()
    assert isinstance(search, SearchJob)
    size = search.trial_workers

    def run(number: int, distributed: Any) -> None:
        with working(context, node) as job:
            assert isinstance(job, SearchJob)
            job.run_trial(number, distributed, watch(node.stop_file))

    def trial(config: dict[str, int]) -> None:
        if size > 1:
            with suppress(ray.train.TrainingFailedError):  # the search counts the crash
                name = f"trial-{tune.get_context().get_trial_id()}"
                train_workers(node, name, size, partial(run, config["number"]), restarts=0)
            return
        from hpc_retina.training.devices import pick_device
        from hpc_retina.training.distributed import DistributedContext

        run(config["number"], DistributedContext(pick_device()))

    needs = {name: amount for name, amount in node.worker_needs().items() if amount}
    os.environ |= {"TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1", "TUNE_DISABLE_SIGINT_HANDLER": "1"}
    # It would warn that the trials have reported nothing to Tune.
    logging.getLogger("ray.tune.analysis.experiment_analysis").setLevel(logging.ERROR)
    tuner = tune.Tuner(
        tune.with_resources(
            trial, tune.PlacementGroupFactory([needs if size == 1 else _ON_THE_HEAD_NODE])
        ),
        tune_config=tune.TuneConfig(
            search_alg=_Dispatcher(search, node),
            num_samples=-1,
            max_concurrent_trials=node.workers // size,
        ),
        run_config=tune.RunConfig(
            name="tune",
            storage_path=os.environ["HOME"],
            storage_filesystem=pyarrow.fs.LocalFileSystem(),
            verbose=0,
        ),
    )
    tuner.fit()
    done, total = search.progress()
    write_text(node.outcome_file, "complete" if done >= total else "stopped")

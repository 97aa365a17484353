"""What every process of one attempt is given, and how the attempt begins and ends."""

import os
import pickle
import secrets
import shutil
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from hpc_retina.cluster import progress as job_progress
from hpc_retina.cluster import versions
from hpc_retina.cluster.attempts import Attempt, TakenOver
from hpc_retina.cluster.failures import Cancelled, reported_errors, why_unfinished
from hpc_retina.cluster.jobs import Job
from hpc_retina.cluster.recipes import check_repeat, make_recipe, pin
from hpc_retina.config.placement import PluginSettings
from hpc_retina.console import say
from hpc_retina.errors import UserError, describe
from hpc_retina.registry import load_plugins
from hpc_retina.store.atomic import SCRATCH_PATTERN, atomic_write, check_may_write, write_text
from hpc_retina.store.manifests import JOB
from hpc_retina.store.origins import with_origins

REQUEUE = "requeue-"


def plugin_files(job: Job) -> list[Path]:
    return job.options.plugin if isinstance(job.options, PluginSettings) else []


@dataclass(frozen=True)
class JobContext:
    """One attempt at a job, as each of its processes sees it.

    It is small and quick to unpickle, because a Slurm task must set its signal handlers early.
    """

    attempt: Attempt
    workers: int
    parts_done: frozenset[int] = frozenset()
    """The parts of an array job that were there at submission. The tasks divide the rest."""
    scratch: str = ""
    """Where each node of a distributed job copies the input sets to."""

    @property
    def private(self) -> Path:
        return self.attempt.private

    @property
    def logs(self) -> Path:
        return self.attempt.logs

    def publish(self, job: Job) -> None:
        """Clear up after earlier attempts, and leave `job` where other processes find it."""
        shutil.rmtree(self.private, ignore_errors=True)
        self.private.mkdir(mode=0o700, exist_ok=True)
        self.logs.mkdir(exist_ok=True)
        job_progress.forget(self.attempt.out)
        for number, file in enumerate(plugin_files(job)):
            shutil.copyfile(file, self.private / f"plugin-{number:03}.py")
        self._store(job)

    def _store(self, job: Job) -> None:
        with atomic_write(self.private / "job.pickle") as scratch, scratch.open("wb") as file:
            pickle.dump(job, file)

    def load(self) -> Job:
        self.attempt.guard_writes()
        load_plugins(sorted(self.private.glob(versions.PLUGIN_COPIES)))
        job: Job = pickle.loads((self.private / "job.pickle").read_bytes())
        return job

    def requeue(self) -> None:
        """Have the batch script put this job, or array task, back in the queue when it returns."""
        (self.private / f"{REQUEUE}{os.environ['SLURM_JOB_ID']}").touch()

    def begin(self) -> Job:
        """Load the job, and check its inputs again, now that it is about to run."""
        if self.attempt.cancel_file.exists():
            raise Cancelled
        versions.require_unchanged(self.attempt)
        job, begun = self.load(), self.private / "begun"
        waited = bool(self.attempt.awaited) and not begun.exists()
        for folder in map(Path, self.attempt.awaited if waited else ()):
            attempt = Attempt.newest(folder)
            if attempt and (attempt.failure or not attempt.ended):
                raise UserError(f"The input {folder} was not made.\n{why_unfinished(attempt)}")
        recipe = make_recipe(job)
        check_repeat(job, recipe, in_progress=True)
        if waited:
            pin(job, recipe)
            self._store(job)  # with whatever it has read from the inputs that it waited for
            begun.touch()
        return job

    def report(self, error: BaseException) -> None:
        """Leave a worker's error for the process that ends the attempt."""
        if not isinstance(error, UserError | OSError):
            traceback.print_exception(error)
        with suppress(TakenOver):
            write_text(self.private / "errors" / f"{secrets.token_hex(4)}.txt", describe(error))

    def forget_errors(self) -> None:
        shutil.rmtree(self.private / "errors", ignore_errors=True)

    def errors(self) -> list[str]:
        return reported_errors(self.attempt)

    @contextmanager
    def reporting(self) -> Iterator[None]:
        """Report an error in the block, and exit this process."""
        try:
            yield
        except Exception as error:
            self.report(error)
            raise SystemExit(1) from None

    def finish(self, job: Job) -> None:
        """Write the folder's manifest, print its summary and end the attempt."""
        check_may_write(job.out)
        for scratch in job.out.rglob(SCRATCH_PATTERN):  # left by killed processes
            if JOB not in scratch.relative_to(job.out).parts:
                scratch.unlink(missing_ok=True)
        job.finish(with_origins(make_recipe(job), job.upstream()))
        say("\n".join(job.summary()))  # before `end` removes the snapshot of the code
        self.end()

    def end(self, error: BaseException | None = None) -> None:
        if self.attempt.holds_claim():  # or else the folder is a later attempt's
            shutil.rmtree(self.private, ignore_errors=True)
        self.attempt.end(describe(error) if error else None)

    @contextmanager
    def ending_on_error(self) -> Iterator[None]:
        """End the attempt as failed if the block raises."""
        try:
            yield
        except (Exception, KeyboardInterrupt) as error:
            with suppress(OSError):  # a full disk must not hide the first error
                self.end(error)
            raise

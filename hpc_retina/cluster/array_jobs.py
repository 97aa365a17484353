"""Running an `ArrayJob`: tasks that each make their share of the parts, and then a finaliser."""

import os
import signal
import sys
from contextlib import ExitStack
from types import FrameType

from hpc_retina.cluster.attempts import Attempt
from hpc_retina.cluster.context import JobContext
from hpc_retina.cluster.failures import Cancelled, why_unfinished
from hpc_retina.cluster.jobs import ArrayJob
from hpc_retina.cluster.processes import child, local_resources, thread_limits, watch
from hpc_retina.cluster.progress import reporting_progress
from hpc_retina.console import say
from hpc_retina.errors import UserError

MAX_FAILURES_PER_TASK = 3  # after so many, the cause is not in any one part


class ArrayTask:
    """One task of a Slurm job array, or one local process in its place."""

    def __init__(self, context: JobContext, number: int) -> None:
        self.context, self.number = context, number
        self.parts_made = 0
        self.time_limit_is_near = False

    def run(self, job: ArrayJob) -> bool:
        """Make what is missing of this task's share. False if any part failed."""
        # Tasks start at different times, so shares must not depend on what exists by now.
        context, total = self.context, len(job.parts())
        to_divide = [index for index in range(total) if index not in context.parts_done]
        share = set(to_divide[self.number :: context.workers])
        missing = [(index, path) for index, path in job.unfinished() if index in share]
        kept, failures = len(share) - len(missing), 0
        cancelled = watch(context.attempt.cancel_file)
        with reporting_progress(
            job.out, self.number, job.unit, lambda: (kept + self.parts_made, total)
        ):
            for index, path in missing:
                if failures == MAX_FAILURES_PER_TASK or cancelled():
                    break
                self._requeue_if_due()
                try:
                    job.make(index, path)
                    self.parts_made += 1
                except (UserError, OSError) as error:
                    context.report(error)
                    failures += 1
        return not failures

    def _requeue_if_due(self) -> None:
        # Without progress, a requeue would only meet the same limit again.
        if self.time_limit_is_near and self.parts_made:
            say("The time limit is near: requeueing.")
            self.context.requeue()
            sys.exit(0)

    def run_in_process(self) -> None:
        """The entry point of a local process."""
        with self.context.reporting():
            job = self.context.begin()
            assert isinstance(job, ArrayJob)
            if not self.run(job):
                sys.exit(1)

    def run_in_array(self) -> None:
        """The entry point of a Slurm task. Slurm sends SIGUSR2 shortly before the time limit."""

        def on_warning(number: int, frame: FrameType | None) -> None:
            self.time_limit_is_near = True
            self._requeue_if_due()

        signal.signal(signal.SIGUSR2, on_warning)
        self.run_in_process()
        say(f"Task {self.number} made {self.parts_made} parts.")


def run_array_locally(context: JobContext, job: ArrayJob) -> None:
    if context.workers == 1:
        ArrayTask(context, 0).run(job)
    else:
        resources = local_resources(job.uses_torch)
        threads = thread_limits(resources.cpus // context.workers if job.uses_torch else 1)
        with ExitStack() as stack:
            processes = []
            for number in range(context.workers):
                env = {**os.environ, **threads}
                if resources.gpus:
                    env["CUDA_VISIBLE_DEVICES"] = resources.gpus[number % len(resources.gpus)]
                task = ArrayTask(context, number)
                processes.append(stack.enter_context(child(task.run_in_process, env)))
            for process in processes:
                process.wait()
    finalise(context, job)


def finalise(context: JobContext, job: ArrayJob) -> None:
    """Finish the folder, or say why its tasks did not."""
    if missing := job.unfinished():
        if context.attempt.cancel_file.exists():
            raise Cancelled
        causes = context.errors()[:3] or [why_unfinished(Attempt.read(context.attempt.path))]
        raise UserError(
            f"{job.options.out}: {len(missing):,} of {len(job.parts()):,} {job.unit} were "
            "not made.\n" + "\n".join(causes)
        )
    context.finish(job)


def finalise_in_job(context: JobContext) -> None:
    """The entry point of the Slurm job that follows the array."""
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)  # it may as well use the time that is left
    with context.ending_on_error():
        job = context.begin()
        assert isinstance(job, ArrayJob)
        finalise(context, job)

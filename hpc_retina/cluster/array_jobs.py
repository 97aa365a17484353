"""The sweep: a fixed number of tasks that each take their share of the parts, and a finaliser."""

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

_FAILURES_PER_TASK = 3  # past this, the cause is not one part's


class Task:
    def __init__(self, context: JobContext, number: int) -> None:
        self.context, self.number = context, number
        self.parts_made = 0
        self.warned = False
        """That the time limit is near."""

    def run(self, job: ArrayJob) -> bool:
        """Make what is missing of this task's share. False if any part failed."""
        # Tasks start at different times, so shares must not depend on what exists by now.
        context, total = self.context, len(job.parts())
        share = set(
            [i for i in range(total) if i not in context.parts_done][self.number :: context.workers]
        )
        missing = [(index, path) for index, path in job.unfinished() if index in share]
        kept, failures = len(share) - len(missing), 0
        cancelled = watch(context.attempt.cancel_file)
        with reporting_progress(
            job.out, self.number, job.unit, lambda: (kept + self.parts_made, total)
        ):
            for index, path in missing:
                if failures == _FAILURES_PER_TASK or cancelled():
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
        if self.warned and self.parts_made:
            say("The time limit is near: requeueing.")
            self.context.requeue()
            sys.exit(0)

    def run_alone(self) -> None:
        """As a process of its own."""
        with self.context.reporting():
            job = self.context.begin()
            assert isinstance(job, ArrayJob)
            if not self.run(job):
                sys.exit(1)

    def run_in_array(self) -> None:
        def on_warning(number: int, frame: FrameType | None) -> None:
            self.warned = True
            self._requeue_if_due()

        signal.signal(signal.SIGUSR2, on_warning)
        self.run_alone()
        say(f"Task {self.number} made {self.parts_made} parts.")


def run_array_locally(context: JobContext, job: ArrayJob) -> None:
    if context.workers == 1:
        Task(context, 0).run(job)
    else:
        resources = local_resources(job.uses_torch)
        threads = thread_limits(resources.cpus // context.workers if job.uses_torch else 1)
        with ExitStack() as stack:
            processes = []
            for number in range(context.workers):
                env = {**os.environ, **threads}
                if resources.gpus:
                    env["CUDA_VISIBLE_DEVICES"] = resources.gpus[number % len(resources.gpus)]
                processes.append(stack.enter_context(child(Task(context, number).run_alone, env)))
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
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)  # it may as well use the time that is left
    with context.ending_on_error():
        job = context.begin()
        assert isinstance(job, ArrayJob)
        finalise(context, job)
    say("\n".join(job.summary()))

"""Writing batch scripts and submitting them, through submitit."""

import re
import shlex
import shutil
import signal
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import submitit
from submitit.core.utils import DelayedSubmission, FailedJobError, FailedSubmissionError, JobPaths

from hpc_retina.cluster import versions
from hpc_retina.cluster.array_jobs import ArrayTask, finalise_in_job
from hpc_retina.cluster.context import REQUEUE, JobContext
from hpc_retina.cluster.distributed_jobs import NODES, run_distributed_on_slurm
from hpc_retina.cluster.failures import REQUEUE_REFUSED
from hpc_retina.cluster.jobs import DistributedJob, Job
from hpc_retina.cluster.processes import thread_limits
from hpc_retina.cluster.slurm import scheduler
from hpc_retina.cluster.slurm.container import python_in_container
from hpc_retina.cluster.slurm.requests import Request, cpu_request
from hpc_retina.config.profiles import GPUS_VARIABLE, Profile
from hpc_retina.errors import UserError, describe
from hpc_retina.store.atomic import digest
from hpc_retina.store.manifests import JOB


class _Executor(submitit.SlurmExecutor):
    """Submits jobs of one `Request`, with their logs and their snapshot of the code in `folder`."""

    def __init__(
        self, request: Request, name: str, folder: Path, after: Sequence[str], paths: Iterable[Path]
    ) -> None:
        """`after` are the ids of jobs to wait for, and `paths` what a container must see."""
        profile, self._request = request.profile, request
        plain = _plain_path(folder)
        python = python_in_container(profile, bool(request.gpus), [*paths, folder, plain.parent])
        super().__init__(plain / "logs", python=python)
        variables = {**thread_limits(request.cpus), GPUS_VARIABLE: request.gpus}
        if not request.gpus:  # where Slurm does not confine devices, it would see other people's
            variables["CUDA_VISIBLE_DEVICES"] = ""
        private = shlex.quote(str(plain / "private"))
        self.update_parameters(
            job_name=name,
            # afterany, since a job whose afterok fails stays in the queue for ever
            dependency=f"afterany:{':'.join(after)}" if after else None,
            signal_delay_s=_warning_s(profile),
            stderr_to_stdout=True,
            wckey=None,  # sites that track these keys reject submitit's
            additional_parameters={"requeue": True, **request.options()},
            setup=[
                *profile.setup,
                "export " + " ".join(f"{key}={value}" for key, value in variables.items()),
                f'export {NODES}="$(scontrol show hostnames)"',
                f"private={private}",
                # Without PYTHONSAFEPATH, a checkout in the current folder would hide the snapshot.
                'export PYTHONSAFEPATH=1 PYTHONPATH="$private/code${PYTHONPATH:+:$PYTHONPATH}"',
                "trap : TERM",
            ],
            srun_args=[
                f"--cpus-per-task={request.cpus}",  # not every version of srun inherits it
                "--export=ALL",
                "--kill-on-bad-exit=1",
                "--wait=0",  # or a site's WaitTime kills the head when the other nodes have ended
            ],
            teardown=_REQUEUE_SCRIPT,
        )

    @classmethod
    def affinity(cls) -> int:
        return 2  # a dry run needs no Slurm

    def _make_submission_command(self, submission_file_path: Path) -> list[str]:
        return [*self._request.sbatch(), str(submission_file_path)]

    def as_array(self, tasks: int) -> None:
        self.parameters["map_count"] = tasks if tasks > 1 else None
        self.parameters["array_parallelism"] = self._request.profile.array_throttle or tasks

    def script(self) -> str:
        return self._make_submission_file_text(self._submitit_command_str, "")

    def submit_tasks(self, functions: Sequence[Callable[[], None]]) -> str:
        """Submit one job, or an array if there are several functions. Returns its id.

        submitit's `map_array` would build a plain executor, which does not clean the environment.
        """
        self.as_array(len(functions))
        self.folder.mkdir(parents=True, exist_ok=True)
        pickles = [self.folder / f".task-{number}.pkl" for number in range(len(functions))]
        for function, file in zip(functions, pickles, strict=True):
            DelayedSubmission(function).dump(file)
        with _explaining_refusals():
            job_id = str(self._submit_command(self._submitit_command_str).job_id)
        for number, file in enumerate(pickles):
            task_id = f"{job_id}_{number}" if len(pickles) > 1 else job_id
            file.rename(JobPaths(self.folder, task_id).submitted_pickle)
        return job_id


# The batch script requeues the job when a task has left a marker, because a container has no
# scontrol. It also requeues a preempted job that ended within its grace time, which Slurm does not.
# The id is spelt out because an array's last task has the array's id, which would mean every task.
_REQUEUE_SCRIPT = [
    "status=$?",
    'job="${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_}$SLURM_ARRAY_TASK_ID"',
    f'if ! rm "$private/{REQUEUE}$SLURM_JOB_ID" 2>/dev/null; then',
    '  [[ $status != 0 && -d $private ]] || exit "$status"',
    '  state=$(scontrol show job "$job")',
    '  [[ $state == *JobState=RUNNING*PreemptTime=[0-9]* ]] || exit "$status"',
    "fi",
    f'scontrol requeue "$job" || {{ echo "{REQUEUE_REFUSED}"; exit 1; }}',
]


def batch_scripts(job: Job, request: Request, workers: int, after: list[str]) -> str:
    """What `submit` would hand to sbatch."""
    name, folder, paths = f"hpc-retina-{job.command}", job.out / JOB, _paths_of(job)
    main = _Executor(request, name, folder, after, paths)
    if isinstance(job, DistributedJob):
        return main.script()
    main.as_array(workers)
    finaliser = _Executor(_finaliser_request(job, request), name, folder, ["ARRAY_JOB_ID"], paths)
    return f"{main.script()}\n# The finaliser, a second job:\n\n{finaliser.script()}"


def submit(job: Job, context: JobContext, request: Request, after: list[str]) -> None:
    """Queue `job` behind the jobs `after`, and record its job ids in its attempt."""
    attempt, folder, paths = context.attempt, job.out / JOB, _paths_of(job)
    assert attempt.slurm_name
    name = attempt.slurm_name = scheduler.name_on(request.profile.cluster, attempt.slurm_name)
    attempt.save()
    _prepare(folder)
    main, as_job = _Executor(request, name, folder, after, paths), partial(_as_job, context)
    if isinstance(job, DistributedJob):
        task = partial(run_distributed_on_slurm, context, _warning_s(request.profile))
        job_ids = [main.submit_tasks([partial(as_job, task)])]
    else:
        tasks = [ArrayTask(context, number).run_in_array for number in range(context.workers)]
        job_ids = [main.submit_tasks([partial(as_job, task) for task in tasks])]
        try:
            finaliser = _Executor(_finaliser_request(job, request), name, folder, job_ids, paths)
            job_ids.append(
                finaliser.submit_tasks([partial(as_job, partial(finalise_in_job, context))])
            )
        except BaseException:
            scheduler.cancel(name)  # nothing would ever finish the folder
            raise
    attempt.record_jobs(job_ids)


def _finaliser_request(job: Job, request: Request) -> Request:
    """One core, which is what the tasks of an array without torch have already."""
    return cpu_request(request.profile) if job.uses_torch else request


def submit_function(
    function: Callable[[], None], request: Request, name: str, folder: Path, paths: Iterable[Path]
) -> str:
    """Queue `function` to run once on each node, with logs in `folder`/logs. Returns the id."""
    _prepare(folder)
    return _Executor(request, name, folder, (), paths).submit_tasks([function])


def check_slurm_is_here() -> None:
    if not shutil.which("sbatch"):
        raise UserError(
            "--slurm needs sbatch, which is not on this machine's PATH.\n"
            "Run the command on the cluster's login node, or leave --slurm out to run it here."
        )


@contextmanager
def _explaining_refusals() -> Iterator[None]:
    try:
        yield
    except (FailedJobError, FailedSubmissionError) as error:
        raise UserError(
            f"Slurm refused the job: {str(error).strip()}\n"
            "`hpc-retina doctor` checks the profile, and --dry-run prints the batch script."
        ) from None


def _as_job(context: JobContext, task: Callable[[], None]) -> None:
    """The entry point of every Slurm task."""
    # submitit ignores SIGTERM.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    # sbatch can time out, or be interrupted, after Slurm has taken the job.
    if not context.attempt.stands():
        sys.exit("hpc-retina: this job's attempt was given up, so it leaves the folder alone.")
    try:
        task()
    except Exception as error:
        if not isinstance(error, UserError | OSError):
            traceback.print_exception(error)
        sys.exit(f"hpc-retina: {describe(error)}")


def _plain_path(folder: Path) -> Path:
    """`folder`, or a link to it if Slurm would expand a % in it, or PYTHONPATH split at a colon."""
    if str(folder).isprintable() and not re.search(r"[%\\:]", str(folder)):
        return folder
    return Path.home() / ".cache" / "hpc-retina" / "jobs" / digest(str(folder))[:16]


def _prepare(folder: Path) -> None:
    versions.snapshot(folder / "private" / "code")
    if (link := _plain_path(folder)) != folder:
        link.parent.mkdir(parents=True, exist_ok=True)
        link.unlink(missing_ok=True)
        link.symlink_to(folder)


def _paths_of(job: Job) -> list[Path]:
    """The files and folders that the job names."""
    values = [*dict(job.options).values(), *vars(job).values(), list(job.upstream())]
    return [item for value in values for item in _items(value) if isinstance(item, Path)]


def _items(value: object) -> Iterable[object]:
    if isinstance(value, dict):
        return value.values()
    return value if isinstance(value, list) else [value]


def _warning_s(profile: Profile) -> int:
    return min(profile.warning_seconds, profile.time * 60 // 3)

"""Turning work and a profile into Slurm jobs, through submitit."""

import os
import re
import shlex
import shutil
import signal
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import submitit
from submitit.core.utils import FailedJobError, FailedSubmissionError

from hpc_retina.cluster.array_jobs import Task, finalise_in_job
from hpc_retina.cluster.context import REQUEUE, JobContext
from hpc_retina.cluster.distributed_jobs import NODES, run_distributed_on_slurm
from hpc_retina.cluster.failures import REQUEUE_REFUSED
from hpc_retina.cluster.jobs import DistributedJob, Job
from hpc_retina.cluster.processes import thread_limits
from hpc_retina.cluster.slurm import scheduler
from hpc_retina.config.profiles import Profile
from hpc_retina.errors import UserError, describe
from hpc_retina.store.atomic import digest
from hpc_retina.store.manifests import JOB

_SBATCH_VARIABLES = {
    "account": "SBATCH_ACCOUNT",
    "gres": "SBATCH_GRES",
    "job_name": "SBATCH_JOB_NAME",
    "mem": "SBATCH_MEM_PER_NODE",
    "partition": "SBATCH_PARTITION",
    "qos": "SBATCH_QOS",
    "signal_delay_s": "SBATCH_SIGNAL",
    "time": "SBATCH_TIMELIMIT",
}


class _Executor(submitit.SlurmExecutor):
    @classmethod
    def affinity(cls) -> int:
        return 2  # a dry run needs no Slurm

    def _make_submission_command(self, submission_file_path: Path) -> list[str]:
        # sbatch lets the environment overrule the script, and a job submitted from inside another
        # would inherit that one's shape.
        inherited = r"(SLURM_(?!CONF|JWT|CLUSTERS)|SLURMD_|SRUN_|SUBMITIT_).*"
        names = [name for name in os.environ if re.fullmatch(inherited, name)]
        names += [name for key, name in _SBATCH_VARIABLES.items() if key in self.parameters]
        unset = [word for name in names for word in ("-u", name)]
        return ["env", *unset, "sbatch", str(submission_file_path)]

    def script(self, array_size: int | None = None) -> str:
        self.parameters["map_count"] = array_size
        return self._make_submission_file_text(self._submitit_command_str, "")


def batch_scripts(job: Job, profile: Profile, workers: int, after: list[str]) -> str:
    """What `submit` would hand to sbatch."""
    name = f"hpc-retina-{job.command}"
    first = _executor_for(job, profile, _main_options(job, profile, workers, name, after))
    if isinstance(job, DistributedJob):
        return first.script()
    last = _executor_for(job, profile, _finaliser_options(profile, name, ["ARRAY_JOB_ID"]))
    array = first.script(workers if workers > 1 else None)
    return f"{array}\n# The finaliser, a second job:\n\n{last.script()}"


def submit(job: Job, context: JobContext, profile: Profile, after: list[str]) -> None:
    """Queue the work behind the jobs `after`, and record its job ids in its claim."""
    attempt, name = context.attempt, context.attempt.slurm_name
    assert name
    link_logs(context.logs)
    first = _executor_for(job, profile, _main_options(job, profile, context.workers, name, after))
    as_job = partial(_as_job, context)
    with refusals():
        if isinstance(job, DistributedJob):
            task = partial(run_distributed_on_slurm, context, _warning_s(profile))
            job_ids = [first.submit(as_job, task).job_id]
        else:
            tasks = [Task(context, number).run_in_array for number in range(context.workers)]
            array = first.map_array(as_job, tasks)[0]
            job_ids = [array.job_id.partition("_")[0]]
            last = _executor_for(job, profile, _finaliser_options(profile, name, job_ids))
            try:
                job_ids.append(last.submit(as_job, partial(finalise_in_job, context)).job_id)
            except BaseException:
                scheduler.cancel(name)  # nothing would ever finish it
                raise
    attempt.record_jobs(job_ids)


def submit_on_each_node(
    function: Callable[[], None], profile: Profile, name: str, folder: Path, seen: Iterable[Path]
) -> str:
    """Queue `function` in the shape of a gang, with its logs in `folder`. Returns the job's id."""
    link_logs(folder)
    executor = _executor(folder, profile, _distributed_options(profile, name, ()), seen)
    with refusals():
        return str(executor.submit(function).job_id)


@contextmanager
def refusals() -> Iterator[None]:
    try:
        yield
    except (FailedJobError, FailedSubmissionError) as error:
        raise UserError(
            f"Slurm refused the job: {str(error).strip()}\n"
            "`hpc-retina doctor` checks the profile, and --dry-run prints the batch script."
        ) from None


def check_slurm_is_here() -> None:
    if not shutil.which("sbatch"):
        raise UserError(
            "--slurm needs sbatch, which is not on this machine's PATH.\n"
            "Run the command on the cluster's login node, or leave --slurm out to run it here."
        )


def _as_job(context: JobContext, task: Callable[[], None]) -> None:
    signal.signal(
        signal.SIGTERM, lambda number, frame: sys.exit(128 + number)
    )  # submitit ignores it
    # sbatch can time out, or be interrupted, after Slurm has taken the job.
    if not context.attempt.stands():
        sys.exit("hpc-retina: this job's attempt was given up, so it leaves the folder alone.")
    try:
        task()
    except Exception as error:
        if not isinstance(error, UserError | OSError):
            traceback.print_exception(error)
        sys.exit(f"hpc-retina: {describe(error)}")


def _plain_path(logs: Path) -> Path:
    """Slurm and submitit both expand % in a path, so such a folder is reached through a link."""
    if str(logs).isprintable() and not re.search(r"[%\\]", str(logs)):
        return logs
    return Path.home() / ".cache" / "hpc-retina" / "logs" / digest(str(logs))[:16]


def link_logs(logs: Path) -> None:
    if (link := _plain_path(logs)) != logs:
        link.parent.mkdir(parents=True, exist_ok=True)
        link.unlink(missing_ok=True)
        link.symlink_to(logs)


def _executor_for(job: Job, profile: Profile, options: Mapping[str, Any]) -> _Executor:
    values = [*dict(job.options).values(), *vars(job).values(), list(job.upstream())]
    items = (item for value in values for item in _items(value))
    seen = [item for item in items if isinstance(item, Path)]
    script = {"setup": [*options["setup"], "trap : TERM"], "teardown": _requeueing(job.out)}
    return _executor(job.out / JOB / "logs", profile, {**options, **script}, seen)


def _requeueing(out: Path) -> list[str]:
    """The end of a batch script. It requeues the job, because a container has no scontrol.

    Slurm itself does not requeue a preempted job that ends within its grace time. The id is spelt
    out because an array's last task has the array's own, which alone would mean every task.
    """
    return [
        "status=$?",
        f"private={shlex.quote(str(out / JOB / 'private'))}",
        'job="${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_}$SLURM_ARRAY_TASK_ID"',
        f'if ! rm "$private/{REQUEUE}$SLURM_JOB_ID" 2>/dev/null; then',
        '  [[ $status != 0 && -d $private ]] || exit "$status"',
        '  state=$(scontrol show job "$job")',
        '  [[ $state == *JobState=RUNNING*PreemptTime=[0-9]* ]] || exit "$status"',
        "fi",
        f'scontrol requeue "$job" || {{ echo "{REQUEUE_REFUSED}"; exit 1; }}',
    ]


def _items(value: object) -> Iterable[object]:
    if isinstance(value, dict):
        return value.values()
    return value if isinstance(value, list) else [value]


def _executor(
    logs: Path, profile: Profile, options: Mapping[str, Any], seen: Iterable[Path]
) -> _Executor:
    """`seen` are the files and folders that a container must be shown."""
    folder = _plain_path(logs)
    python = python_in_container(profile, "gres" in options, [*seen, logs, folder.parent])
    executor = _Executor(folder, python=python)
    executor.update_parameters(**options)
    return executor


def _warning_s(profile: Profile) -> int:
    return min(profile.warning_seconds, profile.time * 60 // 3)


def _main_options(
    job: Job, profile: Profile, workers: int, name: str, after: Sequence[str]
) -> dict[str, Any]:
    if isinstance(job, DistributedJob):
        return _distributed_options(profile, name, after)
    gpus = min(profile.gpus, 1) if job.uses_torch else 0
    options = _array_options(profile, name, after, gpus, one_cpu=not job.uses_torch)
    return {**options, "array_parallelism": profile.array_throttle or workers}


def _distributed_options(profile: Profile, name: str, after: Sequence[str]) -> dict[str, Any]:
    options = _options(profile, name, after, profile.cpus, profile.gpus, profile.memory)
    options["srun_args"].append("--kill-on-bad-exit=1")
    options["setup"].append(f'export {NODES}="$(scontrol show hostnames)"')
    return {**options, "nodes": profile.nodes}


def _finaliser_options(profile: Profile, name: str, after: Sequence[str]) -> dict[str, Any]:
    return _array_options(profile, name, after, gpus=0, one_cpu=True)


def _array_options(
    profile: Profile, name: str, after: Sequence[str], gpus: int, one_cpu: bool
) -> dict[str, Any]:
    """One process, with one GPU's share of a node."""
    shares = max(profile.gpus, 1)
    cpus = 1 if one_cpu else max(profile.cpus // shares, 1)
    if profile.gpus and not gpus and profile.cpu_partition:
        profile = profile.model_copy(
            update={"partition": profile.cpu_partition, "qos": "", "sbatch": {}}
        )
    return _options(profile, name, after, cpus, gpus, profile.memory // shares)


def _options(
    profile: Profile, name: str, after: Sequence[str], cpus: int, gpus: int, megabytes: int
) -> dict[str, Any]:
    # Where Slurm does not fence devices off, a job without GPUs would see other people's.
    variables = thread_limits(cpus) | ({} if gpus else {"CUDA_VISIBLE_DEVICES": ""})
    options = {
        "job_name": name,
        "partition": profile.partition,
        "account": profile.account,
        "qos": profile.qos,
        "time": profile.time,
        "ntasks_per_node": 1,
        "cpus_per_task": cpus,
        "mem": f"{megabytes}M",
        "gres": gpus and ":".join(filter(None, ["gpu", profile.gpu_type, str(gpus)])),
        # afterany, since a job whose afterok fails stays in the queue for ever
        "dependency": after and f"afterany:{':'.join(after)}",
        "signal_delay_s": _warning_s(profile),
        "stderr_to_stdout": True,
        "setup": [*profile.setup, "export " + " ".join(f"{k}={v}" for k, v in variables.items())],
        "srun_args": [f"--cpus-per-task={cpus}", "--export=ALL"],  # srun inherits neither for sure
        "additional_parameters": {"requeue": True, **profile.sbatch},
    }
    # submitit's default key is rejected by sites that track them.
    return {"wckey": None, **{key: value for key, value in options.items() if value}}


def python_in_container(profile: Profile, gpus: bool, seen: Iterable[Path]) -> str | None:
    """The shell words that start it, with the paths `seen` bound. None without a container."""
    if not profile.container:
        return None
    paths = {form for path in seen for form in (path, path.resolve()) if path.exists()}
    outermost = sorted(path for path in paths if not paths.intersection(path.parents))
    words = ["apptainer", "exec", *(["--nv"] if gpus else [])]
    for path in outermost:
        if ":" in str(path) or "," in str(path):
            raise UserError(f"Apptainer cannot bind {path}: rename it without a comma or a colon.")
        words += ["--bind", str(path)]
    command = shlex.join(words)
    if profile.scratch:
        command += f" --bind {_expanding(profile.scratch)}"
    image = str(Path(profile.container).expanduser().absolute())
    return f"{command} {shlex.join([*profile.container_options, image, profile.container_python])}"


def _expanding(path: str) -> str:
    """A shell word in which variables, such as $TMPDIR, are expanded and nothing else is."""
    pieces = re.split(r"(\$\w+|\$\{\w+\})", path)
    return "".join(f'"{p}"' if at % 2 else shlex.quote(p) for at, p in enumerate(pieces) if p)

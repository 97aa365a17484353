"""The one way in: check, claim the folder, then run here or submit. Repeating it is the repair."""

import math
import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from hpc_retina.cluster import progress as job_progress
from hpc_retina.cluster import versions
from hpc_retina.cluster.array_jobs import run_array_locally
from hpc_retina.cluster.attempts import Attempt
from hpc_retina.cluster.cancelling import stop
from hpc_retina.cluster.context import JobContext, plugin_files
from hpc_retina.cluster.distributed_jobs import run_distributed_locally
from hpc_retina.cluster.failures import why_unfinished
from hpc_retina.cluster.jobs import ArrayJob, DistributedJob, Job, SearchJob
from hpc_retina.cluster.processes import local_resources
from hpc_retina.cluster.recipes import check_repeat, make_recipe, pin
from hpc_retina.cluster.slurm import scheduler
from hpc_retina.cluster.slurm.scheduler import SchedulerSilent
from hpc_retina.config.profiles import Profile, load_profile
from hpc_retina.console import format_bytes, progress, say
from hpc_retina.errors import UserError
from hpc_retina.registry import load_plugins
from hpc_retina.store.defaults import Defaults

_FIRST_QUERY_S, _LONGEST_QUERY_S = 5.0, 60.0


def launch(job: Job) -> Path:
    """Make `job`'s folder, or with Slurm see that a job is making it. Returns `--out`."""
    defaults = Defaults(job.out)
    job.options = options = defaults.flags(job.command, job.options)
    job.defaults |= defaults.used
    load_plugins(plugin_files(job))
    profile = load_profile(options)
    awaited = _awaited(job, can_wait=profile is not None)
    recipe = make_recipe(job, inputs_exist=not awaited)
    while True:
        earlier = Attempt.newest(job.out)
        check_repeat(job, recipe)
        if not awaited and job.finished():
            say("\n".join(["Already finished.", *job.summary()]))
            break
        if earlier and earlier.alive():
            check_repeat(job, recipe, in_progress=True)
            if options.dry_run or not (awaited and _doomed(earlier)):
                _join(job, earlier)
                break
            say(f"Replacing {earlier.holder}, which waits for a job that has failed.")
            stop([earlier])
        elif _start(job, recipe, profile, awaited, earlier):
            break
    return options.out


def _awaited(job: Job, can_wait: bool) -> dict[Path, Attempt]:
    """The inputs that Slurm jobs are still making."""
    awaited = {}
    for folder in job.upstream():
        attempt = Attempt.newest(folder)
        if attempt and attempt.alive():
            if not (can_wait and attempt.job_ids) or job.read_manifest():
                raise UserError(
                    f"The input {folder} is still being made, by {attempt.holder}.\n"
                    "Repeat this command when that has ended."
                )
            awaited[folder] = attempt
    return awaited


def _doomed(attempt: Attempt) -> bool:
    return attempt.waits_in_vain() and not (attempt.private / "begun").exists()


def _join(job: Job, attempt: Attempt) -> None:
    news = f"{job.options.out} is already being made, by {attempt.holder}."
    if not (job.options.slurm or job.options.wait or job.options.dry_run):
        raise UserError(f"{news}\nAdd --wait to follow it.")
    say(f"{news} Nothing was submitted.")
    if job.options.wait and not job.options.dry_run:
        _follow(job, attempt)


def _start(
    job: Job,
    recipe: dict[str, Any],
    profile: Profile | None,
    awaited: dict[Path, Attempt],
    earlier: Attempt | None,
) -> bool:
    """False if another command claimed the folder first."""
    after = [attempt.job_ids[-1] for attempt in awaited.values()]
    workers = _workers(job, profile, inputs_exist=not awaited)
    waiting = [f"The job will wait for {folder}, and check it then." for folder in awaited]
    say("\n".join(waiting or job.plan()))
    if profile:
        from hpc_retina.cluster.slurm import submission  # only Slurm work needs submitit
    if job.options.dry_run:
        say(f"Dry run: nothing is written. Workers: {workers}.")
        if not awaited:
            say(_room(job))
        if profile:
            say(submission.batch_scripts(job, profile, workers, after))
        return True
    if profile:
        submission.check_slurm_is_here()
    attempt = Attempt.take(
        job.out,
        earlier,
        job.command if profile else None,
        distributed=isinstance(job, DistributedJob),
        cluster=scheduler.site_config().get("ClusterName", "") if profile else "",
        awaited={str(folder): attempt.path.name for folder, attempt in awaited.items()},
    )
    if attempt is None:
        return False
    context = JobContext(attempt, workers, scratch=profile.scratch if profile else "")
    with context.ending_on_error():
        pin(job, recipe)
        job.prepare()
        if isinstance(job, ArrayJob) and not awaited:
            context = _over_the_rest(context, job)
        context.issue(job)
        if not awaited:
            name = job_progress.KEPT if isinstance(job, ArrayJob) else "0"
            job_progress.Progress(job.unit, *job.progress()).write(job.out, name)
        versions.mention_changes(earlier)
        if profile:
            submission.submit(job, context, profile, after)
        else:
            _run_here(context, job)
    if not profile:
        say("\n".join(job.summary()))
        return True
    say(f"Submitted {attempt.holder}. Logs: {context.logs}")
    if job.options.wait:
        _follow(job, attempt)
    return True


def _workers(job: Job, profile: Profile | None, inputs_exist: bool) -> int:
    asked = job.options.workers
    if profile is None:
        workers = asked or _whole_trials(job, len(local_resources(job.uses_torch).gpus) or 1)
    elif isinstance(job, DistributedJob):
        workers = asked or _whole_trials(job, profile.nodes * max(profile.gpus, 1))
        if workers < profile.nodes:
            raise UserError(
                f"{workers} workers would leave some of {profile.nodes} nodes idle. "
                "Raise --workers or lower --nodes."
            )
    else:
        workers = asked or max(profile.array_tasks, profile.nodes * max(profile.gpus, 1))
        workers = min(workers, scheduler.max_array_tasks() or workers)
    if isinstance(job, SearchJob) and job.trial_workers > 1:
        _check_trial_fits(job, profile)
    if isinstance(job, DistributedJob):
        job.check_workers(workers)
    elif isinstance(job, ArrayJob) and inputs_exist:
        workers = min(workers, len(job.parts()))
    return workers


def _whole_trials(job: Job, workers: int) -> int:
    size = job.trial_workers if isinstance(job, SearchJob) else 1
    return math.ceil(workers / size) * size


def _check_trial_fits(search: SearchJob, profile: Profile | None) -> None:
    if profile:
        gpus, cpus = profile.nodes * profile.gpus, profile.nodes * profile.cpus
    else:
        resources = local_resources(uses_torch=True)
        gpus, cpus = len(resources.gpus), resources.cpus
    if search.trial_workers > (gpus or cpus):
        raise UserError(
            f"A trial of {search.trial_workers} workers does not fit: "
            f"{'the allocation' if profile else 'this machine'} has {gpus or cpus} "
            f"{'GPUs' if gpus else 'CPUs'}.\nLower --trial-workers, or ask Slurm for more."
        )


def _room(job: Job) -> str:
    size, files = job.estimate()
    free = shutil.disk_usage(next(p for p in (job.out, *job.out.parents) if p.exists())).free
    return (
        f"The result will take about {format_bytes(size)} in {files:,} files, and the job's logs a "
        f"few files for each task. The disk has {format_bytes(free)} free"
        + (", which is too little." if size > free else ", before any quota.")
    )


def _over_the_rest(context: JobContext, job: ArrayJob) -> JobContext:
    missing = {index for index, _ in job.unfinished()}
    done = frozenset(range(len(job.parts()))) - missing
    if done:
        say(f"Keeping {len(done):,} finished {job.unit}; {len(missing):,} to go.")
    return JobContext(context.attempt, min(context.workers, len(missing)) or 1, parts_done=done)


def _run_here(context: JobContext, job: Job) -> None:
    versions.require_unchanged(context.attempt)
    with context.attempt.heartbeat(), progress(job.unit, job.progress):
        if isinstance(job, DistributedJob):
            run_distributed_locally(context, job)
        else:
            assert isinstance(job, ArrayJob)
            run_array_locally(context, job)


def _follow(job: Job, attempt: Attempt) -> None:
    """Wait for the claim's holder, and end as it did."""
    say("Waiting. Ctrl-C stops the waiting, not the job.")
    pause_s, asked_at, gone = _FIRST_QUERY_S, time.monotonic(), 0
    with progress(job.unit, job.progress, interval_s=5):
        # Asked twice, because a network filesystem may show the job's last word late.
        while not (attempt := Attempt.read(attempt.path)).ended and gone < 2:
            time.sleep(1)
            if time.monotonic() - asked_at > pause_s:
                with suppress(SchedulerSilent):
                    gone = 0 if attempt.alive() else gone + 1
                pause_s = _FIRST_QUERY_S if gone else min(pause_s * 1.5, _LONGEST_QUERY_S)
                asked_at = time.monotonic()
    if attempt.failure or not attempt.ended:
        raise UserError(why_unfinished(attempt))
    say("\n".join(job.summary()))

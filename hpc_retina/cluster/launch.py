"""Launching a job: check it, start an attempt on its folder, and run it here or submit it.

Launching the same job again continues it.
"""

import math
import shutil
import time
from contextlib import suppress
from pathlib import Path

from hpc_retina.cluster import progress as job_progress
from hpc_retina.cluster import versions
from hpc_retina.cluster.array_jobs import run_array_locally
from hpc_retina.cluster.attempts import Attempt
from hpc_retina.cluster.cancelling import stop
from hpc_retina.cluster.context import JobContext, plugin_files
from hpc_retina.cluster.distributed_jobs import run_distributed_locally
from hpc_retina.cluster.failures import known_jobs, why_unfinished
from hpc_retina.cluster.jobs import ArrayJob, DistributedJob, Job, Recipe, SearchJob
from hpc_retina.cluster.processes import local_resources
from hpc_retina.cluster.recipes import check_repeat, make_recipe, pin
from hpc_retina.cluster.slurm import scheduler
from hpc_retina.cluster.slurm.requests import (
    Request,
    array_size,
    cpu_request,
    distributed_request,
    task_request,
)
from hpc_retina.cluster.slurm.scheduler import SchedulerSilent
from hpc_retina.config.profiles import Profile, load_profile
from hpc_retina.console import format_bytes, progress, say
from hpc_retina.errors import UserError
from hpc_retina.registry import load_plugins
from hpc_retina.store.atomic import has_appeared
from hpc_retina.store.defaults import Defaults

_FIRST_QUERY_S, _LONGEST_QUERY_S = 5.0, 60.0
_FILE_CACHE_S = 90  # NFS may hide a new file for acdirmax, which is 60 s by default


def launch(job: Job) -> Path:
    """Make `job`'s folder, or with Slurm see that a job is making it. Returns `--out`."""
    defaults = Defaults(job.out)
    job.options = options = defaults.flags(job.command, job.options)
    job.defaults |= defaults.used
    load_plugins(plugin_files(job))
    profile = load_profile(options)
    awaited = _awaited(job, profile)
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
        elif _start(job, recipe, _request(job, profile), awaited, earlier):
            break
    return options.out


def _awaited(job: Job, profile: Profile | None) -> dict[Path, Attempt]:
    """The inputs that Slurm jobs are still making."""
    awaited = {}
    for folder in job.upstream():
        attempt = Attempt.newest(folder)
        if attempt and attempt.alive():
            cluster = scheduler.cluster_of(attempt.slurm_name or "")
            can_wait = profile and attempt.job_ids and profile.cluster == cluster
            if not can_wait or job.read_manifest():
                raise UserError(
                    f"The input {folder} is still being made, by {attempt.holder}.\n"
                    "Repeat this command when that has ended."
                )
            awaited[folder] = attempt
    return awaited


def _doomed(attempt: Attempt) -> bool:
    """Whether a queued job waits for an attempt on its input that has since been replaced."""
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
    recipe: Recipe,
    request: Request | None,
    awaited: dict[Path, Attempt],
    earlier: Attempt | None,
) -> bool:
    """Start a new attempt, here or on Slurm. False if another command started one first."""
    after = [attempt.job_ids[-1] for attempt in awaited.values()]
    workers = _workers(job, request, inputs_exist=not awaited)
    waiting = [f"The job will wait for {folder}, and check it then." for folder in awaited]
    say("\n".join(waiting or job.plan()))
    if request:
        from hpc_retina.cluster.slurm import submission  # only Slurm work needs submitit
    if job.options.dry_run:
        say(f"Dry run: nothing is written. Workers: {workers}.")
        if not awaited:
            say(_disk_estimate(job))
        if request:
            say(submission.batch_scripts(job, request, workers, after))
        return True
    if request:
        submission.check_slurm_is_here()
    attempt = Attempt.take(
        job.out,
        earlier,
        job.command if request else None,
        distributed=isinstance(job, DistributedJob),
        cluster=scheduler.site_config().get("ClusterName", "") if request else "",
        awaited={str(folder): attempt.path.name for folder, attempt in awaited.items()},
    )
    if attempt is None:
        return False
    context = JobContext(attempt, workers, scratch=request.profile.scratch if request else "")
    with context.ending_on_error():
        pin(job, recipe)
        job.prepare()
        if isinstance(job, ArrayJob) and not awaited:
            context = _without_finished_parts(context, job)
        context.publish(job)
        if not awaited:
            name = job_progress.KEPT if isinstance(job, ArrayJob) else "0"
            job_progress.Progress(job.unit, *job.progress()).write(job.out, name)
        versions.mention_changes(earlier, attempt)
        if request:
            submission.submit(job, context, request, after)
        else:
            _run_here(context, job)
    if request:
        say(f"Submitted {attempt.holder}. Logs: {context.logs}")
        if job.options.wait:
            _follow(job, attempt)
    return True


def _request(job: Job, profile: Profile | None) -> Request | None:
    if not profile:
        return None
    if isinstance(job, DistributedJob):
        return distributed_request(profile)
    return task_request(profile) if job.uses_torch else cpu_request(profile)


def _workers(job: Job, request: Request | None, inputs_exist: bool) -> int:
    """The number of training workers, or of array tasks."""
    asked = job.options.workers
    if isinstance(job, DistributedJob):
        if request is None:
            workers = asked or _local_workers(job)
        else:
            workers = asked or _whole_trials(job, request.nodes * max(request.gpus, 1))
        if request and workers < request.nodes:
            raise UserError(
                f"{workers} workers would leave some of {request.nodes} nodes idle. "
                "Raise --workers or lower --nodes."
            )
        if isinstance(job, SearchJob) and job.trial_workers > 1:
            _check_trial_fits(job, request)
        job.check_workers(workers)
        return workers
    assert isinstance(job, ArrayJob)
    if request is None:
        workers = asked or len(local_resources(job.uses_torch).gpus) or 1
    else:
        workers = array_size(request, asked)
    return min(workers, len(job.parts())) if inputs_exist else workers


def _local_workers(job: DistributedJob) -> int:
    """One for each of this machine's GPUs, but no more than can share the job's batch."""
    for gpus in range(len(local_resources(uses_torch=True).gpus), 1, -1):
        with suppress(UserError):
            job.check_workers(workers := _whole_trials(job, gpus))
            return workers
    return _whole_trials(job, 1)


def _whole_trials(job: Job, workers: int) -> int:
    """`workers`, rounded up to a whole number of a search's trials."""
    size = job.trial_workers if isinstance(job, SearchJob) else 1
    return math.ceil(workers / size) * size


def _check_trial_fits(search: SearchJob, request: Request | None) -> None:
    if request:
        gpus, cpus = request.nodes * request.gpus, request.nodes * request.cpus
    else:
        resources = local_resources(uses_torch=True)
        gpus, cpus = len(resources.gpus), resources.cpus
    if search.trial_workers > (gpus or cpus):
        raise UserError(
            f"A trial of {search.trial_workers} workers does not fit: "
            f"{'the allocation' if request else 'this machine'} has {gpus or cpus} "
            f"{'GPUs' if gpus else 'CPUs'}.\nLower --trial-workers, or ask Slurm for more."
        )


def _disk_estimate(job: Job) -> str:
    size, files = job.estimate()
    free = shutil.disk_usage(next(p for p in (job.out, *job.out.parents) if p.exists())).free
    return (
        f"The result will take about {format_bytes(size)} in {files:,} files, and the job's logs a "
        f"few files for each task. The disk has {format_bytes(free)} free"
        + (", which is too little." if size > free else ", before any quota.")
    )


def _without_finished_parts(context: JobContext, job: ArrayJob) -> JobContext:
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
    """Wait until the attempt has ended, and succeed or fail as it did."""
    say("Waiting. Ctrl-C stops the waiting, not the job.")
    pause_s, asked_at, give_up_at = _FIRST_QUERY_S, time.monotonic(), math.inf
    with progress(job.unit, job.progress, interval_s=5):
        while not (attempt := Attempt.read(attempt.path)).ended and time.monotonic() < give_up_at:
            time.sleep(1)
            if time.monotonic() - asked_at > pause_s:
                with suppress(SchedulerSilent):
                    give_up_at = _deadline_for_ending(attempt, give_up_at)
                pause_s, asked_at = min(pause_s * 1.5, _LONGEST_QUERY_S), time.monotonic()
    if attempt.failure or not attempt.ended:
        raise UserError(why_unfinished(attempt))
    manifest, deadline = job.out / job.manifest, time.monotonic() + _FILE_CACHE_S
    # Listing the folder is what makes NFS forget that the manifest was missing.
    while has_appeared(manifest) and not manifest.exists() and time.monotonic() < deadline:
        time.sleep(1)
    say("\n".join(job.summary()))


def _deadline_for_ending(attempt: Attempt, earlier: float) -> float:
    """Until when to wait for the file that records the attempt's end.

    A network filesystem may show it late. A job that Slurm saw fail may never have written it.
    """
    if attempt.alive():
        return math.inf
    failed = any(job.state != "COMPLETED" for job in known_jobs(attempt))
    patience_s = _FILE_CACHE_S if attempt.slurm_name and not failed else _FIRST_QUERY_S
    return min(earlier, time.monotonic() + patience_s)

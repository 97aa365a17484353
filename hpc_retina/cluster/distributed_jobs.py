"""Running a `DistributedJob`: a supervisor on each node starts Ray, and Ray starts the workers.

The supervisor of the first node also takes Slurm's signals, has the workers save a checkpoint, and
asks for the requeue.
"""

import math
import os
import signal
import socket
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import IO, Literal

from hpc_retina.cluster.context import JobContext
from hpc_retina.cluster.failures import Cancelled
from hpc_retina.cluster.jobs import DistributedJob, SearchJob
from hpc_retina.cluster.processes import catching, local_resources, watch
from hpc_retina.cluster.progress import reporting_progress
from hpc_retina.cluster.ray.node import START_TIMEOUT_S, START_TRIES, Node, own_address, running
from hpc_retina.cluster.staging import staged
from hpc_retina.console import progress, say
from hpc_retina.errors import UserError
from hpc_retina.store.atomic import has_appeared, write_text

NODES = "HPC_RETINA_NODES"
"""The variable in which the batch script lists the job's nodes."""

Outcome = Literal["complete", "stopped", "lost", "not started"]
"""The last two are Ray's: its head or a node died, or it never came up."""

MAX_STALLS = 3
"""How many allocations in a row may end without progress."""
_POLL_S = 0.5
_LOCAL_GRACE_S = 60
_REQUEUE_S = 10  # kept back from the time to save, to reach the scheduler
_RAY_FAULTS = {"lost": "Ray lost its head or a node", "not started": "Ray did not start"}


def run_distributed_locally(context: JobContext, job: DistributedJob) -> None:
    """One worker runs in this process, and several under Ray."""
    cancelled = watch(context.attempt.cancel_file)
    with (
        catching(signal.SIGINT, signal.SIGTERM) as signals,
        reporting_progress(job.out, 0, job.unit, job.progress),
    ):

        def should_stop() -> bool:
            return bool(signals) or cancelled()

        if context.workers == 1:
            from hpc_retina.training.devices import pick_device
            from hpc_retina.training.distributed import DistributedContext

            complete = job.run(DistributedContext(pick_device()), should_stop)
            outcome = "complete" if complete else "stopped"
        else:
            resources = local_resources(uses_torch=True)
            node = Node(context.private, context.logs, resources, context.workers)
            with (context.logs / "ray.log").open("ab") as log:
                outcome = _supervise(context, job, node, should_stop, _LOCAL_GRACE_S, log)
    if outcome in _RAY_FAULTS:
        raise UserError(
            f"{_RAY_FAULTS[outcome]}. Its logs are in {context.logs}.\n"
            "Repeat the command to continue from the last checkpoint."
        )
    if outcome == "stopped":
        raise KeyboardInterrupt if signals else Cancelled
    context.finish(job)


def run_distributed_on_slurm(context: JobContext, warning_s: int) -> None:
    """The entry point of the one Slurm task on each node."""
    with catching(signal.SIGUSR2, signal.SIGTERM) as signals:
        if int(os.environ["SLURM_PROCID"]):
            with context.reporting():
                _run_other_node(context, _slurm_node(context), lambda: bool(signals))
            return
        cancelled = watch(context.attempt.cancel_file)
        with context.ending_on_error():
            context.forget_errors()  # those from before a requeue
            node = _slurm_node(context)
            try:
                job = context.begin()
                assert isinstance(job, DistributedJob)
                before = job.saved_progress()
                outcome = _run_head_node(
                    context, job, node, lambda: bool(signals) or cancelled(), warning_s
                )
            finally:
                node.over_file.touch()
            if outcome == "complete":
                context.finish(job)
                return
            if cancelled():
                raise Cancelled
            # After SIGTERM, a preempted job is requeued and a cancelled one is not.
            if signal.SIGTERM not in signals:
                _requeue(context, outcome, stalled=job.saved_progress() <= before)
        # A return would have submitit record a result.
        sys.exit(128 + signal.SIGTERM if signal.SIGTERM in signals else 0)


def _slurm_node(context: JobContext) -> Node:
    env = os.environ
    names, rank = env[NODES].split(), int(env["SLURM_PROCID"])
    rendezvous = context.private / f"{env['SLURM_JOB_ID']}.{env.get('SLURM_RESTART_COUNT', 0)}"
    rendezvous.mkdir(exist_ok=True)
    resources, address = local_resources(uses_torch=True), own_address(names, rank)
    return Node(rendezvous, context.logs, resources, context.workers, rank, len(names), address)


def _run_head_node(
    context: JobContext,
    job: DistributedJob,
    node: Node,
    should_stop: Callable[[], bool],
    warning_s: int,
) -> Outcome:
    job.check_workers(context.workers)
    say("\n".join(job.plan()))
    with (
        reporting_progress(job.out, 0, job.unit, job.progress),
        progress(job.unit, job.progress),
        staged(job.upstream(), context.scratch, should_stop) as copies,
    ):
        node = replace(node, copies=copies)
        return _supervise(context, job, node, should_stop, warning_s - _REQUEUE_S, None)


def _supervise(
    context: JobContext,
    job: DistributedJob,
    node: Node,
    should_stop: Callable[[], bool],
    grace_s: float,
    output: IO[bytes] | None,
) -> Outcome:
    """Run Ray's head until the job has an outcome.

    Ray gives its agents a fixed 15 s to start, which a cold shared filesystem can exceed. The next
    try finds the files cached.
    """
    driver = partial(_drive, context, node, isinstance(job, SearchJob))
    for _ in range(START_TRIES):
        if should_stop():
            return "stopped"
        with running(node, driver, output) as head:
            outcome = _await_outcome(context, node, head.poll, should_stop, grace_s)
        if outcome != "not started" or node.head_file.exists():  # other nodes do their own retries
            break
    return outcome


def _await_outcome(
    context: JobContext,
    node: Node,
    exit_code: Callable[[], int | None],
    should_stop: Callable[[], bool],
    grace_s: float,
) -> Outcome:
    start_by, stop_by = time.monotonic() + START_TIMEOUT_S, math.inf
    while True:
        if should_stop() and stop_by == math.inf:
            say("Stopping: saving a checkpoint.")
            node.stop_file.touch()
            stop_by = time.monotonic() + grace_s
        if start_by < math.inf and node.head_file.exists():
            start_by = math.inf
        errors = context.errors()
        gone = exit_code() is not None or time.monotonic() > min(start_by, stop_by)
        reported = node.outcome_file.read_text() if has_appeared(node.outcome_file) else None
        if reported == "complete":
            return "complete"
        if reported or gone or errors:
            if should_stop():
                return "stopped"
            if errors:
                raise UserError(errors[0])
            started = node.head_file.exists() and reported != "not started"
            return "lost" if started else "not started"
        time.sleep(_POLL_S)


def _drive(context: JobContext, node: Node, searching: bool) -> None:
    """Ray's driver. Ray is imported only in the head's process."""
    if searching:
        from hpc_retina.cluster.ray import tune as ray_tune

        with context.reporting():
            ray_tune.drive(context, node)
    else:
        from hpc_retina.cluster.ray import train as ray_train

        ray_train.drive(context, node)


def _run_other_node(context: JobContext, node: Node, signalled: Callable[[], bool]) -> None:
    """Keep this node in Ray's cluster until the head is gone, whatever signals arrive."""
    inputs = context.load().upstream() if context.scratch else ()
    with staged(inputs, context.scratch, signalled) as copies:
        while not has_appeared(node.head_file):
            if has_appeared(node.over_file) or not node.rendezvous.exists():
                return
            time.sleep(_POLL_S)
        head = node.head_file.read_text()
        for _ in range(START_TRIES):
            with running(replace(node, copies=copies)) as process:
                while process.poll() is None and _listens(head):
                    time.sleep(2 * _POLL_S)
            # If Ray has ended here after it joined, the head notices and requeues the job.
            if not _listens(head) or has_appeared(node.joined_file):
                return
        write_text(node.outcome_file, "not started")


def _listens(address: str) -> bool:
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host, int(port)), timeout=5).close()
    except OSError as error:
        return not isinstance(error, ConnectionRefusedError)  # a busy head is slow, not gone
    return True


def _requeue(context: JobContext, outcome: Outcome, stalled: bool) -> None:
    """Ask for a requeue, unless too many allocations in a row have made no progress."""
    counter = context.private / "stalls"
    earlier = int(counter.read_text()) if counter.exists() else 0
    stalls = earlier + 1 if stalled else 0
    if stalls >= MAX_STALLS:
        if outcome not in _RAY_FAULTS:
            raise UserError(
                f"The time limit came {stalls} times in a row with no progress. Raise --time."
            )
        usual = "too little --memory" if outcome == "lost" else "a slow shared filesystem"
        raise UserError(
            f"{_RAY_FAULTS[outcome]} in {stalls} allocations in a row, with no progress.\n"
            f"Its logs are in {context.logs}. The usual cause is {usual}."
        )
    counter.write_text(str(stalls))
    say(f"{_RAY_FAULTS[outcome]}. Requeueing." if outcome in _RAY_FAULTS else "Requeueing.")
    context.requeue()

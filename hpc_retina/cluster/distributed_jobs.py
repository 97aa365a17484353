"""The gang: one supervisor on each node, over a private Ray cluster that runs the workers."""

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
from hpc_retina.cluster.processes import local_resources, noting, watch
from hpc_retina.cluster.progress import reporting_progress
from hpc_retina.cluster.ray.node import START_TIMEOUT_S, Node, own_address, running
from hpc_retina.cluster.staging import staged
from hpc_retina.console import progress, say
from hpc_retina.errors import UserError
from hpc_retina.store.atomic import has_appeared

NODES = "HPC_RETINA_NODES"
"""The variable in which the batch script lists the job's nodes."""

Outcome = Literal["complete", "stopped", "lost"]

_POLL_S = 0.5
_LOCAL_GRACE_S = 60
_REQUEUE_S = 10  # kept back from the warning, to reach the scheduler
_STALLS = 3


def run_distributed_locally(context: JobContext, job: DistributedJob) -> None:
    cancelled = watch(context.attempt.cancel_file)
    with (
        noting(signal.SIGINT, signal.SIGTERM) as signals,
        reporting_progress(job.out, 0, job.unit, job.progress),
    ):

        def should_stop() -> bool:
            return bool(signals) or cancelled()

        if context.workers == 1:
            from hpc_retina.training.devices import pick_device
            from hpc_retina.training.distributed import DistributedContext

            outcome = (
                "complete" if job.run(DistributedContext(pick_device()), should_stop) else "stopped"
            )
        else:
            node = Node(context.private, local_resources(uses_torch=True), context.workers)
            with (context.logs / "ray.log").open("ab") as log:
                outcome = _supervise(context, job, node, should_stop, _LOCAL_GRACE_S, log)
    if outcome == "lost":
        raise UserError(
            f"Ray was killed or did not start; its log is in {context.logs}.\n"
            "Repeat the command to continue from the last checkpoint."
        )
    if outcome == "stopped":
        raise KeyboardInterrupt if signals else Cancelled
    context.finish(job)


def run_distributed_on_slurm(context: JobContext, warning_s: int) -> None:
    """What the one task on each node does."""
    with noting(signal.SIGUSR2, signal.SIGTERM) as signals:
        if int(os.environ["SLURM_PROCID"]):
            with context.reporting():
                _stand_by(context, _slurm_node(context), lambda: bool(signals))
            return
        cancelled = watch(context.attempt.cancel_file)
        with context.ending_on_error():
            context.forget_errors()  # of the stay before a requeue
            node = _slurm_node(context)
            try:
                job = context.begin()
                assert isinstance(job, DistributedJob)
                before = job.saved_progress()
                outcome = _lead(context, job, node, lambda: bool(signals) or cancelled(), warning_s)
            finally:
                (node.meeting / "over").touch()
            if outcome == "complete":
                context.finish(job)
                say("\n".join(job.summary()))
                return
            if cancelled():
                raise Cancelled
            # After SIGTERM, a preempted job is requeued and a cancelled one is not.
            if signal.SIGTERM not in signals:
                _requeue(context, outcome, stalled=job.saved_progress() <= before)
        # A return would have submitit record a result.
        sys.exit(128 + signal.SIGTERM if signal.SIGTERM in signals else 0)


def _lead(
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


def _slurm_node(context: JobContext) -> Node:
    env = os.environ
    names, rank = env[NODES].split(), int(env["SLURM_PROCID"])
    meeting = context.private / f"{env['SLURM_JOB_ID']}.{env.get('SLURM_RESTART_COUNT', 0)}"
    meeting.mkdir(exist_ok=True)
    resources = local_resources(uses_torch=True)
    if env.get("CUDA_VISIBLE_DEVICES") and not resources.gpus:
        say(f"{names[rank]}: the job has GPUs, but this build of torch cannot use them.")
    return Node(meeting, resources, context.workers, rank, len(names), own_address(names, rank))


def _supervise(
    context: JobContext,
    job: DistributedJob,
    node: Node,
    should_stop: Callable[[], bool],
    grace_s: float,
    output: IO[bytes] | None,
) -> Outcome:
    """Run the head. Of all of a job's processes, only it and the leading workers poll files."""
    if should_stop():
        return "stopped"
    start_by, stop_by = time.monotonic() + START_TIMEOUT_S, math.inf
    with running(node, partial(_drive, context, node, isinstance(job, SearchJob)), output) as head:
        while True:
            if should_stop() and stop_by == math.inf:
                say("Stopping: saving a checkpoint.")
                node.stop_file.touch()
                stop_by = time.monotonic() + grace_s
            if start_by < math.inf and node.head_file.exists():
                start_by = math.inf
            errors = context.errors()
            gone = head.poll() is not None or time.monotonic() > min(start_by, stop_by)
            said = node.outcome_file.read_text() if has_appeared(node.outcome_file) else None
            if said == "complete":
                return "complete"
            if said or gone or errors:
                if should_stop():
                    return "stopped"
                if errors:
                    raise UserError(errors[0])
                return "lost"
            time.sleep(_POLL_S)


def _drive(context: JobContext, node: Node, searching: bool) -> None:
    """Ray is imported in the head's process only."""
    if searching:
        from hpc_retina.cluster.ray import tune as ray_tune

        with context.reporting():
            ray_tune.drive(context, node)
    else:
        from hpc_retina.cluster.ray import train as ray_train

        ray_train.drive(context, node)


def _stand_by(context: JobContext, node: Node, signalled: Callable[[], bool]) -> None:
    """Keep this node in the cluster until the head is gone, whatever signals arrive."""
    inputs = context.load().upstream() if context.scratch else ()
    with staged(inputs, context.scratch, signalled) as copies:
        while not has_appeared(node.head_file):
            if (node.meeting / "over").exists() or not node.meeting.exists():
                return
            time.sleep(_POLL_S)
        head = node.head_file.read_text()
        # If Ray ends here first, the head notices, and requeues the job.
        with running(replace(node, copies=copies)) as process:
            while process.poll() is None and _listens(head):
                time.sleep(2 * _POLL_S)


def _listens(address: str) -> bool:
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host, int(port)), timeout=5).close()
    except OSError as error:
        return not isinstance(error, ConnectionRefusedError)  # a busy head is slow, not gone
    return True


def _requeue(context: JobContext, outcome: Outcome, stalled: bool) -> None:
    tally = context.private / "stalls"
    stalls = (int(tally.read_text()) if tally.exists() else 0) + 1 if stalled else 0
    if stalls >= _STALLS:
        raise UserError(
            f"Ray lost its head or a node {stalls} times in a row with no progress between.\n"
            "Raise --memory, or look for the cause with `hpc-retina logs` and `hpc-retina doctor`."
            if outcome == "lost"
            else f"The time limit came {stalls} times in a row with no progress. Raise --time."
        )
    tally.write_text(str(stalls))
    say("Ray lost its head or a node. Requeueing." if outcome == "lost" else "Requeueing.")
    context.requeue()

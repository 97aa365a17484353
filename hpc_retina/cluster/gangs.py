"""The gang: one supervisor on each node, over a private Ray cluster that runs the workers."""

import math
import os
import signal
import sys
import time
from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import IO

from hpc_retina.cluster import scheduler
from hpc_retina.cluster.orders import Order
from hpc_retina.cluster.ray_node import Node, own_address, running
from hpc_retina.cluster.resources import local_resources
from hpc_retina.cluster.signals import noting
from hpc_retina.cluster.work import Gang
from hpc_retina.console import progress, say
from hpc_retina.errors import UserError

_POLL_S = 0.5
_LOCAL_GRACE_S = 60
_REQUEUE_S = 10  # kept back from the warning, to reach the scheduler
_STALLS = 3


def run_gang_locally(order: Order, gang: Gang) -> None:
    with noting(signal.SIGINT, signal.SIGTERM) as signals:
        if order.workers == 1:
            from hpc_retina.methods.devices import pick_device
            from hpc_retina.training.team import Team

            complete = gang.run(Team(pick_device()), lambda: bool(signals))
        else:
            node = Node(order.private, local_resources(uses_torch=True), order.workers)
            with (order.logs / "ray.log").open("ab") as log:
                complete = _supervise(order, node, signals, _LOCAL_GRACE_S, log)
    if not complete:
        raise KeyboardInterrupt
    order.finish(gang)


def run_gang_in_job(order: Order, warning_s: int) -> None:
    """What the one task on each node does."""
    with noting(signal.SIGUSR2, signal.SIGTERM) as signals:
        if int(os.environ["SLURM_PROCID"]):
            with order.reporting():
                _stand_by(order, _slurm_node(order))
            return
        with order.ending_on_error():
            order.forget_errors()  # of the stay before a requeue
            node = _slurm_node(order)
            try:
                gang = order.begin()
                assert isinstance(gang, Gang)
                gang.check_workers(order.workers)
                say("\n".join(gang.plan()))
                before = gang.progress()
                with progress(gang.unit, gang.progress):
                    complete = _supervise(order, node, signals, warning_s - _REQUEUE_S, None)
            finally:
                (node.meeting / "over").touch()
            if complete:
                order.finish(gang)
                say("\n".join(gang.summary()))
                return
            # After SIGTERM it is Slurm's turn: it requeues a preempted job, not a cancelled one.
            if signal.SIGTERM not in signals:
                _requeue(order, stalled=gang.progress() == before, signals=signals)
        sys.exit(0)  # a return would have submitit record a result


def _slurm_node(order: Order) -> Node:
    env, names = os.environ, scheduler.node_names()
    rank = int(env["SLURM_PROCID"])
    meeting = order.private / f"{env['SLURM_JOB_ID']}.{env.get('SLURM_RESTART_COUNT', 0)}"
    meeting.mkdir(exist_ok=True)
    resources = local_resources(uses_torch=True)
    if env.get("CUDA_VISIBLE_DEVICES") and not resources.gpus:
        say(f"{names[rank]}: the job has GPUs, but this build of torch cannot use them.")
    return Node(meeting, resources, order.workers, rank, len(names), own_address(names, rank))


def _supervise(
    order: Order, node: Node, signals: Collection[int], grace_s: float, output: IO[bytes] | None
) -> bool:
    """Run the head. True if the gang completed, False if a signal stopped it."""
    stop_file, outcome_file = node.meeting / "stop", node.meeting / "outcome"
    driver = partial(_drive, order, node, str(Path.home()), stop_file, outcome_file)
    deadline = math.inf
    with running(node, driver, output) as head:
        while not outcome_file.exists():
            if signals and deadline == math.inf:
                say("Stopping: saving a checkpoint.")
                stop_file.touch()
                deadline = time.monotonic() + grace_s
            errors = order.errors()
            if errors or head.poll() is not None or time.monotonic() > deadline:
                if outcome_file.exists():
                    break
                if signals:
                    return False
                raise UserError(
                    errors[0]
                    if errors
                    else f"Ray ended unexpectedly (code {head.returncode}); see {order.logs}.\n"
                    "Repeat the command to continue from the last checkpoint."
                )
            time.sleep(_POLL_S)
        return outcome_file.read_text() == "complete"


def _drive(order: Order, node: Node, home: str, stop_file: Path, outcome_file: Path) -> None:
    from hpc_retina.cluster.ray_train import drive  # Ray is imported in the head's process only

    drive(order, node, home, stop_file, outcome_file)


def _stand_by(order: Order, node: Node) -> None:
    """Keep this node in the cluster until the head is done, whatever signals arrive."""

    def over() -> bool:
        return (node.meeting / "over").exists() or not node.meeting.exists()

    while not node.head_file.exists():
        if over():
            return
        time.sleep(_POLL_S)
    with running(node) as process:
        while not over():
            if process.poll() is not None:
                time.sleep(5)  # Ray here also ends when the head does, a moment before it says so
                if not over():
                    raise UserError(
                        f"Ray ended unexpectedly on node {node.rank}; see {order.logs}.\n"
                        "Repeat the command to continue from the last checkpoint."
                    )
            time.sleep(_POLL_S)


def _requeue(order: Order, stalled: bool, signals: Collection[int]) -> None:
    tally = order.private / "stalls"
    stalls = (int(tally.read_text()) if tally.exists() else 0) + 1 if stalled else 0
    if stalls >= _STALLS:
        raise UserError(
            f"The time limit came {stalls} times in a row before training had begun. Raise --time."
        )
    tally.write_text(str(stalls))
    say("Requeueing.")
    try:
        scheduler.requeue()
    except UserError as error:
        if signal.SIGTERM not in signals:  # else a preemption has requeued it in the meantime
            raise UserError(
                f"{error}\nRepeat the command to continue from the checkpoint."
            ) from None

"""Ray Train supplies the workers' processes, devices and restarts, but not their checkpoints."""

import os
import secrets
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import pyarrow.fs
import ray
import ray.train
from ray.train.backend import Backend, BackendConfig
from ray.train.collective import broadcast_from_rank_zero
from ray.train.v2._internal.callbacks.datasets import DatasetsCallback
from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from hpc_retina.cluster.context import JobContext
from hpc_retina.cluster.jobs import DistributedJob, Job
from hpc_retina.cluster.processes import watch
from hpc_retina.cluster.ray.node import Node
from hpc_retina.console import say
from hpc_retina.errors import UserError, describe
from hpc_retina.store.atomic import write_text

if TYPE_CHECKING:
    from hpc_retina.training.distributed import DistributedContext

MAX_RESTARTS = 3
_COLLECTIVE_TIMEOUT = timedelta(minutes=30)  # the others wait while rank 0 validates


class _SharedGpus(Backend):
    share_cuda_visible_devices = True  # NCCL's direct transfers need to see the node's other GPUs


class _Config(BackendConfig):
    @property
    def backend_cls(self) -> type[Backend]:
        return _SharedGpus


class _Trainer(DataParallelTrainer):
    def _create_default_callbacks(self) -> list[Any]:
        # The cleaner needs Ray's dashboard, and without it only writes a warning every second.
        # Ray Data is not used, and would keep two more processes polling beside the workers.
        callbacks = super()._create_default_callbacks()
        unwanted = PlacementGroupCleanerCallback, DatasetsCallback
        return [callback for callback in callbacks if not isinstance(callback, unwanted)]


@contextmanager
def working(context: JobContext, node: Node) -> Iterator[Job]:
    """Load the job in one of Ray's worker processes."""
    os.environ["HOME"] = node.home
    try:
        yield context.load()
    except (UserError, OSError) as error:
        context.report(error)  # a restart would only repeat it, so the supervisor ends the job
        raise


def drive(context: JobContext, node: Node) -> None:
    """Train until the job is complete or the stop file appears, and write which it was."""

    def work(distributed: "DistributedContext") -> None:
        with working(context, node) as job:
            assert isinstance(job, DistributedJob)
            complete = job.run(distributed, watch(node.stop_file))
        if distributed.is_main:
            write_text(node.outcome_file, "complete" if complete else "stopped")

    try:
        train_workers(node, "ray", node.workers, work, MAX_RESTARTS)
    except ray.train.TrainingFailedError as error:
        failed = f"Workers failed {MAX_RESTARTS + 1} times: {cause_of(error)}"
        context.report(UserError(f"{failed}\nThe log is in {context.logs}."))
        raise


def cause_of(error: ray.train.TrainingFailedError) -> str:
    """The first line of a worker's error. CUDA's errors go on with lines of general advice."""
    if "died" in str(error):
        return "a worker was killed each time, most likely for want of memory. Raise --memory."
    failures = getattr(error, "worker_failures", {}).values()
    causes = [describe(getattr(failure, "_base_exc", failure)) for failure in failures]
    # When one worker fails, the others lose their connection to it.
    causes.sort(key=lambda cause: "by peer" in cause or "NCCL" in cause)
    return causes[0].partition("\n")[0] if causes else str(error).strip().splitlines()[-1]


def train_workers(
    node: Node, name: str, size: int, work: Callable[["DistributedContext"], None], restarts: int
) -> None:
    """Call `work` in each of `size` new workers. Raises TrainingFailedError."""

    def worker() -> None:
        with _joining_workers(node) as distributed:
            work(distributed)

    _Trainer(
        worker,
        backend_config=_Config(),
        scaling_config=ray.train.ScalingConfig(
            num_workers=size,
            use_gpu=bool(node.resources.gpus),
            resources_per_worker=node.worker_needs(),
        ),
        run_config=ray.train.RunConfig(
            name=name,
            storage_path=str(node.rendezvous),
            storage_filesystem=pyarrow.fs.LocalFileSystem(),
            failure_config=ray.train.FailureConfig(max_failures=restarts),
        ),
    ).fit()


@contextmanager
def _joining_workers(node: Node) -> Iterator["DistributedContext"]:
    """Take this worker's device, and form torch's process group with the other workers."""
    import torch
    from ray.train.torch import get_device

    from hpc_retina.training.distributed import DistributedContext, process_group

    context, device = ray.train.get_context(), get_device()
    rank, world_size = context.get_world_rank(), context.get_world_size()
    distributed = DistributedContext(device, rank, world_size)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    say(f"Worker {rank} of {world_size} is on {socket.gethostname()} ({device}).")
    if world_size == 1:
        yield distributed
        return
    folder = node.rendezvous / f"store-{broadcast_from_rank_zero(secrets.token_hex(8))}"
    nccl = node.workers_per_gpu == 1  # NCCL cannot have two workers on one GPU
    with process_group(distributed, folder, nccl, _COLLECTIVE_TIMEOUT):
        yield distributed

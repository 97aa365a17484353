"""Ray Train supplies a gang's processes, devices and restarts. The loop keeps the checkpoints."""

import os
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
from hpc_retina.errors import UserError
from hpc_retina.store.atomic import write_text

if TYPE_CHECKING:
    from hpc_retina.training.distributed import DistributedContext

_RESTARTS = 3
_COLLECTIVE_TIMEOUT = timedelta(minutes=30)  # the others wait while the leader validates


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
        unwanted = PlacementGroupCleanerCallback, DatasetsCallback
        return [one for one in super()._create_default_callbacks() if not isinstance(one, unwanted)]


@contextmanager
def working(context: JobContext, node: Node) -> Iterator[Job]:
    """The work, in one of Ray's worker processes."""
    os.environ["HOME"] = node.home
    try:
        yield context.load()
    except (UserError, OSError) as error:
        context.report(error)  # a restart would only repeat it, so the supervisor ends the job
        raise


def drive(context: JobContext, node: Node) -> None:
    """Run the gang until it is complete or the stop file appears, and write which it was."""

    def job(distributed: "DistributedContext") -> None:
        with working(context, node) as job:
            assert isinstance(job, DistributedJob)
            complete = job.run(distributed, watch(node.stop_file))
        if distributed.is_main:
            write_text(node.outcome_file, "complete" if complete else "stopped")

    try:
        train_workers(node, "ray", node.workers, job, _RESTARTS)
    except ray.train.TrainingFailedError as error:
        cause = str(error).strip().splitlines()[-1]
        if "died" in str(error):
            cause = "a worker was killed each time, most likely for want of memory. Raise --memory."
        context.report(
            UserError(
                f"Workers failed {_RESTARTS + 1} times: {cause}\nThe log is in {context.logs}."
            )
        )
        raise


def train_workers(
    node: Node, name: str, size: int, job: Callable[["DistributedContext"], None], restarts: int
) -> None:
    """Call `job` in each of `size` new workers. Raises TrainingFailedError."""

    def worker() -> None:
        job(_init_process_group(node.workers_per_gpu))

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
            storage_path=str(node.meeting),
            storage_filesystem=pyarrow.fs.LocalFileSystem(),
            failure_config=ray.train.FailureConfig(max_failures=restarts),
        ),
    ).fit()


def _init_process_group(workers_per_gpu: int) -> "DistributedContext":
    import torch
    import torch.distributed as dist
    from ray.train.torch import get_device

    from hpc_retina.training.distributed import DistributedContext

    context = ray.train.get_context()
    distributed = DistributedContext(
        get_device(), context.get_world_rank(), context.get_world_size()
    )
    if distributed.device.type == "cuda":
        torch.cuda.set_device(distributed.device)
    say(
        f"Worker {distributed.rank} of {distributed.world_size} is on {socket.gethostname()} ({distributed.device})."
    )
    if distributed.world_size == 1:
        return distributed
    # Left to itself, torch's store listens on every interface, also on a laptop.
    listener = (
        socket.create_server((ray.util.get_node_ip_address(), 0)) if distributed.is_main else None
    )
    host, port = broadcast_from_rank_zero(listener.getsockname() if listener else ("", 0))
    store = dist.TCPStore(
        host,
        port,
        distributed.world_size,
        is_master=distributed.is_main,
        timeout=_COLLECTIVE_TIMEOUT,
        master_listen_fd=listener.detach() if listener else None,
    )
    # NCCL cannot have two workers on one GPU.
    backend = "cpu:gloo,cuda:nccl" if workers_per_gpu == 1 else "gloo"
    dist.init_process_group(
        backend,
        store=store,
        rank=distributed.rank,
        world_size=distributed.world_size,
        timeout=_COLLECTIVE_TIMEOUT,
    )
    return distributed

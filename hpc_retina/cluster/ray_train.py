"""Ray Train supplies a gang's processes, devices and restarts. The loop keeps the checkpoints."""

import math
import os
import socket
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow.fs
import ray
import ray.train
from ray.train.backend import Backend, BackendConfig
from ray.train.collective import broadcast_from_rank_zero
from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from hpc_retina.cluster.orders import Order
from hpc_retina.cluster.ray_node import SLOT, Node
from hpc_retina.cluster.work import Gang
from hpc_retina.console import say
from hpc_retina.errors import UserError
from hpc_retina.store.atomic import write_text

if TYPE_CHECKING:
    from hpc_retina.training.team import Team

_RESTARTS = 3
_COLLECTIVE_TIMEOUT = timedelta(minutes=30)  # the others wait while the leader validates
_STOP_POLL_S = 0.5


class _SharedGpus(Backend):
    share_cuda_visible_devices = True  # NCCL's direct transfers need to see the node's other GPUs


class _Config(BackendConfig):
    @property
    def backend_cls(self) -> type[Backend]:
        return _SharedGpus


class _Trainer(DataParallelTrainer):
    def _create_default_callbacks(self) -> list[Any]:
        # The cleaner needs Ray's dashboard, and without it only writes a warning every second.
        callbacks = super()._create_default_callbacks()
        return [one for one in callbacks if not isinstance(one, PlacementGroupCleanerCallback)]


def drive(order: Order, node: Node, home: str, stop_file: Path, outcome_file: Path) -> None:
    """Run the gang until it is complete or `stop_file` appears, and write which it was."""
    gpus = len(node.resources.gpus)
    workers_per_gpu = math.ceil(node.most_workers / gpus) if gpus else 0
    cpus = node.resources.cpus / node.most_workers
    needs = {
        SLOT: 1,
        "CPU": math.floor(cpus) or math.floor(cpus * 100) / 100,
        "GPU": math.floor(100 / workers_per_gpu) / 100 if gpus else 0,
    }

    def work() -> None:
        os.environ["HOME"] = home
        try:
            gang = order.load()
            assert isinstance(gang, Gang)
            team = _form_team(workers_per_gpu)
            complete = gang.run(team, _watch(stop_file))
        except (UserError, OSError) as error:
            order.report(error)  # a restart would only repeat it, so the supervisor ends the job
            raise
        if team.leads:
            write_text(outcome_file, "complete" if complete else "stopped")

    trainer = _Trainer(
        work,
        backend_config=_Config(),
        scaling_config=ray.train.ScalingConfig(
            num_workers=node.workers, use_gpu=bool(gpus), resources_per_worker=needs
        ),
        run_config=ray.train.RunConfig(
            name="ray",
            storage_path=str(node.meeting),
            storage_filesystem=pyarrow.fs.LocalFileSystem(),
            failure_config=ray.train.FailureConfig(max_failures=_RESTARTS),
        ),
    )
    try:
        trainer.fit()
    except ray.train.TrainingFailedError as error:
        cause = str(error).strip().splitlines()[-1]
        order.report(
            UserError(f"Workers failed {_RESTARTS + 1} times: {cause}\nThe log is in {order.logs}.")
        )
        raise


def _form_team(workers_per_gpu: int) -> "Team":
    import torch
    import torch.distributed as dist
    from ray.train.torch import get_device

    from hpc_retina.training.team import Team

    context = ray.train.get_context()
    team = Team(get_device(), context.get_world_rank(), context.get_world_size())
    if team.device.type == "cuda":
        torch.cuda.set_device(team.device)
    say(f"Worker {team.rank} of {team.size} is on {socket.gethostname()} ({team.device}).")
    if team.size == 1:
        return team
    # Left to itself, torch's store listens on every interface, also on a laptop.
    listener = socket.create_server((ray.util.get_node_ip_address(), 0)) if team.leads else None
    host, port = broadcast_from_rank_zero(listener.getsockname() if listener else ("", 0))
    store = dist.TCPStore(
        host,
        port,
        team.size,
        is_master=team.leads,
        timeout=_COLLECTIVE_TIMEOUT,
        master_listen_fd=listener.detach() if listener else None,
    )
    # NCCL cannot have two workers on one GPU.
    backend = "cpu:gloo,cuda:nccl" if workers_per_gpu == 1 else "gloo"
    dist.init_process_group(
        backend, store=store, rank=team.rank, world_size=team.size, timeout=_COLLECTIVE_TIMEOUT
    )
    return team


def _watch(file: Path) -> Callable[[], bool]:
    """Whether `file` exists, without asking a shared filesystem at every step."""
    next_look = 0.0

    def exists() -> bool:
        nonlocal next_look
        if time.monotonic() < next_look:
            return False
        next_look = time.monotonic() + _STOP_POLL_S
        return file.exists()

    return exists

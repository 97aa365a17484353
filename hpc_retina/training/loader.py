"""The data loader. A batch depends only on its step's number, so resuming is exact."""

from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from hpc_retina.errors import UserError
from hpc_retina.training.devices import prefetch
from hpc_retina.training.distributed import DistributedContext
from hpc_retina.training.method import Method, Sampler

MAX_LOADER_WORKERS = 8

Batch = dict[str, Tensor]


class StepBatches(Dataset[Batch | Exception]):
    """Item n is this worker's share of the batch of step n."""

    def __init__(self, method: Method[Any, Any], distributed: DistributedContext) -> None:
        self.method, self.distributed = method, distributed

    def __getitem__(self, step: int) -> Batch | Exception:
        size, seed = self.method.config.batch_size, self.method.config.seed
        positions = range(step * size, (step + 1) * size)[self.distributed.share(size)]
        try:
            arrays = self.method.batch(Sampler(seed, positions))
        except (UserError, OSError) as error:
            return error  # if it were raised, DataLoader would put a traceback into its message
        return {name: torch.from_numpy(array) for name, array in arrays.items()}


def default_loader_workers(device: torch.device) -> int:
    """Beside a GPU, the cores that the step leaves free. On a CPU the step needs them all."""
    return 0 if device.type == "cpu" else min(torch.get_num_threads() - 1, MAX_LOADER_WORKERS)


def batches(
    method: Method[Any, Any], distributed: DistributedContext, steps: range, workers: int = 0
) -> Generator[Batch]:
    """This worker's share of the batch of each of `steps`, on its device.

    They are read ahead by `workers` DataLoader processes, or with 0 by one thread.
    """
    dataset, device = StepBatches(method, distributed), distributed.device
    stream: Iterator[Batch | Exception]
    with ExitStack() as stack:
        if workers and not method.batch_in_one_process:
            loader = DataLoader(
                dataset,
                batch_size=None,
                sampler=steps,
                num_workers=workers,
                multiprocessing_context="fork",  # the method's networks need not be pickled
                pin_memory=device.type == "cuda",
                generator=torch.Generator(),  # or it would draw from torch's global one
            )
            stream = iter(loader)
        else:
            thread = stack.enter_context(ThreadPoolExecutor(1))
            stream = stack.enter_context(closing(prefetch(dataset.__getitem__, steps, thread)))
        for batch in stream:
            if isinstance(batch, Exception):
                raise batch
            if device.type == "cuda":  # free if DataLoader has pinned it
                batch = {name: tensor.pin_memory() for name, tensor in batch.items()}
            yield {name: tensor.to(device, non_blocking=True) for name, tensor in batch.items()}

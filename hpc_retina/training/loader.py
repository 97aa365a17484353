"""Batches, read ahead of the steps that use them."""

from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any

import torch
from torch import Tensor

from hpc_retina.training.devices import prefetch
from hpc_retina.training.distributed import DistributedContext
from hpc_retina.training.method import Method, Sampler


def batches(
    method: Method[Any, Any], distributed: DistributedContext, steps: range
) -> Generator[dict[str, Tensor]]:
    """This worker's share of the batch of each of `steps`, on its device."""
    batch_size = method.config.batch_size

    def read(step: int) -> dict[str, Tensor]:
        positions = range(step * batch_size, (step + 1) * batch_size)[distributed.share(batch_size)]
        arrays = method.batch(Sampler(method.config.seed, positions))
        tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
        if distributed.device.type != "cuda":
            return tensors
        with torch.cuda.device(distributed.device):  # a new thread would otherwise start on GPU 0
            return {name: tensor.pin_memory() for name, tensor in tensors.items()}

    with ThreadPoolExecutor(1) as reader, closing(prefetch(read, steps, reader)) as stream:
        for batch in stream:
            yield {
                name: part.to(distributed.device, non_blocking=True) for name, part in batch.items()
            }

"""Choosing the device, keeping it busy, and moving images to and from networks."""

import ctypes
import os
import platform
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import cache
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from hpc_retina.training.gpus import usable_gpus

Item = TypeVar("Item")
Result = TypeVar("Result")

_EXTRA_PREFETCHED = 2


def prefetch(
    work: Callable[[Item], Result], items: Iterable[Item], pool: Executor, threads: int = 1
) -> Generator[Result]:
    """`map`, in order, with only a few results waiting in memory. No work outlasts it."""
    queue: deque[Future[Result]] = deque()
    try:
        for item in items:
            queue.append(pool.submit(work, item))
            if len(queue) > threads + _EXTRA_PREFETCHED:
                yield queue.popleft().result()
        while queue:
            yield queue.popleft().result()
    finally:
        wait([future for future in queue if not future.cancel()])


_MAX_THREADS = 8  # more would only wait for the GIL


@cache
def keep_freed_memory() -> None:
    """Have glibc's malloc reuse large blocks, for the rest of this process.

    By default it returns each large tensor to the kernel, and the next one is faulted in and
    zeroed page by page. That can take half of a training step's CPU time.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    m_trim_threshold, m_top_pad, m_mmap_max = -1, -2, -4  # from malloc.h
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(m_mmap_max, 0)
    mallopt(m_trim_threshold, 2**30)
    mallopt(m_top_pad, 2**26)  # other threads' arenas heed only this one


def pick_device(*, exact: bool = False) -> torch.device:
    """A GPU where there is one, and else the CPU. Refuses a GPU that torch cannot use.

    `exact` turns TF32 off, whose rounding would make an image depend on the rest of its batch.
    """
    if not usable_gpus():
        keep_freed_memory()
        return torch.device("cpu")
    if exact:
        torch.backends.cudnn.benchmark = False
        torch.backends.cudnn.allow_tf32 = False
        torch.backends.cuda.matmul.allow_tf32 = False
    return torch.device("cuda", torch.cuda.current_device())


def thread_map(
    work: Callable[[Item], Result], items: Iterable[Item], most: int = _MAX_THREADS
) -> Generator[Result]:
    """`map`, with torch's cores divided among up to `most` items at once.

    So one item's decoding or compression overlaps with another's network, on a CPU or a GPU.
    """
    cores = torch.get_num_threads()
    threads = max(1, min(cores, most, _MAX_THREADS))
    try:
        yield from prefetch(work, items, _pool(os.getpid(), threads, cores // threads), threads)
    finally:
        torch.set_num_threads(cores)


@cache
def _pool(process: int, threads: int, cores_each: int) -> ThreadPoolExecutor:
    """A pool that is kept, since cuDNN plans anew in each thread and never frees the plans."""
    return ThreadPoolExecutor(threads, initializer=lambda: torch.set_num_threads(cores_each))


def freeze(network: nn.Module) -> None:
    """Freeze a network for the whole run: it gets no gradients, and stays in eval mode."""
    network.requires_grad_(False).eval()


@contextmanager
def frozen(network: nn.Module) -> Iterator[None]:
    """Compute no gradients for this network's weights, in a pass that trains another network."""
    trainable = [weight for weight in network.parameters() if weight.requires_grad]
    network.requires_grad_(False)
    try:
        yield
    finally:
        for weight in trainable:
            weight.requires_grad_(True)


def channels_last(network: nn.Module) -> None:
    """Lay the weights out as the convolutions want them, which spares a copy in every call."""
    for weight in network.parameters():
        if weight.ndim == 4:
            weight.data = weight.data.contiguous(memory_format=torch.channels_last)


def to_unit(images: np.ndarray | Tensor, device: torch.device | None = None) -> Tensor:
    """uint8 to float32 in [0, 1], converted after the transfer."""
    return torch.as_tensor(images, device=device).contiguous().float() / 255


def to_pictures(images: Tensor) -> np.ndarray:
    """(N, 3, H, W) in [0, 1] to uint8 (N, H, W, 3)."""
    return (images.clamp(0, 1) * 255).round().byte().permute(0, 2, 3, 1).contiguous().cpu().numpy()

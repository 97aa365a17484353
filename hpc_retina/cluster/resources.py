"""What this process may use of the machine that it is on."""

import os
from dataclasses import dataclass

import psutil


@dataclass(frozen=True)
class Resources:
    cpus: int
    gpus: tuple[str, ...]
    """As CUDA_VISIBLE_DEVICES names them."""
    memory_bytes: int


def local_resources(uses_torch: bool) -> Resources:
    """The allocation's, inside a Slurm job, and otherwise the machine's."""
    env, process = os.environ, psutil.Process()
    cpus = len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else os.cpu_count() or 1
    cpus = int(env.get("SLURM_CPUS_PER_TASK") or env.get("SLURM_CPUS_ON_NODE") or cpus)
    memory_bytes = int(env.get("SLURM_MEM_PER_NODE", 0)) * 2**20 or psutil.virtual_memory().total
    return Resources(cpus, _gpus() if uses_torch else (), memory_bytes)


def _gpus() -> tuple[str, ...]:
    import torch

    count = torch.cuda.device_count()
    names = os.environ.get("CUDA_VISIBLE_DEVICES")
    return tuple(names.split(",")[:count] if names else map(str, range(count)))


def thread_limits(threads: int) -> dict[str, str]:
    names = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
    return dict.fromkeys(names, str(max(1, threads)))

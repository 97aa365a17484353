"""Whether this build of torch can use the GPUs that are here, and what to install if not."""

import os
import re
import socket
import warnings

import torch

from hpc_retina.config.profiles import GPUS_VARIABLE
from hpc_retina.errors import UserError

_MIN_DRIVER = {"12": 525, "13": 580}
"""NVIDIA's oldest Linux driver for each major version of CUDA."""
_FIRST_CUDA_13_CAPABILITY = (7, 5)
_HARDWARE_FAULTS = re.compile(
    "ECC error|NVLink error|launch failure|busy or unavailable|no CUDA-capable device"
    "|no kernel image|driver|initialization error|unknown error",
    re.IGNORECASE,
)


class GpuUnusable(UserError):
    """A GPU is here, or was allocated, and torch cannot compute on it."""


def usable_gpus() -> int:
    """How many GPUs torch can use. Raises GpuUnusable, so that no job runs on the CPU unnoticed."""
    allocated, visible = int(os.environ.get(GPUS_VARIABLE) or 0), torch.cuda.device_count()
    if not (allocated or visible):
        return 0
    if problem := _problem(allocated, visible):
        way_out = "ask for no GPU" if allocated else "set CUDA_VISIBLE_DEVICES to nothing"
        raise GpuUnusable(f"{socket.gethostname()}: {problem}\nTo use the CPU instead, {way_out}.")
    return visible


def _problem(allocated: int, visible: int) -> str | None:
    build = f"torch {torch.__version__}"
    if torch.version.hip:
        return f"{build} is built for AMD GPUs, which are not supported. Only NVIDIA's are."
    if not torch.version.cuda:
        return f"the job has a GPU, but {build} is built without CUDA. {_install('cu126')}"
    if visible < allocated:
        return (
            f"torch sees {visible} of the job's {allocated} GPUs. Check `nvidia-smi` on that node. "
            "AMD GPUs are not supported."
        )
    cuda = torch.version.cuda.partition(".")[0]
    # The count comes from NVML, which answers even where the driver is too old for this CUDA.
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        available = torch.cuda.is_available()
    if not available:
        said = f" ({str(caught[0].message).partition('. ')[0]})" if caught else ""
        needs = f"{build} cannot start CUDA{said}. It needs NVIDIA driver {_MIN_DRIVER.get(cuda)}."
        return needs if cuda == "12" else f"{needs} From driver 525 on: {_install('cu126')}"
    for index in range(visible):
        capability = torch.cuda.get_device_capability(index)
        if not _has_kernels(capability):
            fitting = "cu126" if capability < _FIRST_CUDA_13_CAPABILITY else "cu130"
            name = torch.cuda.get_device_name(index)
            return f"{build} has no kernels for the {name}. {_install(fitting)}"
    return None


def _has_kernels(capability: tuple[int, int]) -> bool:
    """Binaries (sm) serve later cards of one major version, and PTX (compute) all later cards."""
    for kind, major, minor in re.findall(r"(\w+)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list())):
        built_for = int(major), int(minor)
        if built_for <= capability and (kind == "compute" or built_for[0] == capability[0]):
            return True
    return False


def _install(build: str) -> str:
    version = torch.__version__.partition("+")[0]
    return (
        f"Install the {build} build with `make install TORCH={build}`, or `pip install "
        f"torch=={version}+{build} --extra-index-url https://download.pytorch.org/whl/{build}`."
    )


def is_gpu_fault(error: BaseException) -> bool:
    """Whether the card or its driver failed, and not the code or settings that ran on it."""
    cause = str(error).strip().partition("\n")[0]
    is_cuda = isinstance(error, RuntimeError) and "cuda" in cause.lower()
    return isinstance(error, GpuUnusable) or (is_cuda and bool(_HARDWARE_FAULTS.search(cause)))


def require_working(device: torch.device) -> None:
    """Compute something small. After some CUDA errors, nothing more works in that process."""
    try:
        ones = torch.ones(1, 1, 8, 8, device=device)
        torch.nn.functional.conv2d(ones, ones).item()
    except RuntimeError as error:
        cause = str(error).strip().partition("\n")[0]
        raise GpuUnusable(
            f"{device} on {socket.gethostname()} fails: {cause}\n"
            "Repeat the command to continue, if need be with that node excluded."
        ) from None

"""Mixed precision (bfloat16 autocast) and torch.compile, for the heavy parts of networks.

A network's method opts in with `@mixed_precision`, and then follows the `Precision` that is
applied around it. Filters, losses and weights always stay in float32.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

ForwardT = TypeVar("ForwardT", bound=Callable[..., Tensor | tuple[Tensor, ...]])


@dataclass(frozen=True)
class Precision:
    """How `@mixed_precision` methods compute: in bfloat16 or float32, compiled or eagerly."""

    bfloat16: bool = False
    compiled: bool = False

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Use this precision inside the block, in this thread."""
        token = _CURRENT.set(self)
        try:
            yield
        finally:
            _CURRENT.reset(token)

    @property
    def dtype_name(self) -> str:
        return "bfloat16" if self.bfloat16 else "float32"

    def __str__(self) -> str:
        return f"{self.dtype_name}, compiled" if self.compiled else self.dtype_name


FLOAT32 = Precision()
"""For gradient penalties: compiled code has no second derivative, and bfloat16 a poor one."""

_CURRENT = ContextVar("precision", default=FLOAT32)


def has_fast_bfloat16(device: torch.device) -> bool:
    """Whether the hardware computes in bfloat16: Ampere or newer GPUs, AVX-512 BF16 CPUs."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def feature_precision(device: torch.device) -> Precision:
    """For extracting features and grading: bfloat16 on a CPU that has it, and else float32."""
    return Precision(bfloat16=device.type == "cpu" and has_fast_bfloat16(device))


@cache
def compiled(forward: Callable[..., Any]) -> Callable[..., Any]:
    # A pool of compilers beside each of a node's workers would outgrow the job's memory.
    return torch.compile(forward, dynamic=False, options={"compile_threads": 1})


def mixed_precision(forward: ForwardT) -> ForwardT:
    """Run this method of a network in the applied `Precision`. It takes and returns float32."""

    @wraps(forward)
    def run(network: nn.Module, inputs: Tensor, *more: Any) -> Tensor | tuple[Tensor, ...]:
        precision = _CURRENT.get()
        if precision == FLOAT32:
            return forward(network, inputs, *more)
        function = compiled(forward) if precision.compiled else forward
        with torch.autocast(inputs.device.type, torch.bfloat16, enabled=precision.bfloat16):
            outputs = function(network, inputs, *more)
        return outputs.float() if isinstance(outputs, Tensor) else tuple(x.float() for x in outputs)

    return cast(ForwardT, run)

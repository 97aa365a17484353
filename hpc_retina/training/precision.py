"""Reduced precision and compilation, for the parts of networks that hold the arithmetic.

A part opts in with `@mixed_precision`. Everything else stays in float32: filters, losses, weights, and all
that runs outside a training step.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

ForwardT = TypeVar("ForwardT", bound=Callable[..., Tensor | tuple[Tensor, ...]])


@dataclass(frozen=True)
class Precision:
    bfloat16: bool = False
    compiled: bool = False

    @contextmanager
    def applied(self) -> Iterator[None]:
        token = _CURRENT.set(self)
        try:
            yield
        finally:
            _CURRENT.reset(token)

    def __str__(self) -> str:
        return ("bfloat16" if self.bfloat16 else "float32") + ", compiled" * self.compiled


FLOAT32 = Precision()
"""For gradient penalties: compiled code has no second derivative, and bfloat16 a poor one."""

_CURRENT = ContextVar("arithmetic", default=FLOAT32)


@cache
def compiled(forward: Callable[..., Any]) -> Callable[..., Any]:
    # A pool of compilers beside each of a node's workers would outgrow the job's memory.
    return torch.compile(forward, dynamic=False, options={"compile_threads": 1})


def mixed_precision(forward: ForwardT) -> ForwardT:
    """Run this method of a network in the current arithmetic. It takes and gives float32."""

    @wraps(forward)
    def run(network: nn.Module, inputs: Tensor, *more: Any) -> Tensor | tuple[Tensor, ...]:
        now = _CURRENT.get()
        if now == FLOAT32:
            return forward(network, inputs, *more)
        with torch.autocast(inputs.device.type, torch.bfloat16) if now.bfloat16 else nullcontext():
            outputs = (compiled(forward) if now.compiled else forward)(network, inputs, *more)
        return outputs.float() if isinstance(outputs, Tensor) else tuple(x.float() for x in outputs)

    return cast(ForwardT, run)

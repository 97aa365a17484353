"""The quickest arithmetic that a device can be trusted with, where the user has not said."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor, nn

from hpc_retina.console import say
from hpc_retina.training.config import RuntimeConfig
from hpc_retina.training.precision import Precision

_STEPS_THAT_REPAY_COMPILING = 5000
_TOLERANCES = {False: 0.02, True: 0.15}
"""Of a compiled gradient's relative error, without and with bfloat16."""
_SHAKE = 0.01
_TIMED_STEPS = 3

Rehearsal = Callable[[Precision], list[Tensor]]
"""Takes a step that moves no weight and waits for no worker. Gives each optimiser's gradient."""


def choose_precision(runtime: RuntimeConfig, device: torch.device, steps: int) -> Precision:
    recent = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    long = steps >= _STEPS_THAT_REPAY_COMPILING
    return Precision(
        bfloat16=recent if runtime.precision == "auto" else runtime.precision == "bfloat16",
        compiled=recent and long if runtime.compile is None else runtime.compile,
    )


def verify_compile(
    wanted: Precision, networks: nn.Module, rehearse: Rehearsal, runtime: RuntimeConfig
) -> Precision:
    """`wanted`, but compiled only if that works here, gives the same gradients and pays.

    Many nodes have no C compiler, and torch.compile has given these networks wrong gradients.
    """
    eager = replace(wanted, compiled=False)
    torch.compiler.reset()  # an earlier trial's networks would use up the limit of shapes
    with _shaken(networks):
        expected = rehearse(eager)
        try:
            pairs = zip(rehearse(wanted), expected, strict=True)
            errors = [((found - true).norm() / true.norm()).item() for found, true in pairs]
        except Exception as error:
            fault = "failed: " + str(error).strip().partition("\n")[0]
        else:
            if not all(error <= _TOLERANCES[wanted.bfloat16] for error in errors):
                fault = "gives other gradients."
            elif runtime.compile or _seconds(rehearse, wanted) < _seconds(rehearse, eager):
                return wanted
            else:
                fault = "is no quicker."
    say(f"Training without torch.compile, which on this machine {fault}")
    return eager


@contextmanager
def _shaken(networks: nn.Module) -> Iterator[None]:
    """Layers that start at zero would hide every gradient behind them."""
    saved = {name: tensor.to("cpu", copy=True) for name, tensor in networks.state_dict().items()}
    noise = torch.Generator().manual_seed(0)
    for weight in (weight for weight in networks.parameters() if weight.requires_grad):
        weight.detach().add_(torch.randn(weight.shape, generator=noise).to(weight), alpha=_SHAKE)
    try:
        yield
    finally:
        networks.load_state_dict(saved)


def _seconds(rehearse: Rehearsal, precision: Precision) -> float:
    start = time.perf_counter()
    for _ in range(_TIMED_STEPS):
        gradients = rehearse(precision)
    for gradient in gradients:
        gradient.sum().item()  # waits for the GPU
    return time.perf_counter() - start

"""Choosing the precision of a training run, and checking torch.compile before it is used."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor, nn

from hpc_retina.console import say
from hpc_retina.training.config import RuntimeConfig
from hpc_retina.training.precision import Precision, has_fast_bfloat16

MIN_STEPS_TO_COMPILE = 5000
_TOLERANCES = {False: 0.02, True: 0.15}
"""The largest relative error of a compiled gradient, without and with bfloat16."""
_WEIGHT_NOISE = 0.01
_TIMED_STEPS = 3

TrialStep = Callable[[Precision], list[Tensor]]
"""Takes a step with no update and no all-reduce, and returns each optimiser's gradient."""


def choose_precision(runtime: RuntimeConfig, device: torch.device, steps: int) -> Precision:
    """What the flags ask for, or else the fastest choice for `steps` more steps on `device`."""
    fast = has_fast_bfloat16(device)
    worth_compiling = fast and device.type == "cuda" and steps >= MIN_STEPS_TO_COMPILE
    return Precision(
        bfloat16=fast if runtime.precision == "auto" else runtime.precision == "bfloat16",
        compiled=worth_compiling if runtime.compile is None else runtime.compile,
    )


def verify_compile(
    wanted: Precision, networks: nn.Module, trial_step: TrialStep, runtime: RuntimeConfig
) -> Precision:
    """`wanted`, but compiled only if that works here, gives the same gradients and is faster.

    Many nodes have no C compiler, and torch.compile has given these networks wrong gradients.
    """
    eager = replace(wanted, compiled=False)
    torch.compiler.reset()  # an earlier trial's networks would use up the limit of shapes
    with _perturbed(networks):
        expected = trial_step(eager)
        try:
            pairs = zip(trial_step(wanted), expected, strict=True)
            errors = [((actual - plain).norm() / plain.norm()).item() for actual, plain in pairs]
        except Exception as error:
            fault = "failed: " + str(error).strip().partition("\n")[0]
        else:
            if not all(error <= _TOLERANCES[wanted.bfloat16] for error in errors):
                fault = "gives other gradients."
            elif runtime.compile or _seconds(trial_step, wanted) < _seconds(trial_step, eager):
                return wanted
            else:
                fault = "is no quicker."
    say(f"Training without torch.compile, which on this machine {fault}")
    return eager


@contextmanager
def _perturbed(networks: nn.Module) -> Iterator[None]:
    """Add noise to the weights for a while: layers that start at zero would hide gradients."""
    saved = {name: tensor.to("cpu", copy=True) for name, tensor in networks.state_dict().items()}
    noise = torch.Generator().manual_seed(0)
    for weight in (weight for weight in networks.parameters() if weight.requires_grad):
        weight.detach().add_(
            torch.randn(weight.shape, generator=noise).to(weight), alpha=_WEIGHT_NOISE
        )
    try:
        yield
    finally:
        networks.load_state_dict(saved)


def _seconds(trial_step: TrialStep, precision: Precision) -> float:
    start = time.perf_counter()
    for _ in range(_TIMED_STEPS):
        gradients = trial_step(precision)
    for gradient in gradients:
        gradient.sum().item()  # waits for the GPU
    return time.perf_counter() - start

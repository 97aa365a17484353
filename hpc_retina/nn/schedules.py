"""Learning rates as functions of a run's progress, which goes from 0 to 1."""

import math

from torch.optim import Optimizer

_WARM_UP, _FLOOR = 0.03, 0.03


def cosine(progress: float) -> float:
    """A short rise, then half a cosine down to a floor at which a longer run can go on."""
    rise = min(1.0, _FLOOR + progress / _WARM_UP)
    return rise * (_FLOOR + (1 - _FLOOR) * (1 + math.cos(math.pi * progress)) / 2)


def plateau(progress: float) -> float:
    """Level for two thirds of the run, then a straight fall to a fifth."""
    return min(1.0, 0.2 + 2.4 * (1 - progress))


def step_down(progress: float) -> float:
    return 1.0 if progress < 0.5 else 0.1


def set_learning_rate(optimizer: Optimizer, rate: float) -> None:
    """A group's `scale`, if it has one, multiplies the rate."""
    for group in optimizer.param_groups:
        group["lr"] = rate * group.get("scale", 1)

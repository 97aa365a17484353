"""Learning-rate (LR) schedules, with warmup.

A schedule maps a run's progress, from 0 to 1, to a factor of the peak learning rate. There is no
scheduler object to save, so a resumed run continues exactly.
"""

import math

from torch.optim import Optimizer

_WARMUP, _FLOOR = 0.03, 0.03


def cosine(progress: float) -> float:
    """Linear warmup, then cosine decay to 3% of the peak, where a lengthened run continues."""
    rise = min(1.0, _FLOOR + progress / _WARMUP)
    return rise * (_FLOOR + (1 - _FLOOR) * (1 + math.cos(math.pi * progress)) / 2)


def plateau(progress: float) -> float:
    """Constant for two thirds of the run, then linear decay to 20%."""
    return min(1.0, 0.2 + 2.4 * (1 - progress))


def step_down(progress: float) -> float:
    """Constant, and divided by ten halfway."""
    return 1.0 if progress < 0.5 else 0.1


def set_learning_rate(optimizer: Optimizer, rate: float) -> None:
    """Set every parameter group's learning rate, times its `scale` if it has one."""
    for group in optimizer.param_groups:
        group["lr"] = rate * group.get("scale", 1)

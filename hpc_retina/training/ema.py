"""The exponential moving average (EMA) of a model's weights."""

from collections.abc import Sequence

import torch
from torch import Tensor

_WARM_UP = 0.1
"""Early in a run, the half-life is at most this share of the images seen."""


def update_ema(
    ema: Sequence[Tensor], weights: Sequence[Tensor], halflife: float, seen: int, batch_size: int
) -> None:
    """Move `ema` towards `weights` after one step. `halflife` and `seen` count images."""
    if halflife := min(halflife, _WARM_UP * seen):
        torch._foreach_lerp_(list(ema), list(weights), 1 - 0.5 ** (batch_size / halflife))
    else:
        torch._foreach_copy_(list(ema), list(weights))

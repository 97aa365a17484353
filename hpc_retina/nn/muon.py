"""The Muon optimiser (Jordan et al. 2024), for weights that are matrices.

`torch.optim.Muon` always orthogonalises in bfloat16. On a CPU without that arithmetic, this takes
longer than a small network's forward and backward passes together.
"""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

_NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)
_ITERATIONS = 5


class Muon(Optimizer):
    """SGD with Nesterov momentum, whose update of each matrix is made nearly orthogonal.

    With `like_adamw`, updates have the size of AdamW's, so the two can share a learning rate.
    """

    def __init__(
        self,
        params: Iterable[Any],
        weight_decay: float,
        momentum: float,
        lr: float = 1e-3,
        like_adamw: bool = False,
    ) -> None:
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, "momentum": momentum})
        self.like_adamw = like_adamw

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            lr, momentum = group["lr"], group["momentum"]
            for weight in group["params"]:
                if weight.grad is None:
                    continue
                if not (state := self.state[weight]):
                    state["momentum_buffer"] = torch.zeros_like(weight)
                velocity = state["momentum_buffer"].lerp_(weight.grad, 1 - momentum)
                update = orthogonalised(weight.grad.lerp(velocity, momentum))
                rows, columns = weight.shape
                scale = math.sqrt(max(rows, columns)) * (0.2 if self.like_adamw else columns**-0.5)
                weight.mul_(1 - lr * group["weight_decay"]).add_(update, alpha=-lr * scale)


def orthogonalised(matrix: Tensor) -> Tensor:
    """`matrix` with its singular values brought near 1, by Newton-Schulz iteration."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    a, b, c = _NEWTON_SCHULZ
    matrix = matrix / matrix.norm().clamp_min(1e-7)
    for _ in range(_ITERATIONS):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=b, alpha=c), matrix, beta=a)
    return matrix

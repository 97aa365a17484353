"""What the loop hands a method for one step: its randomness and its updates."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import TypeVar

import torch
from torch import Tensor
from torch.optim import Optimizer

T = TypeVar("T")

Losses = dict[str, Tensor]
Objective = Callable[[slice], tuple[Tensor, Mapping[str, Tensor]]]
"""From some rows of this worker's batch to their mean loss, and the mean terms to log."""


@dataclass(frozen=True)
class Step:
    """With these alone, workers and micro-batches act as one batch, but in batch norms."""

    number: int
    """Counted from 0."""
    progress: float
    """From 0 to 1 over the length that the run had at its first start, and 1 after that."""
    batch_size: int
    """Of the global batch."""
    share: slice
    """This worker's part of it."""
    micro_batch: int | None
    generator: torch.Generator
    all_reduce_mean: Callable[[Sequence[Tensor]], None]
    """Replaces each worker's tensors by their mean over the global batch."""
    moves: bool = True
    """False in a rehearsal, which only finds the gradients."""

    def normal(self, *shape: int) -> Tensor:
        """Standard normal noise, (this worker's batch, *shape). Draw it outside any objective."""
        return self._draw(torch.randn, shape)

    def uniform(self, *shape: int) -> Tensor:
        """The same, in [0, 1)."""
        return self._draw(torch.rand, shape)

    def _draw(self, draw: Callable[..., Tensor], shape: Sequence[int]) -> Tensor:
        device = self.generator.device
        return draw(self.batch_size, *shape, generator=self.generator, device=device)[self.share]

    @cached_property
    def _parts(self) -> list[tuple[slice, float]]:
        """Each micro-batch's rows, and its weight in a mean."""
        count = self.share.stop - self.share.start
        parts = math.ceil(count / (self.micro_batch or count))
        spans = pairwise(count * part // parts for part in range(parts + 1))
        return [(slice(start, stop), (stop - start) / count) for start, stop in spans]

    def once(self, compute: Callable[[slice], T]) -> Callable[[slice], T]:
        """A pass that two objectives share. Micro-batches repeat it, since memory is short."""
        if len(self._parts) > 1:
            return compute
        result = compute(self._parts[0][0])
        return lambda rows: result

    def mean(self, measure: Callable[[slice], Tensor]) -> Tensor:
        """A mean over rows as one over the global batch, without gradients."""
        parts = [measure(rows).detach() * weight for rows, weight in self._parts]
        total = torch.stack(parts).sum(0)
        self.all_reduce_mean([total])
        return total

    def update(self, optimizer: Optimizer, objective: Objective) -> Losses:
        """Step `optimizer` down `objective`. Returns the terms' means over this worker's batch."""
        parameters = [one for group in optimizer.param_groups for one in group["params"]]
        for parameter in parameters:
            if parameter.grad is None:  # kept, in the layout that a fused optimiser assumes
                parameter.grad = torch.empty_like(parameter)
        totals, means = [parameter.grad for parameter in parameters], Losses()
        for rows, weight in self._parts:
            loss, terms = objective(rows)
            gradients = torch.autograd.grad(loss * weight, parameters, materialize_grads=True)
            (torch._foreach_add_ if rows.start else torch._foreach_copy_)(totals, gradients)
            means = {name: means.get(name, 0) + weight * terms[name].detach() for name in terms}
        self.all_reduce_mean(totals)
        if self.moves:
            optimizer.step()
        return means

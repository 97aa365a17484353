"""What the training loop gives a method for one step: its random numbers and its updates."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count, pairwise
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils import clip_grads_with_norm_, get_total_norm
from torch.optim import Optimizer

from hpc_retina.training.overlap import OverlappedReduction, StartReduction

T = TypeVar("T")
Losses = dict[str, Tensor]
"""Scalar losses to log, by name. A worker or a micro-batch may lack some of them."""
LossFunction = Callable[[slice], tuple[Tensor, Mapping[str, Tensor]]]
"""From some rows of this worker's batch to their mean loss, and the `Losses` to log."""

_SMALL_NOISE = 4096
"""Up to this many values a row, one draw for the global batch is cheaper than a seed a row."""


@dataclass(frozen=True)
class Step:
    """Per-step context. Results do not depend on the number of workers or micro-batches.

    BatchNorm is the exception: it sees one micro-batch, and one worker's rows where each worker has
    16 or more. Every worker must run a network that has BatchNorm equally often.
    """

    number: int
    """Counted from 0."""
    progress: float
    """From 0 to 1 over the length that the run had at its first start, and 1 after that. It is the
    argument of a learning-rate schedule."""
    batch_size: int
    """The size of the global batch."""
    share: slice
    """This worker's rows of the global batch."""
    micro_batch: int | None
    generator: torch.Generator
    all_reduce_mean: Callable[[Sequence[Tensor]], None]
    """Replaces each worker's tensors by their mean over the global batch."""
    updates_weights: bool = True
    """False for a test step, which only computes the gradients."""
    max_grad_norm: float | None = None
    start_all_reduce_mean: StartReduction | None = None
    """If given, gradients are averaged with it while the backward pass is still running."""
    grad_norms: dict[Optimizer, Tensor] = field(default_factory=dict)
    """The norm of each optimiser's gradient before clipping, for the log."""

    def normal(self, *shape: int) -> Tensor:
        """Standard normal noise, (this worker's rows, *shape). Draw it outside a loss function."""
        return self._noise(torch.randn, shape)

    def uniform(self, *shape: int) -> Tensor:
        """Uniform noise in [0, 1), (this worker's rows, *shape)."""
        return self._noise(torch.rand, shape)

    def _noise(self, sample: Callable[..., Tensor], shape: Sequence[int]) -> Tensor:
        device = self.generator.device
        if math.prod(shape) <= _SMALL_NOISE:
            whole = sample(self.batch_size, *shape, generator=self.generator, device=device)
            return whole[self.share]
        # Each row has a seed of its own, so that a worker draws only its own rows.
        key = [self.generator.initial_seed(), next(self._large_draws)]
        seeds = np.random.SeedSequence(key).generate_state(self.share.stop, np.uint64)[self.share]
        noise, generator = torch.empty(len(seeds), *shape, device=device), torch.Generator(device)
        for row, seed in zip(noise, seeds.tolist(), strict=True):
            sample(*shape, generator=generator.manual_seed(seed), out=row)
        return noise

    @cached_property
    def _large_draws(self) -> "count[int]":
        return count()

    @cached_property
    def _micro_batches(self) -> list[tuple[slice, float]]:
        """Each micro-batch's rows, and its weight in a mean."""
        rows = self.share.stop - self.share.start
        parts = math.ceil(rows / (self.micro_batch or rows))
        spans = pairwise(rows * part // parts for part in range(parts + 1))
        return [(slice(start, stop), (stop - start) / rows) for start, stop in spans]

    def once(self, compute: Callable[[slice], T]) -> Callable[[slice], T]:
        """Share a forward pass between two losses. With micro-batches it is repeated instead."""
        if len(self._micro_batches) > 1:
            return compute
        result = compute(self._micro_batches[0][0])
        return lambda rows: result

    def mean(self, measure: Callable[[slice], Tensor]) -> Tensor:
        """The mean over the global batch, without gradients, of a mean over some rows."""
        parts = [measure(rows).detach() * weight for rows, weight in self._micro_batches]
        total = torch.stack(parts).sum(0)
        self.all_reduce_mean([total])
        return total

    def update(
        self, optimizer: Optimizer | Sequence[Optimizer], loss_function: LossFunction
    ) -> Losses:
        """Accumulate gradients over micro-batches, all-reduce and clip them, and step `optimizer`.

        Several optimisers share one backward pass. Returns the mean losses over this worker's rows.
        """
        optimizers = [optimizer] if isinstance(optimizer, Optimizer) else optimizer
        groups = [group for each in optimizers for group in each.param_groups]
        parameters = [p for group in groups for p in group["params"] if p.requires_grad]
        for parameter in parameters:
            if parameter.grad is None:  # kept, in the layout that a fused optimiser assumes
                parameter.grad = torch.empty_like(parameter)
        totals = [parameter.grad for parameter in parameters]
        logged: dict[str, list[tuple[Tensor, float]]] = defaultdict(list)
        for rows, weight in self._micro_batches:
            loss, losses = loss_function(rows)
            accumulate = torch._foreach_add_ if rows.start else torch._foreach_copy_
            if self.start_all_reduce_mean and rows == self._micro_batches[-1][0]:
                reduction = OverlappedReduction(totals, accumulate, self.start_all_reduce_mean)
                with reduction.watching(parameters):
                    reduction.finish(_gradients(loss * weight, parameters))
            else:
                accumulate(totals, _gradients(loss * weight, parameters))
            for name, value in losses.items():
                logged[name].append((value.detach(), weight))
        if not self.start_all_reduce_mean:
            self.all_reduce_mean(totals)
        norm = get_total_norm(totals)
        self.grad_norms.update(dict.fromkeys(optimizers, norm))
        if self.max_grad_norm:
            clip_grads_with_norm_(parameters, self.max_grad_norm, norm)
        if self.updates_weights:
            for each in optimizers:
                each.step()
        return {name: _weighted_mean(values) for name, values in logged.items()}


def _gradients(loss: Tensor, parameters: Sequence[Tensor]) -> list[Tensor]:
    if not loss.requires_grad:  # none of these rows has anything to learn from
        return [torch.zeros_like(parameter) for parameter in parameters]
    return list(torch.autograd.grad(loss, parameters, materialize_grads=True))


def _weighted_mean(values: Sequence[tuple[Tensor, float]]) -> Tensor:
    total = sum(weight for _, weight in values)
    return torch.stack([value * (weight / total) for value, weight in values]).sum()

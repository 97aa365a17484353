"""Synchronised BatchNorm, so that a run does not train worse because it has more workers.

torch's own SyncBatchNorm runs only on CUDA and has no second derivative.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from hpc_retina.training.distributed import DistributedContext

MIN_IMAGES = 16
"""With fewer images than this for each worker, BatchNorm is synchronised."""

AllReduceMean = Callable[[Sequence[Tensor]], None]


def _training_layers(network: nn.Module) -> list[_BatchNorm]:
    return [
        layer for layer in network.modules() if isinstance(layer, _BatchNorm) and layer.training
    ]


def running_statistics(network: nn.Module) -> list[Tensor]:
    """The running means and variances that training changes."""
    pairs = ((layer.running_mean, layer.running_var) for layer in _training_layers(network))
    return [buffer for pair in pairs for buffer in pair if buffer is not None]


def synchronise_if_needed(
    network: nn.Module, distributed: DistributedContext, batch_size: int, micro_batch: int | None
) -> bool:
    """Where workers have few images each, have BatchNorm use the statistics of the global batch.

    Never with micro-batches, since workers may then run unequal numbers of passes.
    """
    workers, layers = distributed.world_size, _training_layers(network)
    one_pass = micro_batch is None or micro_batch * workers >= batch_size
    if not (layers and one_pass and workers > 1 and batch_size < MIN_IMAGES * workers):
        return False
    all_reduce_mean = partial(distributed.all_reduce_mean, batch_size=batch_size)
    for layer in layers:
        layer.forward = partial(_forward, layer, all_reduce_mean)  # type: ignore[method-assign]
    return True


def _forward(layer: _BatchNorm, all_reduce_mean: AllReduceMean, inputs: Tensor) -> Tensor:
    if not layer.training:
        return _BatchNorm.forward(layer, inputs)
    variance, mean = torch.var_mean(inputs.float(), [0, *range(2, inputs.ndim)], correction=0)
    mean = mean.double()  # the variance is found again as a difference of large numbers
    mean, square = _GlobalMean.apply(torch.stack([mean, variance + mean**2]), all_reduce_mean)
    mean, variance = mean.float(), (square - mean**2).float()
    if layer.running_mean is not None and layer.running_var is not None:
        layer.running_mean.lerp_(mean.detach(), layer.momentum or 0.1)
        layer.running_var.lerp_(variance.detach(), layer.momentum or 0.1)
    scale = (variance + layer.eps).rsqrt() * (layer.weight if layer.affine else 1)
    shift = (layer.bias if layer.affine else 0) - mean * scale
    shape = (-1, *[1] * (inputs.ndim - 2))
    return torch.addcmul(shift.view(shape), inputs, scale.view(shape)).to(inputs.dtype)


class _GlobalMean(torch.autograd.Function):
    """A mean over workers. Gradients are averaged in the same way later, so it is self-adjoint."""

    @staticmethod
    def forward(context: Any, values: Tensor, all_reduce_mean: AllReduceMean) -> Tensor:
        context.all_reduce_mean = all_reduce_mean
        all_reduce_mean([values := values.clone()])
        return values

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return _GlobalMean.apply(gradients[0], context.all_reduce_mean), None

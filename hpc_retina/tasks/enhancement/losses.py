"""The enhancer's losses. Images are (N, 3, S, S) in [0, 1], and each loss is (N,)."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from hpc_retina.metrics.fidelity import ms_ssim
from hpc_retina.nn.filters import field_smooth
from hpc_retina.tasks.enhancement.degradation import field_mean
from hpc_retina.tasks.enhancement.spots import redness
from hpc_retina.training.precision import FLOAT32

_FREE_REDNESS = 0.03
_CRITIC_DETAIL_GAIN = 8

TRANSPORT_COSTS: Mapping[str, Callable[[Tensor, Tensor], Tensor]] = {
    "ms-ssim": lambda a, b: 1 - ms_ssim(a, b),
    "l1": lambda a, b: (a - b).abs().mean((1, 2, 3)),
    "l2": lambda a, b: (a - b).square().mean((1, 2, 3)),
}


def gradient_penalty(
    critic: Callable[[Tensor], Tensor], real: Tensor, fake: Tensor, mix: Tensor
) -> Tensor:
    """(|grad D| - 1)^2 at a point `mix`, (N, 1, 1, 1), of the way from each fake to its real."""
    between = torch.lerp(fake, real, mix).requires_grad_()
    with FLOAT32.applied():
        scores = critic(between)
    (slope,) = torch.autograd.grad(scores.sum(), between, create_graph=True)
    return (torch.linalg.vector_norm(slope, dim=(1, 2, 3)) - 1).square()


def critic_view(images: Tensor, mask: Tensor) -> Tensor:
    """Images without their mean colour and with their detail amplified, for the critic.

    On plain pixels a critic attends to colour, and makes all eyes alike. On these it attends to
    exposure, even light and the contrast of vessels.
    """
    colour = field_mean(images, mask)
    exposure = colour.mean(1, keepdim=True)
    relative = 0.2 * (images - colour) / (exposure + 0.05)
    detail = relative - field_smooth(relative, mask, 1.5)
    return (relative + _CRITIC_DETAIL_GAIN * detail + 0.3 * (exposure + 0.02).log()) * mask


def added_redness(images: Tensor, originals: Tensor, mask: Tensor) -> Tensor:
    """The root mean square of the redness that `images` have well beyond their originals'."""
    excess = (redness(images, mask) - redness(originals, mask) - _FREE_REDNESS).relu() * mask
    return (excess.square().mean((1, 2, 3)) + 1e-6).sqrt()


def colour_shift(enhanced: Tensor, poor: Tensor, mask: Tensor) -> Tensor:
    """The change in mean colour, which MS-SSIM hardly sees."""
    return field_mean(enhanced - poor, mask).abs().mean((1, 2, 3))


def vessel_shortfall(images: Tensor, originals: Tensor, mask: Tensor) -> Tensor:
    """The share of the originals' dark green detail that is missing. An excess costs nothing."""
    ours, theirs = (
        (field_smooth(x[:, 1:2], mask, x.shape[-1] / 48) - x[:, 1:2]) * mask
        for x in (images, originals)
    )
    dark = theirs.relu()
    return ((theirs - ours).relu() * dark).sum((1, 2, 3)) / (dark.square().sum((1, 2, 3)) + 1e-4)


def restoration_error(images: Tensor, originals: Tensor, detail_weight: float) -> Tensor:
    """The root mean square error of the pixels (light), plus that of their slopes (vessels)."""
    error = images - originals
    slopes = error.diff(dim=2).square().mean((1, 2, 3)) + error.diff(dim=3).square().mean((1, 2, 3))
    light = error.square().mean((1, 2, 3))
    return (light + 1e-6).sqrt() + detail_weight * (slopes + 1e-7).sqrt()

"""Full-reference fidelity: PSNR, SSIM and MS-SSIM.

Each takes two (N, C, H, W) batches in [0, 1] and gives a differentiable score per image, in
float32. A `mask`, (N, H, W) or (N, 1, H, W), confines the score to the
field of view: the black corners agree in any two photographs and would flatter it.
"""

from functools import cache

import torch
from torch import Tensor
from torch.nn import functional as F

WINDOW = 11
"""Side of SSIM's Gaussian window, and so of the smallest image that it can score."""

_WINDOW_SIGMA = 1.5
_C1, _C2 = 0.01**2, 0.03**2
_SCALE_EXPONENTS = (0.0448, 0.2856, 0.3001, 0.2363, 0.1333)


def psnr(images: Tensor, references: Tensor, mask: Tensor | None = None) -> Tensor:
    """Peak signal-to-noise ratio in dB. Equal images score 100, so that means stay finite."""
    error = _spatial_mean((images.float() - references.float()).square(), _weights(mask))
    return -10 * error.mean(1).clamp_min(1e-10).log10()


def ssim(images: Tensor, references: Tensor, mask: Tensor | None = None) -> Tensor:
    """Structural similarity per channel, over the unpadded windows centred in the mask."""
    luminance, structure = _similarity_maps(images.float(), references.float())
    return _window_mean(luminance * structure, _weights(mask)).mean(1)


def ms_ssim(images: Tensor, references: Tensor, mask: Tensor | None = None) -> Tensor:
    """Multi-scale SSIM over five scales.

    Images of 160 px or less have no room for five: the coarsest scales are dropped, and the
    remaining exponents are rescaled to the same sum.
    """
    images, references, weights = images.float(), references.float(), _weights(mask)
    side = min(images.shape[-2:])
    scales = sum(side > (WINDOW - 1) * 2**scale for scale in range(len(_SCALE_EXPONENTS)))
    terms = []
    for _ in range(scales - 1):
        terms.append(_window_mean(_similarity_maps(images, references)[1], weights))
        images, references = _halve(images), _halve(references)
        weights = None if weights is None else _halve(weights)
    luminance, structure = _similarity_maps(images, references)
    terms.append(_window_mean(luminance * structure, weights))

    rescale = sum(_SCALE_EXPONENTS) / sum(_SCALE_EXPONENTS[:scales])
    # relu, unlike clamp, stops the infinite slope that a fractional power has at zero.
    powers = [t.relu() ** (e * rescale) for t, e in zip(terms, _SCALE_EXPONENTS, strict=False)]
    product = powers[0]
    for power in powers[1:]:  # The backward pass of torch.prod would wait for the GPU.
        product = product * power
    return product.mean(1)


def _similarity_maps(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """SSIM's luminance term and its contrast-structure term, at each window."""
    if min(x.shape[-2:]) < WINDOW:
        raise ValueError(f"SSIM needs sides of {WINDOW} px or more, not {tuple(x.shape[-2:])}")
    # Only the sum of the two variances is needed, which saves one filtering in five.
    mean_x, mean_y, squares, products = map(_window_filter, (x, y, x * x + y * y, x * y))
    mean_squares, mean_product = mean_x * mean_x + mean_y * mean_y, mean_x * mean_y
    luminance = (2 * mean_product + _C1) / (mean_squares + _C1)
    structure = (2 * (products - mean_product) + _C2) / (squares - mean_squares + _C2)
    return luminance, structure


def _window_filter(images: Tensor) -> Tensor:
    # All planes as channels of one image: twice as fast on a CPU as three channels at a time.
    planes = images.contiguous().flatten(0, 1)
    count = len(planes)
    taps = _window(planes.device).expand(count, 1, 1, WINDOW)
    planes = F.conv2d(F.conv2d(planes, taps, groups=count), taps.mT, groups=count)
    return planes.unflatten(0, images.shape[:2])


@cache
def _window(device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # The cached tensor may serve a backward pass later.
        offsets = torch.arange(WINDOW, dtype=torch.float32, device=device) - WINDOW // 2
        return (-offsets.square() / (2 * _WINDOW_SIGMA**2)).softmax(0)


def _halve(planes: Tensor) -> Tensor:
    return F.avg_pool2d(planes, 2, padding=(planes.shape[-2] % 2, planes.shape[-1] % 2))


def _weights(mask: Tensor | None) -> Tensor | None:
    return None if mask is None else mask.reshape(len(mask), 1, *mask.shape[-2:]).float()


def _window_mean(values: Tensor, weights: Tensor | None) -> Tensor:
    edge = WINDOW // 2
    return _spatial_mean(values, None if weights is None else weights[..., edge:-edge, edge:-edge])


def _spatial_mean(values: Tensor, weights: Tensor | None) -> Tensor:
    if weights is None:
        return values.mean((2, 3))
    return (values * weights).sum((2, 3)) / weights.sum((2, 3)).clamp_min(1e-6)

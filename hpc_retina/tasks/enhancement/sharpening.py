"""Blind deconvolution of mild blur.

A small network reads a photograph's power spectrum along each axis, and returns the frequency
response of one linear filter. The same filter acts on every colour and every place, so it cannot
draw anything, and a grey spot stays grey.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hpc_retina.nn.filters import shrink, smooth, spline
from hpc_retina.tasks.enhancement.light_network import zero_head
from hpc_retina.tasks.enhancement.networks import soft_clamp
from hpc_retina.training.step import Step

_BINS = 32
"""Of the spectrum and of the response, from zero to the Nyquist frequency."""
_WIDTH = 128
_MAX_AXIS_GAIN = 6.0
"""Along one axis. Gains may be negative, since defocus and motion invert some frequencies."""
_MAX_GAIN = 8.0
_RIM_GRID = 64
_SHARE_APPLIED = 0.4
"""Of the filter's change. A sharp eye with few fine vessels looks blurred to the network, and the
whole change would turn its choroid's pattern into false vessels."""


class Sharpener(nn.Module):
    """From (N, 3, S, S) images and their masks to the detail that blur took from them."""

    def __init__(self) -> None:
        super().__init__()
        self.hidden = nn.Sequential(
            nn.Linear(2 * (_BINS + 1), _WIDTH), nn.SiLU(), nn.Linear(_WIDTH, _WIDTH), nn.SiLU()
        )
        self.head = zero_head(_WIDTH, _BINS)

    def forward(self, images: Tensor, mask: Tensor) -> Tensor:
        spectra = _detail_spectra(images, mask)
        change = spectra * (self.response(spectra[:, 1:2]) - 1)
        detail: Tensor = torch.fft.irfft2(change, images.shape[2:], norm="ortho")
        return detail * (_SHARE_APPLIED * mask)

    def response(self, spectrum: Tensor) -> Tensor:
        """The filter's gain at each frequency of an (N, 1, S, S/2 + 1) spectrum."""
        side = spectrum.shape[-2]
        gains = 1 + 2 * self.head(self.hidden(_spectral_features(spectrum)).mT).mT
        gains = F.pad(soft_clamp(gains, -_MAX_AXIS_GAIN, _MAX_AXIS_GAIN), (1, 0), value=1)
        gains = F.interpolate(gains, side // 2 + 1, mode="linear", align_corners=True)
        across, down = gains.unbind(1)
        down = torch.cat([down, down[:, 1 : (side + 1) // 2].flip(1)], dim=1)
        return (down[:, None, :, None] * across[:, None, None]).clamp(-_MAX_GAIN, _MAX_GAIN)


def blurred_spectra(images: Tensor, mask: Tensor, step: Step) -> tuple[Tensor, Tensor]:
    """Training pairs: the spectrum of each image's green detail after a random blur, and before.

    The blur is a box, a Gaussian or a straight motion, of a few pixels. Three in ten stay sharp.
    """

    def uniform(low: float, high: float) -> Tensor:
        return low + (high - low) * step.uniform(1, 1, 1)

    side = images.shape[-1]
    sharp = _detail_spectra(images[:, 1:2] * uniform(0.3, 1.3), mask)
    down = torch.fft.fftfreq(side, device=images.device)[:, None]
    across = torch.fft.rfftfreq(side, device=images.device)
    width, angle, kind = uniform(0.4, 4.5), uniform(0, math.pi), uniform(0, 1)
    box = (across * width * uniform(0.7, 1.3)).sinc() * (down * width * uniform(0.7, 1.3)).sinc()
    gaussian = torch.exp(-2 * (math.pi * uniform(0.3, 1.6)) ** 2 * (across**2 + down**2))
    motion = ((across * angle.cos() + down * angle.sin()) * uniform(1, 6)).sinc()
    transfer = torch.where(kind < 0.45, box, torch.where(kind < 0.6, gaussian, motion))
    noise = step.normal(1, side, side) * (0.0006 + 0.005 * uniform(0, 1) ** 3)
    blurred = sharp * transfer + torch.fft.rfft2(noise, norm="ortho")
    return torch.where(kind < 0.7, blurred, sharp), sharp


def deblurring_loss(sharpener: Sharpener, blurred: Tensor, sharp: Tensor) -> Tensor:
    """(N,) logarithms of the squared error that the filter leaves, as a share of the detail."""
    error, detail = (
        _power(spectrum).mean((1, 2, 3))
        for spectrum in (blurred * sharpener.response(blurred) - sharp, sharp)
    )
    return (error / (detail + 1e-10) + 0.02).log()


def _detail_spectra(images: Tensor, mask: Tensor) -> Tensor:
    """Fourier transforms of the fine detail, faded out near the rim, whose edge would ring."""
    side = images.shape[-1]
    planes = spline(shrink(torch.cat([images * mask, mask], dim=1), side // 4), side)
    detail = images - planes[:, :-1] / planes[:, -1:].clamp_min(1e-3)
    coverage = spline(smooth(shrink(mask, min(side, _RIM_GRID)), 0.8), side)
    interior = (4.5 * (coverage - 0.75)).clamp(0, 1) * mask
    spectra: Tensor = torch.fft.rfft2(detail * interior, norm="ortho")
    return spectra


def _spectral_features(spectrum: Tensor) -> Tensor:
    """(N, 2, F): for each axis, the slopes and level of its log spectrum, then the other axis's."""
    power, half = _power(spectrum), spectrum.shape[-2] // 2
    across, down = power.mean(2)[..., 1:], power.mean(3)
    down = (down[..., 1 : half + 1] + down.flip(2)[..., :half]) / 2
    profiles = (F.adaptive_avg_pool1d(torch.cat([across, down], dim=1), _BINS) + 1e-8).log()
    level = profiles[..., 2:8].mean((1, 2), keepdim=True).expand(-1, 2, 1)
    features = [(profiles[..., :1] - level) / 2 + 1, 3 * profiles.diff(dim=2), (level + 8) / 2]
    per_axis = torch.cat(features, dim=2)  # each is scaled to a spread of about one
    return torch.cat([per_axis, per_axis.flip(1)], dim=2)


def _power(spectrum: Tensor) -> Tensor:
    return spectrum.real.square() + spectrum.imag.square()

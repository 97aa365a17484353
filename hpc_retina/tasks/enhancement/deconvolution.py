"""Blind deconvolution of defocus, motion and box blur.

These blurs wipe out certain frequencies, which leaves dark lines in a photograph's power spectrum.
A retina's own spectrum is smooth. So the blur is the one whose lines fit best, and a photograph
without such lines is left alone, however soft it looks. Nothing here is learnt.

One Wiener filter then acts on every colour and place, so it cannot draw anything. An image is
(1, 3, S, S) in [0, 1], with a (1, 1, S, S) mask. Frequencies are in cycles per pixel.
"""

import math
from dataclasses import dataclass
from functools import lru_cache
from itertools import product

import torch
from torch import Tensor
from torch.nn import functional as F

from hpc_retina.nn.filters import shrink, smooth, spline

MAX_SIDE = 512
"""A larger photograph is deconvolved at this size."""
_BINS = 48
"""The power spectrum is averaged to this many bins along each axis."""
_MIN_SIDE = 4 * _BINS
_MIN_FREQUENCY = 0.05
"""Below this, the spectrum shows the light and not the detail."""
_SHORTLIST = 12
"""So many blurs are fitted exactly, after a rough fit of all."""
_RIVALS = 5
"""And so many of `_RESIZINGS`."""
_REFINEMENTS = 5
_MAX_STEP = 3.0
_RIM_GRID = 64
_MAX_MISFIT = 0.7
"""A blur is believed if it leaves at most this share of the misfit that a smooth spectrum does."""
_NOISE_WEIGHT = 0.5
"""Below Wiener's 1, since thin vessels are stronger than the mean detail at their frequencies."""
_MAX_GAIN = 12.0


@dataclass(frozen=True)
class Blur:
    """A rectangle of `length` by `width` px, turned by `angle`, or a disc that is `length` wide."""

    length: float
    width: float = 1
    angle: float = 0
    is_disc: bool = False

    def transfer(self, across: Tensor, down: Tensor) -> Tensor:
        """Its gain at these frequencies, relative to the blur of one pixel's own area."""
        if self.is_disc:
            phase = (math.pi * self.length * torch.hypot(across, down)).clamp_min(1e-6)
            gain: Tensor = 2 * torch.special.bessel_j1(phase) / phase
        else:
            cos, sin = math.cos(self.angle), math.sin(self.angle)
            along, athwart = cos * across + sin * down, cos * down - sin * across
            gain = (self.length * along).sinc() * (self.width * athwart).sinc()
        return gain / (across.sinc() * down.sinc())


@dataclass(frozen=True)
class Enlargement:
    """What is missing from a photograph that was enlarged: all frequencies above `cutoff`."""

    cutoff: float
    steepness: int

    def transfer(self, across: Tensor, down: Tensor) -> Tensor:
        along_axes = 1 / (1 + (torch.stack([across, down]).abs() / self.cutoff) ** self.steepness)
        return along_axes.prod(0)


_RESIZINGS: list[Blur | Enlargement] = [
    *(Blur(length, width) for length, width in product((1, 1.5, 2), repeat=2)),
    *(Enlargement(0.1 * 1.08**step, steepness) for step in range(21) for steepness in (6, 12)),
]
"""These leave no lines. They stand for a photograph that has only been resized."""
_BOX_SIDES = (1, 1.5, 2, 2.5, 3, 3.5, 4, 4.5, 5, 6, 7, 8)
_BLURS = [
    *(Blur(a, b) for a, b in product(_BOX_SIDES, repeat=2) if max(a, b) > 2),
    *(Blur(3 * 1.08**step, is_disc=True) for step in range(18)),
    *(Blur(3 * 1.2**step, angle=math.pi * n / 16) for step, n in product(range(9), range(16))),
]


@dataclass(frozen=True)
class BlurEstimate:
    """A blur, with the spectrum of the sharp photograph and the noise that go with it."""

    blur: Blur
    spectrum: Tensor
    """The weights of `_smooth_basis` in the logarithm of the signal-to-noise ratio."""
    misfit: float
    """As a share of the misfit without a blur."""


def lost_detail(image: Tensor, mask: Tensor) -> Tensor | None:
    """What to add to `image` to undo its blur, or None if no blur can be identified."""
    side = image.shape[-1]
    if side < _MIN_SIDE or (estimate := estimate_blur(image, mask)).misfit > _MAX_MISFIT:
        return None
    across = torch.fft.rfftfreq(side, device=image.device)
    across, down = torch.broadcast_tensors(across, torch.fft.fftfreq(side).to(across)[:, None])
    gain = estimate.blur.transfer(across, down)
    noise = _NOISE_WEIGHT * (-_smooth_basis(across, down) @ estimate.spectrum).clamp_max(20).exp()
    response = (gain / (gain.square() + noise)).clamp(-_MAX_GAIN, _MAX_GAIN)
    change = torch.fft.rfft2(_tapered_detail(image, mask)) * (response - 1)
    detail: Tensor = torch.fft.irfft2(change, (side, side))
    return detail * mask


def estimate_blur(image: Tensor, mask: Tensor) -> BlurEstimate:
    """Fit power = smooth spectrum * transfer^2 + noise for each blur, and return the best."""
    luminance = (image.sum(1, keepdim=True) + image[:, 1:2]) / 4
    spectrum = torch.fft.rfft2(_tapered_detail(luminance, mask))[..., :-1]
    used, basis, log_gains = _candidates(image.device)
    power = torch.fft.fftshift(spectrum.real.square() + spectrum.imag.square(), -2)
    power = F.adaptive_avg_pool2d(power, (_BINS, _BINS // 2))[0, 0][used] + 1e-9
    power = power / power.quantile(0.05)  # in units of the noise, roughly

    signal = (power - 1).clamp_min(0.05)
    weighted = basis * (signal / power).square()[:, None]
    spectra = _solve(weighted.T @ basis, (signal.log() - log_gains) @ weighted)
    misfit = (((spectra @ basis.T + log_gains).exp() + 1) / power).log().square().mean(1)

    blurs, resizings = misfit.tensor_split([len(_BLURS)])
    rows = torch.cat([blurs.argsort()[:_SHORTLIST], len(blurs) + resizings.argsort()[:_RIVALS]])
    spectra, misfit = _refine(spectra[rows], basis, log_gains[rows], power)
    best = int(misfit[:_SHORTLIST].argmin())
    share = float((misfit[best] / misfit[_SHORTLIST:].min()).nan_to_num(math.inf))
    return BlurEstimate(_BLURS[int(rows[best])], spectra[best], share)


def _tapered_detail(images: Tensor, mask: Tensor) -> Tensor:
    """What is finer than about 16 px, faded out near the rim, whose edge would ring."""
    side = images.shape[-1]
    field = F.adaptive_avg_pool2d(mask, _RIM_GRID)
    planes = torch.cat([F.adaptive_avg_pool2d(images * mask, _RIM_GRID), field], dim=1)
    planes = spline(shrink(planes, side // 16), side)
    detail = images - planes[:, :-1] / planes[:, -1:].clamp_min(1e-3)
    coverage = spline(smooth(field, 0.8), side)
    return detail * ((4.5 * (coverage - 0.75)).clamp(0, 1) * mask)


def _refine(
    spectra: Tensor, basis: Tensor, log_gains: Tensor, power: Tensor
) -> tuple[Tensor, Tensor]:
    """Gauss-Newton steps on each blur's spectrum and noise. Returns the spectra and misfits."""
    basis = F.pad(basis, (0, 1))  # the last parameter is the logarithm of the noise
    parameters = best = F.pad(spectra, (0, 1))
    least_misfit = torch.full_like(parameters[:, 0], math.inf)
    for _ in range(_REFINEMENTS):
        log_ratio = parameters @ basis.T + log_gains
        residual = power.log() - parameters[:, -1:] - F.softplus(log_ratio)
        misfit = residual.square().mean(1)
        best = parameters.where((misfit < least_misfit)[:, None], best)
        least_misfit = least_misfit.fmin(misfit)
        slopes = log_ratio.sigmoid()[..., None] * basis
        slopes[..., -1] = 1
        step = _solve(slopes.mT @ slopes, (residual[:, None] @ slopes)[:, 0])
        parameters = parameters + step / (step.abs().amax(1, True) / _MAX_STEP).clamp_min(1)
    return best[:, :-1], least_misfit


def _solve(normal: Tensor, right: Tensor) -> Tensor:
    damped = normal + 1e-3 * torch.eye(normal.shape[-1], device=normal.device)
    solution: Tensor = torch.linalg.solve_ex(damped, right[..., None]).result
    return solution[..., 0]


def _smooth_basis(across: Tensor, down: Tensor) -> Tensor:
    """(..., 6) functions of frequency, whose weighted sum is a log spectrum without lines."""
    radius = torch.hypot(across, down).clamp_min(_MIN_FREQUENCY)
    turn = 2 * torch.atan2(down, across)
    falloff = [radius.log(), 10 * radius, 20 * radius.square()]  # the last is a Gaussian blur
    return torch.stack([torch.ones_like(radius), *falloff, turn.cos(), turn.sin()], dim=-1)


@lru_cache
def _candidates(device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Which bins are fitted, `_smooth_basis` in them, and the log gains in power there."""
    fine = (torch.arange(3 * _BINS) + 0.5) / (3 * _BINS) - 0.5
    across, down = torch.broadcast_tensors(fine[len(fine) // 2 :], fine[:, None])
    causes: list[Blur | Enlargement] = [*_BLURS, *_RESIZINGS]
    transfers = [cause.transfer(across, down) for cause in causes]
    gains = F.avg_pool2d(torch.stack(transfers).square(), 3).clamp_min(1e-12)
    across, down = F.avg_pool2d(torch.stack([across, down]), 3)
    used = torch.hypot(across, down) > _MIN_FREQUENCY
    basis = _smooth_basis(across[used], down[used])
    return used.to(device), basis.to(device), gains[:, used].log().to(device)

"""Simulated faults of known severity, from which a quality grader can learn without labels.

Each photograph first gets another camera's colours and field shape, which say nothing about its
quality. Then it gets one main fault and perhaps milder ones. Their severity decides its class.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from scipy import special
from torch import Tensor
from torch.nn import functional as F

from hpc_retina.nn.filters import field_smooth, fine_detail, shrink, smooth, stretch

_GRID = 32
"""Light and haze vary slowly, so they are drawn at this side and enlarged."""
_FURTHER_FAULT_CHANCE = 0.4
_DEFOCUS_WEIGHT = 2.5
"""Defocus is the main fault this many times as often as another, since it is the hardest to see."""
_NO_DISC_CHANCE = 0.05
_CLASS_LIMITS = (0.37, 0.69)
"""The severities from which a photograph is only usable, and a reject."""
_CLASS_OVERLAP = 0.05
_DARK = 0.02


class _Draws:
    """Random (N, channels, 1, 1) values, each image's from its own generator."""

    def __init__(self, rngs: Sequence[np.random.Generator]) -> None:
        self._rngs = rngs

    def uniform(self, low: float = 0, high: float = 1, channels: int = 1) -> Tensor:
        values = np.array([rng.random(channels, np.float32) for rng in self._rngs])
        return low + (high - low) * torch.from_numpy(values)[..., None, None]

    def noise(self, side: int) -> Tensor:
        planes = [rng.standard_normal((1, side, side), np.float32) for rng in self._rngs]
        return torch.from_numpy(np.array(planes))

    def smooth_noise(self, knots: int) -> Tensor:
        return stretch(self.noise(knots), _GRID)

    def distance(self, spread: float) -> Tensor:
        """From a point up to `spread` off centre, in image widths, with an irregular outline."""
        x, y = self.uniform(-spread, spread, 2).chunk(2, dim=1)
        axis = _axis(_GRID)
        return torch.hypot(axis - x, axis[:, None] - y) * (0.12 * self.smooth_noise(4)).exp()

    def ramp(self) -> Tensor:
        """From -0.5 to 0.5 across the image, in any direction."""
        angle, axis = self.uniform(0, 2 * math.pi), _axis(_GRID)
        return axis * angle.cos() + axis[:, None] * angle.sin() + 0.03 * self.smooth_noise(4)


Fault = Callable[[Tensor, Tensor, _Draws], tuple[Tensor, Tensor]]
"""From a severity and the mean colour to the gain and the offset that a fault gives the pixels."""


def simulate_faults(
    pictures: np.ndarray, fields: np.ndarray, rngs: Sequence[np.random.Generator]
) -> tuple[np.ndarray, np.ndarray]:
    """uint8 (N, 3, S, S) photographs with faults, and their severities, from 0 to about 1.

    `pictures` are good photographs of that shape, and `fields` their bool (N, 1, S, S) fields.
    """
    draws, side = _Draws(rngs), pictures.shape[-1]
    images, fov = _reframe(torch.from_numpy(pictures) / 255, torch.from_numpy(fields), draws)
    disc, lacks_disc = _disc_area(images, fov), draws.uniform() < _NO_DISC_CHANCE
    images, colour = _recolour(images, fov, disc, draws)
    # A photograph that misses the disc is a reject. The retina opposite takes the disc's place.
    images = torch.lerp(images, torch.lerp(colour, images.flip(3), fov.flip(3)), disc * lacks_disc)
    severity, count = draws.uniform(), len(_FAULTS) + 1
    main = draws.uniform(1 - _DEFOCUS_WEIGHT, count).floor().clamp_min(0)
    is_main = torch.arange(count).view(1, -1, 1, 1) == main
    milder = draws.uniform(0, 0.9, count) * (draws.uniform(0, 1, count) < _FURTHER_FAULT_CHANCE)
    strengths = severity * torch.where(is_main, 1, milder)
    defocus, *others = strengths.split(1, dim=1)

    images = _blur(images, fov, _scale(defocus, 0, 0.0035, 0.007, 0.02) * side)
    gain, offset = _harmless_veil(colour, draws)
    for fault, strength in zip(_FAULTS, others, strict=True):
        fault_gain, fault_offset = fault(strength, colour, draws)
        gain, offset = gain * fault_gain, offset * fault_gain + fault_offset
    offset = offset + _dust(draws)
    images = images * stretch(gain, side) + stretch(offset, side)
    images += draws.noise(side) * draws.uniform(0, 0.09) ** 2
    degraded = (images.clamp(0, 1) * fov * 255).round().byte()
    # The worst fault counts most, and several moderate ones add up.
    return degraded.numpy(), torch.cat([strengths, 0.8 * lacks_disc], 1).flatten(1).norm(
        p=4, dim=1
    ).numpy()


def class_probabilities(severities: np.ndarray) -> np.ndarray:
    """(N, 3) soft labels for good, usable and reject, which teach a grader the classes' order."""
    beyond = special.expit((severities[:, None] - _CLASS_LIMITS) / _CLASS_OVERLAP)
    return -np.diff(beyond, prepend=1, append=0).astype(np.float32)


def sharpness(pictures: np.ndarray, fields: np.ndarray) -> np.ndarray:
    """Each photograph's mean contrast at the scale of vessels, away from the field's rim."""
    inner = (smooth(torch.from_numpy(fields).float(), 2.0) > 0.95).float()
    dark_detail = (-fine_detail(torch.from_numpy(pictures) / 255, inner)).clamp(0, 0.1)
    return (dark_detail.sum((1, 2, 3)) / inner.sum((1, 2, 3)).clamp_min(1)).numpy()


def _axis(side: int) -> Tensor:
    return (torch.arange(side) + 0.5) / side - 0.5


def _scale(severity: Tensor, none: float, usable: float, reject: float, worst: float) -> Tensor:
    """A fault's size at this severity, given its sizes where each class begins and at the end."""
    sizes = np.interp(severity.numpy(), np.linspace(0, 1, 4), [none, usable, reject, worst])
    return torch.from_numpy(sizes).float()


def _reframe(images: Tensor, fields: Tensor, draws: _Draws) -> tuple[Tensor, Tensor]:
    """Mirror, tilt and zoom, and cut the field as cameras do: round, flat-topped or square."""
    tilt, zoom = draws.uniform(-0.15, 0.15), draws.uniform(0.76, 1.02)
    across, down = (draws.uniform(-1, 1).sign() * zoom for _ in range(2))
    shift, still = draws.uniform(-0.6, 0.6) * (1 - zoom), torch.zeros_like(zoom)
    cos, sin = tilt.cos(), tilt.sin()
    matrices = torch.cat([across * cos, -down * sin, shift, across * sin, down * cos, still], dim=1)
    planes = torch.cat([images, fields], dim=1)
    grid = F.affine_grid(matrices.view(-1, 2, 3), list(planes.shape), align_corners=False)
    planes = F.grid_sample(planes, grid, align_corners=False)
    axis = _axis(images.shape[-1])
    inside = torch.hypot(axis, axis[:, None]) < draws.uniform(0.1, 0.66).clamp_min(0.5)
    inside &= axis[:, None].abs() < draws.uniform(0.36, 0.7)
    return planes[:, :3], (inside & (planes[:, 3:] > 0.99)).float()


def _disc_area(images: Tensor, fov: Tensor) -> Tensor:
    """(N, 1, S, S): 1 around the brightest patch, which is nearly always the optic disc."""
    brightness = smooth(shrink(images[:, :2].sum(1, True) * fov, _GRID), 1.2)
    peak, axis = brightness.flatten(1).argmax(1).view(-1, 1, 1, 1), _axis(_GRID)
    distance = torch.hypot(axis - axis[peak % _GRID], axis[:, None] - axis[peak // _GRID])
    return stretch(torch.sigmoid((0.17 - distance) / 0.02), images.shape[-1]).clamp(0, 1)


def _recolour(images: Tensor, fov: Tensor, disc: Tensor, draws: _Draws) -> tuple[Tensor, Tensor]:
    """Another eye's and camera's colours. Returns the images and their (N, 3, 1, 1) mean colour."""
    level = (images[:, :2] + _DARK).log()
    mean = (level * fov).sum((2, 3), True) / fov.sum((2, 3), True).clamp_min(1)
    red, green = ((level - mean) * draws.uniform(0.7, 1.3)).chunk(2, dim=1)
    # Red is often clipped on the disc, and some cameras record almost no blue. Green stands in.
    red = torch.lerp(red, green, draws.uniform(0, 0.5)) + 0.4 * (green - red - 0.2).relu()
    # The disc may turn white, but exudates stay yellow, or they would pass for smears.
    spots = (green - field_smooth(green, fov, images.shape[-1] / 20)).relu() * (1 - disc)
    blue = (green - spots * draws.uniform(0.6, 1)) * draws.uniform(0.6, 1.3)
    shading = torch.cat([red, green, blue], dim=1)
    paleness = draws.uniform()
    to_green = 0.42 + 0.45 * paleness + draws.uniform(-0.08, 0.08)
    to_blue = to_green * (0.15 + 0.7 * paleness + draws.uniform(-0.15, 0.3))
    colour = draws.uniform(0.36, 0.85) * torch.cat(
        [torch.ones_like(paleness), to_green, to_blue], 1
    )
    return colour * shading.exp(), colour


def _blur(images: Tensor, fov: Tensor, sigmas: Tensor) -> Tensor:
    """A Gaussian blur inside the field, with each image's own sigma in pixels."""
    places = torch.arange(images.shape[-1])
    bell = torch.exp(-0.5 * ((places - places[:, None]) / (sigmas + 0.1)).square().clamp_max(25))
    blurred = bell @ torch.cat([images * fov, fov], dim=1) @ bell
    return blurred[:, :3] / blurred[:, 3:].clamp_min(1e-3)


def _stray_light(colour: Tensor, draws: _Draws) -> Tensor:
    """As bright as the retina, and between its colour and a tinted grey."""
    grey = colour.mean(1, True) * draws.uniform(0.75, 1.25, 3)
    return torch.lerp(colour, grey, draws.uniform(0, 1.3).clamp_max(1))


def _harmless_veil(colour: Tensor, draws: _Draws) -> tuple[Tensor, Tensor]:
    """The faint grey-blue rim that many cameras give even a good photograph."""
    rim = torch.sigmoid(
        (draws.distance(0.03) - draws.uniform(0.44, 0.54)) / draws.uniform(0.015, 0.05)
    )
    veil = rim * draws.uniform(-0.5, 0.45).relu()
    return 1 - veil, veil * colour.mean(1, True) * draws.uniform(0.7, 1.2) * draws.uniform(
        0.8, 1.2, 3
    )


def _underexposure(severity: Tensor, colour: Tensor, draws: _Draws) -> tuple[Tensor, Tensor]:
    dimmest = _scale(severity, 0.6, 0.27, 0.15, 0.04)
    gain = (dimmest / colour.mean(1, True)).clamp_max(1)
    gain = gain * (severity * 0.35 * draws.smooth_noise(3)).exp()
    return gain, severity * draws.uniform(0, 0.08) * _stray_light(colour, draws)


def _overexposure(severity: Tensor, colour: Tensor, draws: _Draws) -> tuple[Tensor, Tensor]:
    brightest = _scale(severity, 0, 0.7, 0.87, 1.05)
    lift = (brightest - colour[:, 1:2]).relu() * (0.1 * draws.smooth_noise(3)).exp()
    by_gain = draws.uniform(0, 0.8)
    return 1 + by_gain * lift / colour[:, 1:2], (1 - by_gain) * lift * draws.uniform(0.8, 1.2, 3)


def _haze(severity: Tensor, colour: Tensor, draws: _Draws) -> tuple[Tensor, Tensor]:
    """A cataract or a dirty lens."""
    veil = _scale(severity, 0, 0.2, 0.45, 0.9) * (0.12 * draws.smooth_noise(4)).exp()
    light = _stray_light(colour, draws) * draws.uniform(0.6, 1.2)
    veil = veil.clamp_max(1)
    return 1 - veil, veil * light * (0.15 * draws.smooth_noise(3)).exp()


def _pupil_shadow(severity: Tensor, colour: Tensor, draws: _Draws) -> tuple[Tensor, Tensor]:
    """A small pupil leaves a patch, often the macula, with stray light and no detail."""
    radius = _scale(severity, 0.08, 0.14, 0.2, 0.42) * draws.uniform(0.85, 1.2)
    patch = torch.exp(-((draws.distance(0.22) / radius) ** draws.uniform(2, 4)))
    shadow = (patch * _scale(severity, 0, 0.35, 0.75, 1.25)).clamp_max(1)
    return 1 - shadow, shadow * _stray_light(colour, draws) * draws.uniform(0, 0.7)


def _side_shadow(severity: Tensor, colour: Tensor, draws: _Draws) -> tuple[Tensor, Tensor]:
    """An eyelid, lashes or the iris shade one side."""
    edge = _scale(severity, 0.5, 0.36, 0.18, -0.15)
    covered = torch.sigmoid((draws.ramp() - edge) / draws.uniform(0.04, 0.13))
    shadow = covered * _scale(severity, 0, 0.5, 0.85, 1)
    return 1 - shadow, shadow * _stray_light(colour, draws) * draws.uniform(0, 0.35)


def _flare(severity: Tensor, colour: Tensor, draws: _Draws) -> tuple[Tensor, Tensor]:
    """Light from the cornea or the iris makes a bright ring or crescent."""
    edge = _scale(severity, 0.65, 0.52, 0.42, 0.28)
    covered = torch.sigmoid((draws.distance(0.15) - edge) / draws.uniform(0.025, 0.07))
    flare = covered * _scale(severity, 0, 0.5, 0.9, 1)
    return 1 - flare, flare * draws.uniform(0.45, 1.1) * draws.uniform(0.8, 1.1, 3)


def _glare(severity: Tensor, colour: Tensor, draws: _Draws) -> tuple[Tensor, Tensor]:
    """An eyelid or a lash reflects the flash, and whitens one side."""
    edge = _scale(severity, 0.62, 0.52, 0.42, 0.15)
    glare = torch.sigmoid((draws.ramp() - edge) / draws.uniform(0.008, 0.05))
    return 1 - glare, glare * draws.uniform(0.7, 1.3) * draws.uniform(0.8, 1.1, 3)


def _smears(severity: Tensor, colour: Tensor, draws: _Draws) -> tuple[Tensor, Tensor]:
    """Dirt or tears on the lens make pale blotches. Unlike exudates, they are not yellow."""
    pattern = 0.7 * draws.smooth_noise(5) + draws.noise(_GRID) * draws.uniform(0.15, 0.6)
    pattern += (draws.distance(0.1) - 0.38) * draws.uniform(-3, 7).relu()  # often near the rim
    smears = torch.sigmoid(4 * (pattern - _scale(severity, 4, 2.8, 1.9, 0.7)))
    smears = smears * draws.uniform(0.4, 0.9)
    return 1 - smears, smears * (colour[:, :1] + 0.25) * draws.uniform(0.9, 1.1, 3)


def _dust(draws: _Draws) -> Tensor:
    """A few bright spots, which photographs of any quality have."""
    spots = smooth((draws.noise(_GRID) > draws.uniform(2.7, 5)).float(), 0.7)
    return spots * draws.uniform(0, 0.5)


_FAULTS: Sequence[Fault] = (
    _pupil_shadow,
    _side_shadow,
    _haze,
    _overexposure,
    _flare,
    _glare,
    _smears,
    _underexposure,
)

"""Procedural fundus phantoms with known vessels, lesions and grade. They are not real eyes.

Lengths are in radii of the field of view, with x to the right and y downwards. A right eye is
drawn, with the disc to the right of the macula; a left eye is its mirror image.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw
from scipy import ndimage

Layer = NDArray[np.float32]

_GRADE_ODDS = (0.4, 0.15, 0.2, 0.15, 0.1)
_LESION_COUNTS = ((0, 0, 0), (5, 0, 0), (9, 4, 8), (14, 14, 18), (16, 20, 26))
"""Microaneurysms, haemorrhages and exudates by grade. Grade 4 also has new vessels on the disc."""
_STEP = 0.045
_TRUNKS = ((1.95, 1.0, 1.55), (1.05, 0.72, 0.9), (0.35, 0.55, 0.6), (2.85, 0.33, 0.4))
"""Heading from the disc, relative calibre and length of the upper vessels; the arcade is first."""


@dataclass(frozen=True)
class Phantom:
    """A made-up photograph with its true masks and DR grade."""

    image: NDArray[np.uint8]
    """(size, size, 3) RGB, black outside the field of view."""
    fov: NDArray[np.bool_]
    vessels: NDArray[np.bool_]
    optic_disc: NDArray[np.bool_]
    lesions: NDArray[np.bool_]
    dr_grade: int


def phantom(seed: int, size: int, laterality: Literal["left", "right"]) -> Phantom:
    """One eye of the imaginary patient `seed`, the same at every size.

    A patient's two eyes share their pigmentation and grade, and nothing else.
    """
    patient = np.random.default_rng([seed, 0])
    grade = int(patient.choice(len(_GRADE_ODDS), p=_GRADE_ODDS))
    pigment = patient.uniform()
    rng = np.random.default_rng([seed, 1 if laterality == "left" else 2])
    macula = complex(rng.normal(-0.06, 0.05), rng.normal(0.02, 0.04))
    disc = macula + complex(rng.normal(0.64, 0.03), rng.normal(-0.06, 0.04))

    axis = ((np.arange(size) + 0.5) * 2 / size - 1).astype(np.float32)
    plane = axis + np.complex64(1j) * axis[:, None]
    fov = np.abs(plane) <= 1
    colour, optic_disc = _bare_retina(rng, plane, macula, disc, pigment)
    arteries = _vessel_layer(rng, size, macula, disc, calibre=0.021, spread=0.16)
    veins = _vessel_layer(rng, size, macula, disc, calibre=0.029, spread=-0.12)
    dark, bright = _lesion_layers(rng, size, macula, disc, grade)
    depth = 1 - 0.55 * np.exp(-((np.abs(plane - disc) / 0.12) ** 2))  # Paler over the disc.
    colour *= 1 - (depth * arteries)[..., None] * _rgb(0.1, 0.36, 0.33)
    colour *= 1 - (depth * veins)[..., None] * _rgb(0.24, 0.52, 0.42)
    colour *= 1 - dark[..., None] * _rgb(0.25, 0.62, 0.55)
    colour += 0.8 * bright[..., None] * (_rgb(0.98, 0.85, 0.4) - colour)

    light = complex(*rng.normal(0, 0.15, 2))
    exposure = rng.uniform(0.85, 1.08) * np.exp(-0.4 * np.abs(plane - light) ** 3)
    colour *= exposure[..., None]
    colour += 0.004 * rng.standard_normal(colour.shape, dtype=np.float32)
    image = (np.clip(colour, 0, 1) * 255 + 0.5).astype(np.uint8) * fov[..., None]
    vessels = (np.maximum(arteries, veins) >= 0.4) & fov
    lesions = (np.maximum(dark, bright) >= 0.4) & fov
    if laterality == "left":
        image = image[:, ::-1].copy()
        vessels, lesions = vessels[:, ::-1].copy(), lesions[:, ::-1].copy()
        optic_disc = optic_disc[:, ::-1].copy()
    return Phantom(image, fov, vessels, optic_disc, lesions, grade)


def _rgb(red: float, green: float, blue: float) -> Layer:
    return np.array([red, green, blue], np.float32)


def _bare_retina(
    rng: np.random.Generator,
    plane: NDArray[np.complex64],
    macula: complex,
    disc: complex,
    pigment: float,
) -> tuple[Layer, NDArray[np.bool_]]:
    """The (size, size, 3) mottled retina with its macula and optic disc, and the disc's mask."""
    size = len(plane)
    fair, deep = np.array([0.88, 0.43, 0.2]), np.array([0.62, 0.33, 0.17])
    base = (fair + pigment * (deep - fair) + rng.normal(0, 0.018, 3)).astype(np.float32)
    mottle = 1 + 0.03 * _smooth_noise(rng, 6, size) + 0.015 * _smooth_noise(rng, 36, size)
    colour: Layer = mottle[..., None] * base

    to_macula = np.abs(plane - macula)
    shade = 0.6 * np.exp(-((to_macula / 0.22) ** 2)) + 0.4 * np.exp(-((to_macula / 0.07) ** 2))
    colour *= 1 - shade[..., None] * _rgb(0.34, 0.48, 0.4)

    offset = (plane - disc) / rng.uniform(0.11, 0.135)
    to_disc = np.hypot(offset.real, offset.imag / 1.08)
    colour *= 1 + 0.16 * np.exp(-((to_disc / 2.6) ** 2))[..., None]
    for radius, softness, tint in (
        (1.0, 0.16, (1.0, 0.7, 0.38)),
        (rng.uniform(0.35, 0.6), 0.25, (1.0, 0.92, 0.68)),
    ):
        cover = 0.5 - 0.5 * np.tanh((to_disc - radius) / softness)
        colour += cover[..., None] * (_rgb(*tint) - colour)
    return colour, to_disc <= 1


def _smooth_noise(rng: np.random.Generator, cells: int, size: int) -> Layer:
    coarse = Image.fromarray(rng.standard_normal((cells, cells), dtype=np.float32))
    return np.asarray(coarse.resize((size, size), Image.Resampling.BICUBIC))


class _Canvas:
    """Draws large and averages down, so that a vessel thinner than a pixel is merely faint."""

    def __init__(self, size: int) -> None:
        self._factor = -(-512 // size)
        self._half = size * self._factor / 2
        self._image = Image.new("L", (size * self._factor,) * 2)
        self._draw = ImageDraw.Draw(self._image)

    def _pixel(self, point: complex) -> tuple[float, float]:
        return (point.real + 1) * self._half, (point.imag + 1) * self._half

    def line(self, start: complex, end: complex, width: float) -> None:
        pixels = max(1, round(width * self._half))
        self._draw.line([self._pixel(start), self._pixel(end)], 255, pixels)
        if pixels > 3:
            self._draw.circle(self._pixel(end), pixels / 2 - 1, 255)

    def spot(self, centre: complex, radius: float) -> None:
        self._draw.circle(self._pixel(centre), radius * self._half, 255)

    def coverage(self) -> Layer:
        cover = np.asarray(self._image.reduce(self._factor), dtype=np.float32) / 255
        return np.asarray(ndimage.gaussian_filter(cover, len(cover) / 600), dtype=np.float32)


def _vessel_layer(
    rng: np.random.Generator,
    size: int,
    macula: complex,
    disc: complex,
    calibre: float,
    spread: float,
) -> Layer:
    canvas = _Canvas(size)
    for side in (-1, 1):
        for index, (heading, share, length) in enumerate(_TRUNKS):
            direction = np.exp(1j * side * (heading + spread + rng.normal(0, 0.1)))
            bend = side * (1.35 + rng.normal(0, 0.12)) if index == 0 else rng.normal(0, 0.3)
            start = disc + 0.02 + 0.02 * direction
            for segment in _grow(rng, start, direction, calibre * share, length, bend, macula):
                canvas.line(*segment)
    return canvas.coverage()


def _grow(
    rng: np.random.Generator,
    point: complex,
    direction: complex,
    width: float,
    length: float,
    bend: float,
    macula: complex,
) -> Iterator[tuple[complex, complex, float]]:
    """Segments (start, end, width) of a vessel and its branches, which avoid the fovea."""
    wander, side = 0.0, 1 if rng.random() < 0.5 else -1
    for step in range(int(length / _STEP)):
        wander = 0.4 * wander + rng.normal(0, 0.13)
        direction *= complex(np.exp(1j * bend * _STEP))
        end = point + _STEP * direction * complex(np.exp(1j * wander))
        if abs(end - macula) < 0.11 or abs(point) > 1:
            return
        yield point, end, width
        point, width, bend = end, width * 0.988, bend * 0.985
        if step > 1 and width > 0.0065 and rng.random() < 0.24:
            side = -side
            twig = width * rng.uniform(0.42, 0.62)
            turn = complex(np.exp(1j * side * rng.uniform(0.6, 1.15)))
            reach = twig * rng.uniform(30, 55)
            yield from _grow(rng, point, direction * turn, twig, reach, -side * 0.7, macula)
            width = (width**3 - twig**3) ** (1 / 3)  # Murray's law


def _lesion_layers(
    rng: np.random.Generator, size: int, macula: complex, disc: complex, grade: int
) -> tuple[Layer, Layer]:
    """Coverage of the red lesions and of the bright ones."""
    dark, bright = _Canvas(size), _Canvas(size)

    def near(centre: complex, spread: float) -> complex:
        return centre + complex(*rng.normal(0, spread, 2))

    def site() -> complex:
        return macula + complex(rng.uniform(0.12, 0.8) * np.exp(1j * rng.uniform(0.5, 5.8)))

    microaneurysms, haemorrhages, exudates = _LESION_COUNTS[grade]
    for _ in range(microaneurysms):
        dark.spot(site(), rng.uniform(0.008, 0.014))
    for _ in range(haemorrhages):
        centre, radius = site(), rng.uniform(0.012, 0.028)
        for _ in range(4):
            dark.spot(near(centre, 0.6 * radius), radius * rng.uniform(0.5, 1))
    clusters = [near(macula, 0.22) for _ in range(3)]
    for index in range(exudates):
        bright.spot(near(clusters[index % 3], 0.055), rng.uniform(0.006, 0.018))
    for _ in range(14 if grade == 4 else 0):
        point = near(disc, 0.05)
        for _ in range(5):
            start, point = point, near(point, 0.025)
            dark.line(start, point, 0.005)
    return dark.coverage(), bright.coverage()

"""Simulated disease on labelled B-scans, so that the network meets shapes that its labels lack.

Public sets with drawn layers hold few macular holes, detachments or drusen. A network that has
never seen them bridges a hole with invented retina, and takes a detached RPE for Bruch's membrane.
Sizes are in micrometres. Grey values are standardised: 0 is background and 1 is bright tissue.
"""

from collections.abc import Callable, Sequence

import numpy as np

NOT_SEEN = -1e4
"""The row of a boundary that is known not to be in the image. NaN is a row that nobody drew."""

_RPE_UM = 27.0
_RPE_TOP_NAMES = ("OS/RPE", "RPE")
_OUTER_RETINA_UM = 65.0  # RPE and photoreceptors, which a lesion lifts without squeezing them
_MIN_TRANSMISSION = 0.1  # behind a darker shadow, no boundary can be seen
_MIN_SHADOW_UM = 150.0  # boundaries are drawn straight through a narrower one, such as a vessel's


class Canvas:
    """A copy of a standardised B-scan and its (K, columns) boundaries, to paint lesions on."""

    def __init__(
        self,
        bscan: np.ndarray,
        boundaries: np.ndarray,
        names: Sequence[str],
        pixel_um: tuple[float, float],
        rng: np.random.Generator,
    ) -> None:
        """`pixel_um` is the axial and the lateral spacing."""
        self.bscan, self.rng, self.names = bscan.copy(), rng, list(names)
        self.axial_um, self.lateral_um = pixel_um
        self._drawn = np.isfinite(boundaries)
        self._hidden = np.zeros_like(self._drawn)
        columns = np.arange(bscan.shape[1])
        self._lines = np.full(boundaries.shape, np.nan, np.float32)
        for index in np.flatnonzero(self._drawn.any(axis=1)):
            drawn = self._drawn[index]
            self._lines[index] = np.interp(columns, columns[drawn], boundaries[index, drawn])

    @property
    def boundaries(self) -> np.ndarray:
        """Where they are now. What was not drawn is still NaN."""
        return np.where(self._hidden, NOT_SEEN, np.where(self._drawn, self._lines, np.nan))

    def has(self, name: str) -> bool:
        return name in self.names and bool(self._drawn[self.names.index(name)].any())

    def line(self, name: str) -> np.ndarray:
        return self._lines[self.names.index(name)].copy()

    def rpe_top(self) -> np.ndarray:
        for name in filter(self.has, _RPE_TOP_NAMES):
            return self.line(name)
        return self.line("BM") - _RPE_UM / self.axial_um

    def size(self, low: float, high: float) -> float:
        """A random size, uniform on a log scale."""
        return float(low * (high / low) ** self.rng.random())

    def dome(self, centre: float, width_um: float, height_um: float) -> np.ndarray:
        """A height in rows for each column: a skewed dome, from steep-sided to bell-shaped."""
        across = (np.arange(self.bscan.shape[1]) - centre) * 2 * self.lateral_um / width_um
        profile = (1 - across**2).clip(0) ** self.size(0.4, 2.5)
        profile *= 1 + self.rng.uniform(-0.5, 0.5) * across.clip(-1, 1)
        return (profile * height_um / self.axial_um).astype(np.float32)

    def fill(self, top: np.ndarray, bottom: np.ndarray, grey: float, noise: float) -> None:
        """Paint the rows between two lines, in the columns where `top` is above `bottom`."""
        rows, columns = self._window(top, bottom)
        depth = np.arange(rows.start, rows.stop, dtype=np.float32)[:, None]
        cover = np.minimum(depth + 0.5, bottom[columns]) - np.maximum(depth - 0.5, top[columns])
        paint = grey + noise * self.rng.standard_normal(cover.shape, np.float32)
        self.bscan[rows, columns] += cover.clip(0, 1) * (paint - self.bscan[rows, columns])

    def stretch(self, upper: np.ndarray, lower: np.ndarray, rise: np.ndarray) -> None:
        """Stretch the rows between two lines by `rise`, which lifts everything above them."""
        rows, columns = self._window(np.minimum(upper - np.abs(rise), 0), lower, rise != 0)
        depth = np.arange(rows.start, rows.stop, dtype=np.float32)[:, None]
        span = (lower - upper).clip(1e-3)
        share = ((lower[columns] - depth) / (span + rise)[columns]).clip(0, 1)
        # The nearest row, since interpolation would smooth the speckle and give the lesion away.
        source = np.rint(depth + rise[columns] * share).astype(np.intp).clip(0, len(self.bscan) - 1)
        self.bscan[rows, columns] = np.take_along_axis(self.bscan[:, columns], source, axis=0)
        self._lines -= rise * ((lower - self._lines) / span).clip(0, 1)

    def detach(self, split: np.ndarray, rise: np.ndarray, grey: float, noise: float) -> None:
        """Lift everything above the line `split`, and fill the gap."""
        self.stretch(split - 1e-3, split, rise)
        self.fill(split - rise, split, grey, noise)
        # The retina gives way, so its surface rises less than its base, and more smoothly.
        top, knee = self.line("ILM"), self.line("BM") - rise - _OUTER_RETINA_UM / self.axial_um
        spread = np.hanning(2 * round(self.size(30, 400) / self.lateral_um) + 3)[: len(rise)]
        surface = np.convolve(rise, spread / spread.sum(), "same") * self.rng.uniform(0.2, 1.1)
        if self.rng.random() < 0.75:
            self.stretch(top, knee, np.maximum(surface - rise, -0.5 * (knee - top).clip(0)))

    def scale_below(self, line: np.ndarray, gain: np.ndarray | float) -> None:
        """Brighten or dim everything beneath a line."""
        first = max(int(line.min()), 0)
        share = ((np.arange(first, len(self.bscan), dtype=np.float32)[:, None] - line) / 3).clip(
            0, 1
        )
        self.bscan[first:] *= 1 + (gain - 1) * share

    def move_lines(self, floor: np.ndarray, columns: np.ndarray) -> None:
        """Push the boundaries above `floor` down to it, in the columns of a mask."""
        self._lines[:, columns] = np.maximum(self._lines, floor)[:, columns]

    def hide(
        self, top: np.ndarray | float, bottom: np.ndarray | float, columns: np.ndarray
    ) -> None:
        """Label the boundaries between two depths as not seen, in the columns of a mask."""
        self._hidden |= (self._lines >= top) & (self._lines < bottom) & columns

    def _window(
        self, top: np.ndarray, bottom: np.ndarray, changed: np.ndarray | None = None
    ) -> tuple[slice, slice]:
        """The rows and columns that hold a change between two lines."""
        columns = np.flatnonzero(top < bottom if changed is None else changed)
        if not len(columns):
            return slice(0, 0), slice(0, 0)
        first, last = np.clip([top[columns].min(), bottom[columns].max() + 2], 0, len(self.bscan))
        return slice(int(first), int(last)), slice(columns[0], columns[-1] + 1)


def drusen(canvas: Canvas, centre: int) -> None:
    """Small, often confluent deposits between the RPE and Bruch's membrane."""
    rng, rise = canvas.rng, np.zeros(canvas.bscan.shape[1], np.float32)
    for _ in range(rng.integers(3, 16)):
        width_um, offset_um = canvas.size(80, 900), rng.uniform(-1000, 1000)
        height_um = width_um * canvas.size(0.025, 0.22)
        rise = np.maximum(
            rise, canvas.dome(centre + offset_um / canvas.lateral_um, width_um, height_um)
        )
    split = canvas.line("BM") - rng.uniform(0.5, 7) / canvas.axial_um
    canvas.detach(split, rise, rng.uniform(0.25, 0.85), rng.uniform(0.03, 0.13))
    if rng.random() < 0.6:  # a thinned RPE lets more light into the choroid
        canvas.scale_below(canvas.line("BM"), 1 + rng.uniform(0, 0.7))


def pigment_epithelial_detachment(canvas: Canvas, centre: int) -> None:
    rng, width_um = canvas.rng, canvas.size(400, 2600)
    rise = canvas.dome(centre, width_um, min(width_um * canvas.size(0.04, 0.3), 300))
    split = canvas.line("BM") - rng.uniform(0.5, 9) / canvas.axial_um
    canvas.detach(split, rise, rng.uniform(-0.1, 0.55), rng.uniform(0, 0.12))
    if rng.random() < 0.5:  # a tall detachment dims what lies beneath it
        canvas.scale_below(split, 1 - rng.uniform(0.2, 0.7) * rise / max(rise.max(), 1))


def subretinal_fluid(canvas: Canvas, centre: int) -> None:
    rng, width_um = canvas.rng, canvas.size(400, 3000)
    rise = canvas.dome(centre, width_um, min(width_um * canvas.size(0.04, 0.25), 280))
    split = canvas.rpe_top() - rng.uniform(0.5, 6) / canvas.axial_um
    canvas.detach(split, rise, rng.uniform(-0.15, 0.25), rng.uniform(0, 0.1))


def oedema(canvas: Canvas, centre: int) -> None:
    """A swelling of the middle or outer layers, with cysts in it."""
    rng, top = canvas.rng, canvas.line("ILM")
    span = (canvas.line("BM") - _OUTER_RETINA_UM / canvas.axial_um - top).clip(0)
    start = rng.uniform(0.35, 0.75)
    upper, lower = top + start * span, top + min(start + rng.uniform(0.15, 0.5), 0.97) * span
    width_um = canvas.size(1200, 4500)
    rise = canvas.dome(centre, width_um, width_um * canvas.size(0.03, 0.13))
    canvas.stretch(upper, lower, rise)
    # Cysts lie inside one layer, so they move no label.
    lines = [canvas.line(name) for name in canvas.names if canvas.has(name)]
    walls = np.clip([upper - rise, *lines, lower], upper - rise, lower)
    room = np.diff(walls, axis=0).sum(axis=1) + 1e-6
    grey, noise = rng.uniform(-0.05, 0.15), rng.uniform(0.03, 0.1)
    for _ in range(rng.integers(0, 9)):
        layer = rng.choice(len(room), p=room / room.sum())
        middle, half = (walls[layer] + walls[layer + 1]) / 2, (walls[layer + 1] - walls[layer]) / 2
        place = centre + rng.normal(0, 400) / canvas.lateral_um
        across = (np.arange(len(rise)) - place) * canvas.lateral_um / canvas.size(40, 300)
        half = half * rng.uniform(0.5, 0.95) * np.sqrt((1 - across**2).clip(0)) * (rise > 4)
        canvas.fill(middle - half, middle + half, grey, noise)


def macular_hole(canvas: Canvas, centre: int) -> None:
    """A full-thickness hole, in which no boundary above the RPE exists, or a lamellar one."""
    rng, width_um = canvas.rng, canvas.size(120, 1300)
    grey, noise = rng.uniform(-0.15, 0.12), rng.uniform(0, 0.1)
    if rng.random() < 0.4:  # its edges are often lifted by a cuff of fluid
        cuff = canvas.dome(centre, width_um + canvas.size(200, 900), canvas.size(40, 200))
        canvas.detach(canvas.rpe_top() - 0.5, cuff, grey, noise)
    top, rpe = canvas.line("ILM"), canvas.rpe_top() - 0.5
    outside_um = np.abs(np.arange(len(top)) - centre) * canvas.lateral_um - width_um / 2
    share = (1 - outside_um / canvas.size(5, 200)).clip(0, 1) ** 2
    if rng.random() < 0.15:
        share *= rng.uniform(0.3, 0.65)
    floor = np.where(share > 0, top + share * (rpe - top), 0)
    sky = top - canvas.size(20, 600) / canvas.axial_um
    canvas.fill(np.where(share > 0, sky, 0), floor, grey, noise)
    canvas.hide(-np.inf, rpe, share == 1)
    canvas.move_lines(floor, share > 0)


def shadow(canvas: Canvas, centre: int) -> None:
    """The shadow of a floater or the pupil's edge, or of blood in the retina."""
    rng, width_um = canvas.rng, canvas.size(100, 2000)
    outside_um = (
        np.abs(np.arange(canvas.bscan.shape[1]) - centre) * canvas.lateral_um - width_um / 2
    )
    cover = (1 - outside_um / canvas.size(5, 300)).clip(0, 1)
    transmission = 1 - cover * (1 - max(rng.uniform(-0.2, 0.5), 0))
    start = np.zeros_like(cover)
    if canvas.has("ILM") and rng.random() < 0.35:
        start = canvas.line("ILM") + rng.uniform(-10, 220) / canvas.axial_um
    columns = np.flatnonzero(cover)
    part = canvas.bscan[:, columns]
    # A scanner shows its noise in a shadow, or black if it cuts the noise off.
    background = rng.uniform(0, 0.1) * rng.standard_normal(part.shape, np.float32)
    background -= max(rng.uniform(-0.3, 0.3), 0)
    shaded = background + (part - background) * transmission[columns].astype(np.float32)
    canvas.bscan[:, columns] = np.where(
        np.arange(len(part))[:, None] >= start[columns], shaded, part
    )
    if width_um > _MIN_SHADOW_UM:
        canvas.hide(start, np.inf, transmission < _MIN_TRANSMISSION)


_SHARES: dict[Callable[[Canvas, int], None], float] = {
    drusen: 0.25,
    pigment_epithelial_detachment: 0.17,
    subretinal_fluid: 0.11,
    oedema: 0.2,
    macular_hole: 0.15,
    shadow: 0.12,
}


def paint_lesion(canvas: Canvas, centre: int) -> None:
    """Paint a random lesion around a column. All but shadows need boundaries named ILM and BM."""
    lesion = list(_SHARES)[canvas.rng.choice(len(_SHARES), p=list(_SHARES.values()))]
    if lesion is shadow or (canvas.has("ILM") and canvas.has("BM")):
        lesion(canvas, centre)

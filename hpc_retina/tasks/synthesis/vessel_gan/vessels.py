"""A traced vessel, and the arrays in which the growth model learns from a tree of them."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from hpc_retina.tasks.synthesis.vessel_gan.anatomy import (
    BRANCH_DELAY,
    DECISIONS,
    MAX_PIECES,
    PLAN,
    STEP,
    TURN_SCALE,
    Piece,
)


def wrapped(angles: np.ndarray) -> np.ndarray:
    """The same angles, from -pi to pi."""
    return np.asarray(np.angle(np.exp(1j * angles)))


@dataclass
class Vessel:
    """One vessel in pieces, with its branches by the piece that they leave from."""

    start: complex
    places: np.ndarray
    """Where each piece ends."""
    profile: np.ndarray
    """(pieces, 2) log widths and log contrasts."""
    branches: dict[int, "Vessel"] = field(default_factory=dict)

    @property
    def headings(self) -> np.ndarray:
        return np.asarray(np.angle(np.diff(self.places, prepend=self.start)))

    @property
    def direction(self) -> float:
        """Of its far end, seen from its start."""
        return float(np.angle(self.places[-1] - self.start))

    def taper(self) -> tuple[np.ndarray, np.ndarray]:
        """The straight line that fits its profile: the first piece's values, and the slopes."""
        ages = np.arange(len(self.places)) - (len(self.places) - 1) / 2
        slopes = ages @ self.profile / max(1e-9, ages @ ages)
        return self.profile.mean(0) + ages[0] * slopes, slopes

    def plan(self) -> list[float]:
        """The values of `PLAN`."""
        (first, slopes), count = self.taper(), len(self.places)
        last = first + (count - 1) * slopes
        straightness = abs(self.places[-1] - self.start) / (count * STEP)
        bow = float(wrapped(self.headings[0] - self.direction))
        return [first[0], np.log(count + 0.5), straightness, bow, last[0], first[1], last[1]]

    def family(self, time: int = 0, order: int = 0) -> Iterator[tuple["Vessel", int, int]]:
        """It and all that branch from it, each with its time of birth and its order."""
        yield self, time, order
        for piece, branch in sorted(self.branches.items()):
            yield from branch.family(time + piece + BRANCH_DELAY, order + 1)


def tree_arrays(
    trunks: list[Vessel], loose: list[Vessel], disc: complex, radius: float
) -> tuple[dict[str, np.ndarray], float]:
    """The arrays of a `TracedEye` that describe its vessels, and their mean log contrast.

    The vessels' own contrasts become relative to that mean.
    """
    trunks = sorted(trunks, key=lambda trunk: -np.exp(2 * trunk.profile[:, 0]).sum())
    rooted = [member for trunk in trunks for member in trunk.family()]
    members = [*rooted, *((vessel, -1, 0) for vessel in loose)]
    contrast = float(np.concatenate([vessel.profile[:, 1] for vessel, _, _ in rooted]).mean())
    for vessel, _, _ in members:
        vessel.profile[:, 1] -= contrast
    parts = [(*_rows(*member), member[0].profile) for member in members]
    tree, decisions, profile = (np.concatenate(p)[:MAX_PIECES] for p in zip(*parts, strict=True))
    branches = (branch for vessel, _, _ in rooted for _, branch in sorted(vessel.branches.items()))
    plans = np.reshape([branch.plan() for branch in branches], (-1, len(PLAN)))
    return {
        "tree": tree,
        "profile": profile,
        "decisions": decisions,
        "plans": plans[: int(decisions[:, 0].sum())],
        "trunks": np.array([_trunk_row(trunk, disc, radius) for trunk in trunks]),
    }, contrast


def _trunk_row(trunk: Vessel, disc: complex, radius: float) -> list[float]:
    bearing = float(wrapped(np.angle(trunk.start - disc) - trunk.headings[0]))
    return [trunk.direction, *trunk.plan(), bearing, abs(trunk.start - disc) / radius]


def _rows(vessel: Vessel, time: int, order: int) -> tuple[np.ndarray, np.ndarray]:
    """Each piece's columns of `Piece`, and its `DECISIONS`."""
    headings, ages = vessel.headings, np.arange(len(vessel.places))
    turns, (first, slopes) = wrapped(np.diff(headings)), vessel.taper()
    tree = np.zeros((len(ages), len(Piece)))
    tree[:, Piece.X], tree[:, Piece.Y] = vessel.places.real, vessel.places.imag
    tree[:, [Piece.GOAL_X, Piece.GOAL_Y]] = tree[-1, [Piece.X, Piece.Y]]
    tree[:, Piece.HEADING] = headings
    tree[:, [Piece.LOG_WIDTH, Piece.LOG_CONTRAST]] = first + ages[:, None] * slopes
    tree[:, [Piece.WIDENING, Piece.DARKENING]] = slopes
    tree[1:, Piece.TURN], tree[2:, Piece.EARLIER_TURN] = turns, turns[:-1]
    tree[:, Piece.AGE] = tree[:, Piece.SINCE_BRANCH] = ages
    tree[:, Piece.REMAINING], tree[:, Piece.ORDER] = ages[::-1], order
    tree[:, Piece.TIME] = time + ages if time >= 0 else -1
    decisions = np.full((len(ages), len(DECISIONS)), np.nan)
    decisions[:, 0], decisions[:-1, 2] = 0, np.arcsinh(turns / TURN_SCALE)
    for piece, branch in sorted(vessel.branches.items()):
        angle = wrapped(branch.direction - headings[piece])
        decisions[piece, :2] = 1, angle
        tree[piece + 1 :, Piece.SINCE_BRANCH] = ages[piece + 1 :] - piece - 1
        tree[piece + 1 :, Piece.BRANCH_ANGLE] = angle
    return tree, decisions

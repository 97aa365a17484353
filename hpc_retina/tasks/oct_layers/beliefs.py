"""The network's output: for each boundary and column, a probability for every row."""

from typing import NamedTuple

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

_TAIL = 0.1
_TAIL_SIGMAS = 1.2816  # a Gaussian leaves `_TAIL` beyond so many standard deviations
_CLEAR_ROWS = 16.0  # the widest central interval that still points to one place
_SHARP_ROWS = 9.0
_OVERRULE_ROWS = 1.5
_SPIKE_ROWS, _SPIKE_COLUMNS = 4.0, 5


class Beliefs(NamedTuple):
    """Each array is (K, M). The quantiles are rows, given that the boundary is in the image."""

    low: np.ndarray
    median: np.ndarray
    high: np.ndarray
    present: np.ndarray
    """The probability that the boundary is in the image at all."""

    @classmethod
    def of(cls, probabilities: Tensor, first_row: int) -> "Beliefs":
        """From the (K, R, M) positive probabilities of the rows from `first_row` on."""
        masses = probabilities.transpose(1, 2).contiguous()
        cumulative = masses.cumsum(dim=2)
        levels = cumulative[..., -1:] * masses.new_tensor([_TAIL, 0.5, 1 - _TAIL])
        rows = torch.searchsorted(cumulative, levels)
        excess = (cumulative.gather(2, rows) - levels) / masses.gather(2, rows)
        quantiles = (first_row + rows + 0.5 - excess.clamp(0, 1)).double().cpu().numpy()
        low, median, high = quantiles.transpose(2, 0, 1)
        return cls(low, median, high, cumulative[..., -1].cpu().numpy())

    @property
    def clear(self) -> np.ndarray:
        """bool (K, M): the network sees the boundary, and in one place."""
        return (self.present > 0.5) & (self.high - self.low < _CLEAR_ROWS)

    def first_guess(self) -> np.ndarray:
        """The medians, without spikes and straight across the columns that are not clear."""
        columns = np.arange(self.median.shape[1])
        lines = [
            np.interp(columns, columns[clear], line[clear])
            for line, clear in zip(self.median, self.clear, strict=True)
        ]
        smooth = _without_spikes(np.array(lines))
        return np.where(np.abs(lines - smooth) < _SPIKE_ROWS, lines, smooth)

    def overrule(self, rows: np.ndarray) -> np.ndarray:
        """`rows`, but the network's own answer where it is sure of another.

        A Gaussian prior cannot follow the steep wall of a detachment, which the network sees well.
        """
        sure = (self.present > 0.5) & (self.high - self.low < _SHARP_ROWS)
        sure &= np.abs(self.median - _without_spikes(self.median)) < _SPIKE_ROWS
        overruled = sure & (np.abs(self.median - rows) > _OVERRULE_ROWS)
        return np.maximum.accumulate(np.where(overruled, self.median, rows), axis=0)

    def spread(self, rows: np.ndarray) -> np.ndarray:
        """A standard deviation around `rows`. It grows if they lie away from the belief."""
        return np.hypot((self.high - self.low) / (2 * _TAIL_SIGMAS), rows - self.median)


def _without_spikes(lines: np.ndarray) -> np.ndarray:
    return np.asarray(ndimage.median_filter(lines, (1, _SPIKE_COLUMNS), mode="nearest"))

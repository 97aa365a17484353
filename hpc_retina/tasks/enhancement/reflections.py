"""Finding the white discs that dust on the objective lens throws on a photograph.

Once the light around them is even, graders take such discs for exudates. But hiding a lesion would
be worse than leaving a reflection, so the tests are strict. A reflection never passed through the
eye: it adds the same light to red, green and blue, where a lesion is tinted. It is round and flat.
And a photograph must have two clear ones, or none is removed. Nothing here is learnt.

An image is (1, 3, S, S) in [0, 1], with a (1, 1, S, S) mask. Lengths are in pixels at 256 px. A
disc is a row of its x, y, radius and the width of its sloping edge.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from hpc_retina.nn.filters import field_smooth
from hpc_retina.tasks.enhancement.degradation import field_mean

SIDE = 256
MIN_SIDE = 192
"""In a smaller photograph, every small lesion looks round."""
_MIN_CLEAR = 2
_MIN_SATURATION = 0.15
"""In a photograph that is greyer than this, lesions are white too."""
_MAX_CANDIDATES = 16
_MIN_PEAK, _MIN_PEAK_WHITENESS = 2.5 / 255, 0.55
"""Of a candidate, after filtering."""
_MIN_LIGHT, _MAX_LIGHT = 10 / 255, 80 / 255
"""A brighter speck stays, since the error of its fit would leave a dark ring."""
_MIN_WHITENESS = 0.8
"""The weakest colour of a disc's light over the strongest. Hazy exudates come close to it."""
_CLEAR_MISFIT, _LIKELY_MISFIT = 0.3, 0.45
_REACH = 11
"""Half the side of the patch in which a disc is fitted."""
_FIRST_GUESS, _LOWEST, _HIGHEST = (0, 0, 3.5, 4), (-3, -3, 1, 1.5), (3, 3, 7.5, 8)
_STEEPNESS = 5
_FITTING_STEPS = 7


@dataclass(frozen=True)
class Reflections:
    """(N, 4) discs, and the (N,) light that each adds."""

    discs: Tensor
    light: Tensor

    def __len__(self) -> int:
        return len(self.discs)

    def drawn(self, side: int) -> Tensor:
        """(side, side): the light of them all."""
        axis = (torch.arange(side, device=self.discs.device) + 0.5) * SIDE / side - 0.5
        x, y, radius, edge = self.discs.T[..., None, None]
        distance = torch.hypot(axis - x, axis[:, None] - y)
        rise = (_STEEPNESS * (radius - distance) / edge).clamp_min(-20)
        return (self.light[:, None, None] * rise.sigmoid()).sum(0)


def find_reflections(image: Tensor, mask: Tensor) -> Reflections | None:
    """The reflections in an image of `SIDE` px, if it clearly has some."""
    brightest = image.amax(1, keepdim=True)
    colourfulness = field_mean(brightest - image.amin(1, keepdim=True), mask)
    if colourfulness <= _MIN_SATURATION * field_mean(brightest, mask):
        return None
    rows, columns = _white_peaks(image, mask)
    if len(rows) < _MIN_CLEAR:
        return None
    planes, width = F.pad(torch.cat([image, mask], dim=1)[0], (_REACH,) * 4), 2 * _REACH + 1
    patches = planes.unfold(1, width, 1).unfold(2, width, 1)[:, rows, columns]
    discs, light, misfit = _fit_discs(patches.flatten(2).permute(1, 2, 0))
    discs[:, :2] += torch.stack([columns, rows], dim=1)

    least, most = light.aminmax(dim=1)
    is_white = (least > _MIN_WHITENESS * most) & (least > _MIN_LIGHT) & (most < _MAX_LIGHT)
    if (is_white & (misfit < _CLEAR_MISFIT)).sum() < _MIN_CLEAR:
        return None
    likely = is_white & (misfit < _LIKELY_MISFIT)
    likely &= ~((torch.cdist(discs[:, :2], discs[:, :2]) < 3) & likely).tril(-1).any(1)  # repeats
    return Reflections(discs[likely], light[likely].median(1).values)


def _white_peaks(image: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Rows and columns of the small places that stand out most in all three colours."""
    detail = field_smooth(image, mask, 1.5) - field_smooth(image, mask, 5.0)
    white = detail.amin(1, keepdim=True) * mask
    is_white = (white > _MIN_PEAK) & (white > _MIN_PEAK_WHITENESS * detail.amax(1, keepdim=True))
    rows, columns = is_white[0, 0].nonzero().T
    around = F.pad(white[0, 0], (2,) * 4).unfold(0, 5, 1).unfold(1, 5, 1)[rows, columns].flatten(1)
    heights = white[0, 0, rows, columns]
    heights = heights * (heights == around.amax(1))
    highest = heights.topk(min(_MAX_CANDIDATES, int(heights.count_nonzero()))).indices
    return rows[highest], columns[highest]


def _fit_discs(patches: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Fit a disc on a tilted plane to each of the (N, pixels, 4) patches of colours and mask.

    Returns the discs, their (N, 3) light, and the error that is left, as a share of the disc.
    """
    colours, inside = patches[..., :3], patches[..., 3]
    axis = torch.arange(-_REACH, _REACH + 1).to(patches)
    down, across = torch.cartesian_prod(axis, axis).T
    plane = torch.stack([torch.ones_like(down), across / _REACH, down / _REACH], dim=1)
    discs = patches.new_tensor(_FIRST_GUESS).repeat(len(patches), 1)
    for steps_left in range(_FITTING_STEPS, -1, -1):
        x, y, radius, edge = discs.T[..., None]
        distance = torch.hypot(across - x, down - y) + 1e-3
        shape = (_STEEPNESS * (radius - distance) / edge).sigmoid()
        weight = inside * (torch.hypot(across, down) <= (radius + edge / 2 + 3.5).clamp_max(_REACH))
        terms = torch.cat([shape[..., None], plane.expand(len(patches), -1, -1)], dim=2)
        amounts = _least_squares(terms, colours, weight)
        residual, light = colours - terms @ amounts, amounts[:, 0].mean(1, keepdim=True)
        if not steps_left:
            break
        # A Gauss-Newton step, in which the pixels of a crossing vessel count for little.
        directions = [(across - x) / distance, (down - y) / distance, torch.ones_like(distance)]
        slopes = torch.stack([*directions, (distance - radius) / edge], dim=2)
        slopes *= (light * shape * (1 - shape) * _STEEPNESS / edge)[..., None]
        error = residual.mean(2)
        trust = weight / (1 + (error / (0.15 * light.abs() + 1e-3)).square())
        step = _least_squares(torch.cat([slopes, terms], dim=2), error[..., None], trust)[:, :4, 0]
        discs = (discs + step.clamp(-1, 1)).clamp(*map(discs.new_tensor, (_LOWEST, _HIGHEST)))

    level = (shape * weight).sum(1, True) / weight.sum(1, True)
    explained = ((light * (shape - level)).square() * weight).sum(1)
    left = (residual[..., ::2].mean(2).square() * weight).sum(1)  # vessels show most in green
    return discs, amounts[:, 0], (left / explained).sqrt()


def _least_squares(terms: Tensor, values: Tensor, weight: Tensor) -> Tensor:
    weighted = (terms * weight[..., None]).mT
    damping = 1e-4 * torch.eye(terms.shape[-1], device=terms.device)
    amounts: Tensor = torch.linalg.solve_ex(weighted @ terms + damping, weighted @ values).result
    return amounts

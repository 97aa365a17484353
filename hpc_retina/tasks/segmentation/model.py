"""The model that finds masks, such as vessels and lesions, in fundus photographs."""

import numpy as np
import torch
from scipy import ndimage
from skimage.morphology import convex_hull_image
from torch import Tensor, nn
from torch.nn import functional as F

from hpc_retina.config.masks import MaskKind
from hpc_retina.metrics.segmentation import LEVELS, POSITIVE_FROM
from hpc_retina.nn.filters import field_smooth, shrink
from hpc_retina.nn.unet import UNet, level_channels
from hpc_retina.store.resampling import resize_mask, resize_photograph
from hpc_retina.tasks.python_inputs import Picture, require_set_images
from hpc_retina.tasks.source_photograph import SourcePhotograph
from hpc_retina.training.method import Model

_DARK_LEVEL = 8
"""Grey levels added before the logarithm, so that noise in the dark is not taken for detail."""
_BACKGROUND_GRID = 64
_BACKGROUND_SIGMA = 0.04
"""In widths of the image."""
_MIN_CONTRAST = 0.005
_INITIAL_LOGIT = -3.0
_CPU_BATCH_PIXELS = 2**18
_GPU_BATCH_PIXELS = 2**22
_RIM = 0.015
"""In widths of the image. A camera's rim has fringes that look like lesions."""
_VESSEL_REACH = 0.018
NEAR = 3 / 16
"""How far from a place `predict` searches, in widths of the image."""
_CONVEX_MASKS = ("optic_disc", "optic_cup")
_FLIPS = ((), (2,), (3,), (2, 3))


def local_contrast(images: Tensor, fields: Tensor) -> Tensor:
    """What the network sees of uint8 (N, 3, S, S) photographs with (N, 1, S, S) fields of view.

    It is the log colour less its local mean, over the mean size of that difference in green, and 0
    outside the field. So exposure, colour balance, uneven light and an even haze cancel.
    """
    side, fields = images.shape[-1], fields.float()
    level = images.contiguous().float().add_(_DARK_LEVEL).log_().mul_(fields)
    grid = min(side, _BACKGROUND_GRID)
    coverage = shrink(fields, grid)
    coarse = shrink(level, grid) / coverage.clamp_min(1e-6)
    background = field_smooth(coarse, coverage, _BACKGROUND_SIGMA * grid)
    detail = level.sub_(F.interpolate(background, side, mode="bilinear")).mul_(fields)
    area = fields.sum((1, 2, 3), keepdim=True).clamp_min(1)
    contrast = detail[:, 1:2].abs().sum((1, 2, 3), keepdim=True) / area
    return detail.mul_(0.5 / (contrast + _MIN_CONTRAST))


def _blur(planes: Tensor, sigma: float) -> Tensor:
    """A narrow Gaussian blur. On whole photographs this is eight times as fast as `smooth`."""
    radius, channels = max(1, int(3 * sigma)), planes.shape[1]
    bell = torch.signal.windows.gaussian(2 * radius + 1, std=sigma, device=planes.device)
    kernel = torch.outer(bell, bell) / bell.sum() ** 2
    return F.conv2d(planes, kernel.expand(channels, 1, -1, -1), padding=radius, groups=channels)


def _resize(planes: Tensor, side: int) -> Tensor:
    """Square (N, C, S, S) planes at another size."""
    if planes.shape[-1] == side:
        return planes
    return F.interpolate(planes, side, mode="bicubic", antialias=side < planes.shape[-1])


class Segmenter(Model):
    """A U-Net that runs at one size, with a threshold for each of its masks.

    `masks` are their names. With `flips`, a prediction is the mean over
    the photograph's four mirror images. `smoothing` blurs a photograph by that many pixels first.
    """

    architecture = "segmenter-unet"

    def __init__(
        self,
        size: int,
        masks: list[str],
        kinds: list[MaskKind],
        width: int,
        depth: int,
        flips: bool,
        smoothing: float = 0,
    ) -> None:
        super().__init__(
            size=size,
            masks=masks,
            kinds=kinds,
            width=width,
            depth=depth,
            flips=flips,
            smoothing=smoothing,
        )
        self.size, self.flips, self.smoothing = size, flips, smoothing
        self.masks = masks
        self.kinds = dict(zip(masks, kinds, strict=True))
        self.network = UNet(3, len(self.masks), level_channels(width, depth))
        assert self.network.head.bias is not None
        nn.init.constant_(self.network.head.bias, _INITIAL_LOGIT)
        self.thresholds: Tensor
        self.register_buffer("thresholds", torch.full([len(self.masks)], 0.5))

    def forward(self, contrast: Tensor) -> Tensor:
        """(N, masks, H, W) logits from `local_contrast`, or from patches of it."""
        compressed = contrast * (1 + 0.5 * contrast.abs()).rsqrt()
        logits: Tensor = self.network(compressed)
        return logits

    @torch.no_grad()
    def predict(
        self,
        images: np.ndarray,
        fields: np.ndarray,
        size: int | None = None,
        near: tuple[float, float] | None = None,
    ) -> dict[str, np.ndarray]:
        """Each mask of uint8 (N, S, S, 3) photographs, whose fields of view are bool (N, S, S).

        The masks are uint8 (N, S, S) probabilities, rescaled so that the threshold lies at 128.
        The network runs at the model's own size, whatever S is. `size` gives the masks another
        side. With `near`, a place as row and column from 0 to 1, it searches only around there.
        """
        require_set_images(images, fields, "model.segment(picture)")
        pixels = _GPU_BATCH_PIXELS if self.device.type == "cuda" else _CPU_BATCH_PIXELS
        count = max(1, pixels // max(self.size, images.shape[1]) ** 2)
        given = fields
        fields = np.stack([resize_mask(field, size) for field in given]) if size else given
        predictions = {name: np.empty(fields.shape, np.uint8) for name in self.masks}
        interior = _without_rim(fields)
        for start in range(0, len(images), count):
            rows = slice(start, start + count)
            probabilities = self.probabilities(images[rows], given[rows], near)
            for index, name in enumerate(self.masks):
                levels = to_levels(probabilities[:, index], self.thresholds[index], fields[rows])
                if self.kinds[name] == "lesion":
                    levels *= interior[rows]
                if self.kinds[name] == "vessels":
                    levels = np.stack(list(map(without_rim_lines, levels, interior[rows])))
                if name in _CONVEX_MASKS:
                    levels = np.stack(list(map(one_convex_region, levels))) * fields[rows]
                predictions[name][rows] = levels
        return predictions

    def probabilities(
        self, images: np.ndarray, fields: np.ndarray, near: tuple[float, float] | None = None
    ) -> Tensor:
        """(N, masks, size, size) probabilities, before any threshold, for what `predict` takes."""
        if images.shape[1] > self.size:
            pairs = zip(images, fields, strict=True)
            images = np.stack([resize_photograph(*pair, self.size) for pair in pairs])
            fields = np.stack([resize_mask(field, self.size) for field in fields])
        pixels, inside = (torch.from_numpy(a.copy()).to(self.device) for a in (images, fields))
        contrast = local_contrast(pixels.permute(0, 3, 1, 2), inside[:, None])
        # A small photograph is enlarged only now, or the black around it would darken its rim.
        contrast = _resize(contrast, self.size)
        if self.smoothing:
            contrast = _blur(contrast, self.smoothing)
        if near is None:
            return self._mean_over_flips(contrast)
        side = round(2 * NEAR * self.size)
        top, left = (int(np.clip(at * self.size - side / 2, 0, self.size - side)) for at in near)
        window = ..., slice(top, top + side), slice(left, left + side)
        probabilities = contrast.new_zeros(len(images), len(self.masks), self.size, self.size)
        probabilities[window] = self._mean_over_flips(contrast[window])
        return probabilities

    def _mean_over_flips(self, contrast: Tensor) -> Tensor:
        if not self.flips:
            return self.forward(contrast).sigmoid()
        views = [self.forward(contrast.flip(axes)).sigmoid().flip(axes) for axes in _FLIPS]
        return torch.stack(views).mean(0)

    def segment(self, picture: Picture) -> dict[str, np.ndarray]:
        """Segment a path, a PIL image or a uint8 array of any size, as `segment --files` does.

        Returns each mask as a bool (H, W) array, upright.
        """
        photo = SourcePhotograph.of(picture)
        predictions = self.predict_crop(photo)
        return {name: photo.mask_on_source(levels) for name, levels in predictions.items()}

    def predict_crop(self, photo: SourcePhotograph) -> dict[str, np.ndarray]:
        """What `predict` gives for the photograph's square at the model's size."""
        image, field = photo.crop(self.size)
        predictions = self.predict(image[None], field[None])
        return {name: levels for name, (levels,) in predictions.items()}


def to_levels(probabilities: Tensor, threshold: Tensor | float, fields: np.ndarray) -> np.ndarray:
    """(N, s, s) probabilities as uint8 on the grid of the bool (N, S, S) `fields`, 0 outside them.

    The odds are divided by those of `threshold`, which keeps their order and moves it to 128.
    """
    inside = _resize(probabilities[:, None], fields.shape[-1])[:, 0].clamp(0, 1)
    positive = inside * (1 - threshold)
    rescaled = positive / (positive + (1 - inside) * threshold)
    levels: np.ndarray = (rescaled * LEVELS).clamp_(max=LEVELS - 1).byte().cpu().numpy()
    return levels * fields


def _without_rim(fields: np.ndarray) -> np.ndarray:
    side = 2 * int(_RIM * fields.shape[-1]) + 1
    return np.asarray(ndimage.minimum_filter(fields, (1, side, side), mode="constant"))


def without_rim_lines(levels: np.ndarray, interior: np.ndarray) -> np.ndarray:
    """Outside the `interior`, keep uint8 probabilities only near a vessel that is inside it.

    The dark edge of a camera's field looks like a vessel that runs along the rim.
    """
    reach = 2 * int(_VESSEL_REACH * len(levels)) + 1
    near = ndimage.maximum_filter((levels >= POSITIVE_FROM) & interior, reach)
    return np.asarray(levels * (interior | near))


def one_convex_region(levels: np.ndarray) -> np.ndarray:
    """Make uint8 probabilities positive on just the convex hull of their most probable region.

    An eye has one disc, and the vessels that cross it would otherwise leave notches.
    """
    positive = levels >= POSITIVE_FROM
    regions, count = ndimage.label(positive)
    if not count:
        return levels
    best = np.bincount(regions[positive], levels[positive] - (POSITIVE_FROM - 1)).argmax()
    box = ndimage.find_objects(regions)[best - 1]
    hull = np.zeros_like(positive)
    hull[box] = convex_hull_image(regions[box] == best)
    return np.where(hull, levels.clip(min=POSITIVE_FROM), levels.clip(max=POSITIVE_FROM - 1))

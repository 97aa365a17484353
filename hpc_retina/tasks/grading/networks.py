"""The graders' networks. Each extracts features, and one linear layer classifies them."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor, nn
from torch.nn import functional as F

from hpc_retina.errors import UserError
from hpc_retina.ingest.archives import Unusable
from hpc_retina.nn.attention import ChannelAttention
from hpc_retina.nn.dinov2 import Dinov2
from hpc_retina.nn.filters import fine_detail
from hpc_retina.store.resampling import resize_photograph
from hpc_retina.store.tables import class_name
from hpc_retina.tasks.python_inputs import Picture, require_set_images, require_unit_images
from hpc_retina.tasks.source_photograph import SourcePhotograph
from hpc_retina.training.classes import Label
from hpc_retina.training.devices import channels_last, to_unit
from hpc_retina.training.method import Model
from hpc_retina.training.precision import FLOAT32, Precision, feature_precision, mixed_precision

_MAX_ENLARGEMENT = 1.5
"""An image that is enlarged more looks blurred, and would be graded as such."""


class Grader(Model):
    """A classifier of photographs into the `classes` of the label column `target`."""

    head: nn.Linear

    def __init__(self, size: int, target: str, classes: Sequence[Label], **spec: Any) -> None:
        super().__init__(size=size, target=target, classes=classes, **spec)
        self.size, self.target, self.classes = size, target, list(classes)

    @property
    def class_names(self) -> list[str]:
        return [class_name(self.target, label) for label in self.classes]

    def features(self, images: Tensor) -> Tensor:
        """(N, 3, size, size) in [0, 1] to (N, F)."""
        raise NotImplementedError

    def forward(self, images: Tensor) -> Tensor:
        """The (N, classes) logits."""
        if not self.training:
            require_unit_images(images, "model.grade(picture)")
        logits: Tensor = self.head(self.features(images))
        return logits

    def grade(self, picture: Picture) -> dict[str, float]:
        """Each class's probability for a camera's photograph: a path, PIL image or uint8 array."""
        try:
            image, fov = self.crop(SourcePhotograph.of(picture, self.size))
        except Unusable as reason:
            raise UserError(f"The picture cannot be graded: {reason}.") from None
        (probabilities,) = self.probabilities([image], [fov])
        return dict(zip(self.class_names, probabilities.tolist(), strict=True))

    def crop(self, photo: SourcePhotograph) -> tuple[np.ndarray, np.ndarray]:
        """The square that is graded, and its field of view. A small photograph is `Unusable`."""
        if photo.field_width * _MAX_ENLARGEMENT < self.size:
            raise Unusable(
                f"its retina is only {photo.field_width:.0f} px wide, and the grader needs about "
                f"{self.size}"
            )
        return photo.crop(self.size)

    @torch.no_grad()
    def probabilities(
        self, pictures: Sequence[np.ndarray], fields: Sequence[np.ndarray] | None = None
    ) -> np.ndarray:
        """(N, classes), for a set's uint8 (S, S, 3) images and their bool (S, S) fields of view."""
        require_set_images(pictures, fields, "model.grade(picture)")
        if fields is None:  # a set's images are black outside their fields
            fields = [ndimage.binary_fill_holes(picture.any(axis=2)) for picture in pictures]
        pairs = zip(pictures, fields, strict=True)
        images = [resize_photograph(picture, fov, self.size) for picture, fov in pairs]
        with self.inference_precision().applied():
            logits = self(to_unit(np.stack(images), self.device).permute(0, 3, 1, 2))
        return np.asarray(logits.double().softmax(dim=1).cpu().numpy())

    def inference_precision(self) -> Precision:
        return FLOAT32


class Dinov2Grader(Grader):
    """DINOv2's features at four depths. Blur and glare show best in its early layers."""

    architecture = "dinov2-grader"

    def __init__(
        self, size: int, target: str, classes: Sequence[Label], shape: Sequence[int], grid: int
    ) -> None:
        super().__init__(size, target, classes, shape=shape, grid=grid)
        width, depth, heads = shape
        self.backbone = Dinov2(width, depth, heads, grid)
        self.taps = [max(0, depth * quarter // 4 - 1) for quarter in range(1, 5)]
        count = width * (1 + 2 * len(self.taps))
        self.centre: Tensor
        self.spread: Tensor
        self.register_buffer("centre", torch.zeros(count))
        self.register_buffer("spread", torch.ones(count))
        self.head = nn.Linear(count, len(classes))
        nn.init.zeros_(self.head.weight)

    def inference_precision(self) -> Precision:
        return feature_precision(self.device)

    @mixed_precision
    def features(self, images: Tensor) -> Tensor:
        layers = self.backbone(images)
        parts = [self.backbone.norm(layers[-1][:, 0])]
        for tap in self.taps:
            patches = F.layer_norm(layers[tap][:, 1:], layers[tap].shape[2:])
            parts += [patches.mean(dim=1), (patches.var(dim=1, correction=0) + 1e-6).sqrt()]
        return (torch.cat(parts, dim=1) - self.centre) / self.spread

    @torch.no_grad()
    def standardise(self, batches: Sequence[Tensor]) -> None:
        """Give each feature a mean of 0 and a variance of about 1 over these images."""
        features = torch.cat([self.features(images) for images in batches])
        spread = features.std(dim=0, correction=0)
        self.centre.copy_(features.mean(dim=0))
        self.spread.copy_(spread + 0.1 * spread.median() + 1e-4)


class Bottleneck(nn.Module):
    """A ResNet bottleneck block with channel attention."""

    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        outputs = 4 * width
        last = _convolution(width, outputs, 1)
        nn.init.zeros_(last.get_parameter("1.weight"))  # each block starts as the identity
        self.change = nn.Sequential(
            _convolution(inputs, width, 1),
            nn.ReLU(),
            _convolution(width, width, 3, stride),
            nn.ReLU(),
            last,
            ChannelAttention(outputs.bit_length() // 2 | 1),
        )
        same = inputs == outputs and stride == 1
        self.skip = nn.Identity() if same else _convolution(inputs, outputs, 1, stride)

    def forward(self, features: Tensor) -> Tensor:
        return F.relu(self.skip(features) + self.change(features))


def _convolution(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class ResNetGrader(Grader):
    """A ResNet with efficient channel attention. Width 64 and blocks 3, 4, 6, 3 is ResNet-50."""

    architecture = "eca-resnet-grader"

    def __init__(
        self, size: int, target: str, classes: Sequence[Label], width: int, blocks: Sequence[int]
    ) -> None:
        super().__init__(size, target, classes, width=width, blocks=blocks)
        layers: list[nn.Module] = [_convolution(3, width, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
        channels = width
        for stage, count in enumerate(blocks):
            for block in range(count):
                stride = 2 if stage and not block else 1
                layers.append(Bottleneck(channels, width * 2**stage, stride))
                channels = 4 * width * 2**stage
        self.layers = nn.Sequential(*layers)
        self.head = nn.Linear(channels, len(classes))
        channels_last(self)

    @mixed_precision
    def features(self, images: Tensor) -> Tensor:
        maps: Tensor = self.layers((images * 2 - 1).contiguous(memory_format=torch.channels_last))
        return maps.mean((2, 3))


class ContrastGrader(Grader):
    """A small network for image quality, which sees the local contrast beside the colours.

    Contrast shows where the vessels are visible, whatever the colour of the eye or the camera.
    """

    architecture = "contrast-grader"

    def __init__(self, size: int, target: str, classes: Sequence[Label], width: int) -> None:
        super().__init__(size, target, classes, width=width)
        widths = [5, width, 2 * width, 4 * width, 4 * width, 8 * width]
        layers: list[nn.Module] = []
        for inputs, outputs in pairwise(widths):
            layers += [_convolution(inputs, outputs, 3, stride=2), nn.ReLU()]
        self.layers = nn.Sequential(*layers)
        self.head = nn.Linear(2 * widths[-1], len(classes))
        channels_last(self)

    def features(self, images: Tensor) -> Tensor:
        field = (images.amax(dim=1, keepdim=True) > 0).float()
        planes = torch.cat(
            [images * 2 - 1, (20 * fine_detail(images, field)).asinh(), field], dim=1
        )
        return self._pooled(planes.contiguous(memory_format=torch.channels_last))

    @mixed_precision
    def _pooled(self, planes: Tensor) -> Tensor:
        """The mean shows a fault of the whole photograph, and the maximum a local one."""
        maps: Tensor = self.layers(planes)
        return torch.cat([maps.mean((2, 3)), maps.amax((2, 3))], dim=1)

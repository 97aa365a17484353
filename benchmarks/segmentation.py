"""Time of builtin:vessels for one 512 px photograph, beside a plain float32 W-Net.

    python benchmarks/segmentation.py

The W-Net has the shape of LWNet (Galdran et al.): two U-Nets of 8, 16 and 32 channels in series.
Times are medians of CPU time on one thread. Ours includes its normalisation and thresholding.
"""

import statistics
import time

import torch
from torch import nn
from torch.nn import functional as F

from hpc_retina import load_model
from hpc_retina.phantoms.fundus import phantom
from hpc_retina.training.devices import pick_device

ROUNDS = 15


def double_convolution(inputs, outputs):
    layers = []
    for channels in (inputs, outputs):
        layers += [nn.Conv2d(channels, outputs, 3, padding=1), nn.ReLU(), nn.BatchNorm2d(outputs)]
    return nn.Sequential(*layers)


class PlainUNet(nn.Module):
    """The textbook U-Net, with three levels."""

    def __init__(self, inputs):
        super().__init__()
        self.down = nn.ModuleList(map(double_convolution, (inputs, 8, 16), (8, 16, 32)))
        self.enlarge = nn.ModuleList(nn.ConvTranspose2d(2 * c, c, 2, stride=2) for c in (16, 8))
        self.up = nn.ModuleList(double_convolution(2 * c, c) for c in (16, 8))
        self.head = nn.Conv2d(8, 1, 1)

    def forward(self, planes):
        skips = []
        for level in self.down:
            planes = level(F.max_pool2d(planes, 2) if skips else planes)
            skips.append(planes)
        for enlarge, level, skip in zip(self.enlarge, self.up, skips[-2::-1], strict=True):
            planes = level(torch.cat([enlarge(planes), skip], dim=1))
        return self.head(planes)


def seconds(function):
    start = time.process_time()
    function()
    return time.process_time() - start


@torch.no_grad()
def main():
    torch.set_num_threads(1)
    pick_device()  # sets up memory as the commands do
    images = phantom(0, 512, "left").image[None]
    fields = images.any(axis=3)
    model, first, second = load_model("builtin:vessels"), PlainUNet(3).eval(), PlainUNet(4).eval()
    planes = torch.from_numpy(images).permute(0, 3, 1, 2).contiguous() / 255
    contenders = {
        "builtin:vessels": lambda: model.predict(images, fields),
        "plain W-Net": lambda: second(torch.cat([planes, first(planes)], dim=1)).sigmoid(),
    }
    rounds = [[seconds(function) for function in contenders.values()] for _ in range(ROUNDS)]
    ours, plain = map(statistics.median, zip(*rounds, strict=True))
    print(f"builtin:vessels {ours:.3f} s, plain W-Net {plain:.3f} s, ratio {ours / plain:.2f}")


if __name__ == "__main__":
    main()

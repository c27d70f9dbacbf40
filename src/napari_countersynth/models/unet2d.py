"""2D U-Nets. Each side of their input must divide by their `stride`."""

import itertools
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class LightUNet(nn.Module):
    """Narrow where pixels are many. It has no normalisation, which would differ by slice and leave stripes."""

    def __init__(self, inputs: int, outputs: int, widths: Sequence[int]) -> None:
        super().__init__()
        pairs = list(itertools.pairwise(widths))
        self.stride = 2 ** len(pairs)
        self.stem = nn.Conv2d(inputs, widths[0], 3, padding=1)
        self.downs = nn.ModuleList(nn.Conv2d(fine, coarse, 3, 2, padding=1) for fine, coarse in pairs)
        self.encoders = nn.ModuleList(nn.Conv2d(coarse, coarse, 3, padding=1) for _, coarse in pairs)
        self.ups = nn.ModuleList(nn.Conv2d(coarse, fine, 1) for fine, coarse in pairs)
        self.decoders = nn.ModuleList(nn.Conv2d(fine, fine, 3, padding=1) for fine, _ in pairs)
        self.head = nn.Conv2d(widths[0], outputs, 1)
        for layer in (self.stem, *self.downs):
            nn.init.kaiming_normal_(layer.weight)
        self.head.weight.data *= 0.1

    def forward(self, images: Tensor) -> Tensor:
        features = _activated(self.stem(images.contiguous(memory_format=torch.channels_last)))
        skips = []
        for down, encoder in zip(self.downs, self.encoders, strict=True):
            skips.append(features)
            features = _activated(down(features))
            features = features + _activated(encoder(features))
        for level in reversed(range(len(skips))):
            features = F.interpolate(self.ups[level](features), scale_factor=2).add_(skips[level])
            features = features + _activated(self.decoders[level](features))
        return self.head(features)


class PaperUNet(nn.Module):
    """FedMed-ATL's generator, which has 13.6 million parameters at widths 64, 128, 256, 512 and 512."""

    def __init__(self, inputs: int, outputs: int, widths: Sequence[int]) -> None:
        super().__init__()
        self.stride = 2 ** len(widths)
        self.downs = nn.ModuleList(
            nn.Sequential(nn.Conv2d(fine, coarse, 3, 2, padding=1), nn.InstanceNorm2d(coarse), nn.LeakyReLU(0.2))
            for fine, coarse in itertools.pairwise([inputs, *widths])
        )
        joined = [widths[-1], *(2 * width for width in widths[-2::-1])]
        self.ups = nn.ModuleList(
            nn.Sequential(nn.ConvTranspose2d(coarse, fine, 4, 2, padding=1), nn.InstanceNorm2d(fine), nn.ReLU())
            for coarse, fine in zip(joined[:-1], widths[-2::-1], strict=True)
        )
        self.head = nn.Sequential(nn.Upsample(scale_factor=2), nn.Conv2d(joined[-1], outputs, 3, padding=1))

    def forward(self, images: Tensor) -> Tensor:
        *skips, features = itertools.accumulate(self.downs, lambda features, down: down(features), initial=images)
        for up in self.ups:
            features = torch.cat([up(features), skips.pop()], dim=1)
        return self.head(features)


def _activated(features: Tensor) -> Tensor:
    return F.leaky_relu_(features, 0.1)

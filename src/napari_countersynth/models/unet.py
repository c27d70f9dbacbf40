"""A small 3D U-Net that spends little at full resolution, where convolutions cost most."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from napari_countersynth.fields.sampling import unit_points


def _convolution(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv3d(inputs, outputs, 3, stride, padding=1, bias=False),
        nn.GroupNorm(8, outputs),
        nn.LeakyReLU(0.1),
    )


class UNet(nn.Module):
    """Gives `widths[0]` features for each voxel. Each side must divide by 2 ** (len(widths) - 1)."""

    def __init__(self, inputs: int, widths: Sequence[int] = (16, 32, 48, 64)) -> None:
        super().__init__()
        pairs = list(itertools.pairwise(widths))
        self.stem = nn.Sequential(nn.Conv3d(inputs, widths[0], 3, padding=1), nn.LeakyReLU(0.1, inplace=True))
        self.downs = nn.ModuleList(_convolution(fine, coarse, stride=2) for fine, coarse in pairs)
        # Inputs are aligned, so where a voxel lies says much about what it is.
        self.places = nn.ModuleList(nn.Conv3d(3, coarse, 1) for _, coarse in pairs)
        self.encoders = nn.ModuleList(_convolution(coarse, coarse) for _, coarse in pairs)
        self.bottom = _convolution(widths[-1], widths[-1])
        self.ups = nn.ModuleList(nn.ConvTranspose3d(coarse, fine, 2, 2) for fine, coarse in pairs)
        last = nn.Sequential(nn.Conv3d(widths[0], widths[0], 3, padding=1), nn.LeakyReLU(0.1, inplace=True))
        self.decoders = nn.ModuleList([last, *(_convolution(fine, fine) for fine, _ in pairs[1:])])

    def forward(self, images: Tensor) -> Tensor:
        features = self.stem(images).contiguous(memory_format=torch.channels_last_3d)
        skips = []
        for down, place, encoder in zip(self.downs, self.places, self.encoders, strict=True):
            skips.append(features)
            features = down(features)
            # Absolute values, because left and right are to be treated alike.
            x, y, z = unit_points(features.shape[2:], features.device)
            features = encoder(features + place(3 * torch.stack([x.abs(), y, z])[None]))
        features = self.bottom(features)
        for level in reversed(range(len(skips))):
            features = self.decoders[level](self.ups[level](features) + skips[level])
        return features

"""The network that finds the brain in a head of any contrast, and names that contrast."""

from functools import cache
from typing import ClassVar

import torch
from torch import Tensor, nn

from napari_countersynth.files import PathLike
from napari_countersynth.imaging.template import Grid
from napari_countersynth.models.storage import SHIPPED_FOLDER, BaseCard, find_bundle, load_card, load_network
from napari_countersynth.models.unet import UNet

KNOWN_CONTRASTS = ("T1", "T2", "FLAIR", "PD")
FINDER_GRID = Grid(shape=(56, 64, 56), spacing_mm=3.4)


class FinderCard(BaseCard):
    TASK: ClassVar[str] = "brain-finding"

    task: str = TASK


class BrainFinder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.unet = UNet(1, (16, 24, 32, 48))
        self.head = nn.Conv3d(16, 1 + len(KNOWN_CONTRASTS) + 1, 1)

    def forward(self, heads: Tensor) -> tuple[Tensor, Tensor]:
        """For heads (B, 1, X, Y, Z) with the brain near the middle, each voxel's logits of being brain (B, X, Y, Z),
        and of each known contrast and then any other (B, 5, X, Y, Z).
        """
        tissue = heads > heads.mean((2, 3, 4), keepdim=True)
        level = (heads * tissue).sum((2, 3, 4), keepdim=True) / tissue.sum((2, 3, 4), keepdim=True).clamp(min=1)
        outputs = self.head(self.unet(2 * (heads / level.clamp(min=1e-6)).clamp(max=3) - 1)).float()
        return 3 * outputs[:, 0], outputs[:, 1:]


@cache
def load_finder(source: PathLike = SHIPPED_FOLDER / "brain-finder", device: torch.device | None = None) -> BrainFinder:
    folder = find_bundle(source)
    return load_network(folder, load_card(folder, FinderCard), BrainFinder).to(device)

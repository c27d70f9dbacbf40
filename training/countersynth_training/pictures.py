"""Cuts through aligned volumes, for people to look at."""

import torch
import torch.nn.functional as F
from torch import Tensor

PLANES = ("sagittal", "coronal", "axial")
THROUGH_THE_VENTRICLES = (0.56, 0.5, 0.55)


def upright_plane(volume: Tensor, axis: int, index: int) -> Tensor:
    """A cut through a RAS `volume` (X, Y, Z), superior or anterior up, with the left side on the right."""
    return volume.select(axis, index).T.flip(0, 1)


def three_planes(volume: Tensor) -> Tensor:
    """Sagittal, coronal and axial cuts side by side."""
    planes = [
        upright_plane(volume, axis, int(share * volume.shape[axis]))
        for axis, share in enumerate(THROUGH_THE_VENTRICLES)
    ]
    height = max(len(plane) for plane in planes)
    return torch.cat([F.pad(plane, (0, 0, 0, height - len(plane))) for plane in planes], dim=1)

"""What a deformation does to a person's regions and skull, on their own voxels."""

import itertools
from typing import NamedTuple

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from countersynth_training.cohorts.regions import OUTSIDE
from napari_countersynth.counterfactual.warp import Deformable, Warp
from napari_countersynth.fields.calculus import jacobian_determinant
from napari_countersynth.fields.sampling import grid_points, sample, transform_points, unit_from_voxel
from napari_countersynth.imaging.volume import Volume

_SKULL_AND_SCALP_MM = 12.0
_ROUND_TRIP_POINTS = 20_000


class Soundness(NamedTuple):
    smallest_determinant: float
    folded_share: float
    skull_motion_mm: float
    """The 95th percentile, over the shell outside the cranial cavity."""
    cavity_change: float
    round_trip_mm: float
    """The 99th percentile of how far tissue ends from its start, after the change and its inverse."""


class Anatomy:
    """A person's region map on the voxels of `source`."""

    def __init__(self, labels: Volume, regions: int, source: Deformable) -> None:
        self.regions = regions
        self.voxel_mm = np.linalg.norm(source.affine[:3, :3], axis=0)
        shape = tuple(source.voxels.shape)
        self.labels = labels.at(grid_points(shape, source.affine), mode="nearest")[0].long()
        outside_mm = torch.from_numpy(ndimage.distance_transform_edt(self.labels == OUTSIDE, self.voxel_mm))
        self.cavity, self.near = outside_mm == 0, outside_mm <= _SKULL_AND_SCALP_MM
        self.points = grid_points(shape, np.eye(4))
        self.before = self.volumes(torch.zeros_like(self.points))

    def volumes(self, pull: Tensor) -> np.ndarray:
        """Each region's volume in voxels, after its mask is warped with linear interpolation."""
        points = (self.points + pull)[:, self.near]
        corner, last = points.floor(), torch.tensor(self.labels.shape)[:, None] - 1
        totals = torch.zeros(self.regions, dtype=torch.float64)
        for offset in itertools.product((0, 1), repeat=3):
            neighbour = corner + torch.tensor(offset)[:, None]
            weights = (1 - (points - neighbour).abs()).prod(0).double()
            totals += torch.bincount(self.labels[*neighbour.long().clamp(min=0).minimum(last)], weights, self.regions)
        totals[OUTSIDE] = 0
        return totals.numpy()

    def soundness(self, warp: Warp) -> Soundness:
        pull = warp.pull()
        determinants = jacobian_determinant(pull)
        to_mm = torch.tensor(self.voxel_mm)[:, None]
        shell_mm = (pull[:, self.near & ~self.cavity] * to_mm).norm(dim=0)
        stride = max(int(self.cavity.sum()) // _ROUND_TRIP_POINTS, 1)
        starts = self.points[:, self.cavity][:, ::stride]
        there = warp.motion(starts).cpu()
        back = sample(pull, transform_points(unit_from_voxel(pull.shape[1:]), starts + there))
        missed_mm = ((there + back) * to_mm).norm(dim=0)
        return Soundness(
            float(determinants.min()),
            float((determinants <= 0).sum() / self.cavity.sum()),
            float(np.quantile(shell_mm, 0.95)),
            abs(self.volumes(pull).sum() / self.before.sum() - 1),
            float(missed_mm.quantile(0.99)),
        )

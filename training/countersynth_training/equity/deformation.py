"""One person's velocity fields, applied to any of their volumes on its own grid."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from napari_countersynth.counterfactual.lattice import box_points
from napari_countersynth.counterfactual.subject import Subject
from napari_countersynth.counterfactual.warp import Deformable, Warp
from napari_countersynth.devices import on_device_or_cpu
from napari_countersynth.fields.sampling import sample, unit_from_voxel

# torch can hold these types, which label maps are often stored in, but cannot index them.
_INDEXABLE = {torch.uint16: torch.int32, torch.uint32: torch.int64, torch.uint64: torch.int64}


@dataclass(frozen=True, eq=False)
class Fields:
    velocities: Tensor
    """(F, X, Y, Z, 3), in the unit frame of their grid, called `model`."""
    model_from_world: np.ndarray

    @classmethod
    def of(cls, subject: Subject) -> "Fields":
        """In half precision, which halves what is stored and moves tissue by about 0.01 mm."""
        source = subject.deformable
        velocities = source.fields.cpu().movedim(1, -1).half().contiguous()
        return cls(velocities, source.model_from_voxel @ np.linalg.inv(source.affine))

    def warped(
        self, weights: np.ndarray, volumes: Sequence[Tensor], affine: np.ndarray, nearest: Sequence[bool]
    ) -> list[Tensor]:
        """Copies of `volumes` (C, X, Y, Z), on one grid and device, after the flow through the weighted fields."""

        def work(device: torch.device) -> list[Tensor]:
            there = [volume.to(device) for volume in volumes]
            return _warped(self._warp(weights, there[0][0], affine), there, nearest)

        home = volumes[0].device
        return [result.to(home) for result in on_device_or_cpu(work, home)]

    def _warp(self, weights: np.ndarray, like: Tensor, affine: np.ndarray) -> Warp:
        """On the grid and device of `like` (X, Y, Z)."""
        velocity = torch.zeros(self.velocities.shape[1:], device=like.device)
        for index in np.flatnonzero(weights).tolist():
            velocity.add_(self.velocities[index].to(like.device), alpha=float(weights[index]))
        source = Deformable(like, affine, velocity.movedim(-1, 0)[None], self.model_from_world @ affine)
        return Warp(source, np.ones(1))


def _warped(warp: Warp, volumes: Sequence[Tensor], nearest: Sequence[bool]) -> list[Tensor]:
    """Each keeps its own type. They share the work of the flow."""
    types = [volume.dtype for volume in volumes]
    volumes = [volume.to(_INDEXABLE.get(volume.dtype, volume.dtype)).contiguous() for volume in volumes]
    results = [volume.clone() for volume in volumes]
    sources = [volume if is_nearest else volume.float() for volume, is_nearest in zip(volumes, nearest, strict=True)]
    for box, pull in warp.pulls():
        origins = box_points(box, np.eye(4), pull.device).add_(pull)
        for source, result, is_nearest in zip(sources, results, nearest, strict=True):
            if is_nearest:
                result[:, *box] = _nearest(source, origins)
                continue
            values = _linear(source, origins)
            values = (values if result.is_floating_point() else values.round()).to(result.dtype)
            # Rounding in the coordinates would otherwise alter voxels that stay where they are.
            result[:, *box] = torch.where(pull.abs().sum(0) > 0, values, result[:, *box])
    return [result.to(its_type) for result, its_type in zip(results, types, strict=True)]


def _linear(volume: Tensor, voxels: Tensor) -> Tensor:
    scales = voxels.new_tensor(unit_from_voxel(volume.shape[1:]).diagonal()[:3].copy())
    return sample(volume, (voxels * scales[:, None, None, None]).sub_(1))


def _nearest(volume: Tensor, voxels: Tensor) -> Tensor:
    """By index, so that labels of any type and size stay exact."""
    _, *shape = volume.shape
    x, y, z = (along.round().clamp_(0, size - 1).int() for along, size in zip(voxels, shape, strict=True))
    indices = x.mul_(shape[1]).add_(y).mul_(shape[2]).add_(z).flatten()
    return torch.stack([channel.index_select(0, indices) for channel in volume.flatten(1)]).unflatten(1, x.shape)

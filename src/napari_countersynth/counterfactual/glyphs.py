"""Arrows and a deformed grid that show where tissue goes, as (start, extent) pairs (N, 2, 3) in view voxels."""

from typing import NamedTuple

import numpy as np
import torch

from napari_countersynth.counterfactual.warp import Warp

ARROW_MAGNIFICATION = 3
"""Most tissue moves about a millimetre, which is too little to see."""
_ARROW_SPACING_MM = 5.0
_SHORTEST_ARROW_MM = 0.25
_GRID_SPACING_MM = 8.0
_SEGMENTS_PER_CELL = 3
_SPARSER_IN_3D = 2.5


class Plane(NamedTuple):
    axis: int
    position: int


def arrows(warp: Warp, plane: Plane | None) -> np.ndarray:
    """From points of the original, on `plane` or throughout the volume, towards where they end up."""
    starts = _nodes(warp, plane, [_ARROW_SPACING_MM] * 3).reshape(-1, 3)
    motion = _motion(warp, plane, starts)
    shown = np.linalg.norm(motion * _voxel_mm(warp), axis=1) > _SHORTEST_ARROW_MM
    return np.stack([starts, ARROW_MAGNIFICATION * motion], axis=1)[shown]


def grid_lines(warp: Warp, plane: Plane | None) -> np.ndarray:
    """A regular grid drawn on the original, after it has been carried along with the tissue."""
    segments = []
    for axis in range(3):
        if plane is None or axis != plane.axis:
            spacings_mm = [_GRID_SPACING_MM / (_SEGMENTS_PER_CELL if along == axis else 1) for along in range(3)]
            lines = np.moveaxis(_nodes(warp, plane, spacings_mm), axis, 0)
            moved = lines + _motion(warp, plane, lines.reshape(-1, 3)).reshape(lines.shape)
            segments.append(np.stack([moved[:-1], np.diff(moved, axis=0)], axis=-2).reshape(-1, 2, 3))
    return np.concatenate(segments)


def _voxel_mm(warp: Warp) -> np.ndarray:
    return np.linalg.norm(warp.source.affine[:3, :3], axis=0)


def _nodes(warp: Warp, plane: Plane | None, spacings_mm: list[float]) -> np.ndarray:
    """Regular points (X, Y, Z, 3) over the box in which tissue can move."""
    steps = np.array(spacings_mm) * (1 if plane else _SPARSER_IN_3D) / _voxel_mm(warp)
    axes = [
        np.arange(part.start, part.stop - 1, step) for part, step in zip(warp.source.lattice.box, steps, strict=True)
    ]
    if plane:
        axes[plane.axis] = np.array([float(plane.position)])
    return np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1)


def _motion(warp: Warp, plane: Plane | None, points: np.ndarray) -> np.ndarray:
    motion = warp.motion(torch.from_numpy(points.T).float()).T.cpu().numpy()
    if plane:
        motion[:, plane.axis] = 0
    return motion

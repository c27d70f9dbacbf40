"""Scans for tests, made from the sample brain."""

import itertools
from functools import cache

import numpy as np
from nibabel.eulerangles import euler2mat

import napari_countersynth as cs
from napari_countersynth.imaging.orientation import Reorientation

ORIENTATIONS = [
    "".join(letters) for pairs in itertools.permutations(("LR", "AP", "SI")) for letters in itertools.product(*pairs)
]
# In the sample's world, inside the body of the left lateral ventricle.
LEFT_VENTRICLE_MM = np.array([-9.0, -8.0, 21.0])


@cache
def small_head():
    """The sample at 2 mm, on RAS axes."""
    sample = cs.load_sample()
    blocks = sample.data[:180, :216, :180].reshape(90, 2, 108, 2, 90, 2).mean((1, 3, 5))
    affine = sample.affine @ np.array([[2, 0, 0, 0.5], [0, 2, 0, 0.5], [0, 0, 2, 0.5], [0, 0, 0, 1]])
    return cs.Scan(blocks, affine)


def counting_scan():
    """No two sides are equal, so a swapped axis shows."""
    return cs.Scan(np.arange(6000).reshape(10, 20, 30), np.diag([1.0, 2.0, 3.0, 1.0]))


def stored_as(scan, codes):
    turn = Reorientation(scan.affine, scan.data.shape, codes)
    return cs.Scan(turn.apply(scan.data).copy(), turn.affine)


def rigid(degrees, shift_mm=(0, 0, 0)):
    motion = np.eye(4)
    motion[:3, :3], motion[:3, 3] = euler2mat(*np.radians(degrees)), shift_mm
    return motion


def voxel_at(scan, point_mm):
    return tuple(np.linalg.solve(scan.affine, [*point_mm, 1])[:3].round().astype(int))


def world_points(scan):
    return np.moveaxis(np.indices(scan.data.shape), 0, -1) @ scan.affine[:3, :3].T + scan.affine[:3, 3]


def ventricle_voxels(data, scan):
    """How much is dark in a box around the sample's lateral ventricles."""
    x, y, z = np.moveaxis(world_points(scan), -1, 0)
    return int(((data < 55) & (np.abs(x) < 28) & (y > -30) & (y < 28) & (z > 8) & (z < 34)).sum())

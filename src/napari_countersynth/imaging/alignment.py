"""Find the affine that takes the template onto a head, with or without its skull."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from nibabel.eulerangles import euler2mat
from torch import Tensor

from napari_countersynth.fields.sampling import grid_points, sample, transform_points, transform_vectors
from napari_countersynth.imaging.template import BRAIN_CENTRE_MM, Grid, TemplateMaps, template
from napari_countersynth.imaging.volume import Volume

# A pose is a 3×4 matrix from (x, y, z, 1) to world mm, with x, y and z in radii from the brain's centre.
_RADIUS_MM = 80.0
_TYPICAL_SCALE = 0.9  # real heads are smaller than the template
_TILTS_DEGREES = list(itertools.product((0, -30, 30), (0, -30, 30), (0, -25, 25, -50, 50)))  # yaw, roll, pitch


@dataclass(frozen=True)
class _Level:
    blur_mm: float
    spacing_mm: float
    margin_mm: float
    """How far outside the brain the match reaches."""
    stiffness: float
    """How strongly a pose is held to a typical head's size and proportions."""
    iterations: int
    sizes: tuple[float, ...]
    survivors: int


_LEVELS = (
    _Level(blur_mm=5, spacing_mm=12, margin_mm=8, stiffness=2.0, iterations=12, sizes=(0.97,), survivors=8),
    _Level(blur_mm=3, spacing_mm=8, margin_mm=6, stiffness=0.3, iterations=14, sizes=(1, 0.88), survivors=3),
    _Level(blur_mm=1.5, spacing_mm=5, margin_mm=4, stiffness=0.03, iterations=12, sizes=(1,), survivors=1),
)


def align(head: Volume) -> np.ndarray:
    """`world_from_template`: a coarse-to-fine fit from many starting poses, none of them mirrored."""
    head = head.coarsened(3)
    return _fit(head, _starting_poses(head.coarsened(6)), _LEVELS)


def realign(head: Volume, world_from_template: np.ndarray) -> np.ndarray:
    """What `align` gives, several times faster, for a head whose pose is nearly known."""
    pose = np.c_[world_from_template[:3, :3] * _RADIUS_MM, world_from_template[:3] @ [*BRAIN_CENTRE_MM, 1]]
    return _fit(head.coarsened(3), torch.tensor(pose, dtype=torch.float32)[None], _LEVELS[-1:])


def _fit(head: Volume, poses: Tensor, levels: Sequence[_Level]) -> np.ndarray:
    for level in levels:
        points, targets = _targets(level)
        values = _with_gradient(local_contrast(head, level.blur_mm))
        # A fit can settle with the brain's edge on the scalp, so each pose is also tried smaller.
        poses = torch.cat([poses * torch.tensor([size, size, size, 1]) for size in level.sizes])
        targets, poses = targets.repeat_interleave(len(poses), dim=0), poses.repeat(len(targets), 1, 1)
        for _ in range(level.iterations):
            poses, misfit = _improved(poses, values, points, targets, level.stiffness)
        poses = _best_distinct(poses, misfit, level.survivors)
    linear = poses[0, :, :3].double().numpy() / _RADIUS_MM
    offset = poses[0, :, 3].double().numpy() - linear @ BRAIN_CENTRE_MM
    return np.vstack([np.c_[linear, offset], [0, 0, 0, 1]])


def local_contrast(volume: Volume, blur_mm: float) -> Volume:
    """Structure at about `blur_mm`, scaled by its surroundings, so that bias fields and bright fat do not count."""
    surround_mm = 2 * blur_mm + 3
    detail = volume.blurred(blur_mm).voxels - volume.blurred(surround_mm).voxels
    energy = Volume(detail.square(), volume.affine).blurred(surround_mm).voxels
    typical = energy.square().sum((1, 2, 3), keepdim=True) / energy.sum((1, 2, 3), keepdim=True)
    return Volume(detail / (energy + 0.05 * typical).sqrt(), volume.affine)


def _best_distinct(poses: Tensor, misfit: Tensor, count: int) -> Tensor:
    """The best poses, leaving out each that lies within a few millimetres of a better one."""
    poses = poses[misfit.argsort()]
    repeated = (torch.cdist(poses.flatten(1), poses.flatten(1)) < 6).tril(-1).any(1)
    return poses[~repeated][:count]


def guessed_centres(head: Volume) -> tuple[Tensor, Tensor]:
    """Two guesses at the brain's centre in world mm: the middle of the head's top, and of all of it."""
    tissue = head.voxels[0] >= head.voxels.mean()
    points = grid_points(tissue.shape, head.affine)[:, tissue]
    top = points[:, points[2] >= points[2].quantile(0.995) - 125]
    return top.mean(1), points.mean(1)


def _starting_poses(head: Volume) -> Tensor:
    """Tilts about each guess at the brain's centre."""
    # Quarter turns are tried too, so that a header with wrong axes is found out rather than half fitted.
    angles = np.radians([*_TILTS_DEGREES, *itertools.product((0, 90, 180, 270), repeat=3)])
    rotations = np.unique(np.round([euler2mat(*turn) for turn in angles], 6) + 0.0, axis=0)
    linear = torch.tensor(rotations * _TYPICAL_SCALE * _RADIUS_MM, dtype=torch.float32)
    centres = guessed_centres(head)
    return torch.cat([torch.cat([linear, c[:, None].expand(len(linear), 3, 1)], dim=2) for c in centres])


@cache
def _targets(level: _Level) -> tuple[Tensor, Tensor]:
    """Points (4, N) in radii, and the template there (2, N): bare, and inside a shell that stands for scalp."""
    maps = TemplateMaps(*template().voxels)
    scalp = 0.7 * (torch.sigmoid(maps.outside_mm - 8) - torch.sigmoid(maps.outside_mm - 17))
    size = int(230 / level.spacing_mm)
    points_mm = Grid(shape=(size, size, size), spacing_mm=level.spacing_mm).points()
    points_mm = points_mm[:, TemplateMaps(*template().at(points_mm, outside="border")).outside_mm < level.margin_mm]
    targets = local_contrast(Volume(torch.stack([maps.t1, maps.t1 + scalp]), template().affine), level.blur_mm)
    radii = (points_mm - points_mm.new_tensor(BRAIN_CENTRE_MM)[:, None]) / _RADIUS_MM
    return torch.cat([radii, torch.ones_like(radii[:1])]), targets.at(points_mm)


def _with_gradient(head: Volume) -> Volume:
    """Intensity, and its gradient per world millimetre."""
    per_voxel = torch.stack(torch.gradient(head.voxels[0]))
    per_mm = transform_vectors(np.linalg.inv(head.affine[:3, :3]).T, per_voxel)
    return Volume(torch.cat([head.voxels, per_mm]), head.affine)


def _improved(poses: Tensor, head: Volume, points: Tensor, targets: Tensor, stiffness: float) -> tuple[Tensor, Tensor]:
    """One Gauss-Newton step for each pose (P, 3, 4), and the share of the template that it left unexplained."""
    where = transform_points(head.unit_from_mm, (poses @ points).transpose(0, 1))
    values = sample(head.voxels, where).transpose(0, 1)
    in_view = (where.abs().amax(0) <= 1).float()
    seen = values[:, 0] * in_view
    gain = ((seen * targets).sum(1, keepdim=True) / (seen.square().sum(1, keepdim=True) + 1e-6)).clamp(min=0)
    residual = targets - gain * seen
    variance = targets.square().mean(1, keepdim=True)
    # Lesions, big ventricles and a missing face are outliers, not evidence.
    weights = in_view / (1 + residual**2 / variance)
    jacobian = ((values[:, 1:] * gain[..., None])[:, :, None] * points).flatten(1, 2)

    strain, strain_jacobian = _strain(poses)
    prior = (stiffness * points.shape[1] * variance).expand(-1, 9)
    damping = 1e-6 * points.shape[1] * torch.eye(12)
    step = _solve(
        torch.cat([jacobian, strain_jacobian], dim=2),
        torch.cat([residual, -strain], dim=1),
        torch.cat([weights, prior], dim=1),
        damping,
    )
    unexplained = (residual**2 / variance).mean(1)
    # Templates and heads never match fully, which makes plain Gauss-Newton steps too short.
    return poses + 1.5 * step.reshape(-1, 3, 4), unexplained + stiffness * strain.square().sum(1)


def _strain(poses: Tensor) -> tuple[Tensor, Tensor]:
    """How far each pose is from a rotated head of typical size (P, 9), and its derivative (P, 12, 9)."""
    scale = _TYPICAL_SCALE * _RADIUS_MM
    linear, eye = poses[:, :, :3] / scale, torch.eye(3)
    half = torch.einsum("pij,ak->piajk", linear, torch.eye(4, 3)) / (2 * scale)
    return ((linear.mT @ linear - eye) / 2).flatten(1), (half + half.mT).reshape(-1, 12, 9)


def _solve(design: Tensor, targets: Tensor, weights: Tensor, damping: Tensor) -> Tensor:
    """Weighted least squares for designs (P, K, N) and targets (P, N)."""
    weighted = design * weights[:, None]
    normal = (weighted @ design.mT).double() + damping
    return torch.linalg.solve_ex(normal, (weighted @ targets[..., None]).double()).result[..., 0].float().nan_to_num()

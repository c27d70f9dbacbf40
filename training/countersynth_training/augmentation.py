"""Random changes of pose and appearance. They are differentiable, so a discriminator can sit behind them."""

from collections.abc import Sequence

import numpy as np
import torch
from nibabel.eulerangles import euler2mat
from numpy.random import Generator as Rng
from torch import Tensor

from napari_countersynth.fields.sampling import resize
from napari_countersynth.imaging.normalisation import MAX_INTENSITY
from napari_countersynth.imaging.template import BRAIN_CENTRE_MM, Grid


def random_pose(rng: Rng, strength: float = 1.0, *, mirror: bool = True) -> np.ndarray:
    """An affine of the template's frame, about as large as alignment's errors. Half of them swap left and right."""
    linear = euler2mat(*rng.normal(0, np.radians(2 * strength), 3)) * np.exp(rng.normal(0, 0.02 * strength, 3))
    if mirror and rng.random() < 0.5:
        linear[0] *= -1
    offset = BRAIN_CENTRE_MM - linear @ BRAIN_CENTRE_MM + rng.normal(0, 1.2 * strength, 3)
    return np.vstack([np.c_[linear, offset], [0, 0, 0, 1]])


def smooth_noise(
    rng: Rng, shape: Sequence[int], nodes: int, channels: int = 1, device: torch.device | None = None
) -> Tensor:
    """Standard normal values at `nodes` places along each side, interpolated to (channels, *shape)."""
    coarse = rng.standard_normal((channels, nodes, nodes, nodes), dtype=np.float32)
    return resize(torch.from_numpy(coarse).to(device), shape)


def shifted_histogram(rng: Rng, image: Tensor, strength: float) -> Tensor:
    """A random increasing, piecewise linear map of intensities that keeps 0 at 0 and 1 at 1."""
    knots = np.arange(0, MAX_INTENSITY, 0.25)
    slopes = np.exp(rng.normal(0, strength, len(knots)))
    slopes /= slopes[:4].mean()
    bends = zip(knots.tolist(), np.diff(slopes, prepend=0).tolist(), strict=True)
    return sum((bend * (image - knot).relu() for knot, bend in bends), torch.zeros_like(image))


def with_noise(rng: Rng, image: Tensor, deviation: float) -> Tensor:
    noise = torch.from_numpy(rng.standard_normal(image.shape, dtype=np.float32)).to(image.device)
    return image + deviation * noise


def augmented_points(rng: Rng, grid: Grid, probability: float, device: torch.device | None = None) -> Tensor:
    """The grid's points in its unit frame, after the paper's random affine and elastic changes."""
    pose = random_pose(rng, 1.0 if rng.random() < probability else 0.0)
    # Always off the voxel centres, or blur would tell a discriminator which images were warped.
    pose[:3, 3] += rng.uniform(-0.5, 0.5, 3) * grid.spacing_mm
    points = grid.points(grid.unit_from_template @ pose).to(device)
    if rng.random() < probability:
        points = points + 0.008 * smooth_noise(rng, grid.shape, nodes=6, channels=3, device=device)
    return points


def augmented_intensities(rng: Rng, image: Tensor, probability: float) -> Tensor:
    """The paper's random histogram shift, change of contrast and Gaussian noise."""
    if rng.random() < probability:
        image = shifted_histogram(rng, image, 0.1)
    if rng.random() < probability:
        image = (image.relu() + 1e-3) ** float(np.exp(rng.normal(0, 0.1)))
    if rng.random() < probability:
        image = with_noise(rng, image, rng.uniform(0, 0.03))
    return image

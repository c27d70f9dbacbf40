"""Make the copy of a scan that networks see: aligned, masked, and with white matter at 1."""

from functools import cache

import numpy as np
import torch
from torch import Tensor

from napari_countersynth.fields.sampling import unit_points
from napari_countersynth.imaging.template import Grid, template_on
from napari_countersynth.imaging.volume import Volume

MASK_MARGIN_MM = 10.0
"""How far beyond the template's brain a network sees: enough for anyone's inner skull, but no face."""
MAX_INTENSITY = 1.5


def network_view(head: Volume, world_from_template: np.ndarray, grid: Grid) -> Tensor:
    """The head (1, X, Y, Z) on `grid`, as every network takes it."""
    return normalise(head.coarsened(grid.spacing_mm).at(grid.points(world_from_template)), grid)


def normalise(image: Tensor, grid: Grid) -> Tensor:
    """Mask an aligned `image` (1, X, Y, Z), and divide it by a smooth fit to its white matter."""
    basis, white = _white_matter_basis(grid)
    values = image[0][white]
    usable = values > 0.2 * values.median()
    design, log_values = basis[:, white].T[usable], values[usable].log()
    weights = torch.ones_like(log_values)
    ridge = 1e-3 * torch.diag(torch.tensor([1e-3] + [max(len(design), 1.0)] * 9))
    for _ in range(4):
        weighted = design.T * weights
        coefficients = torch.linalg.solve(weighted @ design + ridge, weighted @ log_values)
        residual = log_values - design @ coefficients
        # What is not white matter here is darker: cortex, ventricle or lesion.
        weights = 1 / (1 + (residual / torch.where(residual < 0, 0.06, 0.2)) ** 2) ** 2
    bias = torch.tensordot(coefficients, basis, dims=1).exp()
    return (image / bias).clamp(0, MAX_INTENSITY) * head_mask(grid)


@cache
def head_mask(grid: Grid) -> Tensor:
    """Where a network can see, and tissue can move. The outermost voxels are left out, so flows stay inside."""
    inside = template_on(grid).outside_mm < MASK_MARGIN_MM
    return torch.nn.functional.pad(inside[1:-1, 1:-1, 1:-1].float(), [1] * 6)


@cache
def _white_matter_basis(grid: Grid) -> tuple[Tensor, Tensor]:
    """Quadratic polynomials (10, X, Y, Z), and where the template is white matter."""
    x, y, z = unit_points(grid.shape)
    basis = torch.stack([torch.ones_like(x), x, y, z, x * x, y * y, z * z, x * y, x * z, y * z])
    return basis, template_on(grid).white > 0.7

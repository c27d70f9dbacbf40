"""Tissue maps from intensity, and voxel-based morphometry of grey matter."""

from typing import NamedTuple

import numpy as np
import torch
from scipy import stats
from torch import Tensor

from countersynth_training.registration import REGISTRATION_GRID, displacement_of, register
from napari_countersynth.errors import InputError
from napari_countersynth.fields.calculus import blur, jacobian_determinant
from napari_countersynth.fields.sampling import sample, transform_vectors, unit_from_voxel, unit_points
from napari_countersynth.imaging.template import STANDARD_GRID, template_on
from napari_countersynth.models.anatomical import REGIONS

_SMOOTHING_MM = 8 / 2.355  # 8 mm at half maximum
_UNCORRECTED_P = 0.01


class Tissues:
    """Reads a person's real or counterfactual views by the intensities of their real scan's tissues."""

    def __init__(self, real: Tensor, groups: Tensor) -> None:
        outside, csf, ventricles, cortex = (
            groups == REGIONS.index(name) for name in ("outside", "csf", "lateral ventricles", "cortex")
        )
        if not (ventricles.any() and cortex.any()):
            raise InputError("Evaluation needs the lateral ventricles and the cortex in each region map.")
        self.cavity = ~outside
        self.fluid, self.grey = float(real[0][ventricles].quantile(0.3)), float(real[0][cortex].median())
        self.around_ventricles = (blur(ventricles.float(), 2.5) > 0.01) & ~(outside | csf | cortex)

    def ventricle_darkness(self, view: Tensor) -> float:
        """How many voxels' worth of CSF can be seen in and around the ventricles, whatever put it there."""
        return float(((self.grey - view[0]) / (self.grey - self.fluid)).clamp(0, 1)[self.around_ventricles].sum())

    def grey_matter(self, view: Tensor) -> np.ndarray:
        """Grey matter at each of `grey_mask()`: registered to the template, modulated and smoothed."""
        grid = REGISTRATION_GRID
        grey = torch.minimum((view - self.fluid) / (self.grey - self.fluid), (1 - view) / (1 - self.grey)).clamp(0, 1)
        both = blur(torch.cat([view, grey]) * self.cavity, 0.5)
        brain, grey = sample(both, grid.points(STANDARD_GRID.unit_from_template), outside="zeros")[:, None]
        displacement = displacement_of(register(brain))
        in_voxels = transform_vectors(np.linalg.inv(unit_from_voxel(grid.shape)), displacement)
        modulated = sample(grey, unit_points(grid.shape) + displacement)[0] * jacobian_determinant(in_voxels)
        return blur(modulated, _SMOOTHING_MM / grid.spacing_mm)[grey_mask()].numpy()


def grey_mask() -> Tensor:
    return template_on(REGISTRATION_GRID).grey > 0.3


class EffectMap(NamedTuple):
    effect: np.ndarray
    significant: np.ndarray
    """At the paper's lenient threshold: p < 0.01, uncorrected."""


def regression_effect(maps: np.ndarray, design: np.ndarray, contrast: np.ndarray) -> EffectMap:
    """One contrast of a linear model fitted at each voxel of `maps` (people, voxels)."""
    solver = np.linalg.pinv(design)
    coefficients = solver @ maps
    freedom = max(len(design) - np.linalg.matrix_rank(design), 1)
    variance = np.square(maps - design @ coefficients).sum(0) / freedom * np.square(contrast @ solver).sum()
    effect = contrast @ coefficients
    return EffectMap(effect, np.abs(effect) > stats.t.isf(_UNCORRECTED_P / 2, freedom) * np.sqrt(variance))


def paired_effect(differences: np.ndarray) -> EffectMap:
    return regression_effect(differences, np.ones((len(differences), 1)), np.ones(1))

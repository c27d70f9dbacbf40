"""Simulated white matter lesions, for cohorts that have no lesion labels."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.random import Generator as Rng
from torch import Tensor

from countersynth_training.augmentation import smooth_noise
from countersynth_training.equity.experiment.roles import Person
from countersynth_training.equity.groups import AgeGroups
from napari_countersynth.fields.calculus import blur
from napari_countersynth.imaging.template import Grid
from napari_countersynth.models.anatomical import REGIONS

LOADS_ML = ((0.0, 10.0), (20.0, 40.0))
"""A low and a high load, in the template's frame."""
HIGH_LOAD_SHARES = (0.2, 0.35, 0.55)
"""Of each age group. The load then correlates with age at about 0.3, and not with sex."""
_DARKENING = 0.5
_NEAR_VENTRICLES_MM = 8.0


def with_lesions(rng: Rng, image: Tensor, groups: Tensor, grid: Grid, load_ml: float) -> Tensor:
    """`image` with dark patches of this volume in its white matter, most of them beside the ventricles."""
    near = blur((groups == REGIONS.index("lateral ventricles")).float(), _NEAR_VENTRICLES_MM / grid.spacing_mm)
    white = groups == REGIONS.index("white matter")
    proneness = (near + 1e-4).log() + smooth_noise(rng, grid.shape, nodes=16)[0]
    count = min(round(1000 * load_ml / grid.spacing_mm**3), int(white.sum()))
    mask = torch.zeros(grid.shape)
    mask.view(-1)[proneness.masked_fill(~white, -torch.inf).flatten().topk(count).indices] = 1
    return image * (1 - _DARKENING * blur(mask, 0.5))


def natural_loads(rng: Rng, people: Sequence[Person], age_groups: AgeGroups) -> list[int]:
    """1 for a high load, in as near as possible to `HIGH_LOAD_SHARES` of each age group's women and of its men."""
    cells = np.array([f"{age_groups.index(person.age)}{person.sex}" for person in people])
    loads = np.zeros(len(people), dtype=int)
    for cell in np.unique(cells):
        members = rng.permutation(np.flatnonzero(cells == cell))
        loads[members[: round(HIGH_LOAD_SHARES[int(cell[0])] * len(members))]] = 1
    return loads.tolist()

"""Losses that hold a deformation to the cohort's regional trend, and keep the skull and lesions as they are."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from numpy.random import Generator as Rng
from torch import Tensor

from countersynth_training.cohorts.cache import Cohort, Record
from countersynth_training.cohorts.regions import OUTSIDE
from countersynth_training.counterfactual.examples import Example
from countersynth_training.counterfactual.recipe import Recipe
from countersynth_training.counterfactual.synthesis import travel
from countersynth_training.counterfactual.trend import regional_trends
from napari_countersynth.fields.calculus import blur, determinant
from napari_countersynth.fields.sampling import transform_points, unit_from_voxel
from napari_countersynth.models.anatomical import REGIONS
from napari_countersynth.models.conditions import Setting

_RIM_GAIN = 0.7
_PROBES = 16_000
_PROBE_VOXELS = 0.5
_SEGMENTATION_VOXELS = 60_000


def _groups(*names: str) -> list[int]:
    return [REGIONS.index(name) for name in names]


_CSF, _VENTRICLES, _LESION = _groups("csf", "lateral ventricles", "lesion")
_FLUID = _groups("csf", "lateral ventricles", "temporal horns", "third ventricle", "fourth ventricle")
_FOLDED = _groups("cortex", "cerebellum")


class AnatomyLoss:
    def __init__(self, cohort: Cohort, records: Sequence[Record], recipe: Recipe) -> None:
        assert recipe.anatomy
        self.grid, self.sulcal_gain = recipe.grid, recipe.anatomy.sulcal_gain
        self.group_of = torch.from_numpy(cohort.groups)
        self.region_trend, self.group_trend = regional_trends(
            cohort, records, recipe.conditions, recipe.anatomy.pooling, recipe.anatomy.steady
        )

    def segmentation(self, rng: Rng, example: Example, regions: Tensor, mobile: Tensor) -> Tensor:
        """Cross-entropy and Dice for the regions, and a hint that tissue moves only inside the skull."""
        groups = self.group_of.to(regions.device)[example.labels]
        inside = blur((groups != OUTSIDE).float(), 1.0)
        # Air far from the brain is left out, and small regions are drawn more often.
        chosen, weights = _draw(rng, groups, _SEGMENTATION_VOXELS, emphasis=0.35, where=inside > 0.01)
        anywhere = torch.from_numpy(rng.integers(groups.numel(), size=len(chosen) // 8)).to(chosen.device)
        chosen, weights = (
            torch.cat([chosen, anywhere]),
            F.pad(weights, (0, len(anywhere)), value=float(weights.mean())),
        )
        logits, truth = regions.flatten(1).index_select(1, chosen).T, groups.flatten()[chosen]
        shares, one_hot = logits.softmax(1) * weights[:, None], F.one_hot(truth, len(REGIONS))
        dice = (2 * (shares * one_hot).sum(0) + 1) / (shares.sum(0) + weights @ one_hot.float() + 1)
        may_move = ((inside.flatten()[chosen] - 0.4) / 0.4).clamp(0, 1)
        gate = F.binary_cross_entropy_with_logits(mobile.flatten()[chosen], may_move)
        return F.cross_entropy(logits, truth) + (1 - dice[one_hot.any(0).bool()]).mean() + 0.5 * gate

    def skull(self, example: Example, velocity_mm: Tensor) -> Tensor:
        """Movement outside the cranial cavity, and net flow through its wall."""
        inside = (example.labels != OUTSIDE).float()
        shell = ((blur(inside, 1.0) > 0.02) & (inside == 0)).flatten().nonzero()[:, 0]
        movement = (velocity_mm.flatten(1)[:, shell].square().sum(0) + 0.05).sqrt().mean() - 0.05**0.5
        normals = torch.stack(torch.gradient(inside))
        volume_change = (velocity_mm * normals).sum() / (inside.sum() * self.grid.spacing_mm)
        return movement + (volume_change / 0.022) ** 2

    def volumes(self, rng: Rng, example: Example, velocity_mm: Tensor, target: Setting) -> tuple[Tensor, Tensor]:
        """The errors of regions' volumes, and of where within them the change happens."""
        group_of = self.group_of.to(velocity_mm.device)
        chosen, weights = _draw(rng, example.labels, _PROBES, emphasis=0.55, where=example.labels != OUTSIDE)
        regions = example.labels.flatten()[chosen]
        groups = group_of[regions]
        growth = self._growth(rng, velocity_mm, chosen)
        region_logs = velocity_mm.new_tensor(self.region_trend.change(example.own, target))
        group_logs = velocity_mm.new_tensor(self.group_trend.change(example.own, target))

        # The skull is still, so sulcal CSF takes up whatever the rest leaves, and has no target of its own.
        bound = groups != _CSF
        regional = _volume_error(growth[bound], weights[bound], regions[bound], region_logs)
        regional = regional + 2 * _volume_error(growth[bound], weights[bound], groups[bound], group_logs)

        is_fluid = torch.isin(groups, groups.new_tensor(_FLUID))
        fluid_share = _fluid_share(example.clean[0], group_of[example.labels]).flatten()[chosen]
        # Real brains gain CSF in their sulci more than under the skull, and a 2 mm flow blurs what it is asked there.
        in_sulci = ((blur((example.labels != OUTSIDE).float(), 1.5).flatten()[chosen] - 0.7) / 0.25).clamp(0, 1)
        sulcal_log = group_logs[_CSF] * (_RIM_GAIN + (self.sulcal_gain - _RIM_GAIN) * in_sulci)
        fluid_log = torch.where(is_fluid & bound, region_logs[regions], sulcal_log)
        # Only what is dark may swell: stretching a half-bright voxel would smear a ventricle's or sulcus's wall.
        wanted = torch.lerp(torch.where(is_fluid, 0, region_logs[regions]), fluid_log, fluid_share)
        wanted = _meeting_totals(
            wanted, torch.where(is_fluid, fluid_share, 1 - fluid_share) * bound, regions, region_logs
        )
        # Ventricles have their totals to drive them, but only this term opens the sulci, whose voxels are few.
        stiffness = torch.where(is_fluid & bound, 0.1 + 0.5 * (1 - fluid_share), 1 + 2 * fluid_share)
        stiffness = stiffness * torch.where(groups == _LESION, 3, 1)
        log_growth = growth.clamp(min=0.1).log()
        misplaced = (stiffness * (log_growth - wanted).square()).mean()
        # Extreme squeezing or stretching is one step from a fold, in the map or in its inverse.
        extreme = (0.2 - growth).relu() + (log_growth - 2).relu()
        return regional, 10 * misplaced + 50 * extreme.mean()

    def _growth(self, rng: Rng, velocity_mm: Tensor, voxels: Tensor) -> Tensor:
        """The volume of a small tetrahedron in each of `voxels` after the flow, over its volume before."""
        centres = torch.stack(torch.unravel_index(voxels, self.grid.shape)).float()
        corners = F.pad(torch.eye(3, device=centres.device), (1, 0)) - 0.25
        jitter = centres.new_tensor(rng.uniform(-0.4, 0.4, centres.shape))
        to_unit = unit_from_voxel(self.grid.shape)
        points = transform_points(to_unit, (centres + jitter)[:, None] + _PROBE_VOXELS * corners[..., None])
        moved = points + travel(velocity_mm, points, self.grid)
        edges = moved[:, 1:] - moved[:, :1]
        return determinant(edges.unbind(1)) / (np.linalg.det(to_unit) * _PROBE_VOXELS**3)


def _draw(rng: Rng, labels: Tensor, count: int, *, emphasis: float, where: Tensor) -> tuple[Tensor, Tensor]:
    """Flat indices of voxels, with small regions drawn more often, and weights that undo that."""
    candidates = where.flatten().nonzero()[:, 0]
    their_labels = labels.flatten()[candidates]
    weights = torch.bincount(their_labels).double()[their_labels] ** emphasis
    cumulative = weights.reciprocal().cumsum(0)
    # Evenly spaced draws vary less than independent ones, and visit memory in order.
    marks = cumulative.new_tensor((np.arange(count) + rng.random(count)) / count) * cumulative[-1]
    drawn = torch.searchsorted(cumulative, marks).clamp(max=len(candidates) - 1)
    return candidates[drawn], (weights[drawn] / weights[drawn].mean()).float()


def _volume_error(growth: Tensor, weights: Tensor, labels: Tensor, wanted_logs: Tensor) -> Tensor:
    """The mean error of each label's log volume ratio, with more tolerance for larger changes."""
    before = torch.zeros_like(wanted_logs).index_add(0, labels, weights)
    after = torch.zeros_like(wanted_logs).index_add(0, labels, weights * growth)
    present = torch.bincount(labels, minlength=len(wanted_logs)) >= 10
    error = (after[present] / before[present]).clamp(min=0.02).log() - wanted_logs[present]
    error = error / (0.08 + 0.15 * wanted_logs[present].abs())
    return F.smooth_l1_loss(error, torch.zeros_like(error), beta=0.5)


def _meeting_totals(logs: Tensor, give: Tensor, regions: Tensor, region_logs: Tensor) -> Tensor:
    """Shift voxels' log growth, each in proportion to its `give`, until every region grows as the trend says."""

    def totals(values: Tensor) -> Tensor:
        return torch.zeros_like(region_logs).index_add(0, regions, values)[regions]

    for _ in range(3):
        growth = logs.exp()
        shortfall = region_logs[regions] - (totals(growth) / totals(torch.ones_like(growth))).log()
        logs = logs + give * shortfall / (totals(growth * give) / totals(growth)).clamp(min=0.5)
    return logs


def _fluid_share(image: Tensor, groups: Tensor) -> Tensor:
    """How far each voxel counts as CSF, from its intensity between the nearby cortex's and the ventricles'."""
    ventricles, cortex = image[groups == _VENTRICLES], torch.isin(groups, groups.new_tensor(_FOLDED)).float()
    fluid = float(ventricles.quantile(0.3)) if len(ventricles) else 0.3
    brightness, amount = blur(torch.stack([image * cortex, cortex]), 3.0)
    grey = (brightness + 0.05 * 0.75) / (amount + 0.05)
    darkness = (grey - image) / (grey - fluid).clamp(min=0.1)
    # A young sulcus is thinner than a voxel, and shows only as a slightly darker line through the cortex.
    in_folds = (cortex > 0) | (groups == _CSF)
    in_ventricles = torch.isin(groups, groups.new_tensor(_FLUID))
    return torch.where(in_folds, (darkness - 0.08) / 0.4, darkness * in_ventricles).clamp(0, 1)

"""Build a run's networks and optimiser, with what the cohort already says as a warm start."""

from collections.abc import Sequence

import torch
from torch import nn

from countersynth_training.cohorts.cache import Cohort, Record
from countersynth_training.counterfactual.additive_mask import TRAINABLE_ARCHITECTURES
from countersynth_training.counterfactual.anatomy import AnatomyLoss
from countersynth_training.counterfactual.objective import Objective
from countersynth_training.counterfactual.population import anchor_steps, population_fields
from countersynth_training.counterfactual.recipe import Recipe
from napari_countersynth.models.anatomical import AnatomicalUNet
from napari_countersynth.models.conditions import field_slices
from napari_countersynth.models.generator import PopulationField


def build_objective(cohort: Cohort, records: Sequence[Record], recipe: Recipe, device: torch.device) -> Objective:
    torch.manual_seed(recipe.seed)
    generator = TRAINABLE_ARCHITECTURES[recipe.architecture](recipe.grid, recipe.conditions)
    objective = Objective(recipe, generator, AnatomyLoss(cohort, records, recipe) if recipe.anatomy else None)
    for module in objective.modules():
        if isinstance(module, nn.Conv3d | nn.ConvTranspose3d):
            module.weight.data = module.weight.data.contiguous(memory_format=torch.channels_last_3d)
    return objective.to(device)


def build_optimiser(objective: Objective) -> torch.optim.Optimizer:
    """Adam, with L2 on all but biases. The first two groups are the generator's."""
    recipe = objective.recipe
    discriminator_rate = recipe.adversarial.learning_rate if recipe.adversarial else 0.0
    groups = []
    for network, rate in (
        (objective.generator, recipe.learning_rate),
        (objective.discriminator, discriminator_rate),
    ):
        for is_bias in (False, True):
            parameters = [parameter for parameter in network.parameters() if (parameter.ndim == 1) == is_bias]
            groups.append({"params": parameters, "lr": rate, "weight_decay": 0.0 if is_bias else recipe.weight_decay})
    return torch.optim.Adam(groups, betas=(0.9 if recipe.anatomy else 0.5, 0.99))


@torch.no_grad()
def warm_start(objective: Objective, cohort: Cohort, records: Sequence[Record]) -> None:
    generator, recipe = objective.generator, objective.recipe
    if isinstance(generator, PopulationField):
        generator.population.copy_(population_fields(cohort, records, recipe.conditions, recipe.grid))
    elif isinstance(generator, AnatomicalUNet) and objective.anatomy and recipe.anatomy:
        graded = torch.zeros(generator.field_count, dtype=torch.bool)
        for condition in objective.graded:
            graded[field_slices(recipe.conditions)[condition.name]] = True
        rates = anchor_steps(objective.anatomy.group_trend, records[0].setting(recipe.conditions))
        generator.region_rates.bias.copy_((torch.from_numpy(rates) * graded[:, None]).flatten())
        if not graded.all():
            fields = population_fields(cohort, records, recipe.conditions, recipe.grid)
            fields[graded] = 0
            generator.population.copy_(recipe.anatomy.population_gain * fields)
